"""What `--quantize` should make of a float32 model, in plain torch."""

import torch
import transformers

from shardkit.shards.reader.resolver import open_shard_directory
from tests.utils.models import make_prompts
from tests.utils.reference import TOLERANCE, compare_outputs, run_model


def round_rows(weight, preset_name):
    """Return the nearest values that the format has, with scales along the last axis."""
    groups = weight.unflatten(-1, (-1, 32 if preset_name == "int4" else weight.shape[-1]))
    max_code = {"int8": 127, "fp8": 448, "int4": 7.5}[preset_name]
    scales = groups.abs().amax(-1, keepdim=True) / max_code
    scaled = (groups / scales).nan_to_num(0)
    if preset_name == "fp8":
        codes = scaled.to(torch.float8_e4m3fn).float()
    else:
        codes = scaled.round().clamp(max=int(max_code), min=-8 if preset_name == "int4" else -127)
    return (codes * scales).flatten(-2)


def round_model(model, shards):
    """Round the parameters of `model` that `shards` have quantized, and return it."""
    manifest = open_shard_directory(shards).manifest
    for name, weight in manifest.quantized.items():
        matrix = model.get_parameter(name).data
        matrix = matrix.mT if weight.transposed else matrix
        matrix.copy_(round_rows(matrix, manifest.quantized_with))
    return model


def assert_transformers_loads(merged, expected_model):
    """Assert that `from_pretrained` gives the weights of `expected_model`, and can generate."""
    model_class = getattr(transformers, type(expected_model).__name__)
    model, loading_info = model_class.from_pretrained(
        merged, use_kernels=False, output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    inputs = make_prompts([9, 5], vocab_size=150)
    result = compare_outputs(run_model(model, inputs, 1), run_model(expected_model, inputs, 1))
    assert result["error"] < TOLERANCE, result["error"]
    actual = model.state_dict()
    for name, expected in expected_model.state_dict().items():
        if "llama4" not in model.config.model_type or ".experts." not in name:  # It replaces them.
            torch.testing.assert_close(actual[name], expected, rtol=0, atol=0, msg=name)
