"""The interface through which every tensor is read, whether it is stored or computed."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np

    from shardkit.tensors.lazy_tensor import LazyTensor

Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]
"""A half-open range for each axis of a tensor."""


class TensorValueError(Exception):
    """A value cannot be produced. The message is completed by prefixing the tensor's name."""


class TensorSource(Protocol):
    """A tensor that produces any region on demand, on any thread.

    An element's bytes never depend on the region that is requested, so they depend on neither the
    TP size nor the thread count.
    """

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def stored(self) -> "LazyTensor":
        """The stored tensor from which this one is computed, which is the first of `inputs`."""

    @property
    def inputs(self) -> "tuple[LazyTensor, ...]":
        """The stored tensors that `DownloadBuffer` downloads for this one."""

    @property
    def dependencies(self) -> "LazyTensor":
        """The buffered chunks of `inputs`, each at the region of this tensor that may read it.

        The regions may overlap, so the result cannot be read. See `dependencies.py`.
        """

    def read_region(self, region: Region, out: "np.ndarray") -> None:
        """Fill `out`, a possibly strided array of unsigned integers, with the bit patterns."""

    def cast(self, dtype: str) -> "TensorSource":
        """Return this tensor in `dtype`, without intermediate rounding to `self.dtype`."""

    def replace_inputs(self, inputs: "tuple[LazyTensor, ...]") -> "TensorSource":
        """Return this tensor with `inputs` in place of `self.inputs`."""


def get_region_shape(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)
