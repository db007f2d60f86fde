"""Rebuilding a meta model for a fine-tune that changed its vocabulary size or its label count."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from shardkit.model.introspection import create_model_spec
from shardkit.model.meta import MetaModel, build_meta_model
from shardkit.tensors.lazy_tensor import Shape

_CLASSIFIER_SUFFIXES = ("ForSequenceClassification", "ForTokenClassification")


def resize_model(model: MetaModel, shapes: Mapping[str, Shape]) -> tuple[MetaModel, dict[str, Any]]:
    """Return `model` with the row counts in `shapes`, and the config.json fields that change.

    A shape that no config field explains is left for the caller to reject.
    """
    row_counts = {
        name: shape[0]
        for name, shape in shapes.items()
        if len(shape) == 2 and shape[0] != model.spec.shapes[name][0]
    }
    config = deepcopy(model.module.config)
    text_config = config.get_text_config()
    fields: dict[str, Any] = {}
    for name, row_count in row_counts.items():
        original_count = model.spec.shapes[name][0]
        if original_count == getattr(text_config, "vocab_size", None):
            text_config.vocab_size = row_count
            sections = [key for key in config.sub_configs if getattr(config, key) is text_config]
            vocabulary_fields = {"vocab_size": row_count}
            fields |= {sections[0]: vocabulary_fields} if sections else vocabulary_fields
        elif type(model.module).__name__.endswith(_CLASSIFIER_SUFFIXES) and (
            original_count == config.num_labels
        ):
            config.num_labels = row_count
            fields |= {"id2label": config.id2label, "label2id": config.label2id}
    if not fields:
        return model, {}
    module = build_meta_model(config, type(model.module), model.dtype)
    return MetaModel(module, create_model_spec(module), model.dtype), fields
