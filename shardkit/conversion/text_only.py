"""Selecting the tensors of a multimodal source that `--text-only` keeps."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardkit.checkpoint.tensor_index import TensorIndex, TensorMapping
from shardkit.model.expert_keys import has_per_expert_keys
from shardkit.model.text_only import TextModel

_LAYER_PATH_PATTERN = re.compile(r".*?\.\d+\.")
# The language model's path in a JSON string, as a name or as a pattern with escaped dots.
_DOT = r"(?:\\\\)?\."
_TEXT_PREFIX_PATTERN = re.compile(
    rf"(?<=model){_DOT}language_model|language_model{_DOT}(?=model|lm_head)"
)


def select_text_tensors(index: TensorIndex, text_model: TextModel) -> TensorIndex:
    """Return the language model's part of `index`.

    Each tensor's source key becomes its name in the causal LM, so that `merge` writes a checkpoint
    of that class.
    """
    stored_names = {
        name: index.ties.get(source_name, source_name)
        for name, source_name in text_model.source_names.items()
    }
    ties = {
        alias: name
        for alias, name in text_model.model.spec.ties.items()
        if stored_names[alias] == stored_names[name]
    }
    tensors = {}
    mappings = {}
    quantized = {}
    for name, stored_name in stored_names.items():
        if weight := index.quantized.get(stored_name):
            quantized[name] = weight
            for tensor, stored in weight.pair_tensors(name, stored_name):
                tensors[tensor.name] = index.tensors[stored.name]
                mapping = replace(index.mappings[stored.name], name=tensor.name)
                mappings[tensor.name] = _rename_keys(mapping, has_parts=len(weight.parts) > 1)
        elif name not in ties:
            tensors[name] = index.tensors[stored_name]
            mappings[name] = TensorMapping(name, tensors[name].shape, (name,))
            # With a quantization_config, loaders expect per-expert keys in every layer.
            if index.quantized and has_per_expert_keys(mapping := index.mappings[stored_name]):
                mappings[name] = _rename_keys(replace(mapping, name=name), has_parts=False)
    return TensorIndex(tensors, mappings, ties, {}, quantized)


def _rename_keys(mapping: TensorMapping, *, has_parts: bool) -> TensorMapping:
    """Return `mapping` with the causal LM's keys.

    No checkpoint stores stacked or concatenated quantized matrices as shards do, so those keep
    their keys within the layer.
    """
    layer_path = _LAYER_PATH_PATTERN.match(mapping.name)
    if not (layer_path and (mapping.placements or has_parts)):
        return TensorMapping(mapping.name, mapping.shape, (mapping.name,))
    keys = {key: _LAYER_PATH_PATTERN.sub(layer_path[0], key, count=1) for key in mapping.keys}
    placements = tuple(each._replace(key=keys[each.key]) for each in mapping.placements or ())
    return replace(mapping, keys=tuple(keys.values()), placements=placements or None)


def rename_text_modules(quantization_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `quantization_config` with the module names that the causal LM has."""
    return json.loads(_TEXT_PREFIX_PATTERN.sub("", json.dumps(quantization_config)))
