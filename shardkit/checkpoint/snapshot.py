"""Checking that a snapshot in the Hub cache has every file that a conversion copies."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from shardkit.checkpoint.auxiliary import list_auxiliary_files
from shardkit.checkpoint.subfolder import SubfolderStorage
from shardkit.errors import ShardkitError, format_names
from shardkit.storage.base import Storage
from shardkit.storage.local import CachedSnapshot, LocalStorage

# The card contains the license's name. With an adapter, the weights alone are not the model.
# modules.json names further files.
_INSPECTED_FILES = ("README.md", "adapter_config.json", "modules.json")


def check_snapshot_complete(snapshot: CachedSnapshot, subfolder: str | None) -> None:
    """Raise if `snapshot` lacks an auxiliary file that its repository has.

    `from_pretrained` does not cache the tokenizer or license, and only the repository's listing
    shows which files are absent. Missing weights are reported later, by `plan_conversion`.
    """
    from shardkit.storage.hub.repository import read_cached_listing

    sizes = read_cached_listing(snapshot.uri, snapshot.root.name)
    if sizes is None:
        problem = "has no file listing, so it may lack the tokenizer or license"
    elif missing := _find_missing_files(snapshot.root, sizes, PurePosixPath(subfolder or "")):
        problem = f"lacks {format_names(missing)}"
    else:
        return
    raise ShardkitError(
        f"The Hub is unreachable or offline mode is on, and the cache of {snapshot.uri} {problem}. "
        f"Run the command again online, or complete the cache with `hf download {snapshot.uri}`. "
        f"To use only the cached files, pass {snapshot.root} as the source."
    )


def _find_missing_files(
    snapshot_root: Path, sizes: dict[str, int], subfolder: PurePosixPath
) -> list[str]:
    root_storage = LocalStorage(snapshot_root)
    root_storage.sizes = sizes
    storage: Storage = root_storage
    if subfolder.parts:
        subfolder_storage = LocalStorage(snapshot_root / subfolder)
        prefix = f"{subfolder}/"
        subfolder_storage.sizes = {
            name.removeprefix(prefix): size
            for name, size in sizes.items()
            if name.startswith(prefix)
        }
        storage = SubfolderStorage(root_storage, subfolder_storage)

    def find_missing(names: Iterable[str]) -> list[str]:
        return [name for name in names if not storage.fetch_file(name).is_file()]

    inspected_files = storage.sizes.keys() & _INSPECTED_FILES
    return find_missing(inspected_files) or find_missing(
        list_auxiliary_files(storage, with_code=True)
    )
