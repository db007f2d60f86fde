"""compressed-tensors: FP8, int8, packed 4-bit and 8-bit integers, and NVFP4."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from shardkit.checkpoint.quantized_formats.base import (
    Block,
    GroupSize,
    QuantizedFormat,
    Settings,
    create_grid,
    describe_block,
    get_group_block,
)
from shardkit.errors import QuantizedWeightsError
from shardkit.plan.quantization import Encoding, QuantizationScheme, SchemeTensor

_Format = Literal[
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
]


class _WeightSettings(Settings):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["weight", "static", False] | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "channel" or self.group_size:
            return get_group_block(self.group_size or -1)
        return (None, None)


class _ConfigGroup(Settings):
    targets: tuple[str, ...] = ()
    weights: _WeightSettings | None = None
    format: _Format | None = None

    def get_priority(self, module_path: str) -> int:
        """As in compressed-tensors, a module's name precedes a pattern, and a pattern a class."""
        if module_path in self.targets:
            return 0
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        if any(re.match(pattern, module_path) for pattern in patterns):
            return 1
        # A target can also name a module as the model does, unlike the checkpoint.
        return 2 if "Linear" in self.targets else 3


class _SparsitySettings(Settings):
    format: Literal["dense"] = "dense"


class CompressedTensorsFormat(QuantizedFormat):
    codes_suffixes = ("weight_packed", "weight")
    other_suffixes = ("weight_scale", "weight_zero_point", "weight_global_scale")
    metadata_suffixes = (
        "weight_shape",
        "input_scale",
        "input_zero_point",
        "input_global_scale",
        "output_scale",
        "output_zero_point",
    )
    has_output_rows = False

    format: _Format = "dense"
    config_groups: dict[str, _ConfigGroup]
    sparsity_config: _SparsitySettings | None = None
    moe_sparsity_config: dict[str, Any] | None = None

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        if self.moe_sparsity_config:
            raise QuantizedWeightsError("moe_sparsity_config is not supported.")
        groups = self.config_groups.values()
        for group in sorted(groups, key=lambda group: group.get_priority(module_path)):
            if group.weights:
                yield _create_scheme(group.weights, dtypes)


def _create_scheme(weights: _WeightSettings, dtypes: Mapping[str, str]) -> QuantizationScheme:
    block = weights.block
    encoding: Encoding = "uint4" if weights.num_bits == 4 else "uint8"
    packing = 32 // weights.num_bits
    name = f"{'FP' if weights.type == 'float' else 'int'}{weights.num_bits}"
    zero_offset = 0
    if name == "FP4":
        name = "NVFP4"
        tensors = {
            "weight_packed": create_grid("codes", "e2m1", packing=(1, 2)),
            "weight_global_scale": SchemeTensor(role="global_scale"),
        }
    elif weights.type == "int" and "weight_packed" in dtypes:
        tensors = {"weight_packed": create_grid("codes", encoding, packing=(1, packing))}
        zero_offset = 2 ** (weights.num_bits - 1)  # Packing makes signed values unsigned.
    else:
        tensors = {"weight": create_grid("codes")}
    tensors["weight_scale"] = create_grid("scale", block=block)

    if weights.symmetric:
        if "weight_zero_point" in dtypes:  # Early releases saved zeros.
            tensors["weight_zero_point"] = SchemeTensor(role="metadata")
    elif zero_offset and dtypes.get("weight_zero_point") == "int32":
        tensors["weight_zero_point"] = create_grid(
            "zero_point", encoding, block=block, packing=(packing, 1)
        )
        zero_offset = 0  # The packed zero points include it.
    else:
        tensors["weight_zero_point"] = create_grid("zero_point", block=block)
    return QuantizationScheme(
        name=f"compressed-tensors {name} {describe_block(block)}",
        tensors=tensors,
        zero_offset=zero_offset,
    )
