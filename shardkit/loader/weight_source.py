"""Where a rank's weights come from: its stored parts, or a checkpoint sharded while it is read."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from shardkit.checkpoint.source import open_checkpoint
from shardkit.conversion.planner import ConversionPlan, plan_conversion
from shardkit.conversion.source import ModelSource
from shardkit.loader.checkpoint_check import WeightIdentity, identify_weights
from shardkit.model.meta import MetaModel
from shardkit.shards.manifest import Manifest
from shardkit.shards.reader.remote_files import BucketPart
from shardkit.shards.reader.resolver import find_shards
from shardkit.shards.reader.shard_reader import BlockReader
from shardkit.shards.reader.virtual_file import create_virtual_part
from shardkit.shards.shard_layout import plan_rank_files
from shardkit.storage.base import Storage
from shardkit.storage.bucket.storage import BucketStorage


@dataclass(frozen=True)
class RankWeights:
    manifest: Manifest
    identity: WeightIdentity
    parts: Sequence[BlockReader]
    source_model: MetaModel | None = None
    """The source's own meta model, if one was built to shard the source on load."""

    @property
    def is_resharded(self) -> bool:
        """Whether `parts` are computed from other files on demand."""
        return self.source_model is not None

    @property
    def has_local_files(self) -> bool:
        """Whether `parts` are, or will be, files on this machine, and so can be mapped."""
        return not (self.is_resharded or any(isinstance(part, BucketPart) for part in self.parts))


def fetch_model_source(
    storage: Storage, *, rank: int, tp: int | None, verify: bool, trust_remote_code: bool
) -> ModelSource:
    """Open the shards or the checkpoint in `storage`, for a load on `tp` ranks."""
    shards = find_shards(storage, lambda tp_sizes: tp if tp and tp in tp_sizes else min(tp_sizes))
    if shards is None:
        return ModelSource(open_checkpoint(storage), trust_remote_code=trust_remote_code)
    stored_tp = shards.reader.manifest.tp
    # A rank's own parts are downloaded during their transfer.
    reader = shards.fetch([] if stored_tp == tp else range(stored_tp))
    if verify:
        reader.check_files(reader.manifest.auxiliary_files)
    return ModelSource.from_shards(reader, trust_remote_code=trust_remote_code)


def open_rank_weights(
    source: ModelSource, *, rank: int, tp: int, target_dtype: str | None, verify: bool
) -> RankWeights:
    if (reader := source.reader) and reader.manifest.tp == tp:
        return RankWeights(reader.manifest, WeightIdentity(reader.digest), reader.open_rank(rank))
    # Never a user's model, whose disagreement with the source would then go unnoticed.
    model = source.fetch_definition().build(target_dtype or source.dtype)
    plan = fetch_full_weights(source, model, tp=tp, target_dtype=target_dtype, verify=verify)
    parts = list(map(create_virtual_part, plan_rank_files(plan.manifest, plan.tensors, rank)))
    return RankWeights(plan.manifest, identify_weights(plan), parts, model)


def fetch_full_weights(
    source: ModelSource, model: MetaModel, *, tp: int | None, target_dtype: str | None, verify: bool
) -> ConversionPlan:
    """Plan the conversion of `source` for `model`, and download its files or, from a bucket,
    only the auxiliary ones."""
    plan = plan_conversion(
        source, tp, target_dtype=target_dtype, model=model, verify=verify, keep_unused=False
    )
    is_streamed = isinstance(source.storage, BucketStorage)
    source.storage.download_files(source.auxiliary_files if is_streamed else plan.input_files)
    source.storage.write_cache_ref()
    return plan


def format_convert_hint(
    source: ModelSource, uri: str, manifest: Manifest, target_dtype: str | None
) -> str:
    command = ["shardkit", "convert", uri, "OUT", "--tp", str(manifest.tp)]
    if target_dtype:
        command += ["--dtype", target_dtype]
    if manifest.remote_code:
        command.append("--trust-remote-code")
    action = "Sharding an unconverted checkpoint"
    if source.reader:
        action = f"Resharding from TP {source.reader.manifest.tp}"
    return f"{action} on load. To start faster next time: {shlex.join(command)}"
