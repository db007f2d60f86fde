"""Multimodal models on a GPU: half-precision accuracy, and the fallback from the fused kernels."""

import pytest
import torch

import shardkit
from tests.utils import kernel_cases
from tests.utils.multimodal_inputs import make_multimodal_inputs
from tests.utils.reference import DEVICES, get_load_error
from tests.utils.tiny_multimodal import build_multimodal_model


def make_large_batch(model):
    """Return 16 prompts with different images. With two, rounding noise decides the ratio: Qwen3.5
    exceeds the limit even between transformers' own eager and SDPA attention."""
    inputs = {name: torch.cat([rows] * 8) for name, rows in make_multimodal_inputs(model).items()}
    inputs["pixel_values"].normal_(generator=torch.Generator().manual_seed(0))
    return inputs


def decode_with_images(source, shards, device):
    engine = shardkit.load(shards, device=device)
    scorer = kernel_cases.ErrorScorer(source, engine)
    inputs = torch.load(source / "inputs.pt", map_location=scorer.device)
    output = engine.generate(
        **inputs, max_new_tokens=kernel_cases.NEW_TOKENS, **kernel_cases.RETURN_LOGITS
    )
    return {
        "ratio": scorer.compute_max_ratio(inputs, output.sequences, output.logits),
        "path": engine.last_path,
        "tokens": output.sequences.tolist(),
    }


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_half_precision_error_is_within_twice_that_of_transformers(
    model_type, dtype, device, make_shards, ranks, tmp_path
):
    model = build_multimodal_model(model_type)
    model.save_pretrained(tmp_path)
    torch.save(make_large_batch(model), tmp_path / "inputs.pt")
    shards = make_shards(tmp_path, 2, dtype)
    first, second = ranks(2).run(decode_with_images, tmp_path, shards, device)
    print(f"maximum error ratio to transformers: {first['ratio']:.2f}")
    assert first["ratio"] <= 2
    assert first["path"] == kernel_cases.TP_LAYERS
    assert first["tokens"] == second["tokens"]


@pytest.mark.gpu
def test_required_kernels_are_rejected_by_model_type(make_shards, ranks, tmp_path):
    build_multimodal_model("llava").save_pretrained(tmp_path)
    shards = make_shards(tmp_path, 2, "float16")
    for message in ranks(2).run(get_load_error, shards, device="cuda", kernel_inject=True):
        assert "they do not support the llava family" in message
