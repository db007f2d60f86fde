"""Real vLLM loads bit-identical tensors from an export and its source. Run by `make test-vllm`."""

import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardkit
from tests.utils.files import edit_config, edit_weights
from tests.utils.loopback import run_isolated
from tests.utils.models import build_model
from tests.utils.vllm_launcher import run_vllm_jobs

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
# vLLM's CPU attention supports few head sizes. The vocabulary of 211 is odd.
SIZES = {"hidden_size": 128, "head_dim": 32}
TIED = {"tie_word_embeddings": True}
ONE_KV = {"num_key_value_heads": 1}


def make_source_writer(family, dtype=torch.bfloat16, edit=None, **changes):
    def write_source(directory):
        build_model(family, **SIZES | changes).to(dtype).save_pretrained(directory)
        if edit:
            edit(directory)

    return write_source


def cast_norms_to_float32(directory):
    edit_weights(
        directory, lambda w: {k: v.float() * 1.001 if v.ndim == 1 else v for k, v in w.items()}
    )


# name: (TP size, source writer, options of `prepare_job`)
VALID_EXPORTS = {
    f"{family}-{case}-tp{tp}": (tp, make_source_writer(family, **changes), {})
    for family in FAMILIES
    for case, tp, changes in [
        ("untied", 2, {}),
        ("tied", 2, TIED),
        ("one-kv-head", 2, ONE_KV),
        ("two-kv-heads", 4, {"num_key_value_heads": 2, "num_attention_heads": 8}),
        ("tied", 1, TIED),
    ]
} | {
    "biases": (2, make_source_writer("llama", attention_bias=True, mlp_bias=True, **ONE_KV), {}),
    "wide-heads": (2, make_source_writer("qwen3", head_dim=64), {}),
    "unpadded-vocabulary": (2, make_source_writer("qwen2", vocab_size=192), {}),
    "rank-of-padding-only": (4, make_source_writer("llama", vocab_size=70), {}),
    "tied-in-name-only": (
        2,
        make_source_writer("qwen3", edit=lambda directory: edit_config(directory, **TIED)),
        {},
    ),
    "float32": (2, make_source_writer("llama", torch.float32), {}),
    "float16-unlabelled": (
        2,
        make_source_writer(
            "llama", torch.half, lambda directory: edit_config(directory, dtype=None)
        ),
        {},
    ),
    "no-architectures": (2, make_source_writer("qwen2"), {"omitted_field": "architectures"}),
    "mixed-dtypes": (2, make_source_writer("mistral", edit=cast_norms_to_float32), {}),
    "cast": (2, make_source_writer("mistral", torch.float32), {"dtype": "float16"}),
    "from-tp3-shards": (2, make_source_writer("qwen2", **TIED), {"shards_tp": 3}),
    "many-parts": (2, make_source_writer("qwen3"), {"part_bytes": 100_000}),
}
GATE_UP = "model.layers.1.mlp.gate_up_proj.weight"
LM_HEAD = "lm_head.weight"
# name: (key of a tensor on the last rank, function that corrupts it)
CORRUPT_EXPORTS = {
    "swapped-halves": (GATE_UP, lambda tensor: tensor.roll(len(tensor) // 2, 0)),
    "undersized": (GATE_UP, lambda tensor: tensor[:-1]),
    "negative-zero-padding": (LM_HEAD, lambda tensor: tensor.masked_fill(tensor == 0, -0.0)),
}


def prepare_job(
    directory, tp, write_source, *, dtype=None, shards_tp=None, omitted_field=None, part_bytes=10**9
):
    """Write a source and its export, and return the `vllm serve` arguments for each."""
    source = directory / "source"
    out = directory / "out"
    write_source(source)
    if shards_tp:
        shardkit.convert(source, directory / "shards", shards_tp)
    config = (source / "config.json").read_text()
    if omitted_field:  # Only for the export: the default loader requires the field.
        edit_config(source, **{omitted_field: None})
    with mock.patch("shardkit.conversion.exporters.vllm.layout.MAX_FILE_BYTES", part_bytes):
        shardkit.export(directory / "shards" if shards_tp else source, out, tp, dtype=dtype)
    (source / "config.json").write_text(config)
    source_arguments = [str(source), "-tp", str(tp), "--dtype", dtype or "auto"]
    return source_arguments, [str(out), "--config", str(out / "vllm.yaml")]


def create_jobs(tp, root):
    jobs = {
        name: prepare_job(root / name, tp, write_source, **options)
        for name, (size, write_source, options) in VALID_EXPORTS.items()
        if size == tp
    }
    # An unpadded vocabulary is the case that the default loader is most likely to accept.
    for family in FAMILIES:
        name = f"{family}-no-load-format"
        source_arguments, (out, *_) = prepare_job(
            root / name, tp, make_source_writer(family, vocab_size=192, **TIED)
        )
        jobs[name] = source_arguments, [out, "-tp", str(tp)]
    if tp != 2:
        return jobs
    for name, (key, corrupt) in CORRUPT_EXPORTS.items():
        jobs[name] = prepare_job(root / name, tp, make_source_writer("llama"))
        path = root / name / "out/model-rank-1-part-0.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        save_file(tensors | {key: corrupt(tensors[key])}, path)
    for size in (1, 4):
        job = prepare_job(root / f"written-for-tp{size}", size, make_source_writer("llama"))
        jobs[f"written-for-tp{size}"] = [[*arguments, "-tp", "2"] for arguments in job]
    return jobs


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """results[tp][name] is each rank's report. All the models of one TP size share a launch."""
    reports_by_tp = {}
    for tp in (1, 2, 4):
        root = tmp_path_factory.mktemp(f"tp{tp}")
        jobs = create_jobs(tp, root)
        reports_by_tp[tp] = run_isolated(os.environ, run_vllm_jobs, tp, root, jobs, timeout=None)
    return reports_by_tp


@pytest.mark.parametrize("name", VALID_EXPORTS)
def test_every_tensor_on_every_rank_is_bit_identical(name, results):
    for report in results[VALID_EXPORTS[name][0]][name]:
        assert report.get("different") == [], report
        assert report["equal"] >= 23  # Ten per layer, the final norm, embedding and lm_head.


@pytest.mark.parametrize("name", CORRUPT_EXPORTS)
def test_comparison_detects_corruption_that_vllm_accepts(name, results):
    assert [report.get("different") for report in results[2][name]] == [
        [],
        [CORRUPT_EXPORTS[name][0]],
    ]


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_default_loader_rejects_export(family, tp, results):
    reports = results[tp][f"{family}-no-load-format"]
    assert all("error" in report for report in reports), reports


def test_vllm_rejects_too_many_ranks(results):
    first, second = results[2]["written-for-tp1"]
    assert "must match" in first["error"] and "Could not find checkpoint" in second["error"]


def test_vllm_accepts_too_few_ranks(results):
    """vLLM loads wrong weights without an error, which is why exports include vllm.yaml."""
    assert all(GATE_UP in report["different"] for report in results[2]["written-for-tp4"])
