"""Comparisons of quantizing a model, and of running the result."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import shardkit
from benchmarks import inputs, loaders, model_trials, quantize_trials, results
from benchmarks.decode_comparisons import FIRST_CASE, build_decode_comparison
from benchmarks.harness import Comparison, Contender
from benchmarks.loaders import LoadSettings
from benchmarks.model_trials import DecodeCase
from benchmarks.report import print_progress
from benchmarks.tool_trials import time_api_call
from benchmarks.trial import build_trial_command
from benchmarks.workload import LOGIT_TOLERANCE, Workload

# The two programs round their scales differently, so their errors can be independent. These are
# about 1.5 times each format's relative error on normal weights. A misread weight gives 1.4.
ROUNDING_TOLERANCES = {"int8": 0.015, "fp8": 0.04, "int4": 0.15}


def compare_quantize(workload: Workload) -> Iterator[Comparison]:
    source = workload.source
    out = workload.output_directory
    read_output = partial(quantize_trials.sample_dequantized_weights, out)
    has_peer = find_spec("llmcompressor") is not None
    if not has_peer:
        print_progress("llmcompressor is not installed, so shardkit is timed alone.")
    for name, tolerance in ROUNDING_TOLERANCES.items():
        commands = {
            "shardkit": build_trial_command(
                time_api_call, "convert", source=source, out=out, tp=workload.tp, quantize=name
            )
        }
        if has_peer:
            shardkit.convert(source, out, workload.tp, quantize=name)
            settings = quantize_trials.read_quantization_config(out)
            commands["llmcompressor model_free_ptq"] = build_trial_command(
                quantize_trials.time_model_free_ptq, source, out, settings
            )
        yield Comparison(
            title=f"Quantize {source.name} to {name}, TP {workload.tp}, synced to disk",
            contenders=[Contender(*item, read_output=read_output) for item in commands.items()],
            metrics=[results.CALL_TIME, results.PROCESS_TIME, results.CALL_MEMORY],
            input_files=inputs.list_files(source),
            tolerance=tolerance,
            output_directory=out,
        )
        shutil.rmtree(out, ignore_errors=True)


def compare_quantized_inference(workload: Workload) -> Iterator[Comparison]:
    """The bfloat16 shards hold the dequantized weights, so that the logits must agree."""
    source = workload.source
    tp = workload.tp
    quantized = workload.output_directory / "quantized"
    plain = workload.output_directory / "bfloat16"
    model_type = inputs.SHAPES[source.name].model_type
    for name in ROUNDING_TOLERANCES:
        print_progress(f"Quantizing {source} to {name}")
        shardkit.convert(source, quantized, tp, quantize=name)
        shardkit.convert(quantized, plain, tp, dequantize=True)
        settings_by_name = {}
        for label, shards in ((f"shardkit {name}", quantized), ("bfloat16", plain)):
            megabytes = max(rank.bytes for rank in shardkit.inspect(shards).ranks) / 1e6
            settings_by_name[f"{label} ({megabytes:,.0f} MB a rank)"] = LoadSettings(
                loaders.prepare_shardkit, shards, model_type=model_type
            )
        input_files = inputs.list_files(quantized, plain)
        yield Comparison(
            title=f"Load {source.name} as {name}, TP {tp}, warm cache",
            contenders=[
                Contender(label, build_trial_command(model_trials.time_load, each), world_size=tp)
                for label, each in settings_by_name.items()
            ],
            metrics=[
                results.LOAD_TIME,
                results.FIRST_TOKEN_TIME,
                results.FIRST_TOKEN_MEMORY,
                results.GPU_MEMORY,
            ],
            input_files=input_files,
            tolerance=LOGIT_TOLERANCE,
        )
        comparison = build_decode_comparison(
            f"Decode {source.name} as {name}",
            settings_by_name,
            tp=tp,
            cases=[FIRST_CASE, DecodeCase(batch_size=32)],
        )
        yield replace(comparison, input_files=input_files)
        shutil.rmtree(workload.output_directory)
