"""The host's side of the transfer to a GPU, against a load on the CPU."""

import pytest
import torch

import shardkit
from tests.utils.fake_driver import load_through_fake_driver
from tests.utils.files import flip_byte, get_part_path


def read_weight_bytes(location, **options):
    tensors = shardkit.load(location, device="cpu", **options).state_dict()
    return {
        name: each.flatten().view(torch.uint8).numpy().tobytes() for name, each in tensors.items()
    }


@pytest.fixture
def multi_block_source(checkpoint):
    return checkpoint("llama", vocab_size=70_001, hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize("bypass_page_cache", [False, True])
@pytest.mark.parametrize(
    ("tp", "quantize", "dtype"),
    [(1, None, None), (1, None, "bfloat16"), (2, None, None), (1, "fp8", None), (2, "int8", None)],
)
def test_transfer_equals_a_cpu_load(
    tp, quantize, dtype, bypass_page_cache, multi_block_source, tmp_path
):
    shardkit.convert(multi_block_source, tmp_path, tp, quantize=quantize)
    with load_through_fake_driver(bypass_page_cache=bypass_page_cache):
        actual = read_weight_bytes(tmp_path, dtype=dtype)
    expected = read_weight_bytes(tmp_path, dtype=dtype)
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_transfer_reports_corruption(multi_block_source, tmp_path):
    shardkit.convert(multi_block_source, tmp_path, 1)
    flip_byte(get_part_path(tmp_path, 0), -5)
    with load_through_fake_driver(), pytest.raises(shardkit.ShardkitError, match="is corrupt"):
        shardkit.load(tmp_path, device="cpu")
