"""A CPU tensor that reads its values only when an operation needs them, and only those.

Views, `clone` and dtype casts return deferred tensors. Any other operation, such as the `copy_`
into a parameter, reads the region that its operand covers and runs on plain tensors. An operation
that modifies a deferred tensor first reads its entire storage, which all of its views then share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from shardkit.integrations.vllm.strided_region import locate_view
from shardkit.tensors.tensor_source import Region, Shape

RegionReader = Callable[[Region], torch.Tensor]
"""Returns the values of a region as a new contiguous tensor."""

_aten = torch.ops.aten
_COPY_OPERATIONS = (_aten.clone.default, _aten._to_copy.default)
_INPLACE_VIEW_OPERATIONS = (_aten.t_, _aten.transpose_, _aten.squeeze_, _aten.unsqueeze_)
# These methods access memory without passing through the dispatcher.
_MEMORY_METHODS = (
    torch.Tensor.__array__,
    torch.Tensor.data_ptr,
    torch.Tensor.numpy,
    torch.Tensor.tolist,
    torch.Tensor.untyped_storage,
)


@dataclass
class _DeferredStorage:
    """The contiguous tensor that a deferred tensor and its views refer to."""

    shape: Shape
    dtype: torch.dtype
    read_region: RegionReader
    values: torch.Tensor | None = None
    """Set once the storage may be modified."""

    def materialize(self) -> torch.Tensor:
        if self.values is None:
            self.values = self.read_region(tuple((0, size) for size in self.shape))
        return self.values


class DeferredTensor(torch.Tensor):
    _storage: _DeferredStorage

    @staticmethod
    def __new__(cls, storage: _DeferredStorage, layout: torch.Tensor) -> "DeferredTensor":
        """Create the view of `storage` that the meta tensor `layout` describes."""
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=layout.dtype,
            device=torch.device("cpu"),
        )
        tensor._storage = storage
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _MEMORY_METHODS:
                args = (_materialize(args[0]), *args[1:])
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite operations such as `reshape` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        operand = args[0]
        if isinstance(operand, cls):
            if func.overloadpacket in _INPLACE_VIEW_OPERATIONS:
                with torch._C._DisableTorchDispatch():
                    return func(*args, **kwargs)
            if func.is_view or func is _aten._unsafe_view.default:
                layouts = func(_get_layout(operand), *args[1:], **kwargs)
                return tree_map_only(
                    torch.Tensor, lambda view: cls(operand._storage, view), layouts
                )
            if (
                func in _COPY_OPERATIONS
                and (copy := _defer_copy(func, operand, kwargs)) is not None
            ):
                return copy
        elif func is _aten.copy_.default and operand.is_meta:
            # Online quantization counts the elements with a trial copy, then repeats the copy.
            return func(operand, _get_layout(args[1]))
        for tensor in iter_modified_tensors(func, args, kwargs):
            if isinstance(tensor, cls):
                _materialize(tensor)
        args, kwargs = tree_map_only(cls, _read_values, (args, kwargs))
        return func(*args, **kwargs)


def create_deferred_tensor(
    shape: Shape, dtype: torch.dtype, read_region: RegionReader
) -> DeferredTensor:
    layout = torch.empty(shape, dtype=dtype, device="meta")
    return DeferredTensor(_DeferredStorage(shape, dtype, read_region), layout)


def iter_modified_tensors(func: OpOverload, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors among the arguments that `func` writes to."""
    for index, argument in enumerate(func._schema.arguments):
        if argument.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _apply_layout(base: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return the view of `base`'s storage that has the dtype and layout of `tensor`."""
    view = torch.empty(0, dtype=tensor.dtype, device=base.device)
    return view.set_(base.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _get_layout(tensor: DeferredTensor) -> torch.Tensor:
    storage = tensor._storage
    return _apply_layout(torch.empty(storage.shape, dtype=storage.dtype, device="meta"), tensor)


def _materialize(tensor: DeferredTensor) -> torch.Tensor:
    return _apply_layout(tensor._storage.materialize(), tensor)


def _is_read_by_region(tensor: DeferredTensor) -> bool:
    storage = tensor._storage
    return storage.values is None and tensor.dtype.itemsize == storage.dtype.itemsize


def _read_values(tensor: DeferredTensor) -> torch.Tensor:
    if _is_read_by_region(tensor):
        return _read_view(tensor._storage, _get_layout(tensor))
    return _materialize(tensor)


def _read_view(storage: _DeferredStorage, layout: torch.Tensor) -> torch.Tensor:
    """Return the original values of the view that `layout` describes."""
    if layout.numel() == 0:
        return torch.empty_like(layout, device="cpu")
    region, strides, offset = locate_view(
        storage.shape, layout.shape, layout.stride(), int(layout.storage_offset())
    )
    return storage.read_region(region).view(layout.dtype).as_strided(layout.shape, strides, offset)


def _defer_copy(
    func: OpOverload, source: DeferredTensor, kwargs: dict[str, Any]
) -> DeferredTensor | None:
    """Return the result of `clone` or `to`, or None if it is not a contiguous CPU tensor."""
    device = kwargs.get("device") or source.device
    if device.type != "cpu" or kwargs.get("pin_memory") or not _is_read_by_region(source):
        return None
    storage = source._storage
    layout = _get_layout(source)
    result = func(layout, **{name: value for name, value in kwargs.items() if name != "device"})
    if not result.is_contiguous():
        return None

    def read_region(region: Region) -> torch.Tensor:
        values = _read_view(storage, layout[tuple(slice(*bounds) for bounds in region)])
        return torch.empty(values.shape, dtype=result.dtype, device="cpu").copy_(values)

    return DeferredTensor(_DeferredStorage(tuple(result.shape), result.dtype, read_region), result)
