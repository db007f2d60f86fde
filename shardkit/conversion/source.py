"""The model that a command reads: a checkpoint, or shards in place of their checkpoint."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardkit import limits
from shardkit.checkpoint.adapter import Adapter, open_adapter
from shardkit.checkpoint.auxiliary import PROCESSOR_FILES, list_auxiliary_files
from shardkit.checkpoint.file_patterns import match_files
from shardkit.checkpoint.quantization import get_quantization_config, wrap_quantization_errors
from shardkit.checkpoint.snapshot import check_snapshot_complete
from shardkit.checkpoint.source import ADAPTER_CONFIG_FILE, open_checkpoint, open_subfolder
from shardkit.checkpoint.tensor_index import find_dominant_dtype
from shardkit.checkpoint.weight_files import list_tensors
from shardkit.errors import ShardkitError
from shardkit.model.meta import MetaModel, ModelDefinition
from shardkit.plan.quantization_presets import QuantizationPreset, get_preset
from shardkit.shards.manifest import MANIFEST_FILE
from shardkit.shards.reader.resolver import find_shards, open_shard_directory
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.storage.base import Storage
from shardkit.storage.local import CachedSnapshot
from shardkit.storage.registry import Location, is_hub_id, open_storage
from shardkit.tensors.lazy_tensor import LazyTensor


@dataclass(frozen=True)
class ModelSource:
    storage: Storage
    reader: ShardReader | None = None
    """Set if the source is shards, in which case `storage` is their directory."""
    variant: str | None = None
    trust_remote_code: bool = False
    architecture: str | None = None
    """The name of the model's class, if it overrides the one in config.json."""
    text_only: bool = False
    """Whether only the language model of a multimodal model is converted."""
    adapter: Adapter | None = None
    """The adapter to merge. `storage` includes its files."""
    dequantize: bool = False
    """Whether quantized weights are read as plain values."""
    quantize: QuantizationPreset | None = None
    """The format to which plain weights are rounded."""

    @classmethod
    def from_shards(cls, reader: ShardReader, *, trust_remote_code: bool) -> "ModelSource":
        return cls(reader.storage, reader, trust_remote_code=trust_remote_code)

    @cached_property
    def directory(self) -> Path:
        """The local directory that holds config.json."""
        return self.storage.fetch_file("config.json").parent

    @cached_property
    def auxiliary_files(self) -> list[str]:
        if self.reader:
            names = self.reader.manifest.auxiliary_files
        else:
            names = list_auxiliary_files(self.storage, with_code=self.trust_remote_code)
        omitted = match_files(names, PROCESSOR_FILES) if self.text_only else []
        return [name for name in names if name not in omitted]

    def fetch_definition(self) -> ModelDefinition:
        """Download the config and any trusted code, and return what builds the model from them."""
        if self.reader:
            definition = ModelDefinition.from_manifest(
                self.reader.manifest, self.directory, self.trust_remote_code
            )
            return replace(definition, architecture=self.architecture or definition.architecture)
        auxiliary_files = self.auxiliary_files
        if self.trust_remote_code:
            for name in auxiliary_files:
                self.storage.fetch_file(name)
        return ModelDefinition(self.directory, self.architecture, self.trust_remote_code)

    def build_model(self, dtype: str | None) -> MetaModel:
        """Build the meta model. Raise if it is not of the class that `architecture` names."""
        model = self.fetch_definition().build(dtype)
        class_name = type(model.module).__name__
        if self.architecture and not class_name.endswith(self.architecture):
            raise ShardkitError(
                f"architecture={self.architecture!r} is not a class for the model type "
                f"{model.spec.model_type!r}; the closest is {class_name}. For the causal LM of a "
                "multimodal model, pass --text-only instead."
            )
        return model

    @cached_property
    def _config_fields(self) -> Mapping[str, Any]:
        return limits.read_config_fields(self.directory / "config.json")

    @property
    def quantization_config(self) -> Mapping[str, Any]:
        return get_quantization_config(self._config_fields)

    @cached_property
    def stored_tensors(self) -> dict[str, LazyTensor]:
        """A checkpoint's tensors, by its own keys."""
        weights_file = str(self._config_fields.get("transformers_weights") or "")
        with wrap_quantization_errors(self.quantization_config):
            return list_tensors(self.storage, self.variant, weights_file)

    @property
    def dtype(self) -> str:
        """The floating-point dtype of most of the stored bytes."""
        if self.reader:
            return self.reader.manifest.dtype
        return find_dominant_dtype(self.stored_tensors.values())


def open_model_source(
    location: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    trust_remote_code: bool = False,
    architecture: str | None = None,
    text_only: bool = False,
    adapter: Location | None = None,
    adapter_revision: str | None = None,
    dequantize: bool = False,
    quantize: str | None = None,
) -> ModelSource:
    """Open a source that is to be copied, so a Hub cache must provably hold all of its files.

    If `location` is an adapter, `revision` and `subfolder` refer to it and not to its base model.
    """
    preset = None if quantize is None else get_preset(quantize)
    storage, reader = _open_files(location, revision, subfolder)
    peft_adapter = None
    if adapter is not None:
        peft_adapter = open_adapter(_open_files(adapter, adapter_revision, None)[0])
    elif ADAPTER_CONFIG_FILE in storage.sizes:
        peft_adapter = open_adapter(storage)
        storage, reader = _open_base_files(peft_adapter)
    is_own_adapter = peft_adapter is not None and peft_adapter.is_in(storage)
    storage = open_checkpoint(storage, merges_adapter=is_own_adapter)
    if reader:
        reader.check_files(reader.manifest.auxiliary_files)
        if variant:
            raise ShardkitError(
                f"{storage.id} contains shards, which have no variants. Omit variant={variant!r}."
            )
    if peft_adapter:
        if reader:
            raise ShardkitError(
                f"{storage.id} contains shards, but an adapter is merged into a checkpoint. Pass "
                "the checkpoint that they were converted from, or the output of `shardkit merge`."
            )
        storage = peft_adapter.overlay_files(storage)
        architecture = architecture or peft_adapter.config.architecture
    return ModelSource(
        storage,
        reader,
        variant,
        trust_remote_code,
        architecture,
        text_only,
        peft_adapter,
        dequantize,
        preset,
    )


def _open_files(
    location: Location, revision: str | None, subfolder: str | None
) -> tuple[Storage, ShardReader | None]:
    """Return the files at `location`, and their reader if they are shards."""
    storage = open_storage(location, revision)
    if subfolder is None and (shards := find_shards(storage, min)):
        reader = shards.fetch()
        return reader.storage, reader
    if isinstance(storage, CachedSnapshot):
        check_snapshot_complete(storage, subfolder)
    storage = open_subfolder(storage, subfolder)
    if MANIFEST_FILE not in storage.sizes:
        return storage, None
    if storage.is_remote:
        raise ShardkitError(f"{storage.id} has shards in subfolder={subfolder!r}. Omit subfolder.")
    return storage, open_shard_directory(storage.fetch_file(MANIFEST_FILE).parent)


def _open_base_files(adapter: Adapter) -> tuple[Storage, ShardReader | None]:
    """Open the base model that `adapter` names, or raise if that choice is ambiguous."""
    uri = adapter.storage.uri
    if match_files(adapter.storage.sizes, ("model*.safetensors", "pytorch_model*.bin")):
        raise ShardkitError(
            f"{uri} contains both model weights and a PEFT adapter, which those weights may "
            f"already include. To merge the adapter into them, also pass --adapter {uri}; to "
            f"ignore it, remove {ADAPTER_CONFIG_FILE}."
        )
    location = adapter.config.base_model_name_or_path
    context = (
        f"{uri} is a PEFT adapter whose {ADAPTER_CONFIG_FILE} has "
        f"base_model_name_or_path={location!r}"
    )
    advice = f"Name its base model with `shardkit convert BASE OUT --adapter {shlex.quote(uri)}`."
    if not location:
        raise ShardkitError(f"{context}. {advice}")
    try:
        return _open_files(location, adapter.config.revision if is_hub_id(location) else None, None)
    except ShardkitError as error:
        raise ShardkitError(f"{context}: {error} {advice}") from error
