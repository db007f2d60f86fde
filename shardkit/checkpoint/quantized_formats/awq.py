"""AWQ in the GEMM layout, which packs 4-bit codes along the outputs."""

from collections.abc import Iterator, Mapping
from typing import Literal

from shardkit.checkpoint.quantized_formats.base import (
    CaseInsensitive,
    GroupSize,
    QuantizedFormat,
    create_grid,
    describe_block,
    get_group_block,
)
from shardkit.plan.quantization import QuantizationScheme


class AwqFormat(QuantizedFormat):
    codes_suffixes = ("qweight",)
    other_suffixes = ("scales", "qzeros")

    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Literal[True] = True
    version: CaseInsensitive[Literal["gemm"]] = "gemm"
    format: CaseInsensitive[Literal["gemm"]] = "gemm"
    """The name that newer releases give to `version`."""

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        block = get_group_block(self.group_size)
        yield QuantizationScheme(
            name=f"AWQ int4 {describe_block(block)}",
            tensors={
                "qweight": create_grid("codes", "interleaved_uint4", packing=(8, 1), axes=(1, 0)),
                "scales": create_grid("scale", block=block, axes=(1, 0)),
                "qzeros": create_grid(
                    "zero_point", "interleaved_uint4", block=block, packing=(8, 1), axes=(1, 0)
                ),
            },
        )
