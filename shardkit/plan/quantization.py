"""Quantized weights as frozen data. The manifest stores these records, so they are part of the
format.

Families split a weight's *features* as if it were not quantized. A `QuantizationScheme` maps those
ranges to the tensors that store the weight. A boundary may fall inside a scale group or a packed
word, which both ranks then store.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from math import lcm, prod
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from shardkit import dtypes
from shardkit.plan.sharding_spec import FrozenModel, Ranges, Split

Shape = tuple[int, ...]
TensorRole = Literal["codes", "scale", "zero_point", "global_scale", "group_index", "metadata"]
Encoding = Literal["plain", "uint8", "uint4", "interleaved_uint4", "e2m1", "e8m0"]
"""How the bytes of a tensor represent numbers. The lowest bits of a word hold its first value.
- "plain": as the tensor's dtype does;
- "interleaved_uint4": value `j` of a 32-bit word is nibble `(0, 4, 1, 5, 2, 6, 3, 7)[j]`;
- "e2m1": 4-bit floats;
- "e8m0": a byte `b` is `2 ** (b - 127)`.
"""
BIT_COUNTS: Mapping[Encoding, int] = {
    "uint8": 8,
    "uint4": 4,
    "interleaved_uint4": 4,
    "e2m1": 4,
    "e8m0": 8,
}


class FeatureAxis(FrozenModel):
    """The axis of a tensor that follows the rows or the columns of a quantized matrix."""

    axis: NonNegativeInt
    group_size: PositiveInt = 1
    """The number of features that share one value."""
    packing: PositiveInt = 1
    """The number of values that one index of the axis holds."""

    @property
    def divisor(self) -> int:
        return self.group_size * self.packing

    def map_ranges(self, ranges: Ranges) -> Ranges:
        """Return the indices that cover each range of features."""
        return tuple((start // self.divisor, -(-stop // self.divisor)) for start, stop in ranges)


class SchemeTensor(FrozenModel):
    """One tensor of a quantized matrix. Without `rows`, all rows share its values."""

    role: TensorRole
    encoding: Encoding = "plain"
    rows: FeatureAxis | None = None
    columns: FeatureAxis | None = None

    @property
    def packing(self) -> int:
        return prod(axis.packing for axis in (self.rows, self.columns) if axis)

    def count_trailing_elements(self, dtype: str) -> int:
        """Return the number of elements of `dtype` that `packing` values occupy, or 0 if that is
        not a whole number. If it exceeds 1, the tensor has a last axis of that size."""
        element_bits = 8 * dtypes.SIZES[dtype]
        count, remainder = divmod(
            self.packing * BIT_COUNTS.get(self.encoding, element_bits), element_bits
        )
        return 0 if remainder else count

    def is_valid_for(self, dtype: str, shape: Shape, weight_shape: Shape) -> bool:
        """Return whether a tensor of `dtype` and `shape` fits the matrices of `weight_shape`."""
        if self.role == "metadata" and not (self.rows or self.columns):
            return True
        *batch_shape, row_count, column_count = weight_shape
        matrix_shape = shape[len(batch_shape) :]
        sizes = {
            axis.axis: -(-count // axis.divisor)
            for axis, count in ((self.rows, row_count), (self.columns, column_count))
            if axis
        }
        return (
            shape[: len(batch_shape)] == tuple(batch_shape)
            and sizes.items() <= dict(enumerate(matrix_shape)).items()
            and prod(matrix_shape) == prod(sizes.values()) * self.count_trailing_elements(dtype)
        )


class QuantizationScheme(FrozenModel):
    """How one matrix is stored. Its value is

        (codes - (zero_point + zero_offset)) * scale / (global_scale * scale_divisor)

    where a packed zero point wraps around when the offset is added. A `group_index` gives each
    column's index in `scale` and `zero_point`. The rows of a linear layer's matrix are its outputs.
    """

    name: str
    """A description for users."""
    tensors: dict[str, SchemeTensor]
    """By the suffix of the checkpoint key, such as "weight_scale"."""
    zero_offset: int = 0
    scale_divisor: PositiveInt = 1

    def find_suffix(self, role: TensorRole) -> str | None:
        return next((suffix for suffix, each in self.tensors.items() if each.role == role), None)

    @property
    def codes_suffix(self) -> str:
        suffix = self.find_suffix("codes")
        assert suffix is not None
        return suffix

    def get_split_axes(self, suffix: str) -> tuple[FeatureAxis | None, FeatureAxis | None]:
        """Return the axes along which a tensor follows a slice of the rows and of the columns."""
        tensor = self.tensors[suffix]
        # With a group index, any column may belong to any group.
        is_indexed = tensor.role in ("scale", "zero_point") and self.find_suffix("group_index")
        return tensor.rows, None if is_indexed else tensor.columns


class WeightPart(FrozenModel):
    """Consecutive rows of a weight that the source stores as one matrix, or as one per expert."""

    scheme: QuantizationScheme
    row_count: PositiveInt


class PartTensor(NamedTuple):
    name: str
    """Its name in the manifest."""
    part_index: int
    suffix: str
    layout: SchemeTensor


class QuantizedWeight(FrozenModel):
    """A parameter of the model that is stored as quantized matrices, one for each index of its
    leading axes."""

    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2)]
    transposed: bool = False
    """Whether the matrices' rows are the parameter's last axis, not its second to last."""
    parts: Annotated[tuple[WeightPart, ...], Field(min_length=1)]
    """There are several where transformers concatenates matrices, such as an expert's gate and up
    projections. Each keeps its own scales, whose last group may be partial."""
    split: Split | None = None
    """The split of the parameter's features."""

    @property
    def row_axis(self) -> int:
        return len(self.shape) - (1 if self.transposed else 2)

    @property
    def column_axis(self) -> int:
        return len(self.shape) - (2 if self.transposed else 1)

    @property
    def alignments(self) -> Shape:
        """For each axis, the multiple of features at which a boundary divides no group or word."""
        layouts = [layout for part in self.parts for layout in part.scheme.tensors.values()]
        alignments = [1] * len(self.shape)
        alignments[self.row_axis] = lcm(*(each.rows.divisor for each in layouts if each.rows))
        alignments[self.column_axis] = lcm(
            *(each.columns.divisor for each in layouts if each.columns)
        )
        return tuple(alignments)

    def iter_tensors(self, name: str) -> Iterator[PartTensor]:
        """Yield the tensors that store this weight, if its name is `name`."""
        for index, part in enumerate(self.parts):
            part_name = name if len(self.parts) == 1 else f"{name}_{index}"
            for suffix, layout in part.scheme.tensors.items():
                yield PartTensor(get_tensor_key(part_name, suffix), index, suffix, layout)

    def get_part_ranges(self, part_index: int, rank: int) -> tuple[Ranges, Ranges]:
        """Return the rows and the columns of one part that `rank` holds."""
        ranges: list[Ranges] = [((0, size),) for size in self.shape]
        if self.split:
            ranges[self.split.axis] = self.split.ranges[rank]
        bounds = accumulate((part.row_count for part in self.parts), initial=0)
        part_start, part_stop = list(pairwise(bounds))[part_index]
        rows = tuple(
            (max(start, part_start) - part_start, min(stop, part_stop) - part_start)
            for start, stop in ranges[self.row_axis]
            if start < part_stop and part_start < stop
        )
        return rows, ranges[self.column_axis]

    def get_tensor_split(self, tensor: PartTensor) -> Split | None:
        if self.split is None:
            return None
        side = 0 if self.split.axis == self.row_axis else 1
        axis = self.parts[tensor.part_index].scheme.get_split_axes(tensor.suffix)[side]
        if axis is None:
            return None
        ranges = tuple(
            axis.map_ranges(self.get_part_ranges(tensor.part_index, rank)[side])
            for rank in range(len(self.split.ranges))
        )
        return Split(role="quantized", axis=len(self.shape) - 2 + axis.axis, ranges=ranges)

    def pair_tensors(self, name: str, other_name: str) -> Iterator[tuple[PartTensor, PartTensor]]:
        """Yield each tensor as it is named for a weight `name` and for one `other_name`."""
        return zip(self.iter_tensors(name), self.iter_tensors(other_name), strict=True)

    def replace_split(self, split: Split | None) -> Self:
        return self.model_copy(update={"split": split})

    def get_part_shape(self, part_index: int) -> Shape:
        return (*self.shape[:-2], self.parts[part_index].row_count, self.shape[self.column_axis])

    def find_error(self, tp: int) -> str | None:
        """Return why `tp` ranks could not decode this weight, or None."""
        if sum(part.row_count for part in self.parts) != self.shape[self.row_axis]:
            return f"has parts that do not add up to the shape {list(self.shape)}"
        if not all(
            part.scheme.find_suffix(role) for part in self.parts for role in ("codes", "scale")
        ):
            return "has no codes or no scale"
        if self.split is None:
            return None
        if self.split.axis < len(self.shape) - 2:
            return f"is split along axis {self.split.axis}, which is not an axis of its matrices"
        # A rank concatenates its rows part by part.
        if len(self.parts) > 1 and any(list(each) != sorted(each) for each in self.split.ranges):
            return "has several parts, but the ranges of its split do not ascend"
        error = self.split.find_error(self.shape, tp)
        return error and f"has a split that {error}"


def get_tensor_splits(
    splits: Mapping[str, Split], weights: Mapping[str, QuantizedWeight]
) -> dict[str, Split]:
    """Return `splits` with those of the quantized `weights` replaced by those of their tensors."""
    tensor_splits = {name: split for name, split in splits.items() if name not in weights}
    for name in weights.keys() & splits.keys():
        weight = weights[name].replace_split(splits[name])
        for tensor in weight.iter_tensors(name):
            if split := weight.get_tensor_split(tensor):
                tensor_splits[tensor.name] = split
    return tensor_splits


def list_tensor_names(weights: Mapping[str, QuantizedWeight]) -> set[str]:
    """Return the names of the tensors that store `weights`."""
    return {tensor.name for name, weight in weights.items() for tensor in weight.iter_tensors(name)}


def get_buffer_name(weight_name: str, tensor: PartTensor) -> str:
    """Return the loaded model's name for a tensor of the weight `weight_name`."""
    return f"{weight_name}_codes" if tensor.name == weight_name else tensor.name


def get_tensor_key(weight_key: str, suffix: str) -> str:
    """Return the name that checkpoints give to one tensor of a quantized weight.

    A module's is `up_proj.weight_scale` or `up_proj.qweight`; that of stacked experts is
    `experts.down_proj_scale` or `experts.down_proj_blocks`.
    """
    if suffix == "weight":
        return weight_key
    if weight_key.rpartition(".")[2] == "weight":
        return weight_key.removesuffix("weight") + suffix
    return f"{weight_key}_{suffix.removeprefix('weight_')}"


def find_weight_key(key: str, suffix: str) -> str | None:
    """Return the `weight_key` for which `get_tensor_key` gives `key`, or None."""
    candidates = (
        f"{key.removesuffix(suffix)}weight",
        key.removesuffix(f"_{suffix.removeprefix('weight_')}") if suffix != "weight" else key,
    )
    return next((each for each in candidates if get_tensor_key(each, suffix) == key), None)
