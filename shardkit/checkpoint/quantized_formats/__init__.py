"""The quantized formats that shardkit reads. Each module turns a checkpoint's settings into
`QuantizationScheme`s, which are all that the writer and the loader know about a format."""

from collections.abc import Mapping

from shardkit.checkpoint.quantized_formats.awq import AwqFormat
from shardkit.checkpoint.quantized_formats.base import QuantizedFormat
from shardkit.checkpoint.quantized_formats.bitsandbytes import BitsAndBytesFormat
from shardkit.checkpoint.quantized_formats.compressed_tensors import CompressedTensorsFormat
from shardkit.checkpoint.quantized_formats.fp8 import Fp8Format
from shardkit.checkpoint.quantized_formats.gptq import GptqFormat
from shardkit.checkpoint.quantized_formats.mxfp4 import Mxfp4Format

FORMATS: Mapping[str, type[QuantizedFormat]] = {
    "awq": AwqFormat,
    "bitsandbytes": BitsAndBytesFormat,
    "compressed-tensors": CompressedTensorsFormat,
    "fp8": Fp8Format,
    "gptq": GptqFormat,
    "mxfp4": Mxfp4Format,
}
"""By the `quant_method` of `quantization_config`."""
