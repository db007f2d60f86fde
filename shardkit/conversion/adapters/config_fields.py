"""The changes to config.json that a merged adapter requires."""

from collections.abc import Mapping
from typing import Any

from shardkit.checkpoint.tensor_index import TensorIndex
from shardkit.errors import ShardkitError
from shardkit.model.meta import MetaModel


def get_untying_changes(model: MetaModel, index: TensorIndex) -> dict[str, Any]:
    """Return the fields that stop other programs from tying tensors that the adapter untied.

    An encoder-decoder keeps the field, from which T5 infers whether to scale its output.
    transformers itself never ties stored tensors that differ.
    """
    config = model.module.config
    if index.ties or not model.spec.ties or getattr(config, "is_encoder_decoder", False):
        return {}
    changes = {"tie_word_embeddings": False}
    return changes | {"text_config": changes} if "text_config" in config.sub_configs else changes


def get_task_changes(model: MetaModel, task_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return those `task_fields` of the adapter's own config.json that apply to `model`."""
    if model.module.can_generate():
        return {}
    label_count = model.module.config.num_labels
    if (labels := task_fields.get("id2label")) and len(labels) != label_count:
        raise ShardkitError(
            f"The adapter's config.json has {len(labels)} entries in id2label, but its head has "
            f"{label_count} outputs. Correct or remove that file."
        )
    return dict(task_fields)


def update_config_fields(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with `changes`. A change to a sub-config keeps its other fields."""
    updated = dict(fields)
    for key, value in changes.items():
        if not key.endswith("_config"):
            updated[key] = value
        elif isinstance(fields.get(key), dict):
            updated[key] = fields[key] | value
        else:  # A text-only config, or a flat one that transformers divides into sub-configs.
            updated |= value
    return updated
