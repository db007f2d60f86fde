"""Hybrid models whose recurrent mixers are sharded, on real ranks."""

from unittest import mock

import pytest
from transformers import AutoModelForCausalLM
from transformers.models.falcon_h1 import modeling_falcon_h1

import shardkit
from shardkit import ShardkitError
from shardkit.plan.mixer_block import Mixer
from shardkit.shards.reader.shard_reader import ShardReader
from tests.integration.test_round_trips import assert_bit_identical
from tests.utils.files import read_directory
from tests.utils.models import make_prompts, randomize_weights
from tests.utils.reference import (
    assert_matches_reference,
    compare_with_reference,
    get_error_message,
    get_load_error,
)
from tests.utils.tiny_configs import create_tiny_config

DENSE_NEMOTRON = {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}
# One case for each mechanism: (model type, config overrides).
DEFAULT_CASES = {
    "gated-delta-net": ("qwen3_5_text", {}),
    "kimi-delta-attention": ("kimi_linear", {}),
    "mamba2-without-experts": ("nemotron_h", DENSE_NEMOTRON),
}
SLOW_CASES = {
    **{
        model_type: (model_type, {})
        for model_type in [
            "bailing_hybrid",
            "bamba",
            "falcon_h1",
            "granitemoehybrid",
            "lara_mini",
            "nemotron_h",
            "olmo_hybrid",
            "qwen3_5_moe_text",
            "qwen3_next",
            "qwen4_exp_text",
            "qwen4_moe_text",
            "qwen4_text",
        ]
    },
    "gate-before-norm": ("falcon_h1", {"mamba_norm_before_gate": False, "mamba_proj_bias": True}),
    "no-norm": ("falcon_h1", {"mamba_rms_norm": False}),
    "uneven-groups": ("falcon_h1", {"mamba_n_groups": 4}),
    "uneven-grouped-layout": (
        "qwen3_next",
        {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    ),
    "granite-without-experts": ("granitemoehybrid", {"num_local_experts": 0}),
    "latent-experts": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True}),
}


def save_tiny_model(directory, model_type, **overrides):
    config = create_tiny_config(model_type, **overrides)
    randomize_weights(AutoModelForCausalLM.from_config(config)).save_pretrained(directory)
    return directory


def list_replicated_matrices(shards):
    with ShardReader(shards) as reader:
        tensors = reader.manifest.tensors
    return [name for name, tensor in tensors.items() if len(tensor.shape) > 1 and not tensor.split]


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *(pytest.param(*case, id=name) for name, case in DEFAULT_CASES.items()),
        *(
            pytest.param(*case, id=name, marks=pytest.mark.slow)
            for name, case in SLOW_CASES.items()
        ),
    ],
)
def test_hybrid_matches_reference_and_merges(model_type, overrides, ranks, tmp_path):
    source = save_tiny_model(tmp_path / "source", model_type, **overrides)
    for tp in (2, 3):
        shards = tmp_path / f"tp{tp}"
        shardkit.convert(source, shards, tp)
        assert not [
            name
            for name in list_replicated_matrices(shards)
            if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight"))
        ]
        assert_matches_reference(
            ranks(tp).run(compare_with_reference, source, shards, new_tokens=4)
        )
        assert_bit_identical(shardkit.merge(shards, tmp_path / f"merged{tp}"), source)


@pytest.fixture(scope="module")
def falcon_source(make_session_directory):
    return save_tiny_model(make_session_directory("falcon_h1"), "falcon_h1")


def test_shards_with_replicated_mixers_remain_valid(falcon_source, ranks, tmp_path, caplog):
    shards = tmp_path / "shards"
    with mock.patch.object(Mixer, "create_splits", return_value={}):
        assert shardkit.convert(falcon_source, shards, 2).format_version == 1
    files = read_directory(shards)
    shardkit.verify(shards, against=falcon_source)
    shardkit.convert(falcon_source, shards, 2)
    assert read_directory(shards) == files
    assert "Use --force to shard those tensors" in caplog.text
    assert_matches_reference(ranks(2).run(compare_with_reference, falcon_source, shards))


@pytest.mark.parametrize("replicated_name", ["A_log", "out_proj.weight"])
def test_partly_replicated_mixer_is_rejected(replicated_name, falcon_source, ranks, tmp_path):
    create_splits = Mixer.create_splits

    def create_incomplete_splits(mixer, model_spec, path, tp):
        splits = create_splits(mixer, model_spec, path, tp)
        del splits[f"{path}.{replicated_name}"]
        return splits

    with mock.patch.object(Mixer, "create_splits", create_incomplete_splits):
        shardkit.convert(falcon_source, tmp_path, 2)
    with pytest.raises(ShardkitError, match=f"{replicated_name} has split=None"):
        shardkit.verify(tmp_path, against=falcon_source)
    for message in ranks(2).run(get_load_error, tmp_path):
        assert "layers.0.mamba" in message


def call_with_fused_output_projection(shards):
    def run_fused_kernel(states, *args, outproj_weight, **kwargs):
        return states[..., : outproj_weight.shape[1]] @ outproj_weight.T

    engine = shardkit.load(shards, device="cpu")
    for layer in engine.module.model.layers:
        layer.mamba.training = True  # transformers uses this kernel only in training mode.
    with mock.patch.object(
        modeling_falcon_h1, "mamba2_split_conv1d_scan_combined", run_fused_kernel
    ):
        return get_error_message(engine, **make_prompts([3]), use_cache=False)


def test_fused_kernel_that_skips_all_reduce_raises(falcon_source, make_shards, ranks):
    for message in ranks(2).run(call_with_fused_output_projection, make_shards(falcon_source, 2)):
        assert "without the all-reduce of model.layers.0.mamba.out_proj" in message


def collect_convolution_strides(shards):
    engine = shardkit.load(shards, device="cpu")
    convolve = modeling_falcon_h1.causal_conv1d_fn
    with mock.patch.object(modeling_falcon_h1, "causal_conv1d_fn", wraps=convolve) as spy:
        for lengths, use_cache in [([1], True), ([1, 1], True), ([7, 5], True), ([7, 5], False)]:
            engine(**make_prompts(lengths), use_cache=use_cache)
    return [call.args[0].stride() for call in spy.call_args_list]


def test_convolution_input_has_strides_that_causal_conv1d_accepts(
    falcon_source, make_shards, ranks
):
    """Each rank has 4 heads, so the width of its input projection is not a multiple of 8."""
    for strides in ranks(2).run(collect_convolution_strides, make_shards(falcon_source, 2)):
        assert strides
        for batch_stride, _, token_stride in strides:
            assert token_stride == 1 or batch_stride % 8 == token_stride % 8 == 0
