"""The formats that `--quantize` writes. All are symmetric and rounded to nearest."""

from dataclasses import dataclass
from typing import Literal

from shardkit.errors import ShardkitError


@dataclass(frozen=True)
class QuantizationPreset:
    name: Literal["int8", "fp8", "int4"]
    bit_count: int
    max_code: float
    """The value to which the largest magnitude of a group is scaled."""
    group_size: int | None = None
    """The number of consecutive columns that share a scale. None is a full row."""
    is_float: bool = False

    @property
    def codes_dtype(self) -> str:
        return "float8_e4m3fn" if self.is_float else "int32"

    @property
    def pack_factor(self) -> int:
        """The number of codes in one element of `codes_dtype`."""
        return 1 if self.is_float else 32 // self.bit_count

    @property
    def column_alignment(self) -> int:
        """The number that must divide the column count of a weight."""
        return self.group_size or self.pack_factor


PRESETS: dict[str, QuantizationPreset] = {
    preset.name: preset
    for preset in (
        QuantizationPreset("int8", bit_count=8, max_code=127),
        QuantizationPreset("fp8", bit_count=8, max_code=448, is_float=True),
        # 7.5 uses all of the codes -8 to 7, and no value is off by more than half a step.
        QuantizationPreset("int4", bit_count=4, max_code=7.5, group_size=32),
    )
}


def get_preset(name: str) -> QuantizationPreset:
    if name not in PRESETS:
        raise ShardkitError(f"quantize={name!r} is invalid. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name]
