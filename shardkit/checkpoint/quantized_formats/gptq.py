"""GPTQ, which packs 4-bit or 8-bit codes along the inputs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from shardkit.checkpoint.quantized_formats.base import (
    CaseInsensitive,
    GroupSize,
    QuantizedFormat,
    create_grid,
    describe_block,
    get_group_block,
)
from shardkit.errors import QuantizedWeightsError
from shardkit.plan.quantization import Encoding, FeatureAxis, QuantizationScheme, SchemeTensor
from shardkit.tensors.quantized_matrix import QuantizedMatrix


class GptqFormat(QuantizedFormat):
    codes_suffixes = ("qweight",)
    other_suffixes = ("scales", "qzeros", "g_idx")

    bits: Literal[4, 8] = 4
    group_size: GroupSize = 128
    desc_act: bool | None = None
    checkpoint_format: CaseInsensitive[Literal["gptq", "gptq_v2"]] = "gptq"
    format: CaseInsensitive[Literal["gptq", "gptq_v2"]] = "gptq"
    """The name that newer releases give to `checkpoint_format`."""
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, dict[str, Any]] | None = None
    """GPTQModel's settings for the modules that match each pattern."""

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        yield self._apply_overrides(module_path)._create_scheme(has_group_index="g_idx" in dtypes)

    def check_metadata(self, key: str, matrix: QuantizedMatrix) -> None:
        if "g_idx" in matrix.tensors and not matrix.scheme.find_suffix("group_index"):
            group_indices = matrix.read_values("g_idx")
            if group_indices != sorted(group_indices):
                raise QuantizedWeightsError(
                    f"the g_idx of {key} is reordered, which needs desc_act=true, but config.json "
                    "has desc_act=false."
                )

    def _apply_overrides(self, module_path: str) -> Self:
        for pattern, overrides in (self.dynamic or {}).items():
            # A pattern that starts with "-:" names modules that are not quantized.
            if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module_path):
                return self.model_validate(self.model_dump() | overrides)
        return self

    def _create_scheme(self, *, has_group_index: bool) -> QuantizationScheme:
        encoding: Encoding = "uint4" if self.bits == 4 else "uint8"
        packing = 32 // self.bits
        block = get_group_block(self.group_size)
        tensors = {
            "qweight": create_grid("codes", encoding, packing=(1, packing), axes=(1, 0)),
            "scales": create_grid("scale", block=block, axes=(1, 0)),
            "qzeros": create_grid(
                "zero_point", encoding, block=block, packing=(packing, 1), axes=(1, 0)
            ),
        }
        if has_group_index or self.desc_act:
            is_reordered = self.desc_act is not False and self.group_size > 0
            tensors["g_idx"] = SchemeTensor(
                role="group_index" if is_reordered else "metadata", columns=FeatureAxis(axis=0)
            )
        return QuantizationScheme(
            name=f"GPTQ int{self.bits} {describe_block(block)}",
            tensors=tensors,
            # Version 1 stores each zero point minus 1.
            zero_offset=0 if "gptq_v2" in (self.checkpoint_format, self.format) else 1,
        )
