"""Derives a family from the `base_model_tp_plan` of a transformers config.

The plan guarantees that a module works on a partition of its heads or features. Each module that it
shards must also match one of the block types, with every tensor accounted for; otherwise the model
is rejected. Modules that the plan does not shard are replicated, which is always correct.
"""

from collections import defaultdict
from dataclasses import replace

from shardkit.errors import ShardkitError
from shardkit.plan.attention_block import Attention, Layout, Quantity, get_head_quantities
from shardkit.plan.blocks import MLP, Experts
from shardkit.plan.family import Block, Family
from shardkit.plan.mixers import find_mixers
from shardkit.plan.model_spec import ModelSpec

_COLUMN = "colwise"
_ROW = "rowwise"
_PER_HEAD_NORM = "replicated_with_grad_allreduce"
# Under these styles a module's inputs and outputs are unsharded, so it can be replicated.
_REPLICATED_STYLES = {
    "colwise_gather_output",
    "embedding_rowwise",
    "local_params",
    "mla_kv_a_proj",
    "replicate",
    "rowwise_split_input",
    _PER_HEAD_NORM,
}
_ATTENTION_INPUTS: dict[str, Layout] = {
    "q_proj": "query",
    "q_b_proj": "query",
    "k_proj": "kv",
    "v_proj": "kv",
    "kv_b_proj": "query",
    "gate_proj": "query",
    "g_proj": "query",
}
# The low-rank modules of latent attention, which precede the split into heads.
_LOW_RANK_MODULES = {"q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"}
_HEAD_COUNT_ATTRIBUTES: dict[str, Quantity] = {
    "num_heads": "heads",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "num_kv_heads": "kv_heads",
    "num_key_value_groups": "groups",
}
# The types in transformers that no family can describe, whatever their plan says.
UNSUPPORTED_TYPES = {
    "codegen": "it has no separate q, k and v projections, and qkv_proj interleaves 4 head groups",
    "diffllama": "its attention subtracts the second half of its heads from the first half",
    "doge": "its attention mask is computed from the values of all heads",
    "dory": "its attention and its MLP have weightless norms across their sharded axes",
    **dict.fromkeys(
        ["gemma4_assistant", "gemma4_unified_assistant"],
        "it is a draft model that attends to another model's keys and values",
    ),
    **dict.fromkeys(
        ["inkling2_text", "inkling2_loop_text"],
        "its checkpoints interleave the experts' gate and up rows, which conversion cannot reorder",
    ),
    "kolibri1_1": "its indexer selects the tokens of all heads from the first query heads",
}
_ZERO3_ADVICE = "shardkit.load_zero3 runs the source checkpoint without tensor parallelism."
_FAMILY_ADVICE = "To convert it, declare a family for it; see docs/models.md."


def create_family_from_tp_plan(model_spec: ModelSpec) -> Family:
    if not model_spec.remote_code and (reason := UNSUPPORTED_TYPES.get(model_spec.model_type)):
        raise ShardkitError(f"{model_spec.create_mismatch_error(reason)} {_ZERO3_ADVICE}")
    try:
        return _derive_family(model_spec)
    except ShardkitError as error:
        raise ShardkitError(f"{error} {_ZERO3_ADVICE} {_FAMILY_ADVICE}") from error


def _derive_family(model_spec: ModelSpec) -> Family:
    if not model_spec.tp_plan:
        raise ShardkitError(
            f"shardkit does not know the model family {model_spec.model_type!r}, and its config "
            "has no base_model_tp_plan."
        )
    tensors_by_module: dict[str, list[str]] = defaultdict(list)
    for name in model_spec.shapes:
        components = name.split(".")
        for depth in range(1, len(components)):
            tensors_by_module[".".join(components[:depth])].append(".".join(components[depth:]))

    styles: dict[str, dict[str, str]] = defaultdict(dict)
    for pattern, style in model_spec.tp_plan.items():
        parent_pattern, _, child = pattern.rpartition(".")
        for path in (
            model_spec.find_modules(parent_pattern) if parent_pattern else [model_spec.prefix[:-1]]
        ):
            if (
                f"{path}.{child}".lstrip(".") in tensors_by_module
                or f"{path}.{child}" in model_spec.shapes
            ):
                if style not in (_COLUMN, _ROW, *_REPLICATED_STYLES):
                    raise model_spec.create_mismatch_error(
                        f"its plan gives {pattern} the unknown style {style!r}"
                    )
                styles[path][child] = style

    blocks: list[Block] = []
    for path, child_styles in styles.items():
        if {_COLUMN, _ROW} & set(child_styles.values()):
            blocks.append(_create_block(model_spec, path, child_styles, tensors_by_module[path]))
        elif child_styles.get("gate_up_proj") and child_styles.get("down_proj"):
            blocks.append(
                _create_mlp(
                    model_spec, path, ["gate_up_proj"], "down_proj", tensors_by_module[path]
                )
            )
    for path, module in model_spec.modules.items():
        if "is_concatenated" in module.attributes:
            blocks.append(Experts(path.removeprefix(model_spec.prefix)))
    blocks += find_mixers(model_spec)
    for block_types, label in (((Attention,), "attention"), ((MLP, Experts), "MLP or experts")):
        if not any(isinstance(block, block_types) for block in blocks):
            raise model_spec.create_mismatch_error(
                f"its plan does not split its {label} into columns and rows"
            )
    # Remote code may read the weights of its embedding and head directly, so they are replicated.
    return Family(tuple(blocks), split_vocabulary=not model_spec.remote_code)


def _create_block(
    model_spec: ModelSpec, path: str, child_styles: dict[str, str], tensor_names: list[str]
) -> Block:
    inputs = [name for name, style in child_styles.items() if style == _COLUMN]
    outputs = [name for name, style in child_styles.items() if style == _ROW]
    if len(outputs) != 1 or not inputs:
        raise model_spec.create_mismatch_error(
            f"{path} has {len(inputs)} column and {len(outputs)} row projections"
        )
    for name in [*inputs, *outputs]:
        child = model_spec.modules.get(f"{path}.{name}")
        if child is not None and child.class_name != "Linear":
            raise model_spec.create_mismatch_error(
                f"{path}.{name} is a {child.class_name}, not a plain Linear"
            )
    module = model_spec.modules[path]
    head_related_names = {"q_proj", "q_b_proj", "head_dim", *_HEAD_COUNT_ATTRIBUTES} & {
        *inputs,
        *module.attributes,
    }
    if head_related_names or len(inputs) > 2 or "Attention" in module.class_name:
        return _create_attention(model_spec, path, child_styles, outputs[0], tensor_names)
    return _create_mlp(model_spec, path, inputs, outputs[0], tensor_names)


def _create_mlp(
    model_spec: ModelSpec, path: str, inputs: list[str], output: str, tensor_names: list[str]
) -> MLP:
    for name in tensor_names:
        # An activation may have a learned scalar, which applies to every channel.
        is_scalar = model_spec.shapes[f"{path}.{name}"] in ((), (1,))
        if name.partition(".")[0] not in (*inputs, output) and not is_scalar:
            raise model_spec.create_mismatch_error(
                f"its plan does not say how to split {path}.{name}"
            )
    return MLP(
        path.removeprefix(model_spec.prefix),
        tuple(inputs),
        output,
        packed=inputs == ["gate_up_proj"],
    )


def _create_attention(
    model_spec: ModelSpec,
    path: str,
    child_styles: dict[str, str],
    output: str,
    tensor_names: list[str],
) -> Attention:
    attributes = model_spec.modules[path].attributes
    column_names = {name for name, style in child_styles.items() if style == _COLUMN}
    inputs = {name: layout for name, layout in _ATTENTION_INPUTS.items() if name in column_names}
    per_head = {name: 0 for name in column_names if f"{path}.{name}" in model_spec.shapes}
    is_latent = "kv_b_proj" in inputs
    if not is_latent and not {"q_proj", "k_proj", "v_proj"} <= inputs.keys():
        raise model_spec.create_mismatch_error(f"{path} has no separate q, k and v projections")
    for name in tensor_names:
        child = name.partition(".")[0]
        is_per_head_norm = (
            child_styles.get(child) == _PER_HEAD_NORM or child in ("q_norm", "k_norm")
        ) and (model_spec.shapes[f"{path}.{name}"] == (attributes.get("head_dim"),))
        if (
            child not in (*inputs, *per_head, output, *(_LOW_RANK_MODULES if is_latent else ()))
            and not is_per_head_norm
        ):
            raise model_spec.create_mismatch_error(
                f"its plan does not say how to split {path}.{name} by head"
            )
    head_size_attribute = "v_head_dim" if "v_head_dim" in attributes else "head_dim"
    block = Attention(
        path.removeprefix(model_spec.prefix), inputs, output, head_size_attribute, per_head=per_head
    )
    unsharded_heads = block.assign_heads(model_spec, path, tp=1)
    expected_counts = get_head_quantities(unsharded_heads.ranks[0], unsharded_heads.size)
    follows = {
        name: quantity for name, quantity in _HEAD_COUNT_ATTRIBUTES.items() if name in attributes
    }
    for name, quantity in follows.items():
        if attributes[name] != expected_counts[quantity]:
            raise model_spec.create_mismatch_error(
                f"{path}.{name} is {attributes[name]}, "
                f"but its weights imply {expected_counts[quantity]}"
            )
    return replace(block, follows=follows)
