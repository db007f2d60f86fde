"""Planning a conversion from a source's config and headers, before any weight is read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from shardkit import dtypes, limits
from shardkit.checkpoint.quantization import remove_quantization_config
from shardkit.checkpoint.tensor_index import TensorIndex
from shardkit.conversion.adapters.config_fields import get_untying_changes, update_config_fields
from shardkit.conversion.adapters.merging import AdapterMerger, is_trained_on_text_model
from shardkit.conversion.indexing import index_source, merge_into_text_index
from shardkit.conversion.quantizing.index import quantize_index
from shardkit.conversion.source import ModelSource
from shardkit.conversion.text_only import rename_text_modules, select_text_tensors
from shardkit.errors import NotResumableError, ShardkitError, format_names
from shardkit.model.config import TRANSFORMERS_VERSION
from shardkit.model.family_lookup import find_family
from shardkit.model.key_mapping import (
    find_stale_buffers,
    log_unused_keys,
)
from shardkit.model.meta import MetaModel
from shardkit.model.text_only import TextModel, extract_text_model
from shardkit.plan.planner import create_plan
from shardkit.plan.quantization import get_tensor_splits
from shardkit.plan.sharding_spec import ShardingPlan
from shardkit.shards.checksums import compute_checksum
from shardkit.shards.manifest import Manifest, SourceRecord, TensorRecord
from shardkit.storage.base import FileDigest, Storage
from shardkit.storage.hub.model_card import parse_license
from shardkit.tensors.constant import NO_FILE
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.garbage_collection import disable_gc
from shardkit.utils.logger import logger

_UNSHARDED_PLAN = ShardingPlan(tp=1, splits={}, heads={})


@dataclass(frozen=True)
class ConversionPlan:
    source: ModelSource
    model: MetaModel
    manifest: Manifest
    """The manifest of the result, with no `files` yet."""
    tensors: dict[str, TensorSource]
    """Each of the manifest's tensors in the source, the unused ones included."""
    config_json: bytes | None = None
    """The content of the result's config.json, if it is not a copy of the source's."""

    @property
    def weight_files(self) -> list[str]:
        inputs = (each for tensor in self.tensors.values() for each in tensor.inputs)
        names = {chunk.file for tensor in inputs for chunk in tensor.chunks}
        if self.source.adapter:
            names.update(self.source.adapter.input_files)
        return sorted(names - {NO_FILE})

    @property
    def input_files(self) -> list[str]:
        return self.source.auxiliary_files + self.weight_files

    @cached_property
    def manifest_bytes(self) -> bytes:
        return self.manifest.to_bytes()

    def get_input_digests(self) -> dict[str, FileDigest]:
        return self.source.storage.get_digests(self.input_files)

    def compute_job_id(self) -> str:
        """Return a value that changes whenever the plan or an input file does."""
        versions = self.source.storage.get_file_versions(self.input_files)
        return compute_checksum(self.manifest_bytes + repr(sorted(versions.items())).encode())

    def check_inputs_unchanged(self) -> None:
        if changed_files := self.source.storage.list_changed_files(self.input_files):
            raise NotResumableError(
                f"{format_names(changed_files)} changed while it was being read. Run it again."
            )


@disable_gc()
def plan_conversion(
    source: ModelSource,
    tp: int | None,
    *,
    target_dtype: str | None = None,
    model: MetaModel | None = None,
    dry_run: bool = False,
    verify: bool = True,
    keep_unused: bool = True,
) -> ConversionPlan:
    """Match the source's tensors to `model`, by default the source's own, and shard them.

    If `tp` is None, the tensors stay unsharded and the model needs no family.
    """
    if isinstance(tp, int) and tp > limits.MAX_RANKS:
        raise ShardkitError(f"The TP size is {tp:,}; the limit is {limits.MAX_RANKS:,}.")
    source_model = model or source.build_model(target_dtype)
    text_model = extract_text_model(source_model) if source.text_only else None
    source_merger = None
    text_merger = None
    if adapter := source.adapter:
        if text_model and is_trained_on_text_model(adapter, text_model.model, source_model):
            text_merger = AdapterMerger(adapter, text_model.model)
        else:
            source_merger = AdapterMerger(adapter, source_model)
            source_model = source_merger.model
            text_model = text_model and extract_text_model(source_model)
    model = text_model.model if text_model else source_model
    if text_merger:
        model = text_merger.model
    if source.text_only and not text_model:
        logger.info(f"--text-only has no effect on {type(model.module).__name__}.")
        source = replace(source, text_only=False)
    sharding_plan = _UNSHARDED_PLAN
    if tp is not None:
        sharding_plan = create_plan(model.spec, find_family(model.spec), tp)

    index = index_source(
        source, source_model, source_merger, dry_run=dry_run, verify=verify, keep_unused=keep_unused
    )
    if text_model:
        index = select_text_tensors(index, text_model)
    if text_merger:
        index = merge_into_text_index(index, text_merger)
    dtype = target_dtype or (source.dtype if source.reader else index.dtype)
    quantized_with = None
    quantization_config = None
    if source.quantize:
        index, quantization_config = quantize_index(index, model, source.quantize, dtype)
        quantized_with = source.quantize.name
    elif index.quantized:
        quantized_with = source.reader.manifest.quantized_with if source.reader else None
        quantization_config = (
            rename_text_modules(source.quantization_config) if text_model else None
        )
    if index.quantized and tp is not None:
        sharding_plan = create_plan(
            model.spec.align_to(index.quantized), find_family(model.spec), tp
        )
    stale_keys = find_stale_buffers(model.module, index.unused)
    unused = {key: tensor for key, tensor in index.unused.items() if key not in stale_keys}
    if not source.reader:
        log_unused_keys(model.module, unused, keep_unused)
    if not keep_unused:
        unused = {}

    source_record, adapter_record = _create_source_records(source)
    cast_dtypes = model.tensor_dtypes if target_dtype else {}
    manifest = Manifest(
        tp=sharding_plan.tp,
        source=source_record,
        adapter=adapter_record,
        model_type=model.spec.model_type,
        architecture=type(model.module).__name__,
        remote_code=model.spec.remote_code,
        transformers_version=TRANSFORMERS_VERSION,
        dtype=dtype,
        heads=sharding_plan.heads,
        tensors=_create_tensor_records(index, sharding_plan, cast_dtypes),
        quantized={
            name: weight.replace_split(sharding_plan.splits.get(name))
            for name, weight in index.quantized.items()
        },
        quantized_with=quantized_with,
        ties=index.ties,
        unused={
            key: TensorRecord(source_keys=(key,), shape=tensor.shape, dtype=tensor.dtype)
            for key, tensor in unused.items()
        },
        files={},
    )
    merger = source_merger or text_merger
    config_json = _correct_config(source, model, index, merger, text_model, quantization_config)
    return ConversionPlan(source, model, manifest, index.tensors | unused, config_json)


def _correct_config(
    source: ModelSource,
    model: MetaModel,
    index: TensorIndex,
    merger: AdapterMerger | None,
    text_model: TextModel | None,
    quantization_config: Mapping[str, Any] | None,
) -> bytes | None:
    """Return the config.json that describes the result, also to programs that read a merged or
    exported checkpoint. Return None if the source's does."""
    config_json = text_model.config_json if text_model else None
    if not (source.architecture or merger or source.dequantize or quantization_config):
        return config_json
    if config_json:
        fields = json.loads(config_json)
    else:
        fields = limits.read_config_fields(source.directory / "config.json")
    corrected = dict(fields)
    if source.architecture:
        corrected["architectures"] = [type(model.module).__name__]
    if source.dequantize or quantization_config:
        corrected = remove_quantization_config(corrected)
    if quantization_config:
        corrected["quantization_config"] = quantization_config
    if merger:
        corrected = update_config_fields(corrected, merger.config_changes)
        corrected = update_config_fields(corrected, get_untying_changes(model, index))
    return config_json if corrected == fields else json.dumps(corrected, indent=2).encode() + b"\n"


def _create_tensor_records(
    index: TensorIndex, sharding_plan: ShardingPlan, cast_dtypes: Mapping[str, str]
) -> dict[str, TensorRecord]:
    splits = get_tensor_splits(sharding_plan.splits, index.quantized)
    records = {}
    for name, tensor in index.tensors.items():
        is_cast = name in cast_dtypes and tensor.dtype in dtypes.FLOATS
        records[name] = TensorRecord(
            source_keys=index.mappings[name].keys,
            placements=index.mappings[name].placements,
            shape=tensor.shape,
            dtype=cast_dtypes[name] if is_cast else tensor.dtype,
            split=splits.get(name),
        )
    return records


def _create_source_records(source: ModelSource) -> tuple[SourceRecord, SourceRecord | None]:
    """Return the records of the checkpoint and of the merged adapter."""
    if source.reader:
        return source.reader.manifest.source, source.reader.manifest.adapter
    adapter_record = _create_source_record(source.adapter.storage) if source.adapter else None
    return _create_source_record(source.storage), adapter_record


def _create_source_record(storage: Storage) -> SourceRecord:
    license_fields = {}
    if 0 < storage.sizes.get("README.md", 0) <= limits.MAX_CONFIG_BYTES:
        license_fields = parse_license(limits.read_bounded(storage.fetch_file("README.md")))
    return SourceRecord(id=storage.id, commit=storage.commit, licence=license_fields)
