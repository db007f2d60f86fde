"""MXFP4 as gpt-oss stores its experts: 16 bytes and one exponent for each 32 inputs."""

from collections.abc import Iterator, Mapping

from shardkit.checkpoint.quantized_formats.base import QuantizedFormat, create_grid
from shardkit.plan.quantization import QuantizationScheme


class Mxfp4Format(QuantizedFormat):
    codes_suffixes = ("blocks",)
    other_suffixes = ("scales",)

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        yield QuantizationScheme(
            name="MXFP4",
            tensors={
                "blocks": create_grid("codes", "e2m1", packing=(1, 32)),
                "scales": create_grid("scale", "e8m0", block=(1, 32)),
            },
        )
