"""Compares an engine with a transformers reference model, usually inside a rank process."""

import pytest
import torch
from transformers import AutoTokenizer

import shardkit
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts

TOLERANCE = 1e-4
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS = [
    ("cpu", "gloo"),
    pytest.param("cuda", "gloo", marks=pytest.mark.gpu),
    pytest.param("cuda", "nccl", marks=pytest.mark.gpu),
]
"""(device, backend) pairs."""


def compare_with_reference(source, shards, texts=None, new_tokens=8, **options):
    """Load `shards` and return `compare_models` of the engine and the reference at `source`."""
    engine = shardkit.load(shards, **{"device": "cpu"} | options)
    if texts:
        tokenizer = AutoTokenizer.from_pretrained(shards, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    else:
        inputs = make_prompts([11, 7, 1], vocab_size=engine.config.get_text_config().vocab_size)
    inputs = {name: tensor.to(engine.device) for name, tensor in inputs.items()}
    return compare_models(
        engine, load_reference_model(source).to(engine.device), inputs, new_tokens
    )


def compare_models(engine, reference, inputs, new_tokens):
    return compare_outputs(*(run_model(model, inputs, new_tokens) for model in (engine, reference)))


@torch.no_grad()
def run_model(model, inputs, new_tokens):
    """Return the logits of a forward pass and of greedy decoding, and the chosen tokens."""
    forward_inputs = dict(inputs)
    token_mask = inputs.get("attention_mask")
    if model.config.is_encoder_decoder:
        # An encoder of images or audio has no token ids that the decoder could reuse.
        prompts = inputs if "input_ids" in inputs else make_prompts([7] * get_batch_size(inputs))
        token_mask = prompts["attention_mask"]
        forward_inputs |= {
            "decoder_input_ids": prompts["input_ids"],
            "decoder_attention_mask": token_mask,
        }
    output = model(**forward_inputs)[0]
    logits = [output[token_mask.bool()] if output.ndim == 3 else output]
    tokens = logits[0].argmax(-1)
    if model.can_generate():
        settings = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, **settings)
        logits.append(torch.stack(output.logits))
        tokens = output.sequences
    return {"logits": logits, "tokens": tokens.tolist()}


def get_batch_size(inputs):
    return len(next(iter(inputs.values())))


def compare_outputs(actual, expected):
    """Return the largest logit error between two results of `run_model`, and their tokens."""
    pairs = zip(actual["logits"], expected["logits"], strict=True)
    errors = torch.tensor([compute_logit_error(*pair) for pair in pairs])
    error = errors.max().item()  # Unlike Python's max, this propagates NaN.
    return {"error": error, "tokens": actual["tokens"], "reference_tokens": expected["tokens"]}


def assert_matches_reference(results):
    for result in results:
        assert result["error"] < TOLERANCE
        assert result["tokens"] == result["reference_tokens"]


def get_error_message(function, *args, **kwargs):
    """Return the message of the ShardkitError that the call raises, or None.

    For returning an error from a rank process. In the test's process, use `pytest.raises`.
    """
    try:
        function(*args, **kwargs)
    except shardkit.ShardkitError as error:
        return str(error)
    return None


def get_load_error(shards, **options):
    return get_error_message(shardkit.load, shards, **{"device": "cpu"} | options)
