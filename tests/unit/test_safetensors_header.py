"""Validation of safetensors headers."""

import json

import pytest
import torch
from safetensors.torch import save

from shardkit import ShardkitError
from shardkit.tensors.safetensors_header import read_header


def build_safetensors_file(fields, data_bytes):
    text = json.dumps(fields).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def build_tensor_info(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "complete safetensors header"),
        (b"\xff" * 64, "complete safetensors header"),
        (save({"a": torch.zeros(4)})[:-1], "its header specifies"),
        (save({"a": torch.zeros(4)}) + b"\0", "its header specifies"),
        (build_safetensors_file([], 0), "not valid"),
        (build_safetensors_file({"a": {"dtype": "F32"}}, 0), "not valid"),
        (
            build_safetensors_file({"a": build_tensor_info(0, 4)}, 4),
            "does not match its data_offsets",
        ),
        (
            build_safetensors_file({"a": build_tensor_info(0, 8, (-1, -2))}, 8),
            "invalid shape or offset",
        ),
        (
            build_safetensors_file(
                {"a": build_tensor_info(0, 8), "b": build_tensor_info(4, 12)}, 12
            ),
            "overlap before b",
        ),
        (build_safetensors_file({"a": build_tensor_info(0, 2, dtype="F8_E5M2")}, 2), "F8_E5M2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_header_is_rejected_with_file_name(data, message):
    with pytest.raises(ShardkitError, match=message) as caught:
        read_header("x.safetensors", len(data), lambda offset, count: data[offset : offset + count])
    assert "x.safetensors" in str(caught.value)
