"""Building meta models from several threads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from shardkit.model.meta import build_meta_model


def build_llama(dtype):
    return build_meta_model(LlamaConfig(num_hidden_layers=16), LlamaForCausalLM, dtype)


def test_concurrent_builds_restore_torch_and_keep_their_dtypes():
    original_functions = torch.nn.init.kaiming_uniform_, torch.linspace
    dtypes = ["float16", "bfloat16"] * 6
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(build_llama, dtypes))
    assert (torch.nn.init.kaiming_uniform_, torch.linspace) == original_functions
    assert torch.get_default_dtype() == torch.float32
    for model, dtype in zip(models, dtypes, strict=True):
        assert {parameter.dtype for parameter in model.parameters()} == {getattr(torch, dtype)}
