"""bitsandbytes' int8. Its 4-bit formats flatten a matrix, so their blocks span rows."""

from collections.abc import Iterator, Mapping

from shardkit.checkpoint.quantized_formats.base import QuantizedFormat, create_grid
from shardkit.errors import QuantizedWeightsError
from shardkit.plan.quantization import QuantizationScheme
from shardkit.tensors.quantized_matrix import QuantizedMatrix


class BitsAndBytesFormat(QuantizedFormat):
    codes_suffixes = ("weight",)
    other_suffixes = ("SCB",)
    metadata_suffixes = ("weight_format",)

    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"

    def iter_schemes(
        self, module_path: str, dtypes: Mapping[str, str]
    ) -> Iterator[QuantizationScheme]:
        if self.load_in_4bit:
            raise QuantizedWeightsError(
                f"load_in_4bit with bnb_4bit_quant_type={self.bnb_4bit_quant_type!r} is not "
                "supported, only load_in_8bit."
            )
        yield QuantizationScheme(
            name="bitsandbytes int8",
            tensors={"weight": create_grid("codes"), "SCB": create_grid("scale", block=(1, None))},
            scale_divisor=127,
        )

    def check_metadata(self, key: str, matrix: QuantizedMatrix) -> None:
        # Early releases saved a weight that had run in the tiled layout of the GPU.
        if "weight_format" in matrix.tensors and any(matrix.read_values("weight_format")):
            raise QuantizedWeightsError(f"{key} has a weight_format other than 0 (row-major).")
