"""Compiling the Triton kernels for a GPU that need not be present.

The interpreter accepts code that the compiler rejects. A process has only one of the two, so each
test runs this file as a program.
"""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shardkit.model import kernel_check
from shardkit.model.packed_attention import compute_packed_attention, create_layout
from shardkit.runtime.decode.eligibility import record_user_modules
from shardkit.runtime.quantized.launch_config import TILE_CONFIGS
from shardkit.runtime.quantized.routing import Routing
from tests.utils.quantized_formats import FORMATS
from tests.utils.quantized_layers import create_layer
from tests.utils.triton_kernels import enable_kernels

MAX_SHARED_MEMORY_BYTES = 99 << 10  # The limit of compute capabilities 8.6 and 8.9.


@pytest.mark.parametrize(
    ("capability", "format_names"),
    [
        pytest.param(90, ["awq"], id="90-awq"),
        *(pytest.param(each, FORMATS, id=str(each), marks=pytest.mark.slow) for each in (80, 90)),
    ],
)
def test_kernels_compile(capability, format_names, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", __name__, str(capability), *format_names],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def replace_launches_with_compilation(capability):
    """Return a list that receives each compiled kernel."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, _device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    kernels = []
    run = triton.JITFunction.run
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(
        run(*args, **kwargs | {"warmup": True})
    )
    kernel_check.are_logits_close = lambda *_: True  # Nothing is computed.
    return kernels


def run_attention(key_width, value_width, **options):
    offsets = torch.arange(2, dtype=torch.int32)
    layouts = {0: create_layout(offsets, offsets, [(1, 1)], window=None)}
    shapes = (8, key_width), (2, key_width), (2, value_width)
    states = [torch.ones(1, heads, 1, width, dtype=torch.bfloat16) for heads, width in shapes]
    module = SimpleNamespace(layer_idx=0)
    compute_packed_attention(module, *states, None, packed_layouts=layouts, **options)


def compile_kernels(capability, format_names):
    kernels = replace_launches_with_compilation(capability)
    with enable_kernels("cpu", torch.bfloat16, torch.float16) as variants:
        run_attention(192, 128, softcap=30.0)
        for name in format_names:
            inputs = torch.randn(TILE_CONFIGS[-1].input_count, 1056, dtype=torch.bfloat16)
            create_layer(name, (72, 1056)).multiply(inputs)
            experts = create_layer(name, (2, 128, 1024))
            routing = Routing(torch.tensor([[1, 0]]), 2)
            arguments = torch.randn(2, 1024).half(), torch.randn(2, 128).half(), routing
            experts.multiply(*arguments)
        with record_user_modules() as user_modules:  # Other modules would prevent a CUDA graph.
            experts.multiply(*arguments)
            run_attention(192, 128, softcap=30.0)
    assert user_modules == {__name__, create_layer.__module__}, user_modules
    assert set(variants.values()) == {True}
    assert {each.name for each in kernels} == {"_attend_to_split", "multiply_tiles", "sum_splits"}
    assert max(each.metadata.shared for each in kernels) <= MAX_SHARED_MEMORY_BYTES


if __name__ == "__main__":
    compile_kernels(int(sys.argv[1]), sys.argv[2:])
