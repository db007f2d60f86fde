"""Finds the smallest TP size that fits a memory budget."""

from collections.abc import Callable

from shardkit.errors import ShardkitError
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.planner import create_plan
from shardkit.plan.sharding_spec import ShardingPlan


def find_smallest_tp(
    model_spec: ModelSpec,
    family: Family,
    count_bytes: Callable[[ShardingPlan], list[int]],
    budget: int,
) -> int | None:
    """Return the smallest TP size at which no rank holds more than `budget` bytes, or None.

    `count_bytes` returns each rank's bytes under a plan.
    """

    def get_max_rank_bytes(tp: int) -> int:
        return max(count_bytes(create_plan(model_spec, family, tp)))

    min_tp = -(-get_max_rank_bytes(1) // max(budget, 1))
    max_tp = min(
        (heads.query for heads in create_plan(model_spec, family, 1).heads.values()), default=64
    )
    try:
        if min_tp > max_tp or get_max_rank_bytes(max_tp) > budget:
            return None
        return next(tp for tp in range(min_tp, max_tp + 1) if get_max_rank_bytes(tp) <= budget)
    except ShardkitError:
        return None
