"""Quantizes a checkpoint with llmcompressor, and reads back what either program wrote."""

import json
import os
from pathlib import Path

from benchmarks.trial import Output, Trial

_SAMPLE_ROW_COUNT = 8
_SAMPLE_COLUMN_COUNT = 128


def time_model_free_ptq(source: Path, out: Path, settings: dict[str, object]) -> Trial:
    """`settings` is a compressed-tensors config. The files are synced, as shardkit's are."""
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor import model_free_ptq

    config = QuantizationConfig.model_validate(settings | {"quantization_status": "initialized"})
    yield None
    model_free_ptq(source, out, config=config, ignore=config.ignore, device="cpu")
    os.sync()
    yield "call"
    return None


def read_quantization_config(directory: Path) -> dict[str, object]:
    return json.loads((directory / "config.json").read_text())["quantization_config"]


def sample_dequantized_weights(directory: Path) -> Output:
    """Return the first rows and columns of each quantized weight, which rank 0 has at any TP size.

    The compressed-tensors package decodes them.
    """
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file

    config = QuantizationConfig.model_validate(read_quantization_config(directory))
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    tensors = {}
    for pattern in ("*.safetensors", "shared/*.safetensors", "rank-00000/*.safetensors"):
        for path in directory.glob(pattern):
            tensors |= load_file(path)
    samples = []
    for module in sorted(key.rpartition(".")[0] for key in tensors if key.endswith("_scale")):
        stored = {
            name: tensors[key][:_SAMPLE_ROW_COUNT]
            for name in ("weight", "weight_packed", "weight_scale")
            if (key := f"{module}.{name}") in tensors
        }
        if (packed := stored.get("weight_packed")) is not None:
            column_count = packed.shape[1] * 32 // scheme.weights.num_bits
            stored["weight_shape"] = torch.tensor([_SAMPLE_ROW_COUNT, column_count])
        weight = compressor.decompress(stored, scheme)["weight"]
        samples += weight[:, :_SAMPLE_COLUMN_COUNT].flatten().float().tolist()
    return samples
