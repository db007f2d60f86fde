"""`estimate` against the weights and the caches that real ranks hold."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import shardkit
from shardkit import ShardkitError
from shardkit.cli.app import app
from tests.utils.files import read_directory
from tests.utils.models import make_prompts
from tests.utils.tiny_configs import build_tiny_model

CONTEXT_LENGTH = 12
BATCH_SIZE = 2


def count_cache_bytes(cache):
    if hasattr(cache, "self_attention_cache"):
        return sum(
            map(count_cache_bytes, (cache.self_attention_cache, cache.cross_attention_cache))
        )
    byte_count = 0
    for layer in cache.layers if cache else []:
        # Between steps, a sliding-window layer keeps one token fewer than it attends to.
        token_count = getattr(layer, "sliding_window", CONTEXT_LENGTH)
        stored_bytes = layer.keys.nbytes + layer.values.nbytes
        byte_count += stored_bytes // layer.keys.shape[-2] * token_count
    return byte_count


@torch.no_grad()
def measure_rank(shards):
    engine = shardkit.load(shards, device="cpu")
    inputs = make_prompts([CONTEXT_LENGTH] * BATCH_SIZE)
    if engine.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    cache = getattr(engine(**inputs), "past_key_values", None)
    weights = {tensor.data_ptr(): tensor.nbytes for tensor in engine.state_dict().values()}
    return sum(weights.values()), count_cache_bytes(cache)


@pytest.mark.parametrize(
    "name", ["llama-gqa-tied", "gpt2", "gemma3", "falcon-7b", "deepseek_v3", "t5", "bert"]
)
def test_estimate_equals_the_largest_rank(name, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    expected = max(ranks(3).run(measure_rank, make_shards(source, 3)), key=sum)
    for location in (source, make_shards(source, 2)):
        estimate = shardkit.estimate(location, context_length=CONTEXT_LENGTH, batch_size=BATCH_SIZE)
        size = estimate.sizes[2]
        assert (size.tp, size.weight_bytes, size.kv_cache_bytes) == (3, *expected)


@torch.no_grad()
def measure_cache_bytes(model, token_count):
    cache = model(torch.ones(1, token_count, dtype=torch.long), use_cache=True).past_key_values
    return sum(
        tensor.nbytes
        for layer in cache.layers
        for tensor in tree_leaves(vars(layer))
        if torch.is_tensor(tensor)
    )


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v32",
        "deepseek_v4",
        "gemma4_text",
        "glm_moe_dsa",
        "hrm_text",
        "qwen4_exp_text",
    ],
)
def test_estimate_grows_like_the_cache_of_an_attention_variant(model_type, tmp_path):
    model = build_tiny_model(model_type)
    model.save_pretrained(tmp_path)
    short, long = (
        shardkit.estimate(tmp_path, context_length=length).sizes[0].kv_cache_bytes
        for length in (32, 64)
    )
    assert long - short == measure_cache_bytes(model, 64) - measure_cache_bytes(model, 32)


def test_command_reports_which_sizes_fit(source):
    (source / "model.safetensors").unlink()
    total_bytes = shardkit.estimate(source).sizes[2].total_bytes
    arguments = ["estimate", str(source), "--gpu-memory", f"{total_bytes}B"]
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert [size["fits"] for size in result["sizes"]] == [False, False, True, True]
    table = CliRunner().invoke(app, arguments).stdout
    assert [line.split()[-1] for line in table.splitlines()[-4:]] == ["no", "no", "yes", "yes"]


def test_hub_sources_download_no_weights(hub, source, shards):
    hub.add("org/model", read_directory(source))
    hub.add("org/shards", read_directory(shards))
    assert shardkit.estimate("org/model") == shardkit.estimate("org/shards")
    assert hub.count_weight_bytes_sent() < 10_000


@pytest.mark.parametrize(("text", "expected"), [("80GB", 80 * 10**9), ("1.5 GiB", 3 << 29)])
def test_gpu_memory_units(text, expected, source):
    assert shardkit.estimate(source, gpu_memory=text).gpu_memory_bytes == expected


@pytest.mark.parametrize(
    "option", [{"gpu_memory": "80"}, {"gpu_memory": "lots"}, {"gpu_memory": -1}, {"batch_size": 0}]
)
def test_invalid_option_is_named(option, source):
    with pytest.raises(ShardkitError, match=f"^{next(iter(option))}="):
        shardkit.estimate(source, **option)
