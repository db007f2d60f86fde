"""Ranks with different inputs raise an error instead of all-reducing unrelated tensors."""

import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import shardkit
from tests.utils.models import load_reference_model
from tests.utils.reference import DEVICES, get_error_message, get_load_error

IDS = torch.arange(3, 11)[None]


def call_with_mismatched_inputs(shards, device):
    """Each call differs only on the last rank, and keeps the shapes of the all-reduces equal."""
    engine = shardkit.load(shards, device=device)
    ids = IDS.to(device)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    mask = torch.ones_like(ids)
    embeddings = engine.module.get_input_embeddings()(ids)
    mask[0, 0] = not is_last
    caches = [engine(ids[:, :length]).past_key_values for length in (2, 3)]

    def apply_guidance(_ids, scores):
        return scores - engine(ids + is_last).logits[:, -1]

    calls = [
        ("input_ids", partial(engine, ids + is_last)),
        ("input_ids", partial(engine.module.base_model, input_ids=ids + is_last)),
        ("attention_mask", partial(engine, ids, mask)),
        ("attention_mask", partial(engine, ids, attention_mask=mask if is_last else None)),
        ("position_ids", partial(engine, ids, position_ids=ids * (1 + is_last))),
        ("inputs_embeds", partial(engine, inputs_embeds=embeddings * (1 + is_last))),
        (
            "the cache's length",
            partial(engine, ids, past_key_values=None if is_last else caches[0]),
        ),
        ("past_key_values", partial(engine.generate, ids, past_key_values=caches[is_last])),
        ("attention_mask.full", partial(engine, ids, attention_mask={"full": mask})),
        ("is_causal", partial(engine, ids, is_causal=is_last)),
        ("use_cache", partial(engine, ids, use_cache=is_last)),
        ("use_cache", partial(engine, ids, use_cache=np.bool_(is_last))),
        ("logits_to_keep", partial(engine, ids, logits_to_keep=np.int64(is_last))),
        ("logits_to_keep", partial(engine, ids, logits_to_keep=[0, 1 + is_last])),
        ("logits_to_keep", partial(engine, ids, logits_to_keep=slice(0 + is_last, None))),
        ("top_k", partial(engine.generate, ids, top_k=np.int64(1 + is_last))),
        (
            "eos_token_id",
            partial(engine.generate, ids, **{"eos_token_id": None} if is_last else {}),
        ),
        ("logits_to_keep", partial(engine, ids, logits_to_keep=np.arange(2) + is_last)),
        ("input", partial(engine.module.get_input_embeddings(), ids + is_last)),
        ("input", partial(engine.module.lm_head, embeddings * (1 + is_last))),
        (
            "input_ids",
            partial(engine.generate, ids, max_new_tokens=2, logits_processor=[apply_guidance]),
        ),
    ]
    messages = [(name, get_error_message(call)) for name, call in calls]
    # Ranks may differ in positional or keyword passing, and in output options.
    output = engine(input_ids=ids, output_hidden_states=True) if is_last else engine(ids)
    return messages, output.logits.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_mismatched_inputs_are_rejected(device, source, shards, ranks):
    expected = load_reference_model(source)(IDS).logits
    for messages, logits in ranks(3).run(call_with_mismatched_inputs, shards, device):
        for name, message in messages:
            assert "Ranks 0 and 2 called" in message and f"values for {name}." in message
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)


def load_with_mismatched_config(shards):
    config = transformers.AutoConfig.from_pretrained(shards)
    is_last_rank = os.environ["RANK"] == "1"
    config.rms_norm_eps *= 1 + is_last_rank
    with torch.device("meta"):
        # The check must ignore these two attributes.
        config.output_hidden_states = is_last_rank
        config.scales = torch.ones(2)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return get_load_error(shards, model=model)


def test_ranks_must_load_models_with_the_same_config(shards, ranks):
    for message in ranks(2).run(load_with_mismatched_config, shards):
        assert "called load() with different values for config.rms_norm_eps." in message


def call_with_strided_input(shards):
    engine = shardkit.load(shards, device="cpu")
    token = IDS[:, -1][None]
    tokens = engine.generate(token, max_new_tokens=1)
    return engine(token).logits.argmax().item(), tokens[0, -1].item()


def test_inputs_may_have_any_strides(source, shards, ranks):
    expected = load_reference_model(source)(IDS[:, -1:]).logits.argmax().item()
    assert ranks(2).run(call_with_strided_input, shards) == [(expected, expected)] * 2


def call_different_models(shards):
    """Disable shared memory, as between hosts, so that all models use the same process group."""
    with mock.patch("shardkit.distributed.communicator.create_shm_communicator", return_value=None):
        engine = [shardkit.load(shards, device="cpu") for _ in range(2)][dist.get_rank()]
        return get_error_message(engine, IDS), get_error_message(
            engine.generate, IDS, max_new_tokens=1
        )


def test_ranks_must_call_the_same_model(shards, ranks):
    for messages in ranks(2).run(call_different_models, shards):
        assert all("different values for the model." in message for message in messages)


def decode_mismatched_encoder_outputs(shards):
    model = shardkit.load(shards, device="cpu").module
    encoder_outputs = [model.encoder(IDS + offset, output_attentions=True) for offset in range(2)]
    call = partial(model, decoder_input_ids=IDS)
    message = get_error_message(call, encoder_outputs=encoder_outputs[dist.get_rank()])
    return message, call(encoder_outputs=encoder_outputs[0]).logits.tolist()


def test_mismatched_encoder_outputs_are_rejected(checkpoint, make_shards, ranks):
    source = checkpoint("t5")
    expected = load_reference_model(source)(IDS, decoder_input_ids=IDS).logits
    for message, logits in ranks(2).run(decode_mismatched_encoder_outputs, make_shards(source, 2)):
        assert "different values for encoder_outputs." in message
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)


def run_lm_head_with_vmap(shards, rows):
    return torch.vmap(shardkit.load(shards, device="cpu").module.lm_head)(rows).tolist()


def test_input_check_supports_vmap(source, shards, ranks):
    head = load_reference_model(source).lm_head
    rows = torch.randn(3, 2, head.in_features, generator=torch.manual_seed(0))
    for logits in ranks(2).run(run_lm_head_with_vmap, shards, rows):
        torch.testing.assert_close(torch.tensor(logits), head(rows))
