"""Configuring recurrent mixers to compute only this rank's heads.

The output projection is an ordinary row-parallel layer. A fused kernel that reads its weight
directly skips its all-reduce, which makes the mixer raise.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardkit.distributed.communicator import Communicator
from shardkit.plan.family import Family
from shardkit.plan.mixer_block import Mixer, find_layout_axis
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import Range, Split
from shardkit.runtime.parallel.collective import Collective, Forward

# The `causal_conv1d` package requires channels-last strides to be multiples of this.
_CONVOLUTION_ALIGNMENT = 8


def configure_mixers(
    model: nn.Module,
    model_spec: ModelSpec,
    family: Family,
    splits: Mapping[str, Split],
    communicator: Communicator,
) -> None:
    """Give each mixer that `splits` shards this rank's sizes, and leave the others replicated.

    Raise if `splits` does not shard a mixer by head, or shards one that `family` does not declare.
    """
    unmatched = {name for name, split in splits.items() if split.role == "mixer"}
    for block, path in family.iter_blocks(model_spec):
        if not isinstance(block, Mixer) or f"{path}.{block.output}.weight" not in splits:
            continue
        head_ranges = [
            (ranges[0][0] // block.head_size, ranges[-1][1] // block.head_size)
            for ranges in splits[f"{path}.{block.output}.weight"].ranges
        ]
        expected_splits = block.create_head_splits(model_spec, path, head_ranges)
        if any(splits.get(name) != split for name, split in expected_splits.items()):
            raise model_spec.create_mismatch_error(f"the heads of {path} do not match the manifest")
        unmatched -= expected_splits.keys()
        _set_local_sizes(model.get_submodule(path), block, head_ranges[communicator.rank])
        if block.group_norm and any(start % block.group_size for start, _ in head_ranges):
            norm_path = f"{path}.{block.group_norm}"
            collective = _GroupNormAllReduce(
                norm_path, communicator, block, head_ranges[communicator.rank]
            )
            collective.attach(model.get_submodule(norm_path))
            collective.enforce_in_module(model, norm_path)
    if unmatched:
        raise model_spec.create_mismatch_error(
            f"its family does not declare the mixer that contains {min(unmatched)}"
        )


def _set_local_sizes(mixer: nn.Module, block: Mixer, heads: Range) -> None:
    head_count = heads[1] - heads[0]
    group_count = len(block.get_groups(heads))
    for name, layout in block.follows.items():
        owner, _, attribute = name.rpartition(".")
        setattr(mixer.get_submodule(owner), attribute, layout.get_size(head_count, group_count))
    for name, layout in block.buffers.items():
        buffer = mixer.get_buffer(name)
        axis = find_layout_axis(buffer.shape)
        ranges = block.get_ranges(layout, heads)
        slices = [buffer.narrow(axis, start, stop - start) for start, stop in ranges]
        setattr(mixer, name, torch.cat(slices, axis))
    if block.group_norm and hasattr(norm := mixer.get_submodule(block.group_norm), "group_size"):
        vars(norm)["group_size"] = head_count // group_count * block.head_size
    if block.packed_input:
        projection: Any = mixer.get_submodule(block.packed_input)
        if projection.out_features % _CONVOLUTION_ALIGNMENT:
            projection.register_forward_hook(_store_channels_first)


def _store_channels_first(
    _module: nn.Module, _inputs: object, output: torch.Tensor
) -> torch.Tensor:
    """Return the `[batch, tokens, channels]` tensor `output` with a token stride of 1."""
    batch_size, token_count, channel_count = output.shape
    return output.new_empty(batch_size, channel_count, token_count).mT.copy_(output)


class _GroupNormAllReduce(Collective):
    """Corrects a gated RMS norm whose groups span several ranks.

    The module divides by the RMS of this rank's part of a group. Multiplying by the ratio of that
    RMS to the whole group's gives the unsharded result.
    """

    def __init__(self, path: str, communicator: Communicator, block: Mixer, heads: Range) -> None:
        super().__init__(path, communicator)
        groups = block.get_groups(heads)
        self.first_group = groups.start
        self.local_group_count = len(groups)
        self.padding = (groups.start, block.group_count - groups.stop)
        self.group_width = block.group_size * block.head_size

    def run(
        self,
        module: Any,
        local_forward: Forward,
        hidden_states: torch.Tensor,
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        values = hidden_states.float()
        if gate is not None and not getattr(module, "norm_before_gate", False):
            values = values * functional.silu(gate.float())
        squares = values.unflatten(-1, (self.local_group_count, -1)).square()
        group_sums = self.communicator.all_reduce(functional.pad(squares.sum(-1), self.padding))
        variance = (
            group_sums.narrow(-1, self.first_group, self.local_group_count) / self.group_width
        )
        epsilon = module.variance_epsilon
        correction = ((squares.mean(-1) + epsilon) / (variance + epsilon)).sqrt()
        output = local_forward(hidden_states, gate)
        corrected = output.unflatten(-1, (self.local_group_count, -1)) * correction[..., None]
        return corrected.flatten(-2).to(output.dtype)
