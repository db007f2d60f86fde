"""A symbolic tensor that records which checkpoint regions its values come from.

Running transformers' own conversions, such as stacking experts, on symbolic tensors shows how each
model tensor is assembled, without reading weights or duplicating the conversion rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkit.tensors.lazy_tensor import Shape
from shardkit.tensors.placement import Placement


def _replace_item[Item](items: tuple[Item, ...], axis: int, item: Item) -> tuple[Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


@dataclass(frozen=True)
class SymbolicTensor:
    """Implements the subset of `torch.Tensor` that transformers' weight conversions use."""

    shape: Shape
    placements: tuple[Placement, ...]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _SUPPORTED_FUNCTIONS:
            raise NotImplementedError(f"it uses torch.{function.__name__}")
        return _SUPPORTED_FUNCTIONS[function](*args, **kwargs or {})

    def contiguous(self) -> "SymbolicTensor":
        return self

    def unsqueeze(self, dim: int) -> "SymbolicTensor":
        dim %= len(self.shape) + 1

        def insert(items: tuple[Any, ...], item: Any) -> tuple[Any, ...]:
            return (*items[:dim], item, *items[dim:])

        placements = (
            Placement(
                key, source_offset, insert(axes, None), insert(target_offset, 0), insert(shape, 1)
            )
            for key, source_offset, axes, target_offset, shape in self.placements
        )
        return SymbolicTensor(insert(self.shape, 1), tuple(placements))

    def transpose(self, dim0: int, dim1: int) -> "SymbolicTensor":
        def swap(items: tuple[Any, ...]) -> tuple[Any, ...]:
            swapped = list(items)
            swapped[dim0] = items[dim1]
            swapped[dim1] = items[dim0]
            return tuple(swapped)

        placements = (
            Placement(key, source_offset, swap(axes), swap(target_offset), swap(shape))
            for key, source_offset, axes, target_offset, shape in self.placements
        )
        return SymbolicTensor(swap(self.shape), tuple(placements))

    def narrow(self, dim: int, start: int, length: int) -> "SymbolicTensor":
        placements = []
        for key, source_offset, axes, target_offset, shape in self.placements:
            overlap_start = max(start, target_offset[dim])
            overlap_stop = min(start + length, target_offset[dim] + shape[dim])
            if overlap_start < overlap_stop:
                if (axis := axes[dim]) is not None:
                    source_offset = _replace_item(
                        source_offset,
                        axis,
                        source_offset[axis] + overlap_start - target_offset[dim],
                    )
                target_offset = _replace_item(target_offset, dim, overlap_start - start)
                shape = _replace_item(shape, dim, overlap_stop - overlap_start)
                placements.append(Placement(key, source_offset, axes, target_offset, shape))
        return SymbolicTensor(_replace_item(self.shape, dim, length), tuple(placements))

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["SymbolicTensor"]:
        dim %= len(self.shape)
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"dimension {dim} has size {self.shape[dim]}, expected {sum(sizes)}")
        return [self.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def chunk(self, chunks: int, dim: int = 0) -> list["SymbolicTensor"]:
        return self.split([self.shape[dim] // chunks] * chunks, dim)


def _cat(tensors: Sequence[SymbolicTensor], dim: int = 0) -> SymbolicTensor:
    first = tensors[0]
    dim %= len(first.shape)
    placements: list[Placement] = []
    length = 0
    for tensor in tensors:
        if _replace_item(tensor.shape, dim, 0) != _replace_item(first.shape, dim, 0):
            keys = [part.placements[0].key for part in (first, tensor)]
            raise ValueError(f"the tensors that start with {keys[0]} and {keys[1]} do not match")
        placements += (
            placement._replace(
                origin=_replace_item(placement.origin, dim, placement.origin[dim] + length)
            )
            for placement in tensor.placements
        )
        length += tensor.shape[dim]
    return SymbolicTensor(_replace_item(first.shape, dim, length), tuple(placements))


_SUPPORTED_FUNCTIONS: dict[Any, Any] = {
    torch.cat: _cat,
    torch.stack: lambda tensors, dim=0: _cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    torch.transpose: SymbolicTensor.transpose,
    torch.split: SymbolicTensor.split,
    torch.chunk: SymbolicTensor.chunk,
}
