"""Backward compatibility: shards written by earlier releases still open."""

import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_manifest, list_part_names, read_directory
from tests.utils.models import compute_logit_error, load_reference_model
from tests.utils.reference import TOLERANCE

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Pinned, so that a regenerated fixture fails the test.
MANIFEST_DIGESTS = {
    "format-1/llama": "b6b20caa08ad8a13",
    "format-1/gpt_neox": "f1c303dbe8064fc0",
    "format-1/mixtral": "ee25e3ee48a1b12f",
    "format-1/llama-repeated-kv": "9208be67f7f1bc00",
    "format-2/llama-gptq": "f839dfbb087c1023",
    "format-2/llama-awq": "3547214aee3945c6",
    "format-2/qwen3_moe-fp8": "ae96969d10f754f8",
    "format-2/gpt_oss-mxfp4": "9578044799e65dd7",
    "format-2/llama-int4": "7669aaa92ebac44d",
    "format-2/llama-adapter": "2d1139e2ebff6a7c",
    "format-2/olmo2": "e854eda9a9cc890c",
    "format-2/bamba": "82531e679db36331",
}


def compute_error_against_recorded_logits(name, model=None):
    inputs = load_file(FIXTURES / f"{name}-logits.safetensors")
    recorded = inputs.pop("logits")
    token_mask = inputs["attention_mask"].bool()
    model = model or shardkit.load(FIXTURES / name, device="cpu", dtype="float32")
    return compute_logit_error(model(**inputs).logits[token_mask], recorded[token_mask])


@pytest.mark.parametrize("name", MANIFEST_DIGESTS)
def test_stored_shards_match_recorded_logits(name, ranks, tmp_path):
    assert f'"digest":"{MANIFEST_DIGESTS[name]}"' in (FIXTURES / name / "shardkit.json").read_text()
    assert shardkit.verify(FIXTURES / name).ranks == [0, 1]
    for tp in (2, 1):
        assert max(ranks(tp).run(compute_error_against_recorded_logits, name)) < TOLERANCE
    shards = FIXTURES / name
    assert name.startswith(f"format-{shardkit.inspect(shards).format_version}/")
    if shardkit.inspect(shards).quantization:  # transformers decodes only some schemes on a CPU.
        shardkit.convert(shards, tmp_path / "plain", 1, dequantize=True, dtype="float32")
        shards = tmp_path / "plain"
    merged = load_reference_model(shardkit.merge(shards, tmp_path / "merged"))
    assert compute_error_against_recorded_logits(name, merged) < TOLERANCE


# Its query heads are balanced, so each rank repeats KV heads: (0, 0, 1) and (1, 2, 2).
REPEATED_KV = FIXTURES / "format-1/llama-repeated-kv"
REPEATED_KV_SOURCE = FIXTURES / "format-1/llama-repeated-kv-source"
O_PROJ = "model.layers.0.self_attn.o_proj.weight"
K_PROJ = "model.layers.0.self_attn.k_proj.weight"


def get_kv_head_counts(shards):
    return [rank.kv_heads for rank in shardkit.inspect(shards).ranks]


@pytest.mark.parametrize("tp", [2, 3])
def test_repeated_kv_heads_reshard_like_their_source(tp, tmp_path):
    shardkit.convert(REPEATED_KV, tmp_path / "resharded", tp)
    shardkit.convert(REPEATED_KV_SOURCE, tmp_path / "converted", tp)
    assert list_part_names(tmp_path / "resharded") == list_part_names(tmp_path / "converted")
    shardkit.verify(REPEATED_KV, against=tmp_path / "converted")
    shardkit.verify(tmp_path / "converted", against=REPEATED_KV)


def test_repeated_kv_heads_verify_against_their_source():
    assert shardkit.verify(REPEATED_KV, against=REPEATED_KV_SOURCE).ranks == [0, 1]


def use_group_aligned_heads(fields):
    fields["heads"][O_PROJ]["ranks"] = [
        {"query": [0, 4], "kv": [0, 1]},
        {"query": [4, 6], "kv": [2]},
    ]


@pytest.mark.parametrize(
    "edit",
    [
        use_group_aligned_heads,
        lambda fields: fields["heads"][O_PROJ]["ranks"][0].update(kv=[0, 1, 1]),
        lambda fields: fields["tensors"][O_PROJ]["split"].update(role="column"),
        lambda fields: fields["tensors"][K_PROJ]["split"]["ranges"].reverse(),
    ],
)
def test_verify_rejects_wrong_plan_with_repeated_kv_heads(edit, tmp_path):
    shards = shutil.copytree(REPEATED_KV, tmp_path / "shards")
    edit_manifest(shards, edit)
    with pytest.raises(
        ShardkitError,
        match=re.escape("shardkit.json does not match the source: model.layers.0.self_attn."),
    ):
        shardkit.verify(shards, against=REPEATED_KV_SOURCE)


def test_convert_repartitions_repeated_kv_heads_only_with_force(tmp_path, caplog):
    shards = shutil.copytree(REPEATED_KV, tmp_path / "shards")
    shardkit.convert(REPEATED_KV_SOURCE, shards, 2)
    assert "Use --force" in caplog.text
    assert read_directory(shards) == read_directory(REPEATED_KV)
    assert get_kv_head_counts(shards) == [3, 3]
    shardkit.convert(REPEATED_KV_SOURCE, shards, 2, force=True)
    assert get_kv_head_counts(shards) == [2, 1]
