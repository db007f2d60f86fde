"""Sharded modules match the reference when called directly, and reject full-model methods."""

import copy

import pytest
import torch

import shardkit
from tests.utils.models import load_reference_model
from tests.utils.reference import get_error_message


def run_with_edited_copies(model):
    for name in ("lm_head", "model.embed_tokens"):
        module = copy.deepcopy(model.get_submodule(name))
        module.weight.data *= -2
        model.set_submodule(name, module)
    return model(torch.tensor([[5, 200, 7]])).logits.tolist()


def run_lm_head_variants(model):
    head = model.lm_head
    hidden_states = model.get_input_embeddings()(torch.tensor([[5, 200, 7]]))
    negated = copy.copy(head)
    negated._parameters = head._parameters | {"weight": torch.nn.Parameter(-head.weight, False)}
    logits = [head.forward(hidden_states), negated(hidden_states)]
    head.forward = lambda hidden_states: 3 * type(head).forward(head, hidden_states)
    return torch.cat([*logits, head(hidden_states)]).tolist()


def load_and_run(shards, run_model):
    return run_model(shardkit.load(shards, device="cpu").module)


@pytest.mark.parametrize("run_model", [run_with_edited_copies, run_lm_head_variants])
def test_vocab_parallel_logits_match_reference(run_model, source, shards, ranks):
    expected = torch.tensor(run_model(load_reference_model(source)))
    for logits in ranks(2).run(load_and_run, shards, run_model):
        torch.testing.assert_close(torch.tensor(logits), expected)


def run_expert_variants(model):
    experts = model.model.layers[0].mlp.experts
    hidden_states = model.model.embed_tokens(torch.tensor([5, 200, 7]))
    routing_inputs = (
        hidden_states / hidden_states.std(),
        torch.tensor([[0, 3], [3, 11], [1, 0]]),
        torch.full((3, 2), 0.5),
    )
    forward = experts.forward
    doubled = copy.deepcopy(experts)
    doubled.down_proj.data *= 2
    outputs = [experts(*routing_inputs), doubled(*routing_inputs), doubled.forward(*routing_inputs)]
    experts.forward = lambda *inputs: forward(*inputs).abs()
    outputs += [experts(*routing_inputs), forward(*routing_inputs)]
    experts.forward = lambda *inputs: 3 * type(experts).forward(experts, *inputs)
    return torch.cat([*outputs, experts(*routing_inputs)]).tolist()


def test_sharded_experts_match_reference(checkpoint, make_shards, ranks):
    source = checkpoint("mixtral")
    expected = torch.tensor(run_expert_variants(load_reference_model(source)))
    for outputs in ranks(2).run(load_and_run, make_shards(source, 2), run_expert_variants):
        torch.testing.assert_close(torch.tensor(outputs), expected)


def call_full_model_methods(shards, directory):
    model = shardkit.load(shards, device="cpu").module
    return [
        get_error_message(model.resize_token_embeddings, 212),
        get_error_message(model.model.resize_token_embeddings, 212),
        get_error_message(model.save_pretrained, directory),
        get_error_message(copy.deepcopy, model),
        get_error_message(copy.copy, model),
        get_error_message(copy.deepcopy, model.model.layers[0]),
    ]


def test_full_model_methods_are_rejected(shards, ranks, tmp_path):
    expected_messages = [
        "resize_token_embeddings() requires unsharded weights",
        "resize_token_embeddings() requires unsharded weights",
        "save_pretrained() requires unsharded weights",
        "cannot be copied",
        "cannot be copied",
        "cannot be copied",
    ]
    for messages in ranks(2).run(call_full_model_methods, shards, tmp_path / "saved"):
        for message, expected in zip(messages, expected_messages, strict=True):
            assert expected in message
    assert not (tmp_path / "saved").exists()
