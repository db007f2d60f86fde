"""Mapping checkpoint keys to model tensors with transformers' own renamings and converters."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardkit.checkpoint.tensor_index import TensorMapping
from shardkit.errors import ShardkitError, format_names, wrap_errors
from shardkit.model.symbolic import SymbolicTensor
from shardkit.tensors.lazy_tensor import LazyTensor, Shape
from shardkit.tensors.placement import Placement
from shardkit.utils.logger import logger

# Constants that older releases of transformers saved, and that models now compute.
STALE_BUFFER_PATTERN = re.compile(
    r"(^|\.)(masked_bias|rotary_emb\.inv_freq|position_ids|(attn|attention)\.bias)$"
)


def _iter_key_targets(
    model: PreTrainedModel, keys: Iterable[str], names: Collection[str]
) -> Iterator[tuple[str, str, str | None, WeightConverter | None]]:
    """Yield `(key, tensor_name, pattern, converter)` for each key that the model loads. The last
    two are None if the key needs no conversion."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_by_pattern = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }
    known_names = dict.fromkeys(names, True)
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, known_names
        )
        if name in known_names:
            yield key, name, pattern, converter_by_pattern.get(pattern)
        elif key in known_names:
            yield key, key, None, None


def match_keys(
    model: PreTrainedModel, keys: Iterable[str], names: Collection[str]
) -> dict[str, str]:
    """Return the model's tensor name for each of `keys` that maps to one of `names`."""
    return {key: name for key, name, _, _ in _iter_key_targets(model, keys, names)}


def create_tensor_mappings(
    model: PreTrainedModel, stored_tensors: Mapping[str, LazyTensor], names: Collection[str]
) -> list[TensorMapping]:
    """Return how each tensor in `names` is assembled from `stored_tensors`, reading no data."""
    mappings = []
    pending: dict[str, tuple[Any, dict[str, list[str]]]] = {}
    for key, name, pattern, converter in _iter_key_targets(model, stored_tensors, names):
        if pattern is None:
            mappings.append(TensorMapping(name, stored_tensors[key].shape, (key,)))
        else:
            pending.setdefault(name, (converter, {}))[1].setdefault(pattern, []).append(key)
    for name, (converter, keys_by_pattern) in pending.items():
        converter = deepcopy(converter)
        for pattern, keys in keys_by_pattern.items():
            _check_consecutive_indices(keys)
            for key in keys:
                shape = stored_tensors[key].shape
                converter.add_tensor(
                    name,
                    key,
                    pattern,
                    SymbolicTensor(shape, (Placement.create_identity(key, shape),)),
                )
        operation_names = " and ".join(
            type(operation).__name__ for operation in converter.operations
        )
        context = (
            f"Cannot build {name} from the checkpoint with {operation_names}. If transformers "
            "loads it, convert the result of save_pretrained(save_original_format=False). Cause"
        )
        with wrap_errors(context, Exception):
            for target, tensor in converter.convert(name, model=model, config=model.config).items():
                tensor = tensor[0] if isinstance(tensor, list) else tensor
                source_keys = tuple(dict.fromkeys(placement.key for placement in tensor.placements))
                if target in names:
                    mappings.append(
                        TensorMapping(target, tensor.shape, source_keys, tensor.placements)
                    )
    return mappings


def check_no_zero3_placeholders(
    model: PreTrainedModel, stored_tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Shape]
) -> None:
    """Raise if the checkpoint has empty placeholders, which is how ZeRO-3 saves parameters that
    were not gathered."""
    empty_keys = [key for key, tensor in stored_tensors.items() if tensor.shape == (0,)]
    for key, name in match_keys(model, empty_keys, shapes).items():
        if shapes[name] != (0,):
            raise ShardkitError(
                f"{key} has the shape [0], not {list(shapes[name])}: the model was saved under "
                "ZeRO-3 without gathering its parameters. Recover them from the training "
                "checkpoint with `python -m deepspeed.utils.zero_to_fp32 CHECKPOINT OUT "
                "--safe_serialization`, or save again with engine.save_16bit_model() and "
                "stage3_gather_16bit_weights_on_model_save=true."
            )


def _check_consecutive_indices(keys: list[str]) -> None:
    """Raise if the indices in `keys` have a gap, which would shift every later stacked tensor."""
    split_keys = [key.split(".") for key in keys]
    for components in zip(*split_keys, strict=False):
        if len(set(components)) > 1 and all(component.isdigit() for component in components):
            for index, component in enumerate(components):
                if int(component) != index:
                    raise ShardkitError(
                        f"Checkpoint key {keys[index]} has index {int(component)}, expected "
                        f"{index}. A tensor is missing; check that the checkpoint is complete."
                    )


def find_stale_buffers(model: PreTrainedModel, unused_keys: Iterable[str]) -> set[str]:
    """Return the keys in `unused_keys` that hold computed constants rather than weights."""
    buffer_names = [name for name, _ in model.named_non_persistent_buffers()]
    return {
        *match_keys(model, unused_keys, buffer_names),
        *filter(STALE_BUFFER_PATTERN.search, unused_keys),
    }


def log_unused_keys(model: PreTrainedModel, keys: Iterable[str], keep_unused: bool) -> None:
    """Log a warning for the unused `keys`, except those that the model declares as ignorable."""
    ignored_patterns = model._keys_to_ignore_on_load_unexpected or ()
    if unused_keys := [
        key for key in keys if not any(re.search(pattern, key) for pattern in ignored_patterns)
    ]:
        note = " Shards keep them in unused/, which no rank loads." if keep_unused else ""
        logger.warning(
            f"{type(model).__name__} has no parameter for {format_names(unused_keys)}.{note}"
        )
