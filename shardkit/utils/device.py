"""Selects a rank's device and checks that it supports a dtype."""

import os

import torch
import torch.distributed as dist

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.utils.logger import logger


def select_device(requested: str | int | torch.device | None) -> torch.device:
    """Return the device for `requested`, and make it the current device if it is a GPU."""
    device = resolve_device(requested)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    return device


def resolve_device(requested: str | int | torch.device | None) -> torch.device:
    """The default is the GPU at `LOCAL_RANK` modulo the GPU count, or the CPU if there is none."""
    if requested is None:
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    with wrap_errors(f"{requested!r} is not a device", RuntimeError, TypeError):
        device = torch.device(f"cuda:{requested}" if isinstance(requested, int) else requested)
    if device.type == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpu_count:
        raise ShardkitError(
            f"Cannot load onto {device}: torch detects only the CPU and {gpu_count} CUDA GPUs."
        )
    index = device.index
    if index is None:
        index = get_local_rank() % gpu_count
    return torch.device("cuda", index)


def get_local_rank() -> int:
    """Return `LOCAL_RANK` or, under a launcher that does not set it, the GPU index to use."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    gpu_count = torch.cuda.device_count()
    if gpu_count < 2:
        return 0
    if bound_device := getattr(dist.group.WORLD, "bound_device_id", None):
        return int(bound_device.index)
    if selected_index := torch.cuda.current_device():
        return selected_index
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if index := rank % gpu_count:
        logger.warning(
            f"LOCAL_RANK is not set, so rank {rank} uses cuda:{index}. "
            "Set LOCAL_RANK to choose another GPU."
        )
    return index


def check_dtype(device: torch.device, dtype: str) -> None:
    if device.type == "cuda" and dtype == "bfloat16":
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise ShardkitError(
                f"{properties.name} has no bfloat16. Convert with --dtype float16, or cast on "
                'load with shardkit.load(..., dtype="float16").'
            )
