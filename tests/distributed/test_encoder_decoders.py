"""Whisper on audio features, and the tensors that BART and Marian checkpoints omit."""

import pytest
import torch
import transformers

import shardkit
from tests.integration.test_round_trips import load_all_tensors
from tests.utils.files import edit_weights
from tests.utils.models import (
    WHISPER,
    build_model,
    compute_logit_error,
    load_reference_model,
    randomize_weights,
)
from tests.utils.reference import TOLERANCE, assert_matches_reference, compare_with_reference
from tests.utils.tiny_configs import create_tiny_config


def make_tiny_features():
    shape = (2, WHISPER["num_mel_bins"], 2 * WHISPER["max_source_positions"])
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def compare_transcriptions(source, shards, features, **settings):
    """Return the comparison of tokens and logits, and each model's token timestamps."""
    models = (shardkit.load(shards, device="cpu"), load_reference_model(source))
    settings["attention_mask"] = torch.ones(features.shape[0], features.shape[-1], dtype=torch.long)
    outputs = [
        model.generate(features, return_token_timestamps=True, **settings) for model in models
    ]
    tokens = [output["sequences"] for output in outputs]
    logits = [model(features, decoder_input_ids=tokens[1]).logits for model in models]
    return {
        "error": compute_logit_error(*logits),
        "tokens": tokens[0].tolist(),
        "reference_tokens": tokens[1].tolist(),
        "timestamps": outputs[0]["token_timestamps"].tolist(),
        "reference_timestamps": outputs[1]["token_timestamps"].tolist(),
    }


def assert_same_transcriptions(results):
    assert_matches_reference(results)
    for result in results:
        assert len(set(result["reference_timestamps"][0])) > 1
        assert result["timestamps"] == result["reference_timestamps"]


def test_whisper_tokens_and_timestamps_match_reference(ranks, tmp_path):
    source = tmp_path / "source"
    shards = tmp_path / "shards"
    model = build_model("whisper", transformers.AutoModelForSpeechSeq2Seq, eos_token_id=2)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        no_timestamps_token_id=210,
        alignment_heads=[[0, 1], [1, 2], [1, 5]],  # One on each rank.
    )
    model.save_pretrained(source)
    shardkit.convert(source, shards, 3)
    assert_same_transcriptions(
        ranks(3).run(compare_transcriptions, source, shards, make_tiny_features(), max_new_tokens=8)
    )


@torch.no_grad()
def compute_classification_error(source, shards):
    models = (shardkit.load(shards, device="cpu"), load_reference_model(source))
    return compute_logit_error(*(model(make_tiny_features()).logits for model in models))


def test_whisper_encoder_matches_reference(ranks, tmp_path):
    source = tmp_path / "source"
    model = build_model("whisper", transformers.AutoModelForAudioClassification, num_labels=5)
    model.save_pretrained(source)
    shardkit.convert(source, tmp_path / "shards", 2)
    assert max(ranks(2).run(compute_classification_error, source, tmp_path / "shards")) < TOLERANCE


@pytest.mark.hub
@pytest.mark.slow
def test_real_whisper_matches_reference(make_shards, ranks):
    repo = "openai/whisper-tiny"
    shards = make_shards(repo, 2, "float32")
    seconds = torch.arange(5 * 16000) / 16000
    chirp = torch.sin(2 * torch.pi * (200 + 100 * seconds) * seconds) * torch.sin(9 * seconds)
    processor = transformers.AutoProcessor.from_pretrained(shards)
    features = processor(chirp.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    results = ranks(2).run(
        compare_transcriptions, repo, shards, features, min_new_tokens=12, max_new_tokens=12
    )
    print(f"{repo} at TP 2: logit error {max(result['error'] for result in results):.1e}")
    assert_same_transcriptions(results)


def test_bart_without_final_logits_bias_matches_reference(ranks, tmp_path):
    source = tmp_path / "source"
    build_model("bart").save_pretrained(source)
    edit_weights(
        source, lambda weights: {key: weights[key] for key in weights if key != "final_logits_bias"}
    )
    shardkit.convert(source, tmp_path / "shards", 2)
    assert_matches_reference(ranks(2).run(compare_with_reference, source, tmp_path / "shards"))


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, 3])
def test_marian_matches_reference(tp, ranks, tmp_path):
    source = tmp_path / "source"
    shards = tmp_path / "shards"
    model = transformers.AutoModelForSeq2SeqLM.from_config(create_tiny_config("marian"))
    randomize_weights(model).save_pretrained(source)
    shardkit.convert(source, shards, tp)
    assert_matches_reference(ranks(tp).run(compare_with_reference, source, shards))
    # The merged checkpoint also has the computed position embeddings.
    merged = load_all_tensors(shardkit.merge(shards, tmp_path / "merged"))
    for name, tensor in load_all_tensors(source).items():
        assert torch.equal(merged[name], tensor), name
