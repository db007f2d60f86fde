"""`merge`: convert shards back to a Hugging Face checkpoint."""

import os
from pathlib import Path

from shardkit.conversion.exporters.huggingface import export_to_huggingface
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.shards.writer.overwrite import check_before_locking
from shardkit.storage.registry import parse_location
from shardkit.utils.thread_pool import ProgressCallback


def merge(
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    progress: ProgressCallback | None = None,
) -> Path | str:
    """Write the unsharded tensors, under their source keys, to `out`, and return its location.

    `out` is a new or empty directory or bucket prefix.
    """
    output = parse_location(out)
    check_before_locking(output)
    with resolve_shards(shards).fetch() as reader:
        export_to_huggingface(reader, output, progress=progress)
    return output if isinstance(output, Path) else str(output)
