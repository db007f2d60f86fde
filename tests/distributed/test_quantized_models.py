"""Running quantized shards, against transformers on the values that they represent."""

import shutil
import weakref
from unittest import mock

import peft
import pytest
import torch

import shardkit
from shardkit import ShardkitError
from shardkit.runtime.quantized import local_weight
from tests.utils import fake_op
from tests.utils.decode_graphs import GRAPH_LOADERS, record_replays
from tests.utils.files import edit_config, edit_weights
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.quantized_checkpoints import CASES, get_quantized_source
from tests.utils.quantized_formats import FORMATS
from tests.utils.reference import (
    BACKENDS,
    DEVICES,
    TOLERANCE,
    assert_matches_reference,
    compare_models,
    compare_with_reference,
    get_error_message,
)

# tests/unit/test_dequantization.py covers every format, so the default run needs only some.
SLOW_CASES = FORMATS.keys() - {"gptq-desc-act", "ct-w4a16-asymmetric"}
SLOW_CASES |= {"deepseek-v4", "qwen3-vl-moe", "qwen3.5-moe", "qwen3-moe-nvfp4", "hrm-divided-fp8"}
SLOW_CASES |= {"deepseek-v3-awq"}
Q_PROJ = "model.layers.0.self_attn.q_proj"


def compare_case(ranks, name, shards, **options):
    reference = get_quantized_source(name).reference
    return ranks.run(compare_with_reference, reference, shards, new_tokens=2, **options)


def count_weight_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_CASES else name for name in CASES],
)
@pytest.mark.parametrize("tp", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_quantized_shards_match_reference(name, tp, ranks, make_shards):
    shards = make_shards(get_quantized_source(name).directory, tp)
    assert_matches_reference(compare_case(ranks(tp), name, shards))


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v4", "gptq-desc-act"])
def test_unconverted_checkpoint_matches_reference(name, device, backend, ranks):
    source = get_quantized_source(name).directory
    assert_matches_reference(compare_case(ranks(2, backend), name, source, device=device))


@pytest.mark.parametrize("name", ["fp8", "ct-w4a16", "gptq"])
def test_comparison_detects_a_misplaced_scale(name, tmp_path):
    source = get_quantized_source(name)
    directory = shutil.copytree(source.directory, tmp_path / "source")
    key = f"model.layers.0.mlp.down_proj.{FORMATS[name].scale_suffix}"
    edit_weights(directory, lambda weights: weights | {key: weights[key].roll(1, 1)})
    result = compare_with_reference(source.reference, directory, new_tokens=1)
    assert result["error"] > 100 * TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3-moe-fp8", "gpt-oss"])
def test_bfloat16_is_accurate_and_stays_quantized(name, device, make_shards):
    source = get_quantized_source(name)
    shards = make_shards(source.directory, 1, "bfloat16")
    engine = shardkit.load(shards, device=device)
    plain = shardkit.load(source.reference, device=device, dtype="bfloat16")
    inputs = make_prompts([9], device)
    expected = load_reference_model(source.reference).to(device)(**inputs).logits
    errors = [compute_logit_error(model(**inputs).logits, expected) for model in (engine, plain)]
    assert errors[0] < 2 * errors[1]
    assert count_weight_bytes(engine) == shardkit.inspect(shards).ranks[0].bytes
    assert count_weight_bytes(engine) < 0.7 * count_weight_bytes(plain)


def test_estimate_equals_the_size_of_the_shards(make_shards):
    source = get_quantized_source("qwen3-moe-fp8").directory
    for location in (source, make_shards(source, 2)):
        weight_bytes = {each.tp: each.weight_bytes for each in shardkit.estimate(location).sizes}
        for tp in (2, 3):
            ranks = shardkit.inspect(make_shards(source, tp)).ranks
            assert weight_bytes[tp] in [rank.bytes for rank in ranks]


@pytest.mark.parametrize("load", GRAPH_LOADERS)
@pytest.mark.parametrize("name", ["gptq-desc-act", "qwen3-moe-nvfp4"])
def test_decode_steps_are_captured(name, load):
    source = get_quantized_source(name)
    engine = load(source.directory)
    reference = load_reference_model(source.reference).to(engine.device)
    with record_replays() as graphs:
        result = compare_models(engine, reference, make_prompts([5], engine.device), 8)
    assert_matches_reference([result])
    assert graphs


def test_only_routed_experts_are_dequantized():
    model = shardkit.load(get_quantized_source("qwen3-moe-fp8").directory, device="cpu").module
    experts = model.model.layers[1].mlp.experts
    arguments = torch.randn(3, 96), torch.tensor([[0, 5], [5, 7], [7, 0]]), torch.rand(3, 2)
    with mock.patch.object(local_weight, "dequantize", wraps=local_weight.dequantize) as dequantize:
        experts(*arguments)
    assert [call.args[1]["weight"].ndim for call in dequantize.call_args_list] == [2] * 3 * 3


def test_fused_kernels_are_never_used():
    source = get_quantized_source("gptq")
    assert fake_op.load(source.reference, dtype="bfloat16").kernel_inject
    assert not fake_op.load(source.directory, dtype="bfloat16").kernel_inject
    with pytest.raises(ShardkitError, match="do not read quantized weights"):
        fake_op.load(source.directory, kernel_inject=True)


def reload_and_compare(first, second, other_scheme, reference, device):
    engine = shardkit.load(first, device=device)
    errors = [get_error_message(engine.reload, each) for each in (other_scheme, reference)]
    engine.reload(second)
    inputs = make_prompts([7, 3], engine.device)
    reference_model = load_reference_model(reference).to(engine.device)
    return errors, compare_models(engine, reference_model, inputs, 2)


@pytest.mark.parametrize("device", DEVICES)
def test_reload_accepts_only_the_same_quantization(device, ranks, make_shards):
    first = make_shards(get_quantized_source("gptq-desc-act").directory, 2)
    second = get_quantized_source("gptq-desc-act", seed=1)
    other_scheme = get_quantized_source("gptq").directory
    for errors, result in ranks(2).run(
        reload_and_compare, first, second.directory, other_scheme, second.reference, device
    ):
        assert all("quantized or partitioned differently" in error for error in errors)
        assert_matches_reference([result])


def test_casting_the_model_keeps_the_stored_tensors():
    model = shardkit.load(get_quantized_source("fp8").directory, device="cpu").module
    layer = model.get_submodule(Q_PROJ)
    expected = layer.weight.bfloat16()
    model.to(torch.bfloat16)
    assert [buffer.dtype for buffer in layer.buffers()] == [torch.float8_e4m3fn, torch.float32]
    assert torch.equal(layer.weight, expected)
    assert model(**make_prompts([3])).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.copy_(layer.weight * 2),
        lambda layer: layer.weight.__setitem__(0, 0),
        lambda layer: layer.weight[:, :8].zero_(),
        lambda layer: layer.weight.detach().chunk(2)[0].T.clamp_(-1, 1),
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight * 2)),
    ],
)
def test_editing_a_quantized_weight_is_rejected(edit):
    model = shardkit.load(get_quantized_source("fp8").directory, device="cpu").module
    with pytest.raises(ShardkitError, match="quantized weight cannot be edited"):
        edit(model.get_submodule(Q_PROJ))


def test_quantized_head_is_not_tied_to_the_embedding(tmp_path):
    source = get_quantized_source("quantized-vocabulary")
    directory = shutil.copytree(source.directory, tmp_path / "source")
    edit_config(directory, tie_word_embeddings=True)
    assert_matches_reference([compare_with_reference(source.reference, directory, new_tokens=1)])
    edit_weights(directory, lambda weights: {k: v for k, v in weights.items() if "head" not in k})
    with pytest.raises(ShardkitError, match=r"tied to another parameter\. Convert with --dequan"):
        shardkit.load(directory, device="cpu")


def test_peft_runs_on_quantized_layers_but_cannot_merge_into_them():
    source = get_quantized_source("ct-w4a16")
    models = []
    for model in (
        shardkit.load(source.directory, device="cpu").module,
        load_reference_model(source.reference),
    ):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)))
    inputs = make_prompts([5])
    assert compute_logit_error(*(model(**inputs).logits for model in models)) < TOLERANCE
    with pytest.raises(ShardkitError, match="quantized weight cannot be edited"):
        models[0].merge_and_unload()


@pytest.mark.parametrize("name", ["ct-w4a16", "qwen3-moe-fp8"])
def test_backward_pass_dequantizes_again_instead_of_keeping_the_weights(name):
    source = get_quantized_source(name)
    model = shardkit.load(source.directory, device="cpu").module
    embeddings = torch.randn(1, 2, model.config.hidden_size, requires_grad=True)
    references = []
    dequantize = local_weight.dequantize

    def record_weight(*args, **kwargs):
        weight = dequantize(*args, **kwargs)
        references.append(weakref.ref(weight.untyped_storage()))
        return weight

    with mock.patch.object(local_weight, "dequantize", record_weight):
        logits = model(inputs_embeds=embeddings).logits
    assert references
    assert all(reference() is None for reference in references)
    expected_logits = load_reference_model(source.reference)(inputs_embeds=embeddings).logits
    torch.testing.assert_close(
        *(
            torch.autograd.grad(each.square().mean(), embeddings)
            for each in (logits, expected_logits)
        )
    )


def test_save_pretrained_is_rejected(tmp_path):
    model = shardkit.load(get_quantized_source("fp8").directory, device="cpu").module
    with pytest.raises(ShardkitError, match="shardkit merge"):
        model.save_pretrained(tmp_path)


def test_load_zero3_rejects_quantized_weights(ranks):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    source = get_quantized_source("gptq").directory
    for message in ranks(2).run(get_error_message, shardkit.load_zero3, source, config):
        assert "GPTQ int4" in message
        assert "--dequantize" in message
