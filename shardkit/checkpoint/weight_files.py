"""Finding a source's weight files and listing their tensors, under the source's own keys."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PurePosixPath

from shardkit.checkpoint.file_patterns import match_files
from shardkit.checkpoint.foreign import VLLM_OPTIONS_FILE
from shardkit.checkpoint.source import check_not_lfs_pointer, check_source_format
from shardkit.errors import ShardkitError, format_names, wrap_errors
from shardkit.limits import read_bounded
from shardkit.storage.base import Storage, list_directory
from shardkit.tensors.lazy_tensor import LazyTensor, StorageChunk, get_contiguous_strides
from shardkit.tensors.safetensors_header import read_header

# In transformers' order of preference.
_WEIGHT_FILE_TEMPLATES = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)
_HEADER_THREAD_COUNT = 8
# Attributes under which DDP, DeepSpeed, torch.compile, FSDP and Lightning Fabric wrap a model.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "_fsdp_wrapped_module.", "_forward_module.")


class NoWeightsError(ShardkitError):
    """The source has a config but no weight files in any format."""


def list_tensors(
    storage: Storage, variant: str | None = None, weights_file: str | None = None
) -> dict[str, LazyTensor]:
    """Return the checkpoint's tensors by source key.

    `weights_file` is the config's `transformers_weights`. The format is selected from the file
    listing alone, so weights in other formats are never downloaded.
    """
    candidates = [name.format(f".{variant}" if variant else "") for name in _WEIGHT_FILE_TEMPLATES]
    if weights_file:
        candidates = [_resolve_paths(storage, [weights_file])[weights_file]]
    selected = next((name for name in candidates if name in storage.sizes), None)
    if selected is None:
        raise _create_no_weights_error(storage, candidates)
    if selected.endswith(".json"):
        return _remove_wrapper_prefix(_list_indexed_tensors(storage, selected))
    return _remove_wrapper_prefix(_list_file_tensors(storage, selected))


def _list_indexed_tensors(storage: Storage, index_file: str) -> dict[str, LazyTensor]:
    """Return the tensors in the files that `index_file` lists.

    As in transformers, the index selects the files and their headers list the tensors. The index's
    keys only select among duplicates of a tensor.
    """
    check_not_lfs_pointer(storage, index_file)
    error_types = OSError, ValueError, KeyError, TypeError, RecursionError
    with wrap_errors(f"Cannot read {index_file}", *error_types):
        weight_map = dict(json.loads(read_bounded(storage.fetch_file(index_file)))["weight_map"])
        names = _resolve_paths(storage, set(weight_map.values()))
    file_names = sorted(set(names.values()))
    # Names are looked up in the listing, so an index cannot refer to a file outside `storage`.
    if missing := set(file_names) - set(storage.sizes):
        raise ShardkitError(
            f"{index_file} lists {format_names(missing)}, which {storage.id} does not contain."
        )
    with ThreadPoolExecutor(_HEADER_THREAD_COUNT) as pool:
        tensors_by_file = dict(
            zip(file_names, pool.map(partial(_list_file_tensors, storage), file_names), strict=True)
        )
    tensors = {
        key: tensor
        for file_tensors in tensors_by_file.values()
        for key, tensor in file_tensors.items()
    }
    for key, path in weight_map.items():
        if tensor := tensors_by_file[names[path]].get(key):
            tensors[key] = tensor
    return tensors


def _resolve_paths(storage: Storage, paths: Iterable[str]) -> dict[str, str]:
    """Scan the directories of `paths`, and return the normalized name of each path."""
    normalized = {path: PurePosixPath(path) for path in paths}
    for directory in {path.parent for path in normalized.values()} - {PurePosixPath()}:
        list_directory(storage, directory)
    return {path: str(name) for path, name in normalized.items()}


def _remove_wrapper_prefix(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    for prefix in _WRAPPER_PREFIXES:
        if tensors and all(key.startswith(prefix) for key in tensors):
            unwrapped = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
            return _remove_wrapper_prefix(unwrapped)
    return tensors


def _list_file_tensors(storage: Storage, file_name: str) -> dict[str, LazyTensor]:
    check_not_lfs_pointer(storage, file_name)
    if not file_name.endswith(".safetensors"):
        from shardkit.checkpoint.torch_pickle import list_pickled_tensors

        return list_pickled_tensors(storage, file_name)
    tensors = {}
    for key, info in read_header(
        file_name, storage.sizes[file_name], partial(storage.read, file_name)
    ).items():
        shape = info.shape
        chunk = StorageChunk(
            storage, file_name, info.offset, get_contiguous_strides(shape), (0,) * len(shape), shape
        )
        tensors[key] = LazyTensor(info.dtype, shape, (chunk,))
    return tensors


def _create_no_weights_error(storage: Storage, candidates: list[str]) -> ShardkitError:
    message = f"{storage.id} has none of {', '.join(candidates)}."
    if VLLM_OPTIONS_FILE in storage.sizes:
        return ShardkitError(
            f"{storage.id} is an export for vLLM. Pass the model that it was exported from."
        )
    check_source_format(storage)
    if weight_files := match_files(storage.sizes, ("*.safetensors", "*.bin")):
        return ShardkitError(
            f"{message} It has {format_names(weight_files)}; for a variant, use --variant."
        )
    return NoWeightsError(message)
