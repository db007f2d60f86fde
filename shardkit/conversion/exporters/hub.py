"""Uploading shards to a Hub repository, which has one directory per TP size and a model card."""

from pathlib import Path

from rich.filesize import decimal

from shardkit.conversion.exporters.other_sizes import check_same_model
from shardkit.errors import ShardkitError
from shardkit.limits import read_bounded
from shardkit.shards.manifest import (
    MANIFEST_FILE,
    Manifest,
    parse_manifest,
)
from shardkit.shards.reader.resolver import get_tp_directory, parse_tp_sizes
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.summary import summarize_manifest
from shardkit.storage.hub.model_card import describe_adapter, render_card, validate_card
from shardkit.storage.hub.repository import HubRepository
from shardkit.storage.hub.upload import create_commit
from shardkit.utils.logger import logger

_MODEL_CARD = "README.md"
_GENERATIVE_SUFFIXES = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def upload_shards(
    reader: ShardReader,
    manifest_bytes: bytes,
    repository: HubRepository,
    *,
    update_card: bool,
    base_model: str | None,
    drop_other_sizes: bool,
) -> str:
    """Commit shards that are complete and verified, and return the commit hash."""
    manifest = parse_manifest(manifest_bytes)[0]
    if MANIFEST_FILE in repository.sizes or "config.json" in repository.sizes:
        raise ShardkitError(
            f"{repository.id} already has a model in its root directory. Use another repository."
        )
    published = _read_published_manifests(repository, manifest.tp)
    kept = (
        {}
        if drop_other_sizes
        else {tp: other for tp, other in published.items() if tp != manifest.tp}
    )
    check_same_model(reader, kept, repository.id, "Use another repository, or --drop-other-sizes.")

    directory = get_tp_directory(manifest.tp)
    additions: dict[str, Path | bytes] = {
        f"{directory}/{name}": reader.root / name for name in manifest.files
    }
    additions[f"{directory}/{MANIFEST_FILE}"] = manifest_bytes
    if update_card or _MODEL_CARD not in repository.sizes:
        card = _render_model_card(repository.id, [manifest, *kept.values()], base_model)
        validate_card(repository.id, card)
        additions[_MODEL_CARD] = card
    else:
        logger.info("Keeping the existing model card. Use --update-card to replace it.")

    replaced_files = {
        f"{get_tp_directory(tp)}/{name}"
        for tp in published.keys() - kept.keys()
        for name in [*published[tp].files, MANIFEST_FILE]
    }
    deletions = replaced_files - additions.keys()
    return create_commit(repository, additions, deletions, f"Publish shards for TP {manifest.tp}")


def _read_published_manifests(repository: HubRepository, target_tp: int) -> dict[int, Manifest]:
    """Return the repository's manifests by TP size."""
    manifests = {}
    for tp in parse_tp_sizes(repository.directories):
        subdirectory = repository.open_subdirectory(get_tp_directory(tp))
        location = f"{repository.id}/{get_tp_directory(tp)}"
        if MANIFEST_FILE in subdirectory.sizes:
            manifest_bytes = read_bounded(subdirectory.fetch_file(MANIFEST_FILE))
            try:
                manifests[tp] = parse_manifest(manifest_bytes)[0]
            except ShardkitError as error:
                raise ShardkitError(
                    f"Cannot read {location}; delete it on the Hub. ({error})"
                ) from error
        elif tp == target_tp:
            raise ShardkitError(
                f"{location} contains files that are not shards. Move or delete them."
            )
    return manifests


def _render_model_card(repo_id: str, manifests: list[Manifest], base_model: str | None) -> bytes:
    first = manifests[0]
    adapter = first.adapter
    summary = summarize_manifest(first)
    return render_card(
        repo_id,
        source=first.source.id,
        commit=first.source.commit,
        base_model=base_model or (first.source.id if first.source.commit else None),
        licence=first.source.licence,
        dtype=first.dtype,
        sizes={
            manifest.tp: [decimal(rank.bytes) for rank in summarize_manifest(manifest).ranks]
            for manifest in manifests
        },
        generates=first.architecture.endswith(_GENERATIVE_SUFFIXES),
        remote_code=first.remote_code,
        quantization=summary.quantization,
        quantized_with=summary.quantized_with,
        adapter_description=(
            describe_adapter(adapter.id, adapter.commit, adapter.licence) if adapter else None
        ),
    )
