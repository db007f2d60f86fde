"""The directory from which vLLM reads everything about a model except its tensor data."""

from pathlib import Path
from uuid import uuid4

from shardkit.conversion.exporters.huggingface import build_merged_config
from shardkit.errors import wrap_errors
from shardkit.shards.reader.lazy_tensors import get_source_tensors
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.writer.directory import CONFIG_FILE
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.tensors.slice_reader import TensorSlice

_HEADER_FILE = "model.safetensors"


def write_model_directory(reader: ShardReader, cache_directory: Path) -> Path:
    """Write the verified auxiliary files and a safetensors header, and return their directory.

    vLLM reads a checkpoint's headers to find its dtype, whether a tied `lm_head` is stored, and
    which modules GPTQ or AWQ quantized. The path is the same on each start, because it is part of
    the key of vLLM's compilation cache.
    """
    manifest = reader.manifest
    reader.check_files(manifest.auxiliary_files)
    directory = cache_directory / reader.digest
    slices = [
        TensorSlice(key, tensor, tensor.dtype) for key, tensor in get_source_tensors(reader).items()
    ]
    generated_files = {
        CONFIG_FILE: build_merged_config(reader),
        _HEADER_FILE: SafetensorsLayout(_HEADER_FILE, slices).header,
    }
    with wrap_errors(f"Cannot write {directory}; set VLLM_CACHE_ROOT to change it", OSError):
        for name in set(manifest.auxiliary_files) - generated_files.keys():
            _replace_file(directory / name, (reader.root / name).read_bytes())
        for name, content in generated_files.items():
            _replace_file(directory / name, content)
    return directory


def _replace_file(path: Path, content: bytes) -> None:
    """Write `path` atomically, because another server may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
