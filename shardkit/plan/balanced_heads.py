"""The head partition of shards that were written before heads followed KV group boundaries.

It gives each rank the same number of query heads, within one, and repeats KV heads where that
divides a group. Nothing writes it now; `verify --against` needs it to check such shards exactly.
"""

from collections import Counter
from math import gcd

from shardkit.plan.attention_block import Attention
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.partition import partition_range
from shardkit.plan.planner import create_plan
from shardkit.plan.sharding_spec import HeadAssignment, RankHeads, ShardingPlan


def create_balanced_plan(model_spec: ModelSpec, family: Family, tp: int) -> ShardingPlan:
    """Return the plan of `create_plan` with its attention heads balanced by query head count."""
    plan = create_plan(model_spec, family, tp)
    splits = dict(plan.splits)
    heads = {}
    for block, path in family.iter_blocks(model_spec):
        if isinstance(block, Attention):
            weight_name = block.get_output_weight_name(path)
            heads[weight_name] = balance_query_heads(plan.heads[weight_name])
            splits |= block.create_head_splits(model_spec, path, heads[weight_name])
    return ShardingPlan(tp=tp, splits=splits, heads=heads)


def balance_query_heads(heads: HeadAssignment) -> HeadAssignment:
    """Return `heads` repartitioned so that the ranks' query head counts differ by at most one."""
    ranks = []
    for start, stop in partition_range(heads.query, len(heads.ranks)):
        query_counts = Counter(head // (heads.query // heads.kv) for head in range(start, stop))
        group_size = gcd(*query_counts.values())  # Attention needs groups of equal size.
        kv_heads = [
            head for head, count in query_counts.items() for _ in range(count // group_size)
        ]
        ranks.append(RankHeads(query=(start, stop), kv=tuple(kv_heads)))
    return heads.model_copy(update={"ranks": tuple(ranks)})
