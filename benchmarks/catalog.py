"""The named benchmarks. Each `compare_*` function creates its inputs and yields comparisons."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.command_comparisons import (
    compare_adapter_merge,
    compare_cli_startup,
    compare_convert,
    compare_verify,
    compare_writes,
)
from benchmarks.decode_comparisons import compare_decode, compare_tp_decode
from benchmarks.harness import Comparison
from benchmarks.load_comparisons import (
    compare_cast_load,
    compare_cold_load,
    compare_pickle_load,
    compare_reload,
    compare_single_rank_load,
    compare_tp1_load,
    compare_transfer,
    compare_warm_load,
    compare_zero3_load,
)
from benchmarks.quantize_comparisons import compare_quantize, compare_quantized_inference
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Benchmark:
    """A name for the command line, with its comparisons and its default model and TP size."""

    name: str
    build_comparisons: Callable[[Workload], Iterator[Comparison]]
    shape_name: str
    tp: int
    requires_gpu: bool = False


GPU_BENCHMARKS = [
    Benchmark("load", compare_warm_load, "14GB", tp=4),
    Benchmark("load_tp1", compare_tp1_load, "14GB", tp=1),
    Benchmark("reload", compare_reload, "14GB", tp=1),
    Benchmark("decode", compare_decode, "14GB", tp=1),
    Benchmark("decode_eighth", compare_decode, "14GB-eighth", tp=1),
    Benchmark("decode_experts", compare_decode, "16GB-experts", tp=1),
    Benchmark("quantized", compare_quantized_inference, "14GB", tp=1),
    Benchmark("quantized_experts", compare_quantized_inference, "16GB-experts", tp=1),
    Benchmark("transfer", compare_transfer, "14GB", tp=4, requires_gpu=True),
    Benchmark(
        "cold_transfer",
        partial(compare_transfer, warm_cache=False),
        "14GB",
        tp=4,
        requires_gpu=True,
    ),
    Benchmark("alone", compare_single_rank_load, "14GB", tp=8),
    Benchmark("pickled", compare_pickle_load, "14GB", tp=4),
    Benchmark("cast", compare_cast_load, "14GB", tp=4),
    Benchmark("tp_layers", compare_tp_decode, "3GB", tp=2),
    Benchmark("zero3", compare_zero3_load, "3GB", tp=2),
]
CPU_BENCHMARKS = [
    Benchmark("load", compare_warm_load, "3GB", tp=2),
    Benchmark("reload", compare_reload, "3GB", tp=2),
    Benchmark("cold", compare_cold_load, "3GB", tp=2),
    Benchmark("pickled", compare_pickle_load, "3GB", tp=2),
    Benchmark("cast", compare_cast_load, "3GB", tp=2),
    Benchmark("zero3", compare_zero3_load, "3GB", tp=2),
    Benchmark("tp_layers", compare_tp_decode, "3GB", tp=2),
    Benchmark("alone", compare_single_rank_load, "14GB", tp=8),
    Benchmark("copy", compare_writes, "3GB", tp=2),
    Benchmark("adapter", compare_adapter_merge, "3GB", tp=2),
    Benchmark("quantize", compare_quantize, "3GB", tp=2),
    Benchmark("quantized", compare_quantized_inference, "70M", tp=1),
    Benchmark("verify", compare_verify, "3GB", tp=2),
    Benchmark("quick", compare_cli_startup, "3GB", tp=2),
    Benchmark("convert", compare_convert, "3GB", tp=2),
    Benchmark("convert", compare_convert, "14GB", tp=2),
]
