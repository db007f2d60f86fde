"""Device selection and dtype support."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardkit import ShardkitError
from shardkit.utils import gpu_warm_up
from shardkit.utils.device import check_dtype, get_local_rank


def test_bfloat16_is_rejected_on_unsupported_gpu(monkeypatch):
    v100 = SimpleNamespace(name="Tesla V100", major=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: v100)
    check_dtype(torch.device("cuda", 0), "float16")
    with pytest.raises(ShardkitError, match="V100 has no bfloat16") as error:
        check_dtype(torch.device("cuda", 0), "bfloat16")
    assert 'dtype="float16"' in str(error.value)


@pytest.mark.parametrize(
    ("environment", "current_device", "expected_index"),
    [
        ({"RANK": "6", "LOCAL_RANK": "1"}, 0, 1),
        ({"RANK": "6"}, 0, 2),
        ({"RANK": "6"}, 3, 3),
        ({}, 0, 0),
    ],
)
def test_default_gpu_index(environment, current_device, expected_index, caplog):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch("torch.cuda.device_count", return_value=4),
        mock.patch("torch.cuda.current_device", return_value=current_device),
    ):
        assert get_local_rank() == expected_index
    assert ("LOCAL_RANK is not set" in caplog.text) == (expected_index == 2)


@pytest.mark.parametrize(
    ("environment", "gpu_count", "requested", "expected_devices"),
    [
        ({"LOCAL_RANK": "2"}, 4, None, ["cuda:2"]),
        ({"LOCAL_RANK": "2"}, 4, 3, ["cuda:3"]),
        ({"LOCAL_RANK": "2"}, 4, "cpu", []),
        ({"LOCAL_RANK": "2"}, 4, "cuda:7", []),
        ({"RANK": "2"}, 4, None, []),
        ({}, 1, None, ["cuda:0"]),
    ],
)
def test_warm_up_uses_no_gpu_but_the_loads(environment, gpu_count, requested, expected_devices):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.multiple(torch.cuda, device_count=lambda: gpu_count, is_available=lambda: True),
        mock.patch.object(gpu_warm_up, "_start_thread") as start_thread,
    ):
        gpu_warm_up.start_gpu_warm_up(requested)
    assert [str(call.args[0]) for call in start_thread.call_args_list] == expected_devices


@pytest.mark.gpu
def test_warm_up_starts_cublas():
    gpu_warm_up._start_thread.cache_clear()
    torch._C._cuda_clearCublasWorkspaces()
    allocated_bytes = torch.cuda.memory_allocated(0)
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        gpu_warm_up.start_gpu_warm_up(None).join()
    assert torch.cuda.memory_allocated(0) > allocated_bytes  # cuBLAS has a workspace.
