"""Counting the elements of a model's parameters that its weight loaders write."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from shardkit.integrations.vllm.deferred_tensor import DeferredTensor, iter_modified_tensors


class WriteTracker(TorchDispatchMode):
    """Records the writes to `model`'s parameters that this thread makes in a `with` block."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._written_bytes: dict[StorageWeakRef, dict[tuple[object, ...], int]] = {
            _get_storage_key(parameter): {} for parameter in model.parameters()
        }
        """For each storage, the size of each distinct view that was written."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in iter_modified_tensors(func, args, kwargs):
            if isinstance(tensor, DeferredTensor):
                continue
            if (views := self._written_bytes.get(_get_storage_key(tensor))) is not None:
                views[tensor.storage_offset(), tensor.shape, tensor.stride()] = tensor.nbytes
        return func(*args, **kwargs)

    def count_written_elements(self, parameter: torch.Tensor) -> int:
        """Return an upper bound, which is exact unless different views of `parameter` overlap.

        A parameter that a loader created or gave new storage counts as fully written.
        """
        views = self._written_bytes.get(_get_storage_key(parameter))
        if views is None:
            return parameter.numel()
        return min(sum(views.values()) // parameter.element_size(), parameter.numel())


def _get_storage_key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
