"""Reading byte ranges of tensor slices."""

from math import prod

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from shardkit.checkpoint.source import LocalStorage
from shardkit.checkpoint.weight_files import list_tensors
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into


@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    stored_dtype=st.sampled_from(["float32", "bfloat16"]),
    target_dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    data=st.data(),
)
def test_read_slice_into_matches_torch_for_any_byte_range(
    shape, stored_dtype, target_dtype, data, tmp_path_factory
):
    directory = tmp_path_factory.mktemp("slice")
    tensor = torch.arange(prod(shape)).view(shape).to(getattr(torch, stored_dtype))
    save_file(
        {"a": torch.zeros(3, dtype=tensor.dtype), "t": tensor}, directory / "model.safetensors"
    )
    axis = data.draw(st.integers(0, len(shape) - 1))
    range_strategy = st.sets(st.integers(0, shape[axis]), min_size=2, max_size=2).map(sorted)
    ranges = data.draw(st.lists(range_strategy, min_size=1, max_size=4))
    expected = torch.cat([tensor.narrow(axis, a, b - a) for a, b in ranges], axis).flatten()
    expected = expected.to(getattr(torch, target_dtype))
    start, stop = sorted(data.draw(st.sets(st.integers(0, len(expected)), min_size=2, max_size=2)))

    tensor_slice = TensorSlice(
        "t", list_tensors(LocalStorage(directory))["t"], target_dtype, axis, ranges
    )
    buffer = np.empty((stop - start) * expected.itemsize, np.uint8)
    read_slice_into(tensor_slice, start * expected.itemsize, buffer)
    assert torch.equal(torch.from_numpy(buffer).view(expected.dtype), expected[start:stop])
