"""Creates and validates the sharding plan of a model."""

from shardkit.errors import ShardkitError
from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import shard_vocabulary
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import ShardingPlan


def create_plan(model_spec: ModelSpec, family: Family, tp: int) -> ShardingPlan:
    """Return the plan for `tp` ranks, after checking that each split covers its tensor."""
    if not isinstance(tp, int) or tp < 1:
        raise ShardkitError(f"tp={tp!r} is invalid. Use an integer of 1 or more.")
    splits = {}
    heads = {}
    for block, path in family.iter_blocks(model_spec):
        splits.update(block.create_splits(model_spec, path, tp))
        if isinstance(block, Attention):
            heads[block.get_output_weight_name(path)] = block.assign_heads(model_spec, path, tp)
    if family.split_vocabulary:
        splits |= shard_vocabulary(model_spec, tp)
    for name, split in splits.items():
        if error := split.find_error(model_spec.shapes[name], tp):
            raise model_spec.create_mismatch_error(f"the split of {name} {error}")
    for alias, name in model_spec.ties.items():
        if splits.get(alias) != splits.get(name):
            raise model_spec.create_mismatch_error(
                f"{alias} and {name} are tied but would be split differently"
            )
    return ShardingPlan(tp=tp, splits=splits, heads=heads)
