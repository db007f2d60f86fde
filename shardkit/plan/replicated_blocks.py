"""Recognizes the plans of earlier releases, which replicated blocks that are now sharded."""

from collections import defaultdict
from collections.abc import Set

from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import shard_vocabulary
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec


def find_replicated_block_tensors(
    model_spec: ModelSpec, family: Family, tp: int, replicated_names: Set[str]
) -> set[str]:
    """Return the tensors of each block or vocabulary module that is entirely in `replicated_names`.

    Such a module has unsharded inputs and outputs, so replicating it is correct, whereas
    replicating only some of its tensors is not. Attention is excluded because the loader requires
    its head assignment.
    """
    groups = [
        set(block.create_splits(model_spec, path, tp))
        for block, path in family.iter_blocks(model_spec)
        if not isinstance(block, Attention)
    ]
    vocabulary_groups: dict[str, set[str]] = defaultdict(set)
    for name in shard_vocabulary(model_spec, tp) if family.split_vocabulary else ():
        vocabulary_groups[name.rpartition(".")[0]].add(name)
    stored_groups = [
        {model_spec.ties.get(name, name) for name in group}
        for group in (*groups, *vocabulary_groups.values())
    ]
    # A tied tensor is in several groups, all of which must be replicated.
    sharded_names = {name for group in stored_groups if group - replicated_names for name in group}
    return {name for group in stored_groups for name in group} - sharded_names
