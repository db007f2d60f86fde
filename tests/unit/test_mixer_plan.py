"""The plans of recurrent mixers."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import shardkit
from shardkit.model.introspection import create_model_spec
from shardkit.plan.mixer_block import AxisLayout, Mixer, Section
from shardkit.plan.mixers import find_mixers
from shardkit.plan.partition import partition_heads
from tests.utils.tiny_configs import build_tiny_model


def label_entries(layout, heads, group_size):
    """Return (section, head or group, offset) for each entry of an axis that has only `heads`."""
    heads_by_group = {}
    for head in heads:
        heads_by_group.setdefault(head // group_size, []).append(head)
    if layout.grouped:
        repeats = [{"head": members, "group": [group]} for group, members in heads_by_group.items()]
    else:
        repeats = [{"head": heads, "group": heads_by_group}]
    return [
        (section_index, index, offset)
        for indices in repeats
        for section_index, (unit, width) in enumerate(layout.sections)
        for index in indices[unit]
        for offset in range(width)
    ]


@given(
    sections=st.lists(
        st.builds(Section, st.sampled_from(["head", "group"]), st.integers(1, 3)),
        min_size=1,
        max_size=5,
    ),
    grouped=st.booleans(),
    group_count=st.integers(1, 5),
    group_size=st.integers(1, 4),
    data=st.data(),
)
def test_rank_ranges_form_layout_of_local_heads(sections, grouped, group_count, group_size, data):
    layout = AxisLayout(tuple(sections), grouped)
    head_count = group_count * group_size
    mixer = Mixer("mixer", head_count, group_count, 1, "out_proj", {}, {})
    labels = label_entries(layout, range(head_count), group_size)
    tp = data.draw(st.integers(1, head_count))
    for rank in partition_heads(head_count, group_count, 1, tp).ranks:
        ranges = mixer.get_ranges(layout, rank.query)
        actual = [label for start, stop in ranges for label in labels[start:stop]]
        assert actual == label_entries(layout, range(*rank.query), group_size)


def test_unrecognized_mixer_is_replicated():
    model = build_tiny_model("bamba")
    assert len(find_mixers(create_model_spec(model))) == 2
    assert not find_mixers(replace(create_model_spec(model), remote_code=True))
    model.model.layers[0].mamba.scale = torch.nn.Parameter(torch.ones(8))
    assert [mixer.path for mixer in find_mixers(create_model_spec(model))] == ["layers.2.mamba"]
    model.model.layers[2].mamba.norm.group_size = 32
    assert not find_mixers(create_model_spec(model))


@pytest.mark.parametrize(("tp", "format_version"), [(1, 1), (6, 2), (7, 1)])
def test_only_sharded_mixer_needs_format_2(tp, format_version, tmp_path):
    model = build_tiny_model("qwen3_5_text")
    assert model.config.linear_num_value_heads == 6
    model.save_pretrained(tmp_path / "source")
    summary = shardkit.convert(tmp_path / "source", tmp_path / "out", tp, dry_run=True)
    assert summary.format_version == format_version


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_full_size_hybrid_is_balanced(model_type, tmp_path):
    AutoConfig.for_model(model_type, dtype="bfloat16").save_pretrained(tmp_path)
    summary = shardkit.convert(tmp_path, tmp_path / "out", 8, dry_run=True)
    assert max(rank.bytes for rank in summary.ranks) <= 1.15 * summary.model_bytes / 8
