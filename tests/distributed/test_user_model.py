"""Loading shards into a meta model that is passed as `model=`."""

import logging
from operator import attrgetter
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import shardkit
from tests.utils.models import (
    build_meta_models_in_all_dtypes,
    compute_logit_error,
    get_meta_context,
    load_reference_model,
    make_prompts,
)
from tests.utils.reference import DEVICES, TOLERANCE, assert_matches_reference, compare_models


def compare_user_model(source, shards, style):
    with get_meta_context(style):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    engine = shardkit.load(shards, model=model, device="cpu")
    assert engine.module is model
    return compare_models(engine, load_reference_model(source), make_prompts([9, 4]), 8)


@pytest.mark.parametrize("style", ["torch", "accelerate", "deepspeed"])
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt_neo"])
def test_user_model_matches_reference(name, style, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    assert_matches_reference(
        ranks(2).run(compare_user_model, source, make_shards(source, 2), style)
    )


def find_mismatched_tensors(source, shards, dtype, device):
    """Return, per meta model variant, the tensors that differ from `from_pretrained`'s."""
    reference = load_reference_model(source, dtype).to(device)
    mismatches = {}
    for variant, model in build_meta_models_in_all_dtypes(source).items():
        shardkit.load(shards, model=model, dtype=dtype, device=device, kernel_inject=False)
        for name, tensor in [*reference.named_parameters(), *reference.named_buffers()]:
            actual = attrgetter(name)(model)
            if actual.dtype != tensor.dtype or not actual.equal(tensor):
                mismatches.setdefault(variant, []).append(name)
    return mismatches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gemma3", "gptj", "deepseek_v3"])
@pytest.mark.parametrize("device", DEVICES)
def test_user_model_dtypes_are_ignored(device, name, dtype, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    assert ranks(1).run(find_mismatched_tensors, source, make_shards(source, 1), dtype, device) == [
        {}
    ]


class LlamaWithPositionalArgument(transformers.LlamaForCausalLM):
    def __init__(self, config, argument):
        super().__init__(config)


class LlamaWithKeywordArgument(transformers.LlamaForCausalLM):
    def __init__(self, config, **options):
        super().__init__(config)
        self.argument = options["argument"]


class LlamaWrapper(transformers.LlamaPreTrainedModel):
    def __init__(self, config, argument):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, argument, bias=False)
        self.post_init()

    def forward(self, **inputs):
        return self.lm_head(self.model(**inputs)[0])


def compute_custom_class_errors(source, shards):
    config = AutoConfig.from_pretrained(source)
    inputs = make_prompts([60])
    errors = []
    for model_class in (LlamaWithPositionalArgument, LlamaWithKeywordArgument, LlamaWrapper):
        with torch.device("meta"):
            model = model_class(config, argument=config.vocab_size).bfloat16()
        output = shardkit.load(shards, model=model, device="cpu")(**inputs)
        errors.append(
            compute_logit_error(
                getattr(output, "logits", output), load_reference_model(source)(**inputs)[0]
            )
        )
    return errors


def test_cast_model_with_extra_constructor_arguments_matches_reference(
    checkpoint, make_shards, ranks
):
    source = checkpoint("llama")
    for errors in ranks(2).run(compute_custom_class_errors, source, make_shards(source, 2)):
        assert all(error < TOLERANCE for error in errors)


def load_with_initialized_buffers(shards, device):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shards))
    rotary = model.model.rotary_emb
    rotary.inv_freq = torch.zeros(rotary.inv_freq.shape, device=device)
    model.register_buffer("user_buffer", torch.tensor([1.0, 2.0]), persistent=False)
    with mock.patch.object(logging.getLogger("shardkit"), "warning") as warning:
        shardkit.load(shards, model=model, device=device, kernel_inject=False)
    assert {buffer.device.type for buffer in model.buffers()} == {device}
    return (
        rotary.inv_freq.tolist(),
        model.user_buffer.tolist(),
        [c.args[0] for c in warning.call_args_list],
    )


@pytest.mark.parametrize("device", DEVICES)
def test_computed_buffers_are_reset_and_user_buffers_are_kept(
    device, checkpoint, make_shards, ranks
):
    source = checkpoint("llama")
    [(inv_freq, user_buffer, warnings)] = ranks(1).run(
        load_with_initialized_buffers, make_shards(source, 1), device
    )
    assert inv_freq == load_reference_model(source).model.rotary_emb.inv_freq.tolist()
    assert user_buffer == [1, 2]
    assert (
        len(warnings) == 1 and "model.rotary_emb.inv_freq differed from the values" in warnings[0]
    )


class LlamaWithTableBuffer(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.zeros(3), persistent=False)

    def _init_weights(self, module):
        super()._init_weights(module)
        if module is self:
            self.table = torch.ones(self.config.width, dtype=torch.float32)


def load_table_buffer(shards, width):
    with get_meta_context("accelerate"):
        model = LlamaWithTableBuffer(AutoConfig.from_pretrained(shards))
    model.config.width = width
    shardkit.load(shards, model=model, dtype="bfloat16", device="cpu")
    return model.table.tolist()


@pytest.mark.parametrize("width", [3, 5])
def test_buffer_reassigned_by_init_weights_is_kept(width, checkpoint, make_shards, ranks):
    shards = make_shards(checkpoint("llama"), 1)
    assert ranks(1).run(load_table_buffer, shards, width) == [[1] * width]
