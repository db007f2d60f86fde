"""`verify`: check the integrity of shards, and optionally compare them with their source."""

import os
from dataclasses import dataclass

from shardkit.errors import ShardkitError
from shardkit.shards.manifest import Manifest
from shardkit.shards.reader.integrity import list_present_ranks, verify_files
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.utils.thread_pool import ProgressCallback


@dataclass(frozen=True)
class Verification:
    tp: int
    ranks: list[int]
    """The ranks that are present, all of which are valid."""


def verify(
    shards: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    progress: ProgressCallback | None = None,
) -> Verification:
    """Check sizes, headers and checksums, and raise an error that lists every mismatch.

    `against` is a source, as for `convert`. If it is given, the tensor values are compared too.
    `adapter` is the adapter that was merged into it. Hub ids default to the recorded commits.
    """
    if adapter is not None and against is None:
        raise ShardkitError("adapter requires against. Pass the base model with --against.")
    with resolve_shards(shards).fetch() as reader:
        manifest = reader.manifest
        ranks = list_present_ranks(reader)
        if not ranks:
            raise ShardkitError(
                f"{reader.location} has none of its {manifest.tp} rank directories."
            )
        if against is None:
            errors = verify_files(reader, progress)
        else:
            # These import torch and transformers, which a checksum verification does not need.
            from shardkit.conversion.compare import apply_conversion_options, compare_with_source
            from shardkit.conversion.planner import plan_conversion
            from shardkit.conversion.quantizing.index import get_scale_dtype
            from shardkit.conversion.source import open_model_source

            source = open_model_source(
                against,
                revision=revision or _find_recorded_commit(manifest, against),
                subfolder=subfolder,
                variant=variant,
                trust_remote_code=trust_remote_code,
                adapter=adapter,
                adapter_revision=_find_recorded_commit(manifest, adapter),
            )
            source = apply_conversion_options(source, reader)
            # Codes depend on the dtype of their scales; other tensors are cast when compared.
            target_dtype = get_scale_dtype(manifest) if source.quantize else None
            plan = plan_conversion(source, manifest.tp, target_dtype=target_dtype)
            errors = compare_with_source(reader, plan, progress)
            if errors and manifest.adapter and not (source.adapter or source.reader):
                errors.append(
                    f"The shards include the adapter {manifest.adapter.id}. If {against} is its "
                    "base model, pass the adapter with --adapter."
                )
    if errors:
        raise ShardkitError("\n  ".join([f"{reader.location} failed verification:", *errors]))
    return Verification(manifest.tp, ranks)


def _find_recorded_commit(
    manifest: Manifest, location: str | os.PathLike[str] | None
) -> str | None:
    """Return the commit from which the Hub repository `location` was converted, if it was."""
    for record in (manifest.source, manifest.adapter):
        if record and location == record.id and not os.path.isdir(record.id):
            return record.commit
    return None
