"""Decoding any slice of a quantized matrix, and aligning partitions to its groups."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.plan.partition import partition_aligned
from shardkit.plan.quantization import find_weight_key, get_tensor_key
from shardkit.tensors.dequantization import dequantize
from tests.utils.quantized_formats import FORMATS
from tests.utils.quantized_matrices import create_matrix

SHAPE = (72, 160)


def draw_ranges(size):
    bounds = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)
    return st.lists(bounds.map(tuple), min_size=1, max_size=3).map(tuple)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=20)
@given(rows=draw_ranges(SHAPE[0]), columns=draw_ranges(SHAPE[1]))
def test_any_slice_decodes_to_the_quantizers_values(name, rows, columns):
    scheme, tensors, expected = create_matrix(name, SHAPE).select(rows, columns)
    actual = dequantize(scheme, tensors, rows, columns)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("weight_key", ["mlp.up_proj.weight", "experts.down_proj", "weight"])
@pytest.mark.parametrize("suffix", ["weight", "weight_packed", "qweight", "blocks"])
def test_find_weight_key_inverts_get_tensor_key(weight_key, suffix):
    assert find_weight_key(get_tensor_key(weight_key, suffix), suffix) == weight_key


@pytest.mark.parametrize(
    ("width", "tp", "group_size", "expected_sizes"),
    [
        (2048, 4, 128, [512] * 4),
        (11008, 4, 128, [2816, 2816, 2688, 2688]),
        (2880, 4, 32, [736, 736, 704, 704]),
        # Whole groups would give rank 0 a third more than its share.
        (768, 4, 128, [192] * 4),
        (40, 3, 128, [16, 16, 8]),
    ],
)
def test_partitions_align_to_groups_if_that_is_balanced(width, tp, group_size, expected_sizes):
    ranges = partition_aligned(width, tp, group_size)
    assert [stop - start for start, stop in ranges] == expected_sizes
