"""Diagnosis of shards that Git changed: LFS pointer files and converted line endings."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.limits import MAX_JSON_BYTES
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum
from shardkit.shards.manifest import FileRecord, is_part

_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
# Maps a file's current line ending to its bytes, the original bytes and a restoring sed script.
_CONVERSIONS = {
    "CRLF": (b"\r\n", b"\n", r"s/\r\n/\n/g"),
    "LF": (b"\n", b"\r\n", r"s/\n/\r\n/g"),
}


def check_not_lfs_pointer(root: Path, name: str) -> None:
    with (root / name).open("rb") as file:
        prefix = file.read(len(_LFS_POINTER_PREFIX))
    if prefix == _LFS_POINTER_PREFIX:
        raise ShardkitError(
            f"{name} is a Git LFS pointer, not the file itself. "
            f"Run: cd {shlex.quote(str(root))} && git lfs install && git lfs pull"
        )


def check_line_endings(root: Path, name: str, records: Mapping[str, FileRecord]) -> None:
    """Raise if restoring the line endings of `name` would make it match its record."""
    for ending, (current, original, script) in _CONVERSIONS.items():
        converted_files = [
            file_name
            for file_name, record in records.items()
            if not is_part(file_name) and _is_converted(root / file_name, record, current, original)
        ]
        if name in converted_files:
            paths = [str(root.absolute() / file_name) for file_name in converted_files]
            raise ShardkitError(
                f"{name} had its line endings converted to {ending}, as Git does. Add `* -text` to "
                ".gitattributes to prevent that. To restore every such file, run: "
                + shlex.join(["sed", "-i", "-z", script, *paths])
            )


def _is_converted(path: Path, record: FileRecord, current: bytes, original: bytes) -> bool:
    if not path.is_file() or (size := path.stat().st_size) == record.size or size > MAX_JSON_BYTES:
        return False
    restored = memoryview(path.read_bytes().replace(current, original))
    offsets = range(0, len(restored), BLOCK_BYTES)
    blocks = (restored[offset : offset + BLOCK_BYTES] for offset in offsets)
    return tuple(map(compute_checksum, blocks)) == record.checksums
