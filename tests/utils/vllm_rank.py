"""One rank of real vLLM, run by `vllm_launcher.py` with the Python of vLLM's own environment.

Usage: vllm_rank.py DIRECTORY RANK WORLD_SIZE

Each job in DIRECTORY/jobs.json has the `vllm serve` arguments of two models. The rank loads both
and reports which tensors differ.
"""

import gc
import json
import logging
import sys
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (stubs the GPU calls)
from vllm import _cpu_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.mixed_precision import cpu as mixed_precision_cpu
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models import registry
from vllm.scalar_type import scalar_types
from vllm.utils.argparse_utils import FlexibleArgumentParser


def stub_kernels():
    """Let vLLM build layers whose kernels this build or this CPU lacks. No forward pass runs."""
    for name in ("gelu_new", "gelu_fast", "gelu_quick", "relu_squared", "activation_lut_bf16"):
        setattr(torch.ops._C, name, None)
    torch.ops._C.static_scaled_fp8_quant = lambda out, weight, scale, _: out.copy_(weight / scale)
    torch.ops._C.convert_weight_packed = lambda weight: weight
    torch.cpu._is_amx_tile_supported = lambda: True
    _cpu_ops._supports_cpu_fp8_w8a16 = True
    mixed_precision_cpu._CPUWNA16_SUPPORTED_QUANT_TYPES += (scalar_types.uint8b128,)
    CPUExpertsInt4._supports_quant_scheme = staticmethod(lambda *keys: True)


def load_state_dict(parser, arguments):
    gc.freeze()  # vLLM collects garbage twice per load.
    options = parser.parse_args(["serve", *arguments, "--enforce-eager"])
    options.model = options.model_tag
    config = EngineArgs.from_cli_args(options).create_engine_config()
    # On a CPU, the step after loading repacks the linear layers and leaves their weights empty.
    with (
        set_current_vllm_config(config),
        mock.patch.object(base_loader, "process_weights_after_loading"),
    ):
        model = get_model(vllm_config=config)
        if speculation := config.speculative_config:
            draft_config = speculation.draft_model_config
            draft = get_model(vllm_config=config, model_config=draft_config, prefix="draft")
            model = torch.nn.ModuleList([model, draft])
    return list_tensors(model)


def list_tensors(model):
    tensors = model.state_dict() | dict(model.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if tensor.numel()}


def is_bit_identical(first, second):
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (first, second)]
    bits = [copy.view(-1).view(torch.uint8) for copy in copies]
    has_same_metadata = (first.dtype, first.shape) == (second.dtype, second.shape)
    return has_same_metadata and torch.equal(*bits)


def compare_tensors(expected, actual):
    equal = [
        name
        for name in expected.keys() & actual.keys()
        if is_bit_identical(expected[name], actual[name])
    ]
    return {"equal": len(equal), "different": sorted({*expected, *actual} - {*equal})}


def compare_state_dicts(parser, expected_arguments, actual_arguments):
    report = {}
    state_dicts = []
    plugin_log = BufferingHandler(capacity=100)
    for key, arguments in [("reference_error", expected_arguments), ("error", actual_arguments)]:
        try:
            with mock.patch.object(logging.getLogger("vllm.shardkit"), "handlers", [plugin_log]):
                state_dicts.append(load_state_dict(parser, arguments))
        except Exception as error:
            traceback.print_exc()
            report[key] = repr(error)
    if report:
        return report
    for record in plugin_log.buffer:
        report["read_bytes"], report["total_bytes"], _ = record.args
    gc.collect()
    report["deferred_count"] = sum(
        type(item).__name__ == "DeferredTensor" for item in gc.get_objects()
    )
    return report | compare_tensors(*state_dicts)


def main(directory, rank, world_size):
    # This fills new tensors with NaN, so that uninitialized values cannot match by chance.
    torch.use_deterministic_algorithms(True)
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(
            world_size, rank, f"file://{directory}/rendezvous", rank, "gloo"
        )
        ensure_model_parallel_initialized(world_size, 1)
    stub_kernels()
    parser = FlexibleArgumentParser()
    serve = parser.add_subparsers().add_parser("serve")
    serve.add_argument("model_tag")
    EngineArgs.add_cli_args(serve)
    jobs = json.loads((directory / "jobs.json").read_text())
    # vLLM would start a process to inspect each model class.
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        results = {name: compare_state_dicts(parser, *job) for name, job in jobs.items()}
    (directory / f"rank-{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
