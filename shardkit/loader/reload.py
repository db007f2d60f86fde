"""Replacing a loaded model's weights in place with those of another fine-tune."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardkit import limits
from shardkit.conversion.source import ModelSource
from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError, format_names
from shardkit.loader.checkpoint_check import check_ranks_agree
from shardkit.loader.load_plan import LoadPlan, create_load_plan
from shardkit.loader.memory_check import exceeds_page_cache
from shardkit.loader.startup import open_storage_on_all_ranks
from shardkit.loader.transfer.cpu import read_to_host
from shardkit.loader.transfer.cuda import transfer_to_gpu
from shardkit.loader.weight_source import RankWeights, fetch_model_source, open_rank_weights
from shardkit.model.config import read_config, read_generation_config
from shardkit.model.config_changes import GENERATION_FIELDS, iter_config_changes
from shardkit.model.meta import MetaModel
from shardkit.storage.registry import Location
from shardkit.utils.garbage_collection import disable_gc
from shardkit.utils.temporary_directory import remove_if_temporary


class Reloader:
    """Create it after `bind_tensors` and before the wrappers, which may replace parameters."""

    def __init__(
        self, model: MetaModel, plan: LoadPlan, source: ModelSource, communicator: Communicator
    ) -> None:
        self._model = model
        self._plan = plan
        self._communicator = communicator
        self._trust_remote_code = source.trust_remote_code
        self._config_fields = limits.read_config_fields(source.directory / "config.json")
        self._generation_fields = _read_generation_fields(source)
        self._tensors = model.module.state_dict(keep_vars=True)
        self._installed_tensors: dict[str, torch.Tensor] = {}
        self._rejection_hooks = ExitStack()
        self._reloaded_directory: Path | None = None

    def record_installed_tensors(self) -> None:
        """Call after the wrappers. Any later replacement of a tensor is the user's."""
        self._installed_tensors = self._model.module.state_dict(keep_vars=True)

    @disable_gc()
    def __call__(self, location: Location, *, revision: str | None, verify: bool) -> LoadPlan:
        """Call on every rank. Returns the new plan."""
        communicator = self._communicator
        rank, tp = communicator.rank, communicator.size
        with (
            communicator.call_lock.exclude_other_calls(),
            communicator.enter_call(),
            ExitStack() as open_files,
        ):
            storage = open_storage_on_all_ranks(location, revision, communicator)
            with communicator.propagate_errors():
                self._check_model_unmodified()
                source = fetch_model_source(
                    storage,
                    rank=rank,
                    tp=tp,
                    verify=verify,
                    trust_remote_code=self._trust_remote_code,
                )
                if source.reader:
                    open_files.enter_context(source.reader)
                apply_settings = self._prepare_settings(source)
                weights = open_rank_weights(
                    source, rank=rank, tp=tp, target_dtype=self._plan.dtype, verify=verify
                )
                plan = create_load_plan(self._model, weights.manifest)
                _check_same_layout(self._plan, plan)
            check_ranks_agree(communicator, weights.identity, plan.dtype)
            if communicator.device.type == "cuda":
                self._overwrite_on_gpu(plan, weights, verify)
            else:
                self._remap_on_host(plan, weights, verify)
            apply_settings()
        if self._reloaded_directory:  # Each reload from a bucket downloads a tokenizer.
            remove_if_temporary(self._reloaded_directory)
        self._reloaded_directory = source.directory
        self._plan = plan
        return plan

    def _check_model_unmodified(self) -> None:
        current = self._model.module.state_dict(keep_vars=True)
        expected = self._installed_tensors
        modified = {
            name for name in current | expected if current.get(name) is not expected.get(name)
        }
        specs = self._plan.get_tensor_specs(self._communicator.rank)
        for name, stored_name in self._plan.stored_names.items():
            tensor = self._tensors[name]
            spec = specs[stored_name]
            actual = tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous()
            if actual != (getattr(torch, spec.dtype), spec.shape, self._communicator.device, True):
                modified.add(name)
        if modified:
            raise ShardkitError(
                f"Cannot reload: {format_names(modified)} was replaced, moved or cast after the "
                "load. Load the new model instead."
            )

    def _prepare_settings(self, source: ModelSource) -> Callable[[], None]:
        """Check the config of `source`, and return a function that applies its other settings."""
        module = self._model.module
        fields = limits.read_config_fields(source.directory / "config.json")
        changes = {}
        if fields != self._config_fields:
            definition = source.fetch_definition()
            config = read_config(definition.directory, definition.trust_remote_code).to_dict()
            changes = dict(iter_config_changes(module.config.to_dict(), config))
        is_decoder = module.can_generate() and not module.config.is_encoder_decoder
        allowed_names = GENERATION_FIELDS if is_decoder else ("use_cache",)
        if rejected := [".".join(path) for path in changes if path[-1] not in allowed_names]:
            raise ShardkitError(
                f"Cannot reload: config.json differs from the loaded model's in "
                f"{format_names(rejected)}. Load the new model instead."
            )
        generation_fields = _read_generation_fields(source)
        generation_config = None
        # Unchanged settings leave the user's edits of `generation_config` in place.
        has_new_settings = generation_fields != self._generation_fields
        if module.can_generate() and (has_new_settings or (changes and not generation_fields)):
            generation_config = read_generation_config(source.directory)

        def apply_settings() -> None:
            module.name_or_path = module.config.name_or_path = str(source.directory)
            for (*parents, name), value in changes.items():
                setattr(reduce(getattr, parents, module.config), name, value)
            self._config_fields = fields
            if generation_config is not None:
                module.generation_config = generation_config
            self._generation_fields = generation_fields

        return apply_settings

    def _remap_on_host(self, plan: LoadPlan, weights: RankWeights, verify: bool) -> None:
        """No weight changes until every rank has verified its new ones."""
        specs = plan.get_tensor_specs(self._communicator.rank)
        with self._communicator.propagate_errors() as raise_if_cancelled:
            tensors = read_to_host(weights.parts, specs, verify, raise_if_cancelled)
        for name, stored_name in plan.stored_names.items():
            self._tensors[name].data = tensors[stored_name]

    def _overwrite_on_gpu(self, plan: LoadPlan, weights: RankWeights, verify: bool) -> None:
        """The weights keep their addresses, so fused layers and CUDA graphs stay valid."""
        communicator = self._communicator
        targets = {stored: self._tensors[name].data for name, stored in plan.stored_names.items()}
        bypass_page_cache = exceeds_page_cache(communicator, weights.parts)
        with self._reject_calls(), communicator.propagate_errors() as raise_if_cancelled:
            transfer_to_gpu(
                weights.parts,
                targets,
                communicator.device,
                verify,
                raise_if_cancelled,
                bypass_page_cache=bypass_page_cache,
            )

    @contextmanager
    def _reject_calls(self) -> Iterator[None]:
        """Reject calls to the model during the block and, if it fails, until a later one ends."""
        module = self._model.module
        for submodule in module.modules():
            if hasattr(submodule, "base_model_prefix") or isinstance(submodule, nn.Embedding):
                self._rejection_hooks.enter_context(submodule.register_forward_pre_hook(_reject))
        try:
            yield
        except BaseException:
            # Compiled code and the user's own CUDA graphs run no hooks.
            for tensor in self._tensors.values():
                if tensor.is_floating_point() and tensor.itemsize > 1:
                    tensor.data.fill_(torch.nan)
            raise
        self._rejection_hooks.close()


def _reject(*_: object) -> None:
    raise ShardkitError(
        "The model has no valid weights, because reload() is running or has failed. "
        "Call reload() again with valid shards."
    )


def _read_generation_fields(source: ModelSource) -> dict[str, Any]:
    """Return the settings in generation_config.json, or none if those of config.json apply."""
    name = "generation_config.json"
    if name not in source.storage.sizes:
        return {}
    content = limits.read_bounded(source.storage.fetch_file(name), limits.MAX_CONFIG_BYTES)
    try:
        fields = dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):
        return {}
    fields.pop("transformers_version", None)
    return fields


def _check_same_layout(old: LoadPlan, new: LoadPlan) -> None:
    def list_tables(plan: LoadPlan) -> list[Mapping[str, object]]:
        first_names: dict[str, str] = {}
        stored_names = sorted(plan.stored_names.items())
        ties = {name: first_names.setdefault(stored, name) for name, stored in stored_names}
        records = plan.manifest.tensors
        layouts = {
            name: (plan.tensor_dtypes[name], records[stored].shape) for name, stored in stored_names
        }
        return [ties, layouts, plan.splits, plan.head_assignments, plan.quantized]

    differing_names = {
        name
        for old_table, new_table in zip(list_tables(old), list_tables(new), strict=True)
        for name in {*old_table, *new_table}
        if old_table.get(name) != new_table.get(name)
    }
    if differing_names:
        raise ShardkitError(
            f"Cannot reload: {format_names(differing_names)} is tied, quantized or partitioned "
            "differently than in the loaded model. Load the new model instead."
        )
