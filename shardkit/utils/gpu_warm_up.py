"""Creating the CUDA context and starting cuBLAS while a rank imports, plans and loads."""

import os
import threading
from contextlib import suppress
from functools import cache

import torch

from shardkit.errors import ShardkitError
from shardkit.utils.device import resolve_device


def start_gpu_warm_up(requested_device: str | int | torch.device | None) -> threading.Thread | None:
    """Errors are ignored here. The load reports them."""
    # Otherwise the choice of a GPU depends on the process group, which may not exist yet.
    if "LOCAL_RANK" in os.environ or torch.cuda.device_count() == 1:
        with suppress(ShardkitError):
            if (device := resolve_device(requested_device)).type == "cuda":
                return _start_thread(device)
    return None


@cache
def _start_thread(device: torch.device) -> threading.Thread:
    def multiply_matrices() -> None:
        with suppress(RuntimeError):
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=device)
            torch.mm(matrix, matrix)

    thread = threading.Thread(target=multiply_matrices)
    thread.start()
    return thread
