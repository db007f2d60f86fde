"""A user's modification to a model takes effect or raises an error. It is never ignored."""

import copy
from contextlib import ExitStack
from functools import partial, wraps
from itertools import product
from unittest import mock

import pytest
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.bloom.modeling_bloom import BloomAttention
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.llama import modeling_llama as llama

import shardkit
from shardkit import ShardkitError
from tests.utils import fake_op
from tests.utils.fake_op import LOADERS
from tests.utils.kernel_cases import FUSED, TP_LAYERS
from tests.utils.models import (
    KERNEL_MODELS,
    compute_logit_error,
    load_reference_model,
    make_prompts,
)
from tests.utils.reference import get_error_message

FP16_TOLERANCE = 0.02


@pytest.fixture
def make_source_and_shards(checkpoint, make_shards):
    def make_directories(name, tp):
        source = checkpoint(name, hidden_size=384)
        return source, make_shards(source, tp, "float16")

    return make_directories


def build_user_model(shards):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shards))


def halve_output(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, dict):
            return type(result)(last_hidden_state=result[0] / 2)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return wrapper


class HalvedLayer(llama.LlamaDecoderLayer):
    forward = halve_output(llama.LlamaDecoderLayer.forward)


class TanhMLP(llama.LlamaMLP):
    def __init__(self, config):
        super().__init__(config)
        self.act_fn = torch.nn.Tanh()


def compute_scaled_attention(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, 3 * query, *args, **kwargs)


def use_scaled_attention(layer):
    AttentionInterface.register("scaled", compute_scaled_attention)
    AttentionMaskInterface.register("scaled", sdpa_mask)
    layer.self_attn.config = copy.copy(layer.self_attn.config)
    layer.self_attn.config._attn_implementation = "scaled"


def add_scale_hook(layer):
    projection = layer.mlp.down_proj
    projection.scale = 3
    projection.register_forward_hook(
        lambda module, _, output: output * module.scale if module is projection else None
    )


def halve_mlps(module, _, output):
    return output / 2 if isinstance(module, llama.LlamaMLP) else None


LAYER_EDITS = {
    "forward": lambda layer: setattr(layer.mlp, "forward", halve_output(layer.mlp.forward)),
    "subclass": lambda layer: setattr(layer, "__class__", HalvedLayer),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "attribute": lambda layer: setattr(layer.self_attn, "is_causal", False),
    "attention": use_scaled_attention,
    "hook": lambda layer: layer.mlp.down_proj.register_forward_hook(lambda _, __, out: out.abs()),
    "hook bound to its module": add_scale_hook,
    "restored forward": lambda layer: setattr(
        layer.mlp.down_proj, "forward", layer.mlp.down_proj.forward
    ),
    "pre-hook": lambda layer: layer.self_attn.o_proj.register_forward_pre_hook(
        lambda _, args, kwargs: ((-args[0],), kwargs), with_kwargs=True
    ),
}
PATCHES = {
    "mlp": lambda: patch_forward(llama.LlamaMLP),
    "layer": lambda: patch_forward(llama.LlamaDecoderLayer),
    "model": lambda: patch_forward(llama.LlamaModel),
    "bloom forward": lambda: patch_forward(BloomAttention),
    "bloom signature": lambda: patch_forward_signature(BloomAttention),
    "bloom method": lambda: mock.patch.object(
        BloomAttention, "_reshape", halve_output(BloomAttention._reshape)
    ),
    "function": lambda: mock.patch.object(llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "inner function": lambda: mock.patch.object(llama, "rotate_half", partial(torch.mul, other=2)),
    "cohere's function": lambda: mock.patch.object(llama, "rotate_half", cohere.rotate_half),
    "cohere's class": lambda: mock.patch.object(llama, "LlamaRMSNorm", cohere.CohereLayerNorm),
    "torch's forward": lambda: mock.patch.object(llama.LlamaMLP, "forward", torch.nn.Tanh.forward),
    "class": lambda: mock.patch.object(llama, "LlamaMLP", TanhMLP),
    "norm": lambda: mock.patch.object(llama, "LlamaRMSNorm", torch.nn.RMSNorm),
    "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(halve_mlps),
}


def patch_forward(module_class):
    return mock.patch.object(module_class, "forward", halve_output(module_class.forward))


def patch_forward_signature(module_class):
    forward = halve_output(module_class.forward)
    return mock.patch.object(
        module_class, "forward", lambda self, x, *a, **k: forward(self, x, *a, **k)
    )


def compute_engine_error(engine, reference):
    logits = engine(**make_prompts([9], engine.module.device)).logits
    return compute_logit_error(logits.cpu(), reference(**make_prompts([9])).logits)


def compute_layer_edit_errors(load, source, shards, before_loading):
    errors = {}
    for name, edit in LAYER_EDITS.items():
        user_model = build_user_model(shards)
        reference = load_reference_model(source)
        engine = None if before_loading else load(shards, model=user_model)
        assert before_loading or engine.kernel_inject
        for model in (user_model, reference):
            edit(model.model.layers[1])
        errors[name] = compute_engine_error(engine or load(shards, model=user_model), reference)
    return errors


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("before_loading", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_edited_layer_matches_reference(tp, before_loading, load, make_source_and_shards, ranks):
    results = ranks(tp).run(
        compute_layer_edit_errors, load, *make_source_and_shards("llama", tp), before_loading
    )
    for errors in results:
        assert not {name: error for name, error in errors.items() if not error < FP16_TOLERANCE}


def compute_patch_error(load, source, shards, patch, before_loading):
    with ExitStack() as patches:
        if before_loading:
            patches.enter_context(PATCHES[patch]())
        engine = load(shards)
        reference = load_reference_model(source)
        if not before_loading:
            assert engine.kernel_inject
            patches.enter_context(PATCHES[patch]())
        if patch == "torch's forward" and engine.tp_size > 1:  # This MLP calls no projection.
            with pytest.raises(ShardkitError, match="LlamaMLP returned without the all-reduce"):
                compute_engine_error(engine, reference)
            return None
        return compute_engine_error(engine, reference)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("patch", PATCHES)
def test_patched_library_matches_reference(patch, load, make_source_and_shards, ranks):
    name = "bloom" if patch.startswith("bloom") else "llama"
    for tp, before_loading in product((1, 2), (False, True)):
        errors = ranks(tp).run(
            compute_patch_error, load, *make_source_and_shards(name, tp), patch, before_loading
        )
        assert all(error is None or error < FP16_TOLERANCE for error in errors)


def load_with_wrapped_projection(shards):
    user_model = build_user_model(shards)
    projection = user_model.model.layers[1].mlp.down_proj
    projection.forward = halve_output(projection.forward)
    return get_error_message(shardkit.load, shards, model=user_model, device="cpu")


def test_row_parallel_layer_with_custom_forward_is_rejected(shards, ranks):
    for message in ranks(2).run(load_with_wrapped_projection, shards):
        assert "model.layers.1.mlp.down_proj has a custom forward" in message


def call_with_patched_linear(shards):
    engine = shardkit.load(shards, device="cpu")
    with patch_forward(torch.nn.Linear):
        return get_error_message(engine, **make_prompts([5]))


def test_linear_patch_after_load_is_rejected(shards, ranks):
    for message in ranks(2).run(call_with_patched_linear, shards):
        assert "Linear.forward was patched" in message


def call_without_all_reduce(shards):
    user_model = build_user_model(shards)
    projection = user_model.model.layers[1].mlp.down_proj
    original_forward = projection.forward
    engine = fake_op.load(shards, model=user_model)
    messages = []
    for forward in (original_forward, lambda x: x @ projection.weight.T):
        with mock.patch.object(projection, "forward", halve_output(projection.forward)):
            engine(**make_prompts([5]))
        with mock.patch.object(projection, "forward", forward):
            messages.append(get_error_message(engine, **make_prompts([5])))
    engine(**make_prompts([5]))
    return messages, engine.last_path


def test_forward_without_all_reduce_is_rejected(make_source_and_shards, ranks):
    _, shards = make_source_and_shards("llama", 2)
    for messages, path in ranks(2).run(call_without_all_reduce, shards):
        assert ["without the all-reduce" in message for message in messages] == [True, True]
        assert path == FUSED


def run_compiled_then_eager(load, source, shards):
    torch.compiler.reset()
    engine = load(shards)
    reference = load_reference_model(source)
    inputs = make_prompts([9], engine.module.device)
    with torch.no_grad():
        logits = torch.compile(engine.module, backend="eager", fullgraph=True)(**inputs).logits
    compiled_path = engine.last_path
    engine(**inputs)
    return (
        compute_logit_error(logits.cpu(), reference(**make_prompts([9])).logits),
        compiled_path,
        engine.last_path,
    )


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("tp", [1, 2])
def test_fused_model_compiles_as_one_graph(tp, name, load, make_source_and_shards, ranks):
    for error, *paths in ranks(tp).run(
        run_compiled_then_eager, load, *make_source_and_shards(name, tp)
    ):
        assert error < FP16_TOLERANCE and paths == [TP_LAYERS, FUSED]


def test_patched_reset_parameters_keeps_fused_kernels(make_source_and_shards):
    _, shards = make_source_and_shards("llama", 1)
    with mock.patch.object(torch.nn.Linear, "reset_parameters", lambda _: None):
        engine = fake_op.load(shards)
    engine(**make_prompts([5]))
    assert engine.last_path == FUSED


def get_unmodified_model_path(shards):
    engine = fake_op.load(shards, model=build_user_model(shards)).eval()
    engine(**make_prompts([5]))
    return engine.last_path


@pytest.mark.parametrize("name", KERNEL_MODELS)
def test_unmodified_model_keeps_fused_kernels_after_eval(name, make_source_and_shards, ranks):
    _, shards = make_source_and_shards(name, 2)
    assert ranks(2).run(get_unmodified_model_path, shards) == [FUSED] * 2


def test_unbuildable_config_falls_back_to_tp_layers(make_source_and_shards):
    _, shards = make_source_and_shards("llama", 1)
    user_model = build_user_model(shards)
    user_model.config.pad_token_id = user_model.config.vocab_size
    engine = fake_op.load(shards, model=user_model)
    engine(**make_prompts([5]))
    assert engine.last_path == TP_LAYERS


def compute_logits_with_edited_buffers(engine, in_place):
    for module in engine.module.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            edited = buffer.triu(-2) if buffer.dtype == torch.bool else buffer.flip(-1)
            setattr(module, name, buffer.copy_(edited) if in_place else edited)
    return engine(**make_prompts([30], engine.module.device)).logits


def compute_buffer_edit_error(load, shards, in_place, inference_mode):
    """Return the logit error as a fraction of the change that the edit causes."""
    with torch.inference_mode(inference_mode), torch.no_grad():
        fused = load(shards)
        unfused = load(shards, kernel_inject=False)
        original_logits = fused(**make_prompts([30], fused.module.device)).logits
        assert fused.last_path == FUSED
        actual, expected = (
            compute_logits_with_edited_buffers(engine, in_place) for engine in (fused, unfused)
        )
    return compute_logit_error(actual, expected) / compute_logit_error(original_logits, expected)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", ["gpt_neo", "gptj", "llama"])
def test_edited_buffer_takes_effect(name, load, make_source_and_shards, ranks):
    _, shards = make_source_and_shards(name, 1)
    for in_place, inference_mode in [(False, False), (True, False), (True, True)]:
        [error] = ranks(1).run(compute_buffer_edit_error, load, shards, in_place, inference_mode)
        assert error < 0.1
