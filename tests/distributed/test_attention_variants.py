"""Cross-head norms, indexers, shared KV layers, grouped outputs and batched experts."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

import shardkit
from shardkit import ShardkitError
from shardkit.families import Embedding, Family
from shardkit.plan.families import REGISTERED_FAMILIES
from shardkit.plan.families.gemma import GEMMA4
from shardkit.plan.families.llama import GATED_MLP, GQA
from tests.integration.test_round_trips import assert_bit_identical
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.reference import assert_matches_reference, compare_with_reference
from tests.utils.tiny_configs import build_tiny_model, create_tiny_config

# With 2 KV heads, TP 3 gives uneven partitions and a replicated KV head.
TYPE_BY_MECHANISM = {
    "cross-head norm": "olmo2",
    "shared indexer": "glm_moe_dsa",
    "indexer per KV head": "minimax_m3_vl_text",
    "batched experts": "llama4_text",
    "grouped output": "deepseek_v4",
    "shared KV, k_eq_v and per-layer embedding": "gemma4_text",
    "replicated sparse MLP": "gemma3n_text",
    "tensors per KV head": "inkling_text",
}
OTHER_TYPES = [
    "axk2",
    "cohere",
    "deepseek_v32",
    "dots3_note_text",
    "flex_olmo",
    "flint",
    "gemma4_unified_text",
    "hunyuan_v1_dense",
    "hy_v4",
    "minicpm5_moe",
    "minimax_m2",
    "olmo3",
    "olmoe",
    "phi4_multimodal",
    "youtu",
]


def save_tiny_model(model_type, tmp_path):
    build_tiny_model(model_type).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def read_manifest(shards):
    return json.loads((shards / "shardkit.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "tp"),
    [
        pytest.param(
            model_type, tp, marks=pytest.mark.slow if tp == 2 or model_type in OTHER_TYPES else ()
        )
        for model_type in [*TYPE_BY_MECHANISM.values(), *OTHER_TYPES]
        for tp in (2, 3)
    ],
)
def test_type_matches_reference_and_merges_exactly(model_type, tp, ranks, tmp_path):
    source = save_tiny_model(model_type, tmp_path)
    shards = tmp_path / "shards"
    shardkit.convert(source, shards, tp)
    assert_matches_reference(ranks(tp).run(compare_with_reference, source, shards, new_tokens=4))
    assert_bit_identical(shardkit.merge(shards, tmp_path / "merged"), source)


@pytest.mark.parametrize(("tp", "format_version"), [(1, 1), (2, 2)])
def test_sharded_norm_requires_format_2(tp, format_version, tmp_path):
    shardkit.convert(save_tiny_model("olmo2", tmp_path), tmp_path / "shards", tp)
    assert read_manifest(tmp_path / "shards")["format_version"] == format_version


@torch.no_grad()
def compute_bfloat16_errors(source, shards):
    """Return the errors of the engine and of transformers, both against float32."""
    inputs = make_prompts([32, 32])
    expected = load_reference_model(source)(**inputs).logits
    engine = shardkit.load(shards, device="cpu", dtype="bfloat16")
    models = (engine, load_reference_model(source, torch.bfloat16))
    return [compute_logit_error(model(**inputs).logits, expected) for model in models]


def test_sharded_norm_is_accurate_in_bfloat16(ranks, tmp_path):
    source = save_tiny_model("olmo2", tmp_path)
    shardkit.convert(source, tmp_path / "shards", 3)
    for error, baseline in ranks(3).run(compute_bfloat16_errors, source, tmp_path / "shards"):
        assert error < 1.5 * baseline


def test_shards_with_replicated_per_layer_embedding_still_work(ranks, tmp_path):
    source = save_tiny_model("gemma4_text", tmp_path)
    shards = tmp_path / "shards"
    blocks = tuple(block for block in GEMMA4.blocks if not isinstance(block, Embedding))
    with mock.patch.dict(REGISTERED_FAMILIES, gemma4_text=Family(blocks)):
        shardkit.convert(source, shards, 2)
    assert not read_manifest(shards)["tensors"]["model.embed_tokens_per_layer.weight"]["split"]
    shardkit.verify(shards, against=source)
    assert_matches_reference(ranks(2).run(compare_with_reference, source, shards, new_tokens=4))


@pytest.mark.parametrize(
    ("model_type", "settings", "tp", "message"),
    [
        ("deepseek_v4", {}, 5, "tp=5 exceeds o_groups=4. Use --tp 4 or lower."),
        ("minimax_m3_vl_text", {"index_n_heads": 4}, 2, "index_n_heads=4 differs from"),
        *(
            (model_type, {}, 2, f"this {model_type} model: .* shardkit.load_zero3")
            for model_type in ("diffllama", "doge", "kolibri1_1")
        ),
    ],
)
def test_unsupported_config_is_rejected_with_next_step(model_type, settings, tp, message, tmp_path):
    create_tiny_config(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ShardkitError, match=message):
        shardkit.convert(tmp_path, tmp_path / "out", tp, dry_run=True)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("olmo2", {"norms": {"query_norm": "query"}}, "has no tensor query_norm.weight"),
        ("olmo2", {"per_kv_head": {"k_scale": 0}}, "has no tensor k_scale"),
        ("cohere", {"norms": {"q_norm": "query"}}, "is a CohereLayerNorm, but `norms` takes"),
        ("gemma4_text", {"optional_names": ("k_proj", "v_proj"), "follows": {}}, '"groups"'),
    ],
)
def test_invalid_attention_declaration_is_rejected(model_type, fields, message, tmp_path):
    create_tiny_config(model_type).save_pretrained(tmp_path)
    family = Family((replace(GQA, **fields), GATED_MLP))
    with (
        mock.patch.dict(REGISTERED_FAMILIES, {model_type: family}),
        pytest.raises(ShardkitError, match=re.escape(message)),
    ):
        shardkit.convert(tmp_path, tmp_path / "out", 2, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    ["gemma4_text", "llama4_text", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m2"],
)
def test_full_size_model_is_evenly_sharded(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type, dtype="bfloat16").save_pretrained(tmp_path)
    summary = shardkit.convert(tmp_path, tmp_path / "out", 8, dry_run=True)
    ratio = max(rank.bytes for rank in summary.ranks) * 8 / summary.model_bytes
    print(f"{model_type}: {summary.model_bytes / 1e9:.0f} GB, ratio {ratio:.3f}")
    assert ratio <= 1.15
