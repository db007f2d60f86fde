"""A sharded block runs its collective or raises, whatever replaces or wraps its modules."""

import copy
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import shardkit
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.reference import TOLERANCE, get_error_message

SHARDED_MODULES = [
    ("llama", "model.layers.1.self_attn.o_proj"),
    ("llama", "model.layers.1.mlp.down_proj"),
    ("llama", "model.embed_tokens"),
    ("llama", "lm_head"),
    ("opt", "model.decoder.layers.0.fc2"),
    ("gpt2", "transformer.h.0.attn.c_proj"),
    ("mixtral", "model.layers.0.mlp.experts"),
]
# The ids are in range for each rank's embedding rows, so only the check can reject a call.
INPUTS = make_prompts([7], vocab_size=100)


class Wrapper(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def create_local_forward(module):
    """Return a function that computes this rank's part of the result, with no collective."""
    return lambda *args: type(module).__base__.forward(module, *args)


def replace_sharded_module(source, shards, path):
    model = shardkit.load(shards, device="cpu").module
    module = model.get_submodule(path)
    local_forward = create_local_forward(module)
    model(**INPUTS)
    with mock.patch.object(module, "forward", local_forward):
        messages = [get_error_message(model, **INPUTS)]
    model.set_submodule(path, Wrapper(local_forward))
    messages.append(get_error_message(model, **INPUTS))
    expected = load_reference_model(source)(**INPUTS).logits
    errors = []
    for replacement in (Wrapper(module), module):
        model.set_submodule(path, replacement)
        errors.append(compute_logit_error(model(**INPUTS).logits, expected))
    return messages, errors


@pytest.mark.parametrize(("name", "path"), SHARDED_MODULES)
def test_replacement_module_must_run_the_collective(name, path, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    operation = "all-gather" if path == "lm_head" else "all-reduce"
    for messages, errors in ranks(2).run(
        replace_sharded_module, source, make_shards(source, 2), path
    ):
        assert all(f"without the {operation} of {path}," in message for message in messages)
        assert all(error < TOLERANCE for error in errors)


def bypass_down_proj(shards):
    model = shardkit.load(shards, device="cpu").module
    layer = model.model.layers[0]
    mlp = layer.mlp

    def forward(hidden_states):
        return (
            mlp.act_fn(mlp.gate_proj(hidden_states)) * mlp.up_proj(hidden_states)
        ) @ mlp.down_proj.weight.T

    with mock.patch.object(mlp, "forward", forward):
        messages = [get_error_message(model, **INPUTS)]
    layer.mlp = Wrapper(forward)
    messages.append(get_error_message(model, **INPUTS))
    layer.mlp = mlp
    linear = nn.Linear(1, 1, bias=False)
    linear.weight = mlp.down_proj.weight
    mlp.down_proj = linear
    return [
        *messages,
        get_error_message(model, **INPUTS),
        get_error_message(mlp, torch.ones(1, 96)),
    ]


def test_block_that_bypasses_output_projection_raises(shards, ranks):
    for messages in ranks(2).run(bypass_down_proj, shards):
        assert all("all-reduce of model.layers.0.mlp.down_proj," in message for message in messages)


def rearrange_layers(source, shards):
    logits = []
    for model in (shardkit.load(shards, device="cpu").module, load_reference_model(source)):
        first, second = model.model.layers
        first.mlp, second.mlp = second.mlp, first.mlp
        del model.model.layers[1]
        logits.append(model(inputs_embeds=torch.linspace(-1, 1, 288).view(1, 3, 96)).logits)
    return compute_logit_error(*logits)


def test_modules_may_be_moved_or_left_uncalled(source, shards, ranks):
    assert all(error < TOLERANCE for error in ranks(2).run(rearrange_layers, source, shards))


PROMPT_LEARNING_OPTIONS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
PEFT_CONFIGS = {
    "lora": peft.LoraConfig(),
    "lora all-linear": peft.LoraConfig(target_modules="all-linear"),
    "lora o_proj": peft.LoraConfig(target_modules=["o_proj"]),
    "lora vocabulary": peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "lora modules_to_save": peft.LoraConfig(modules_to_save=["lm_head"]),
    "dora": peft.LoraConfig(use_dora=True),
    "ia3": peft.IA3Config(),
    "layer norm": peft.LNTuningConfig(),
    "trainable tokens": peft.TrainableTokensConfig(token_indices=[5, 200]),
    "prefix tuning": peft.PrefixTuningConfig(**PROMPT_LEARNING_OPTIONS),
    "prompt tuning": peft.PromptTuningConfig(**PROMPT_LEARNING_OPTIONS),
    "p-tuning": peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT_LEARNING_OPTIONS),
}


def apply_adapter(source, shards, config, directory):
    """Return the error messages of PEFT's entry points, and the logit error afterwards."""
    engine = shardkit.load(shards, device="cpu")
    model = engine.module
    messages = [
        get_error_message(peft.get_peft_model, model, config),
        get_error_message(peft.get_peft_model, engine, config),
        get_error_message(peft.PeftModel.from_pretrained, model, directory),
    ]
    if not config.is_prompt_learning:
        messages.append(get_error_message(peft.inject_adapter_in_model, config, model))
        messages.append(get_error_message(model.load_adapter, str(directory)))
    return messages, compute_logit_error(
        model(**INPUTS).logits, load_reference_model(source)(**INPUTS).logits
    )


def save_adapter(source, name, directory):
    """Return the reference model with an adapter whose weights change its logits."""
    torch.manual_seed(0)
    model = peft.get_peft_model(
        load_reference_model(source), copy.deepcopy(PEFT_CONFIGS[name])
    ).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory, save_embedding_layers=False)
    return model


@pytest.mark.parametrize("name", PEFT_CONFIGS)
def test_peft_is_rejected_above_tp_1(name, source, shards, ranks, tmp_path):
    save_adapter(source, name, tmp_path / "adapter")
    arguments = (source, shards, PEFT_CONFIGS[name], tmp_path / "adapter")
    for messages, error in ranks(2).run(apply_adapter, *arguments):
        assert all("tp_size=2. Merge the adapter" in message for message in messages)
        assert error < TOLERANCE  # The model is unchanged.


@pytest.mark.parametrize("name", PEFT_CONFIGS)
@torch.no_grad()
def test_peft_matches_the_reference_at_tp_1(name, checkpoint, make_shards, tmp_path):
    source = checkpoint("llama")
    reference = save_adapter(source, name, tmp_path)
    model = shardkit.load(make_shards(source, 1), device="cpu").module
    adapted = peft.PeftModel.from_pretrained(model, tmp_path, torch_device="cpu")
    assert compute_logit_error(adapted(**INPUTS).logits, reference(**INPUTS).logits) < TOLERANCE
