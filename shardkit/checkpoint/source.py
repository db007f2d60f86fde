"""Checking that a storage contains a transformers checkpoint."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from shardkit.checkpoint.file_patterns import match_files
from shardkit.checkpoint.foreign import check_not_foreign_format
from shardkit.checkpoint.subfolder import SubfolderStorage
from shardkit.errors import ShardkitError, format_names
from shardkit.storage.base import Storage, list_directory
from shardkit.storage.local import LocalStorage
from shardkit.storage.registry import GGUF_ADVICE

ADAPTER_CONFIG_FILE = "adapter_config.json"
_LFS_POINTER_PREFIX = b"version https://git-lfs"
_MAX_LFS_POINTER_BYTES = 1024


def open_subfolder(storage: Storage, subfolder: str | None) -> Storage:
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise ShardkitError(f"The subfolder {subfolder} is not inside {storage.uri}.")
    if not path.parts:
        return storage
    return SubfolderStorage(storage, storage.open_subdirectory(str(path)))


def open_checkpoint(
    storage: Storage, subfolder: str | None = None, *, merges_adapter: bool = False
) -> Storage:
    """Return the files of the transformers checkpoint in `storage`, or raise if it has none.

    `merges_adapter` states that the caller applies the adapter that `storage` may also contain.
    """
    storage = open_subfolder(storage, subfolder)
    # transformers would apply the adapter, so omitting it would change the model's output.
    if ADAPTER_CONFIG_FILE in storage.sizes and not merges_adapter:
        raise ShardkitError(
            f"{storage.uri} contains a PEFT adapter ({ADAPTER_CONFIG_FILE}). Merge it into its "
            "base model with `shardkit convert`, and use the resulting shards."
        )
    weight_files = match_files(storage.sizes, ("*.safetensors", "*.bin"))
    if not weight_files and (gguf_files := match_files(storage.sizes, ("*.gguf",))):
        raise ShardkitError(
            f"{storage.uri} contains only {format_names(gguf_files)}. {GGUF_ADVICE}"
        )
    if "config.json" not in storage.sizes:
        check_source_format(storage)
        raise ShardkitError(
            f"{storage.uri} has no config.json, so it is not a transformers checkpoint."
        )
    check_not_lfs_pointer(storage, "config.json")
    return storage


def check_source_format(storage: Storage) -> None:
    """Raise if a source that cannot be loaded is in another recognized format."""
    names = [name for name in storage.sizes if "/" not in name]
    for directory in sorted(storage.directories):
        with suppress(ShardkitError):  # An unreadable directory, such as lost+found.
            names += list_directory(storage, PurePosixPath(directory))
    check_not_foreign_format(names, _get_root(storage))


def _get_root(storage: Storage) -> Path:
    if isinstance(storage, SubfolderStorage):
        return _get_root(storage.base)
    return storage.root if isinstance(storage, LocalStorage) else Path(storage.id)


def check_not_lfs_pointer(storage: Storage, name: str) -> None:
    # The Hub serves the content that a pointer refers to.
    if storage.is_remote or storage.sizes[name] > _MAX_LFS_POINTER_BYTES:
        return
    if storage.read(name, 0, len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
        raise ShardkitError(
            f"{name} is a Git LFS pointer, not the file's content. "
            "Run `git lfs install && git lfs pull` in the clone."
        )
