"""`export`: write a checkpoint or shards in another engine's per-rank format."""

import os
from pathlib import Path

from shardkit import dtypes
from shardkit.conversion.exporters.vllm.writer import export_to_vllm
from shardkit.conversion.source import open_model_source
from shardkit.errors import ShardkitError
from shardkit.shards.writer.overwrite import check_before_locking
from shardkit.storage.bucket.url import is_bucket_url
from shardkit.utils.paths import parse_local_path
from shardkit.utils.thread_pool import ProgressCallback


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    tp: int,
    *,
    engine: str = "vllm",
    dtype: object = None,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write vLLM's `sharded_state` files for `tp` ranks to the new or empty directory `out`.

    An interrupted export resumes. `source` and the other arguments are those of `convert`.
    """
    if engine != "vllm":
        raise ShardkitError(f"engine={engine!r} is not supported. Use --engine vllm.")
    target_dtype = dtypes.parse_target_dtype(dtype)
    if is_bucket_url(out):
        raise ShardkitError(
            "A bucket is not supported as the output of export. Export to a directory, or convert "
            "to the bucket and pass --load-format shardkit to vLLM."
        )
    output_directory = parse_local_path(out)
    check_before_locking(output_directory)
    model_source = open_model_source(
        source, revision=revision, subfolder=subfolder, variant=variant
    )
    export_to_vllm(model_source, output_directory, tp, target_dtype=target_dtype, progress=progress)
    return output_directory
