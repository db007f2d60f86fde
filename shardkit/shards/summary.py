"""A manifest's sizes and head counts, as `inspect` and `convert` report them."""

from dataclasses import dataclass
from math import prod

from shardkit import dtypes
from shardkit.shards.manifest import Manifest


@dataclass(frozen=True)
class RankSummary:
    rank: int
    bytes: int
    """The size of the weights that the rank loads, including the replicated tensors."""
    query_heads: int
    kv_heads: int


@dataclass(frozen=True)
class Summary:
    source: str
    commit: str | None
    architecture: str
    format_version: int
    tp: int
    dtype: str
    model_bytes: int
    """The size of the unsharded model's weights."""
    shared_bytes: int
    """The size of the replicated tensors, which every rank loads."""
    ranks: tuple[RankSummary, ...]
    adapter: str | None = None
    """The PEFT adapter that is merged into the weights."""
    adapter_commit: str | None = None
    quantization: str | None = None
    """A description of the schemes of the quantized weights."""
    quantized_with: str | None = None
    """The `quantize` option of `convert`, if the source was not quantized."""


def summarize_manifest(manifest: Manifest) -> Summary:
    tensors = manifest.tensors.values()
    assignments = manifest.heads.values()
    scheme_names = {part.scheme.name for each in manifest.quantized.values() for part in each.parts}
    return Summary(
        source=manifest.source.id,
        commit=manifest.source.commit,
        adapter=manifest.adapter.id if manifest.adapter else None,
        adapter_commit=manifest.adapter.commit if manifest.adapter else None,
        quantization=", ".join(sorted(scheme_names)) or None,
        quantized_with=manifest.quantized_with,
        architecture=manifest.architecture,
        format_version=manifest.format_version,
        tp=manifest.tp,
        dtype=manifest.dtype,
        model_bytes=sum(prod(tensor.shape) * dtypes.SIZES[tensor.dtype] for tensor in tensors),
        shared_bytes=sum(
            tensor.get_local_byte_count(0) for tensor in tensors if tensor.split is None
        ),
        ranks=tuple(
            RankSummary(
                rank=rank,
                bytes=sum(tensor.get_local_byte_count(rank) for tensor in tensors),
                query_heads=max((heads.ranks[rank].count for heads in assignments), default=0),
                kv_heads=max((len(heads.ranks[rank].kv) for heads in assignments), default=0),
            )
            for rank in range(manifest.tp)
        ),
    )
