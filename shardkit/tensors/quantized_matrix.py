"""A quantized matrix as a checkpoint stores it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from shardkit.plan.quantization import QuantizationScheme, get_tensor_key
from shardkit.tensors.cast import read_as_torch
from shardkit.tensors.lazy_tensor import LazyTensor, Shape


@dataclass(frozen=True)
class QuantizedMatrix:
    scheme: QuantizationScheme
    tensors: Mapping[str, LazyTensor]
    """By the scheme's suffixes."""
    shape: Shape
    """The dequantized shape: any axes of stacked experts, then the rows and the columns."""

    @classmethod
    def from_tensors(cls, scheme: QuantizationScheme, tensors: Mapping[str, LazyTensor]) -> Self:
        """Infer the shape from the codes. It includes any padding of their last word."""
        layout = scheme.tensors[scheme.codes_suffix]
        codes = tensors[scheme.codes_suffix]
        shape = codes.shape
        if layout.count_trailing_elements(codes.dtype) > 1 and len(shape) > 2:
            shape = shape[:-1]
        axes = filter(None, (layout.rows, layout.columns))
        sizes = (shape[-2:][axis.axis] * axis.divisor for axis in axes)
        return cls(scheme, tensors, (*shape[:-2], *sizes))

    def find_misshapen_tensor(self) -> str | None:
        """Return the suffix of a tensor that does not fit `shape`, or None."""
        for suffix, tensor in self.tensors.items():
            if not self.scheme.tensors[suffix].is_valid_for(tensor.dtype, tensor.shape, self.shape):
                return suffix
        return None

    def read_values(self, suffix: str) -> list[int]:
        """Return the elements of a small integer tensor."""
        tensor = self.tensors[suffix]
        return read_as_torch(tensor, tuple((0, size) for size in tensor.shape)).flatten().tolist()

    def list_keys(self, weight_key: str) -> list[str]:
        return [get_tensor_key(weight_key, suffix) for suffix in self.tensors]
