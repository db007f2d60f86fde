"""Compares sharded models with the transformers reference, in fp32 on CPU ranks."""

from itertools import product

import pytest

import shardkit
from shardkit.plan import attention_block
from tests.utils.models import KERNEL_MODELS, MODELS, RELATED_MODELS
from tests.utils.reference import TOLERANCE, assert_matches_reference, compare_with_reference


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        pytest.param(name, tp, marks=pytest.mark.slow if name in RELATED_MODELS else ())
        for name, tp in [*product(MODELS, [2, 3]), *product(KERNEL_MODELS, [1])]
    ],
)
def test_tiny_model_matches_reference(name, tp, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    assert_matches_reference(ranks(tp).run(compare_with_reference, source, make_shards(source, tp)))


@pytest.mark.parametrize(
    "config_overrides",
    [{"num_attention_heads": 3}, {"vocab_size": 4}, {"intermediate_size": 5}],
    ids=str,
)
def test_minimal_partitions_match_reference(config_overrides, checkpoint, make_shards, ranks):
    source = checkpoint("llama", **config_overrides)
    assert_matches_reference(ranks(3).run(compare_with_reference, source, make_shards(source, 3)))


def test_reference_comparison_detects_incorrect_split(checkpoint, ranks, tmp_path, monkeypatch):
    """Each rank gets the other's KV heads. All shapes and checksums are still valid."""
    get_head_ranges = attention_block._get_head_ranges

    def get_swapped_head_ranges(layout, width, heads, local_heads):
        other_heads = heads.ranks[1 - heads.ranks.index(local_heads)]
        return get_head_ranges(layout, width, heads, other_heads if layout == "kv" else local_heads)

    monkeypatch.setattr(attention_block, "_get_head_ranges", get_swapped_head_ranges)
    shardkit.convert(checkpoint("llama"), tmp_path, 2)
    results = ranks(2).run(compare_with_reference, checkpoint("llama"), tmp_path)
    assert results[0]["error"] > 100 * TOLERANCE
    with pytest.raises(AssertionError):
        assert_matches_reference(results)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "tp"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 3, marks=pytest.mark.slow),
        pytest.param("EleutherAI/gpt-neo-125m", 2, marks=pytest.mark.slow),
        pytest.param("openai-community/gpt2", 2, marks=pytest.mark.slow),
        pytest.param("EleutherAI/pythia-70m", 2, marks=pytest.mark.slow),
        pytest.param("google-t5/t5-small", 3, marks=pytest.mark.slow),
        pytest.param("google/flan-t5-base", 2, marks=pytest.mark.slow),
        pytest.param("google-bert/bert-base-uncased", 2, marks=pytest.mark.slow),
        pytest.param("facebook/bart-large-cnn", 2, marks=pytest.mark.slow),
    ],
)
def test_real_model_matches_reference(repo, tp, make_shards, ranks, caplog):
    shards = make_shards(repo, tp, "float32")
    # The masked LM does not use BERT's pooler.
    assert ("has no parameter" in caplog.text) == ("bert" in repo)
    texts = ["DeepSpeed is", "The three largest cities in France, in order, are"]
    results = ranks(tp).run(compare_with_reference, repo, shards, texts, new_tokens=32)
    print(f"{repo} at TP {tp}: logit error {max(result['error'] for result in results):.1e}")
    assert_matches_reference(results)
