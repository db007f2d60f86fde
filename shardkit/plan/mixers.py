"""Recognizes the recurrent mixers of hybrid models by their attributes and tensors.

A module becomes a block only if a description accounts for each of its tensors and sizes. Any other
module is replicated, which is always correct.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkit.plan.mixer_block import AxisLayout, Mixer, Section, find_layout_axis
from shardkit.plan.model_spec import ModelSpec

_HEAD = Section("head")
_GROUP = Section("group")
_OUTPUT_NAMES = ("out_proj", "o_proj")
_CONVOLUTION_SIZES = ("conv_dim", "conv1d.in_channels", "conv1d.out_channels", "conv1d.groups")


@dataclass(frozen=True)
class _Description:
    """Every name that the variants of one mechanism use. A variant has only some of them."""

    head_count: int
    group_count: int
    head_size: int
    layouts: Mapping[str, AxisLayout]
    """The layout of each submodule, tensor, buffer and size attribute."""
    replicated: Mapping[str, int] = field(default_factory=dict)
    """The submodules that serve all heads, and the size of their weights' first axis."""
    group_norm: str | None = None
    packed_input: str | None = None


def find_mixers(model_spec: ModelSpec) -> list[Mixer]:
    """Return a block for each mixer that can be sharded."""
    # Remote code may size its cache from the config, or pass its output weight to a fused kernel.
    if model_spec.remote_code:
        return []
    mixers = []
    for path, module in model_spec.modules.items():
        if not path.startswith(model_spec.prefix) or "conv1d" not in module.children:
            continue
        for size_names, describe_mixer in _DESCRIBERS.items():
            if all(name in module.attributes for name in size_names):
                description = describe_mixer(*(module.attributes[name] for name in size_names))
                if mixer := _create_mixer(model_spec, path, description):
                    mixers.append(mixer)
                    break
    return mixers


def _assign_layout(names: tuple[str, ...], *sections: Section) -> dict[str, AxisLayout]:
    return dict.fromkeys(names, AxisLayout(sections))


def _describe_gated_delta_net(
    head_count: int, group_count: int, head_size: int, key_size: int
) -> _Description:
    key = Section("group", key_size)
    value = Section("head", head_size)
    layouts = {
        **_assign_layout(("conv1d", "in_proj_qkv", *_CONVOLUTION_SIZES), key, key, value),
        **_assign_layout(("q_proj", "k_proj", "key_dim"), key),
        **_assign_layout(("v_proj", "g_proj", "in_proj_z", "value_dim"), value),
        **_assign_layout(("a_proj", "b_proj", "in_proj_a", "in_proj_b"), _HEAD),
        **_assign_layout(("A_log", "dt_bias", "num_v_heads"), _HEAD),
        **_assign_layout(("num_k_heads",), _GROUP),
        "in_proj_qkvz": AxisLayout((key, key, value, value), grouped=True),
        "in_proj_ba": AxisLayout((_HEAD, _HEAD), grouped=True),
    }
    replicated = dict.fromkeys(("norm", "o_norm"), head_size)
    return _Description(head_count, group_count, head_size, layouts, replicated)


def _describe_kimi_delta_attention(head_count: int, head_size: int, _width: int) -> _Description:
    """This delta rule has a key for every head, and a forget gate for every channel."""
    value = Section("head", head_size)
    gate_names = ("forget_gate.f_proj", "forget_gate.f_b_proj", "forget_gate.dt_bias")
    layouts = {
        **_assign_layout(("conv1d", *_CONVOLUTION_SIZES), value, value, value),
        **_assign_layout(("q_proj", "k_proj", "v_proj", "g_proj", "g_b_proj", "qkv_dim"), value),
        **_assign_layout((*gate_names, "forget_gate.qkv_dim"), value),
        **_assign_layout(("b_proj", "num_heads"), _HEAD),
        **_assign_layout(("forget_gate.A_log", "forget_gate.num_heads"), _HEAD),
    }
    replicated = dict.fromkeys(("o_norm", "g_a_proj", "forget_gate.f_a_proj"), head_size)
    return _Description(head_count, head_count, head_size, layouts, replicated)


def _describe_mamba2(
    head_count: int, group_count: int, head_size: int, state_size: int
) -> _Description:
    state = Section("group", state_size)
    value = Section("head", head_size)
    layouts = {
        # The input projection computes the gate, x, B, C and the time step.
        **_assign_layout(("in_proj", "mup_vector"), value, value, state, state, _HEAD),
        **_assign_layout(("conv1d", *_CONVOLUTION_SIZES), value, state, state),
        **_assign_layout(("norm", "intermediate_size"), value),
        **_assign_layout(("A_log", "D", "dt_bias", "num_heads"), _HEAD),
        **_assign_layout(("n_groups", "norm.n_groups"), _GROUP),
        **_assign_layout(("groups_time_state_size",), state),
    }
    return _Description(
        head_count, group_count, head_size, layouts, group_norm="norm", packed_input="in_proj"
    )


# Each function takes the values of the attributes that identify its mechanism.
_DESCRIBERS: dict[tuple[str, ...], Callable[..., _Description]] = {
    ("num_v_heads", "num_k_heads", "head_v_dim", "head_k_dim"): _describe_gated_delta_net,
    ("num_heads", "n_groups", "head_dim", "ssm_state_size"): _describe_mamba2,
    ("num_heads", "head_dim", "qkv_dim"): _describe_kimi_delta_attention,
}


def _create_mixer(model_spec: ModelSpec, path: str, description: _Description) -> Mixer | None:
    """Return the block of the module at `path`, or None if `description` does not match it."""
    head_count = description.head_count
    group_count = description.group_count
    width = head_count * description.head_size
    module = model_spec.modules[path]
    output = next((name for name in _OUTPUT_NAMES if name in module.children), None)
    if output is None or head_count % group_count:
        return None

    # Each pair is an actual and an expected size.
    sizes: list[tuple[Any, int | None]] = [
        (model_spec.get_feature_counts(f"{path}.{output}")[1], width)
    ]
    stored_shapes = {
        name.removeprefix(f"{path}."): shape
        for name, shape in model_spec.shapes.items()
        if name.startswith(f"{path}.") and not name.startswith(f"{path}.{output}.")
    }
    buffer_shapes = {name: buffer.shape for name, buffer in module.attributes["_buffers"].items()}
    tensors: dict[str, AxisLayout] = {}
    buffers: dict[str, AxisLayout] = {}
    for name, shape in (buffer_shapes | stored_shapes).items():
        owner = name.removesuffix(".weight").removesuffix(".bias")
        expected_size = description.replicated.get(owner)
        if layout := description.layouts.get(owner):
            (tensors if name in stored_shapes else buffers)[name] = layout
            expected_size = layout.get_size(head_count, group_count)
        sizes.append((shape[find_layout_axis(shape)] if shape else 0, expected_size))

    follows = {}
    for name, layout in description.layouts.items():
        owner_path, _, attribute = f"{path}.{name}".rpartition(".")
        owner_module = model_spec.modules.get(owner_path)
        if owner_module and attribute in owner_module.attributes:
            follows[name] = layout
            sizes.append(
                (owner_module.attributes[attribute], layout.get_size(head_count, group_count))
            )

    group_norm = description.group_norm if f"{description.group_norm}.weight" in tensors else None
    if group_norm and f"{group_norm}.n_groups" not in follows:
        norm_attributes = model_spec.modules[f"{path}.{group_norm}"].attributes
        sizes.append((norm_attributes.get("group_size"), width // group_count))
    if any(actual != expected for actual, expected in sizes):
        return None
    return Mixer(
        path.removeprefix(model_spec.prefix),
        head_count,
        group_count,
        description.head_size,
        output,
        tensors,
        follows,
        buffers,
        group_norm,
        description.packed_input,
    )
