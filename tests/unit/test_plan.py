"""Head and range partitioning, and validation of splits."""

from math import ceil, prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit import ShardkitError
from shardkit.model.meta import create_model_spec
from shardkit.plan.balanced_heads import balance_query_heads
from shardkit.plan.families import get_family
from shardkit.plan.memory_estimate import find_smallest_tp
from shardkit.plan.partition import merge_unit_ranges, partition_aligned, partition_heads
from shardkit.plan.planner import create_plan
from shardkit.plan.sharding_spec import Split, get_local_shape
from tests.utils.models import build_model


@given(kv_count=st.integers(1, 12), group_size=st.integers(1, 9), data=st.data())
def test_each_query_head_is_paired_with_its_kv_head(kv_count, group_size, data):
    query_count = kv_count * group_size
    tp = data.draw(st.integers(1, query_count))
    heads = partition_heads(query_count, kv_count, 8, tp)
    paired_kv_heads = []
    for rank in heads.ranks:
        # Attention assigns an equal number of consecutive query heads to each local KV head.
        paired_kv_heads += [head for head in rank.kv for _ in range(rank.count // len(rank.kv))]
    assert paired_kv_heads == [head // group_size for head in range(query_count)]
    assert [head for rank in heads.ranks for head in range(*rank.query)] == list(range(query_count))
    assert len(heads.ranks) == tp and all(rank.count > 0 for rank in heads.ranks)
    assert max(len(rank.kv) for rank in heads.ranks) == ceil(kv_count / tp)
    # No repeats, so a rank's QKV width is within the fused kernels' limit if the model's is.
    assert all(len(set(rank.kv)) == len(rank.kv) for rank in heads.ranks)


@given(kv_count=st.integers(1, 12), group_size=st.integers(1, 9))
def test_even_partitions_match_the_balanced_partition(kv_count, group_size):
    query_count = kv_count * group_size
    for tp in range(1, query_count + 1):
        if (
            kv_count in (1, query_count)
            or kv_count % tp == 0
            or (tp % kv_count == 0 and query_count % tp == 0)
        ):
            heads = partition_heads(query_count, kv_count, 8, tp)
            assert heads == balance_query_heads(heads)


@pytest.mark.parametrize(
    ("tp", "query_counts", "kv_counts"),
    [
        (3, [24, 24, 16], [3, 3, 2]),
        (5, [16, 16, 16, 8, 8], [2, 2, 2, 1, 1]),
        (6, [16, 16, 8, 8, 8, 8], [2, 2, 1, 1, 1, 1]),
        (12, [8] * 4 + [4] * 8, [1] * 12),
    ],
)
def test_head_counts_of_llama_70b(tp, query_counts, kv_counts):
    ranks = partition_heads(64, 8, 128, tp).ranks
    assert [rank.count for rank in ranks] == query_counts
    assert [len(rank.kv) for rank in ranks] == kv_counts


def test_smallest_tp_matches_an_exhaustive_search():
    model_spec = create_model_spec(
        build_model("llama", num_attention_heads=12, num_key_value_heads=4)
    )
    family = get_family(model_spec)

    def count_bytes(plan):
        return [
            sum(
                prod(get_local_shape(shape, plan.splits.get(name), rank))
                for name, shape in model_spec.shapes.items()
            )
            for rank in range(plan.tp)
        ]

    sizes = {tp: max(count_bytes(create_plan(model_spec, family, tp))) for tp in range(1, 13)}
    for budget in {size - offset for size in sizes.values() for offset in (0, 1)}:
        expected = min((tp for tp, size in sizes.items() if size <= budget), default=None)
        assert find_smallest_tp(model_spec, family, count_bytes, budget) == expected


def test_tp_above_head_count_is_rejected():
    with pytest.raises(ShardkitError, match=r"tp=16 exceeds num_attention_heads=12. Use --tp 12"):
        partition_heads(12, 12, 64, 16)


@given(tp=st.integers(1, 32), extra_width=st.integers(0, 100_000))
def test_partition_aligned_covers_width_with_balanced_ranges(tp, extra_width):
    ranges = partition_aligned(tp + extra_width, tp)
    split = Split(role="row", axis=0, ranges=tuple((element_range,) for element_range in ranges))
    assert split.find_error((tp + extra_width,), tp) is None
    assert max(map(split.get_width, range(tp))) < (tp + extra_width) / tp + 8


def test_merge_unit_ranges_merges_adjacent_units():
    assert merge_unit_ranges([0, 1, 1, 3], 4, 100) == ((100, 108), (104, 108), (112, 116))


@pytest.mark.parametrize(
    ("ranges", "expected_error"),
    [
        ([(0, 3), (4, 8)], "3:4 to no rank"),
        ([(0, 4), (4, 7)], "7:8 to no rank"),
        ([(0, 5), (4, 8)], "4:5 to more than one rank"),
        ([(0, 4), (4, 9)], "4:9 on an axis of size 8"),
        ([(0, 8)], "2 partitions"),
    ],
)
def test_find_error_reports_invalid_ranges(ranges, expected_error):
    split = Split(role="row", axis=0, ranges=tuple((element_range,) for element_range in ranges))
    assert expected_error in split.find_error((8,), 2)
