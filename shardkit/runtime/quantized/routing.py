"""The assignment of inputs to stacked experts. A route is one pair of a token and an expert."""

from collections.abc import Callable
from functools import cached_property

import torch


class Routing:
    """The routes of one forward pass, in the order of `top_k_index.flatten()`."""

    def __init__(self, top_k_index: torch.Tensor, expert_count: int) -> None:
        self.expert_indices = top_k_index.flatten().long()
        self.expert_count = expert_count
        # One token's experts are distinct, so each of its routes is a group of its own.
        self._is_single_token = len(top_k_index) == 1
        if self._is_single_token:
            self.sorted_experts = self.expert_indices
            self.routes = torch.arange(top_k_index.numel(), device=top_k_index.device)
        else:
            self.sorted_experts, self.routes = self.expert_indices.sort(stable=True)
        self._tile_starts: dict[int, torch.Tensor] = {}

    def get_tile_starts(self, tile_size: int) -> torch.Tensor:
        """Return the positions in `routes` that cut each expert's routes into tiles.

        Nothing is read on the host, so the length is an upper bound. Surplus entries are past the
        last route.
        """
        if self._is_single_token:
            return self.routes
        if tile_size not in self._tile_starts:
            route_count = len(self.routes)
            positions = torch.arange(route_count, device=self.routes.device)
            group_starts = torch.searchsorted(self.sorted_experts, self.sorted_experts)
            tile_counts = ((positions - group_starts) % tile_size == 0).cumsum(0)
            tile_indices = positions[: route_count // tile_size + self.expert_count]
            self._tile_starts[tile_size] = torch.searchsorted(tile_counts, tile_indices, right=True)
        return self._tile_starts[tile_size]

    def map_experts(
        self, function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], inputs: torch.Tensor
    ) -> torch.Tensor:
        """Call `function` with each routed expert's rows of `inputs` and its 1-element index, and
        return the results in the order of `inputs`."""
        outputs = torch.cat([function(inputs[routes], index) for index, routes in self._groups])
        return torch.empty_like(outputs).index_copy(0, self.routes, outputs)

    @cached_property
    def _groups(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self._is_single_token:
            return list(zip(self.sorted_experts.split(1), self.routes.split(1), strict=True))
        indices, counts = self.sorted_experts.unique_consecutive(return_counts=True)
        return list(zip(indices[:, None], self.routes.split(counts.tolist()), strict=True))
