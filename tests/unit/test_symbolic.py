"""Weight conversions traced on symbolic tensors match the same operations on torch tensors."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from shardkit.checkpoint.source import LocalStorage
from shardkit.checkpoint.weight_files import list_tensors
from shardkit.model.symbolic import SymbolicTensor
from shardkit.tensors.placement import Placement, assemble_tensor
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into

OPERATIONS = {
    "stack": lambda tensors, axis: [torch.stack(tensors, dim=axis)] * 2,
    "cat": lambda tensors, axis: [torch.cat(tensors, dim=axis)] * 2,
    "transpose": lambda tensors, axis: [torch.transpose(t, dim0=axis, dim1=-1) for t in tensors],
    "chunk": lambda tensors, axis: list(torch.chunk(torch.cat(tensors, axis), 2, dim=axis))[::-1],
    "split": lambda tensors, axis: (
        [
            torch.split(
                torch.cat([*tensors, *tensors], axis),
                [1, len(tensors) * 2 * tensors[0].shape[axis] - 1],
                dim=axis,
            )[1]
        ]
        * 2
    ),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(-2, 1)), max_size=3))
def test_traced_operations_match_torch(tmp_path_factory, operations):
    directory = tmp_path_factory.mktemp("symbolic")
    source_tensors = {key: torch.arange(6.0).view(2, 3) + 10 * i for i, key in enumerate("ab")}
    save_file(source_tensors, directory / "model.safetensors")
    expected = list(source_tensors.values())
    traced = [
        SymbolicTensor((2, 3), (Placement.create_identity(key, (2, 3)),)) for key in source_tensors
    ]
    for name, axis in operations:
        expected = OPERATIONS[name](expected, axis)
        traced = OPERATIONS[name](traced, axis)

    lazy_tensor = assemble_tensor(
        traced[0].placements, traced[0].shape, list_tensors(LocalStorage(directory))
    )
    buffer = np.zeros(lazy_tensor.nbytes, np.uint8)
    read_slice_into(TensorSlice("t", lazy_tensor, "float32"), 0, buffer)
    assert torch.equal(
        torch.from_numpy(buffer).view(torch.float32).view(lazy_tensor.shape), expected[0]
    )
