"""Writing shards as an unsharded Hugging Face checkpoint."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardkit.checkpoint.quantization import (
    get_quantization_config,
    quantizes_only_kv_cache,
    remove_quantization_config,
)
from shardkit.conversion.quantizing.stacked_experts import dequantize_stacked_experts
from shardkit.limits import read_config_fields
from shardkit.shards.reader.lazy_tensors import get_source_tensors
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.writer.directory import (
    CONFIG_FILE,
    build_export_config,
    write_directory,
)
from shardkit.storage.bucket.url import BucketUrl
from shardkit.tensors.safetensors_layout import MAX_FILE_BYTES, SafetensorsLayout, pack_slices
from shardkit.tensors.slice_reader import TensorSlice
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.thread_pool import ProgressCallback


def export_to_huggingface(
    reader: ShardReader, output: Path | BucketUrl, *, progress: ProgressCallback | None
) -> None:
    manifest = reader.manifest
    reader.check_files(manifest.auxiliary_files)
    parts = _plan_weight_files(dequantize_stacked_experts(manifest, get_source_tensors(reader)))
    auxiliary_files: dict[str, Path | bytes] = {
        name: reader.root / name for name in manifest.auxiliary_files
    }
    auxiliary_files[CONFIG_FILE] = build_merged_config(reader)
    if len(parts) > 1:
        auxiliary_files["model.safetensors.index.json"] = _render_index(parts)
    write_directory(output, f"merge {reader.digest}", parts, auxiliary_files, progress)


def build_merged_config(reader: ShardReader) -> bytes:
    """Return the config.json of the checkpoint that the shards merge into."""
    path = reader.root / CONFIG_FILE
    settings = {}
    fields = read_config_fields(path)
    # Any other quantization_config is stale, and is removed.
    if reader.manifest.quantized or quantizes_only_kv_cache(get_quantization_config(fields)):
        unquantized = remove_quantization_config(fields)
        settings = {key: value for key, value in fields.items() if value != unquantized.get(key)}
    return build_export_config(path, reader.manifest.dtype, settings)


def _plan_weight_files(tensors: Mapping[str, TensorSource]) -> list[SafetensorsLayout]:
    slices = [
        TensorSlice(key, tensor, tensor.dtype, order=index)
        for index, (key, tensor) in enumerate(tensors.items())
    ]
    groups = pack_slices(slices, MAX_FILE_BYTES)
    names = ["model.safetensors"]
    if (count := len(groups)) > 1:
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    return [SafetensorsLayout(name, group) for name, group in zip(names, groups, strict=True)]


def _render_index(parts: Sequence[SafetensorsLayout]) -> bytes:
    total_size = sum(tensor_slice.nbytes for part in parts for tensor_slice in part.slices)
    weight_map = {tensor_slice.name: part.stem for part in parts for tensor_slice in part.slices}
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode()
