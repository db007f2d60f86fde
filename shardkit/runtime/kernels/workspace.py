"""The scratch buffer of DeepSpeed's CUDA op, of which each process has one."""

import weakref
from typing import Any

import torch

from shardkit.errors import format_error
from shardkit.runtime.kernels.op_builder import KernelUnavailableError
from shardkit.runtime.stream_lock import StreamLock

# DeepSpeed requires this much GPU memory to remain free after it allocates.
_DEEPSPEED_RESERVED_BYTES = 501 << 20


class Workspace(StreamLock):
    """Scratch memory that the kernels write their results to.

    It keeps no state between steps, so all models share it. A model acquires it, as a context
    manager, for one segment of a layer or for one graph replay. It is freed with the last model
    that uses it.
    """

    _instance: "weakref.ref[Workspace] | None" = None
    _device: torch.device | None = None

    @classmethod
    def reserve(cls, op: Any, device: torch.device, nbytes: int) -> "Workspace":
        """Return the process's workspace, grown to at least `nbytes`."""
        if cls._device not in (None, device):
            raise KernelUnavailableError(f"this process already runs them on {cls._device}")
        cls._device = device
        workspace = (cls._instance and cls._instance()) or cls(op, device)
        cls._instance = weakref.ref(workspace)
        workspace._grow(nbytes)
        return workspace

    def __init__(self, op: Any, device: torch.device) -> None:
        super().__init__(device)
        self.op = op
        self.nbytes = 0
        self.allocation_id = object()
        """Replaced whenever the memory may have moved."""
        weakref.finalize(self, op.release_workspace).atexit = False

    def _grow(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        free_bytes = torch.cuda.mem_get_info(self.device)[0] + self.nbytes
        if free_bytes < nbytes + _DEEPSPEED_RESERVED_BYTES:
            raise KernelUnavailableError(
                f"their workspace needs {nbytes + _DEEPSPEED_RESERVED_BYTES:,} bytes and the "
                f"GPU has {free_bytes:,} free; lower max_tokens"
            )
        # With one head, one token and an external cache, DeepSpeed allocates 10 * hidden_size + 1
        # two-byte elements per batch row. It prints a banner to stdout if its rank argument is 0.
        hidden_size = 1024
        row_count = -(-nbytes // (2 * 10 * hidden_size))
        with self._lock:
            self.allocation_id = object()
            try:
                self.op.allocate_workspace_fp16(hidden_size, 1, 1, row_count, 0, 1, True, 1, 1, 1)
            except RuntimeError as error:
                if not self.op.retake_workspace():
                    self.nbytes = 0
                raise KernelUnavailableError(
                    f"their workspace could not be allocated: {format_error(error)}"
                ) from error
            self.nbytes = nbytes
