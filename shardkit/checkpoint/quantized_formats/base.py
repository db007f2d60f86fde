"""The interface of a quantized format, and the layouts that several formats share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, PositiveInt

from shardkit.plan.quantization import (
    Encoding,
    FeatureAxis,
    QuantizationScheme,
    SchemeTensor,
    TensorRole,
)
from shardkit.plan.sharding_spec import FrozenModel
from shardkit.tensors.quantized_matrix import QuantizedMatrix

Block = tuple[int | None, int | None]
"""The number of rows and of columns that share a scale. None is the whole axis."""
GroupSize = PositiveInt | Literal[-1]
"""A number of columns, or -1 for all."""
type CaseInsensitive[Value] = Annotated[Value, BeforeValidator(lambda text: str(text).lower())]


class Settings(FrozenModel, extra="ignore"):
    """Fields of `quantization_config`. A value that their types exclude is rejected by name."""


class QuantizedFormat(Settings):
    codes_suffixes: ClassVar[tuple[str, ...]]
    """The key suffixes under which the format stores codes."""
    other_suffixes: ClassVar[tuple[str, ...]]
    """Those of the other tensors that a scheme may decode."""
    metadata_suffixes: ClassVar[tuple[str, ...]] = ()
    """Those of the tensors that are kept, but do not affect a weight's value."""
    has_output_rows: ClassVar[bool] = True
    """Whether a matrix's rows are the outputs even where the model's parameter is transposed."""

    @abstractmethod
    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        """Yield the schemes that a module may have, given its tensors' `dtypes` by suffix. The
        first one that fits the tensors applies."""

    def check_metadata(self, key: str, matrix: QuantizedMatrix) -> None:
        """Raise if the values of a tensor that the scheme does not decode contradict it."""


@cache
def create_grid(
    role: TensorRole,
    encoding: Encoding = "plain",
    *,
    block: Block = (1, 1),
    packing: tuple[int, int] = (1, 1),
    axes: tuple[int, int] = (0, 1),
) -> SchemeTensor:
    """Return the layout of one value per `block`. Each pair is for the rows and the columns."""
    rows, columns = (
        FeatureAxis(axis=axis, group_size=size, packing=count) if size else None
        for axis, size, count in zip(axes, block, packing, strict=True)
    )
    return SchemeTensor(role=role, encoding=encoding, rows=rows, columns=columns)


def get_group_block(group_size: GroupSize) -> Block:
    return (1, group_size if group_size > 0 else None)


def describe_block(block: Block) -> str:
    match block:
        case (None, None):
            return "per tensor"
        case (1, None):
            return "per channel"
        case (1, group_size):
            return f"in groups of {group_size}"
    return f"in blocks of {block[0]} x {block[1]}"
