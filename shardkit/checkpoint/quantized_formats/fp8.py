"""FP8 with one scale per block or per tensor, and the FP4 experts of DeepSeek-V4."""

from collections.abc import Iterator, Mapping

from pydantic import PositiveInt

from shardkit.checkpoint.quantized_formats.base import (
    Block,
    QuantizedFormat,
    create_grid,
    describe_block,
)
from shardkit.plan.quantization import Encoding, QuantizationScheme

_FP4_BLOCK = (1, 32)


class Fp8Format(QuantizedFormat):
    codes_suffixes = ("weight",)
    # The names of one scale in DeepSeek-V3, DeepSeek-V4, Mistral Large 4 and AutoFP8. Each of them
    # multiplies the codes, despite "inv".
    other_suffixes = ("weight_scale_inv", "scale", "qscale_weight", "weight_scale")
    metadata_suffixes = ("activation_scale", "qscale_act", "input_scale", "output_scale")
    has_output_rows = False

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        suffix = next(filter(dtypes.__contains__, self.other_suffixes), self.other_suffixes[0])
        is_exponent = dtypes.get(suffix) in ("uint8", "float8_e8m0fnu")
        encoding: Encoding = "e8m0" if is_exponent else "plain"
        blocks: list[Block]
        if dtypes["weight"] == "int8":
            name = "FP4"
            codes = create_grid("codes", "e2m1", packing=(1, 2))
            blocks = [_FP4_BLOCK]
        else:
            name = "FP8"
            codes = create_grid("codes")
            blocks = [self.weight_block_size or (None, None), (None, None)]
        for block in blocks:
            yield QuantizationScheme(
                name=f"{name} {describe_block(block)}",
                tensors={"weight": codes, suffix: create_grid("scale", encoding, block=block)},
            )
