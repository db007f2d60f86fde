"""Sampling, pipelines and unsupported calls on a sharded model."""

import pytest
import torch
import torch.distributed as dist
import transformers

import shardkit
from tests.utils.models import load_reference_model, make_prompts
from tests.utils.reference import BACKENDS, get_error_message


def sample_with_rank_seed(source, shards, device):
    engine = shardkit.load(shards, device=device)
    inputs = make_prompts([5, 3], engine.module.device)
    results = []
    for model in (engine, load_reference_model(source).to(engine.module.device)):
        torch.manual_seed(dist.get_rank())
        calls = [model.generate(**inputs, do_sample=True, max_new_tokens=12) for _ in range(2)]
        results.append([tokens.tolist() for tokens in calls])
    return results


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_sampling_uses_rank_0_rng_state(device, backend, checkpoint, make_shards, ranks):
    source = checkpoint("llama")
    (actual, expected), (rank_1_actual, rank_1_reference) = ranks(2, backend).run(
        sample_with_rank_seed, source, make_shards(source, 2), device
    )
    assert actual == rank_1_actual == expected != rank_1_reference
    assert actual[0] != actual[1]


def get_invalid_call_errors(shards):
    engine = shardkit.load(shards, device="cpu")
    local_ids = torch.tensor([[5, 6 + dist.get_rank()]])
    with pytest.raises(IndexError):
        engine(input_ids=torch.tensor([[5, 211]]))
    return [
        get_error_message(engine.generate, input_ids=local_ids, max_new_tokens=2),
        get_error_message(engine.generate, **make_prompts([3]), max_new_tokens=2 + dist.get_rank()),
        get_error_message(engine, inputs_embeds=torch.ones(1, 2, 96, requires_grad=True)),
    ]


def test_mismatched_arguments_and_gradients_are_rejected(shards, ranks):
    for input_error, length_error, gradient_error in ranks(2).run(get_invalid_call_errors, shards):
        assert "input_ids" in input_error
        assert "max_new_tokens" in length_error
        assert "gradients" in gradient_error


def run_pipeline(repo, shards):
    tokenizer = transformers.AutoTokenizer.from_pretrained(shards)
    texts = []
    for model in (shardkit.load(shards, device="cpu").module, load_reference_model(repo)):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        torch.manual_seed(dist.get_rank())
        texts.append(
            pipeline("DeepSpeed is", max_new_tokens=8, do_sample=True)[0]["generated_text"]
        )
    return texts


@pytest.mark.hub
def test_text_generation_pipeline_matches_reference(make_shards, ranks):
    repo = "EleutherAI/gpt-neo-125m"
    (actual, expected), (rank_1_actual, _) = ranks(2).run(
        run_pipeline, repo, make_shards(repo, 2, "float32")
    )
    assert actual == rank_1_actual == expected
