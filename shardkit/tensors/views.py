"""Strided views of a stored tensor that has one chunk, as a tensor in a checkpoint file has."""

from dataclasses import replace

from shardkit import dtypes
from shardkit.tensors.lazy_tensor import LazyTensor, Shape


def transpose_matrix(tensor: LazyTensor) -> LazyTensor:
    return _create_view(tensor, tensor.shape[::-1], tensor.chunks[0].strides[::-1])


def select_indices(tensor: LazyTensor, axis: int, indices: range) -> LazyTensor:
    shape = list(tensor.shape)
    strides = list(tensor.chunks[0].strides)
    element_offset = indices.start * strides[axis]
    shape[axis] = len(indices)
    strides[axis] *= indices.step
    return _create_view(tensor, tuple(shape), tuple(strides), element_offset)


def squeeze_axes(tensor: LazyTensor, kept_axes: Shape) -> LazyTensor:
    """Return `tensor` with only `kept_axes`. Every other axis must have size 1."""
    strides = tensor.chunks[0].strides
    shape = tuple(tensor.shape[axis] for axis in kept_axes)
    return _create_view(tensor, shape, tuple(strides[axis] for axis in kept_axes))


def append_axis(tensor: LazyTensor) -> LazyTensor:
    return _create_view(tensor, (*tensor.shape, 1), (*tensor.chunks[0].strides, 0))


def _create_view(
    tensor: LazyTensor, shape: Shape, strides: Shape, element_offset: int = 0
) -> LazyTensor:
    (chunk,) = tensor.chunks
    offset = chunk.offset + element_offset * dtypes.SIZES[tensor.dtype]
    chunk = replace(chunk, offset=offset, strides=strides, origin=(0,) * len(shape), shape=shape)
    return LazyTensor(tensor.dtype, shape, (chunk,))
