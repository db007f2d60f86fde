"""One allocation for all of a rank's weights."""

from collections.abc import Mapping, Sequence

import torch

from shardkit.loader.load_plan import TensorSpec

_ALIGNMENT_BYTES = 256


def allocate_arena(
    specs: Mapping[str, TensorSpec],
    contiguous_groups: Sequence[Sequence[str]],
    device: torch.device,
) -> dict[str, torch.Tensor]:
    """Return views of one allocation, with no gap between the tensors of a contiguous group."""
    grouped_names = {name for group in contiguous_groups for name in group}
    ungrouped = [[name] for name in specs if name not in grouped_names]
    byte_ranges = {}
    offset = 0
    for group in [*contiguous_groups, *ungrouped]:
        offset += -offset % _ALIGNMENT_BYTES
        for name in group:
            byte_ranges[name] = slice(offset, offset + specs[name].byte_count)
            offset += specs[name].byte_count
    arena = torch.empty(offset, dtype=torch.uint8, device=device)
    return {
        name: arena[byte_ranges[name]].view(getattr(torch, spec.dtype)).view(spec.shape)
        for name, spec in specs.items()
    }
