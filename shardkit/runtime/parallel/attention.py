"""Configuring attention modules to compute only this rank's heads."""

import inspect
from collections.abc import Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.model.patching import Method, wrap_method
from shardkit.plan.attention_block import Attention
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import HeadAssignment

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class _LocalConfig:
    """A per-module view of the model's config. Unlike a copy, it reflects later changes."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


def set_local_head_counts(
    model: nn.Module,
    model_spec: ModelSpec,
    family: Family,
    head_assignments: Mapping[str, HeadAssignment],
    rank: int,
) -> None:
    """Set each attention module's head counts to those of `rank`. Raise if `head_assignments` does
    not match the model's attention modules."""
    unmatched = dict(head_assignments)
    for block, path in family.iter_blocks(model_spec):
        if not isinstance(block, Attention):
            continue
        unsharded = block.assign_heads(model_spec, path, tp=1)
        head_assignment = unmatched.pop(block.get_output_weight_name(path), None)
        if (
            head_assignment is None
            or head_assignment.query != unsharded.query
            or head_assignment.kv != unsharded.kv
        ):
            raise model_spec.create_mismatch_error(
                f"the head counts of {path} do not match the manifest"
            )
        if len(head_assignment.ranks) == 1:
            continue
        module = model.get_submodule(path)
        local_attributes = block.get_local_attributes(model_spec, path, head_assignment, rank)
        for name, value in local_attributes.items():
            _set_local_attribute(module, name, value)
        if block.per_head_arguments:
            make_wrapper = partial(
                _wrap_with_head_slicing,
                head_axes=block.per_head_arguments,
                head_assignment=head_assignment,
                rank=rank,
            )
            wrap_method(module, "forward", make_wrapper)
    for name in unmatched:
        raise model_spec.create_mismatch_error(
            f"its family does not declare the attention module that contains {name}"
        )


def install_attention_weight_gathers(
    model: nn.Module,
    model_spec: ModelSpec,
    family: Family,
    head_assignments: Mapping[str, HeadAssignment],
    communicator: Communicator,
) -> None:
    """Make each attention module that declares `gather_weights` return the weights of all heads."""
    if communicator.size == 1:
        return
    for block, path in family.iter_blocks(model_spec):
        if isinstance(block, Attention) and block.gather_weights:
            ranks = head_assignments[block.get_output_weight_name(path)].ranks
            make_wrapper = partial(
                _wrap_with_weight_gather,
                head_counts=[rank_heads.count for rank_heads in ranks],
                communicator=communicator,
            )
            wrap_method(model.get_submodule(path), "forward", make_wrapper)


def _wrap_with_weight_gather(
    forward: Method, *, head_counts: list[int], communicator: Communicator
) -> Method:
    @wraps(forward)
    def forward_with_all_weights(*args: Any, **kwargs: Any) -> Any:
        output, weights = forward(*args, **kwargs)
        # Only eager attention computes the weights. It does so whatever `output_attentions` is,
        # which may differ across ranks.
        if weights is None:
            return output, None
        return output, communicator.all_gather(weights.movedim(1, -1), head_counts).movedim(-1, 1)

    return forward_with_all_weights


def _set_local_attribute(module: nn.Module, name: str, value: object) -> None:
    """Set the dotted attribute `name` of `module`, without modifying the shared config."""
    owner, _, attribute = name.rpartition(".")
    if owner == "config":
        local_config = _LocalConfig(module.config)
        module.config = local_config  # type: ignore[assignment]
        setattr(local_config, attribute, value)
    else:
        setattr(module.get_submodule(owner), attribute, value)


def slice_local_heads(
    values: torch.Tensor, axis: int, head_assignment: HeadAssignment, rank: int
) -> torch.Tensor:
    """Return the slice of `values` for `rank`. `axis` indexes heads, or batch * heads."""
    local_heads = head_assignment.ranks[rank]
    axis = axis % values.ndim
    values = values.unflatten(axis, (-1, head_assignment.query))
    return values.narrow(axis + 1, local_heads.query[0], local_heads.count).flatten(axis, axis + 1)


def _wrap_with_head_slicing(
    forward: Method, *, head_axes: Mapping[str, int], head_assignment: HeadAssignment, rank: int
) -> Method:
    """Return a `forward` that slices each argument in `head_axes` to this rank's heads."""
    parameter_names = list(inspect.signature(forward).parameters)

    def slice_argument(name: str, value: Any) -> Any:
        if name in head_axes and value is not None and value.shape[head_axes[name]] > 1:
            return slice_local_heads(value, head_axes[name], head_assignment, rank)
        return value

    def forward_local_heads(*args: Any, **kwargs: Any) -> Any:
        # Positional arguments stay positional, because a patched `forward` may rename them.
        named_args = zip(parameter_names, args, strict=False)
        local_args = [slice_argument(name, value) for name, value in named_args]
        local_kwargs = {name: slice_argument(name, value) for name, value in kwargs.items()}
        return forward(*local_args, *args[len(local_args) :], **local_kwargs)

    return forward_local_heads
