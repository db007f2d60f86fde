"""Real PEFT adapters for the tiny models."""

import copy
import json

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.utils.models import load_reference_model


def save_adapter(base, directory, *, model=None, vocab_size=None, **options):
    """Save an adapter in which every trainable value matters, and return the unmerged model."""
    model = model or load_reference_model(base)
    torch.manual_seed(0)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | copy.deepcopy(options))
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model.requires_grad_(False)


def edit_adapter_config(directory, **changes):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_adapter_weights(directory, change):
    """`change` returns the new tensors by key."""
    path = directory / "adapter_model.safetensors"
    weights = change(load_file(path))
    save_file({key: tensor.contiguous().clone() for key, tensor in weights.items()}, path)
