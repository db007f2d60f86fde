"""The block for multi-query attention whose output is first projected in groups of heads."""

from dataclasses import dataclass

from shardkit.errors import ShardkitError
from shardkit.plan.attention_block import Attention
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.partition import partition_range
from shardkit.plan.sharding_spec import HeadAssignment, RankHeads


@dataclass(frozen=True, kw_only=True)
class GroupedOutputAttention(Attention):
    """Attention that is sharded at output group boundaries, with its one KV head replicated.

    The block-diagonal projection mixes only the heads of one group. Its outputs are in head order,
    so it is declared as a "query" input, and the projection that follows it is the `output`.
    """

    head_count: str
    """The attribute that holds the number of query heads."""
    group_counts: tuple[str, ...]
    """The attributes that hold the number of output groups."""

    def assign_heads(self, model_spec: ModelSpec, path: str, tp: int) -> HeadAssignment:
        head_count = model_spec.get_attribute(path, self.head_count)
        group_count = model_spec.get_attribute(path, self.group_counts[0])
        group_count_name = self.group_counts[0].rpartition(".")[2]
        if head_count % group_count:
            raise model_spec.create_mismatch_error(
                f"{self.head_count}={head_count} is not a multiple of "
                f"{group_count_name}={group_count}"
            )
        if tp > group_count:
            raise ShardkitError(
                f"tp={tp} exceeds {group_count_name}={group_count}. "
                f"Use --tp {group_count} or lower."
            )
        group_size = head_count // group_count
        ranks = tuple(
            RankHeads(query=(start * group_size, stop * group_size), kv=(0,))
            for start, stop in partition_range(group_count, tp)
        )
        head_size = model_spec.get_attribute(path, self.head_size)
        return HeadAssignment(query=head_count, kv=1, size=head_size, ranks=ranks)

    def get_local_attributes(
        self, model_spec: ModelSpec, path: str, heads: HeadAssignment, rank: int
    ) -> dict[str, int]:
        group_count = model_spec.get_attribute(path, self.group_counts[0])
        local_group_count = group_count * heads.ranks[rank].count // heads.query
        head_attributes = super().get_local_attributes(model_spec, path, heads, rank)
        return head_attributes | dict.fromkeys(self.group_counts, local_group_count)
