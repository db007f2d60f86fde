"""Real vLLM loads bit-identical tensors from shards and their source. Run by `make test-vllm`."""

import json
import os
import shutil

import pytest

import shardkit
from tests.utils.fake_hub import FakeHub, configure_client
from tests.utils.files import edit_config, edit_manifest, edit_weights, flip_byte, get_part_path
from tests.utils.loopback import run_isolated
from tests.utils.vllm_launcher import run_vllm_jobs
from tests.utils.vllm_models import MULTIMODAL_TYPES, QUANTIZED_CASES, TEXT_TYPES, write_checkpoint

TP = 2
REPO = "user/shards"
FOUR_KV_HEADS = {"num_key_value_heads": 4}
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
# About 200 MB each, so that a rank's slices span many checksum blocks. vLLM pads the vocabulary,
# so its rank 0 needs rows of shardkit's rank 1.
LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64, "vocab_size": 8003}
LARGE_DENSE = LARGE | FOUR_KV_HEADS | {"intermediate_size": 3072, "num_hidden_layers": 8}
LARGE_EXPERTS = LARGE | FOUR_KV_HEADS | {"moe_intermediate_size": 768, "num_experts": 8}


def create_job(
    directory, name, *, shards_tp=TP, conversion=None, arguments=(), edit=None, **overrides
):
    """Write a checkpoint and its shards, and return the `vllm serve` arguments for each.

    `conversion` has options that change the weights. The checkpoint is then the merged shards.
    """
    source = directory / "source"
    shards = directory / "shards"
    write_checkpoint(source, name, **overrides)
    if edit:
        edit(source)
    shardkit.convert(source, shards, shards_tp, **conversion or {})
    if conversion:
        source = shardkit.merge(shards, directory / "merged")
    return [str(source), *arguments], [str(shards), "--load-format", "shardkit", *arguments]


def override_config(**fields):
    return ["--hf-overrides", json.dumps(fields)]


def remove_dtype(source):
    edit_config(source, dtype=None)
    edit_weights(source, lambda weights: {key: value.half() for key, value in weights.items()})


def add_prediction_layer(source):
    """Make the last layer DeepSeek's multi-token predictor, which shards keep in `unused/`."""
    edit_config(source, num_hidden_layers=3, num_nextn_predict_layers=1)

    def add_tensors(weights):
        norm = weights["model.norm.weight"]
        tensors = {
            "enorm": norm + 1,
            "hnorm": norm + 2,
            "shared_head.norm": norm + 3,
            "eh_proj": norm[:, None] * norm.repeat(2),
        }
        return weights | {f"model.layers.3.{name}.weight": tensors[name] for name in tensors}

    edit_weights(source, add_tensors)


def enable_speculation(**settings):
    return ["--speculative-config", json.dumps(settings | {"num_speculative_tokens": 1})]


# name: (model type, options of `create_job`)
VALID_MODELS = {name: (name, {}) for name in [*TEXT_TYPES, *MULTIMODAL_TYPES, *QUANTIZED_CASES]} | {
    f"{name}-from-tp{tp}": (name, {"shards_tp": tp})
    for name in (
        "llama",
        "qwen3_moe",
        "deepseek_v3",
        "gemma3_text",
        "gpt_neox",
        "phi3",
        "qwen3-gptq",
        "deepseek_v3-fp8",
    )
    for tp in (1, 3, 4)
}
VALID_MODELS |= {
    f"{name}-converted-to-{scheme}": (name, WIDE | sizes | {"conversion": {"quantize": scheme}})
    for name, sizes in [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 256})]
    for scheme in ("int8", "fp8", "int4")
    if (name, scheme) != ("qwen3_moe", "int8")  # vLLM needs its CUDA kernel for these experts.
}
VALID_MODELS |= {
    "text-only": ("gemma3", {"conversion": {"text_only": True}}),
    "quantized-by-vllm": ("qwen3", WIDE | {"arguments": ["--quantization", "fp8_per_tensor"]}),
    "multi-token-prediction": (
        "deepseek_v3",
        {"edit": add_prediction_layer, "arguments": enable_speculation(method="mtp")},
    ),
    "one-kv-head": ("qwen3", {"num_key_value_heads": 1}),
    "tied-in-name-only": (
        "qwen3",
        {"edit": lambda source: edit_config(source, tie_word_embeddings=True)},
    ),
    "float16-unlabelled": ("llama", {"edit": remove_dtype}),
    "cast-by-vllm": ("qwen3_moe", {"arguments": ["--dtype", "float16"]}),
    "expert-parallel": ("qwen3_moe", {"arguments": ["--enable-expert-parallel"]}),
    "embedding-model": ("qwen3", {"arguments": ["--convert", "embed"]}),
    "transformers-backend": ("mixtral", {"arguments": ["--model-impl", "transformers"]}),
}
LARGE_MODELS = {
    "fp8": ("qwen3-fp8", LARGE_DENSE | {"head_dim": 128, "num_hidden_layers": 12}),
    "dense": ("qwen3", LARGE_DENSE),
    "dense-from-tp4": ("qwen3", LARGE_DENSE | {"shards_tp": 4}),
    "experts": ("qwen3_moe", LARGE_EXPERTS),
    "experts-from-tp4": ("qwen3_moe", LARGE_EXPERTS | {"shards_tp": 4}),
}


def create_invalid_jobs(root):
    jobs = {
        name: create_job(root / name, "llama")
        for name in ("corrupt-part", "corrupt-config", "not-shards", "default-loader")
    }
    part = get_part_path(root / "corrupt-part/shards", 1)
    flip_byte(part, part.stat().st_size - 1)
    flip_byte(root / "corrupt-config/shards/config.json", 20)
    jobs["not-shards"][1][0] = jobs["not-shards"][0][0]
    del jobs["default-loader"][1][1:]
    # vLLM's own loader accepts each of these.
    jobs["unset-bias"] = create_job(
        root / "unset-bias", "llama", arguments=override_config(attention_bias=True)
    )
    jobs["unset-head"] = create_job(
        root / "unset-head",
        "mistral",
        arguments=override_config(tie_word_embeddings=False),
        tie_word_embeddings=True,
    )
    for name, model_type, key in [
        ("unset-expert", "qwen3_moe", "layers.1.mlp.experts.5.up_proj.weight"),
        ("unset-projection", "qwen3", "layers.1.self_attn.k_proj.weight"),
    ]:
        jobs[name] = create_job(root / name, model_type)
        omit_source_key(root / name / "shards", f"model.{key}")
    return jobs


def omit_source_key(shards, key):
    """Rename `key` to one that vLLM skips, as it does with a key that it does not know."""

    def rename_key(fields):
        skipped_key = json.dumps("model.layers.0.self_attn.rotary_emb.inv_freq")
        fields["tensors"] = json.loads(
            json.dumps(fields["tensors"])
            .replace(f"[{json.dumps(key)}", f"[{skipped_key}")
            .replace(f", {json.dumps(key)},", f", {skipped_key},")
        )

    edit_manifest(shards, rename_key)


def run_jobs_with_hub(root, jobs):
    """Return the reports, and the weight bytes that the Hub sent for each directory."""
    hub = FakeHub()
    environment = hub.get_environment(root / "hub-cache")
    with configure_client(environment):
        for name in ("dense", "dense-from-tp4"):
            shardkit.push(root / name / "shards", REPO)
    hub.sent.clear()
    source_arguments, (_, *arguments) = jobs["dense"]
    jobs = jobs | {"hub": (source_arguments, [REPO, *arguments])}
    jobs = {name: [[*arguments, "-tp", str(TP)] for arguments in job] for name, job in jobs.items()}
    reports = run_vllm_jobs(TP, root, jobs, environment)
    return reports, hub.sent


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """All the models share one pair of ranks."""
    root = tmp_path_factory.mktemp("plugin")
    jobs = create_invalid_jobs(root) | {
        name: create_job(root / name, model_type, **options)
        for name, (model_type, options) in (VALID_MODELS | LARGE_MODELS).items()
    }
    speculation = enable_speculation(method="draft_model", model=jobs["qwen3"][0][0])
    jobs["draft-checkpoint"] = [[*arguments, *speculation] for arguments in jobs["qwen3"]]
    yield run_isolated(os.environ, run_jobs_with_hub, root, jobs, timeout=None)
    shutil.rmtree(root)


@pytest.fixture
def results(launch):
    """results[name] is each rank's report."""
    return launch[0]


def assert_bit_identical(report):
    assert report.get("different") == [], report
    assert report["equal"] >= 20
    assert report["read_bytes"] > 0
    assert report["deferred_count"] == 0  # The model does not keep the shards open.


@pytest.mark.parametrize("name", [*VALID_MODELS, "draft-checkpoint"])
def test_every_tensor_on_every_rank_is_bit_identical(name, results):
    for report in results[name]:
        assert_bit_identical(report)


@pytest.mark.parametrize("name", [*LARGE_MODELS, "hub"])
def test_each_rank_reads_about_its_own_share(name, results):
    for rank, report in enumerate(results[name]):
        assert_bit_identical(report)
        fraction = report["read_bytes"] / report["total_bytes"]
        print(
            f"rank {rank}: {report['read_bytes']:,} of {report['total_bytes']:,} ({fraction:.1%})"
        )
        assert fraction < 0.55


def test_hub_sends_one_tp_size_about_once(launch, results):
    sent = [(path, count) for path, count in launch[1] if path.endswith(".safetensors")]
    assert {path.partition("/")[0] for path, _ in sent} == {f"tp{TP}"}
    assert sum(count for _, count in sent) < 1.1 * results["hub"][0]["total_bytes"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("corrupt-part", "do not match their checksums"),
        ("corrupt-config", "config.json is corrupt or was edited"),
        ("not-shards", "has no shardkit.json"),
        ("default-loader", "Cannot find any model weights"),
        ("unset-bias", "unset: model.layers.0.self_attn.o_proj.bias"),
        ("unset-head", "unset: lm_head.weight."),
        ("unset-expert", "unset: model.layers.1.mlp.experts.routed_experts.w13_weight."),
        ("unset-projection", "unset: model.layers.1.self_attn.qkv_proj.weight.k."),
    ],
)
def test_invalid_load_is_an_error(name, message, results):
    assert message in results[name][-1].get("error", ""), results[name]
    assert "reference_error" not in results[name][-1]
