"""Generating from several prompts at once, with the result that each would have alone."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import BatchFeature, PreTrainedModel, PreTrainedTokenizerBase

from shardkit.model.generation import TEXT_INPUT_NAMES, Prompt, has_position_table
from shardkit.model.introspection import get_dominant_dtype

# In transformers' implementation of these model types, masked left padding changes the logits.
_PADDING_SENSITIVE_TYPES = ("llama4_text", "minimax_m3_vl_text", "nemotron_h")


def generate_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    settings: dict[str, Any],
) -> list[list[int]]:
    """Return the token ids that `model` generates after each prompt, up to its first EOS."""
    if model.generation_config.stop_strings:
        settings = settings | {"tokenizer": tokenizer}
    results: dict[int, list[int]] = {}
    for indices in _group_prompts(model, prompts):
        rows = _generate_group(model, [prompts[index] for index in indices], settings)
        results.update(zip(indices, rows, strict=True))
    return [results[index] for index in range(len(prompts))]


def get_eos_token_ids(model: PreTrainedModel) -> list[int]:
    token_ids = model.generation_config.eos_token_id
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())


def _group_prompts(model: PreTrainedModel, prompts: Sequence[Prompt]) -> list[list[int]]:
    """Return the indices of the prompts in each batch."""
    has_other_inputs = any(prompt.keys() - TEXT_INPUT_NAMES for prompt in prompts)
    # The output does not show where a stop string ended its row.
    if len(prompts) == 1 or has_other_inputs or model.generation_config.stop_strings:
        return [[index] for index in range(len(prompts))]
    if is_padding_invariant(model):
        return [list(range(len(prompts)))]
    indices_by_length = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices_by_length[prompt["input_ids"].shape[1]].append(index)
    return list(indices_by_length.values())


def is_padding_invariant(model: PreTrainedModel) -> bool:
    """Return whether masked padding leaves a prompt's result unchanged."""
    generation_config = model.generation_config
    if model.config.is_encoder_decoder:
        return not generation_config.encoder_no_repeat_ngram_size
    if generation_config.min_length or generation_config.no_repeat_ngram_size:  # Both count it.
        return False
    if model.config.get_text_config().model_type in _PADDING_SENSITIVE_TYPES:
        return False
    if not model._supports_default_dynamic_cache():  # Recurrent models such as RWKV have no mask.
        return False
    # Dynamic RoPE takes its frequencies from the longest sequence of the batch.
    rope_types = (getattr(module, "rope_type", None) for module in model.modules())
    if any(rope_type in ("dynamic", "longrope") for rope_type in rope_types):
        return False
    accepts_positions = "position_ids" in inspect.signature(model.forward).parameters
    return accepts_positions or not has_position_table(model)


def _generate_group(
    model: PreTrainedModel, prompts: Sequence[Prompt], settings: dict[str, Any]
) -> list[list[int]]:
    is_encoder_decoder = model.config.is_encoder_decoder
    eos_token_ids = get_eos_token_ids(model)
    inputs = prompts[0]
    if len(prompts) > 1:
        inputs = pad_prompts(prompts, is_right_padded=is_encoder_decoder)
        if eos_token_ids:  # Finished rows are fed this token. The config's may have no embedding.
            settings = settings | {"pad_token_id": eos_token_ids[0]}
    output = model.generate(
        # Only the floating-point inputs are cast.
        **BatchFeature(dict(inputs)).to(device=model.device, dtype=get_dominant_dtype(model)),
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        **settings,
    )
    # An encoder-decoder's output starts with its start token, not with the prompt.
    prompt_length = 1 if is_encoder_decoder else inputs["input_ids"].shape[1]
    return [_remove_padding(row, eos_token_ids) for row in output[:, prompt_length:].tolist()]


def pad_prompts(prompts: Sequence[Prompt], *, is_right_padded: bool) -> Prompt:
    """Pad each row with its own first token, because a repetition penalty ignores the mask."""
    rows = [prompt["input_ids"][0] for prompt in prompts]
    width = max(map(len, rows))
    input_ids = torch.stack([row[0].expand(width) for row in rows])
    attention_mask = torch.zeros_like(input_ids)
    for index, row in enumerate(rows):
        columns = slice(len(row)) if is_right_padded else slice(-len(row), None)
        input_ids[index, columns] = row
        attention_mask[index, columns] = 1
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def _remove_padding(token_ids: list[int], eos_token_ids: list[int]) -> list[int]:
    ends = (index + 1 for index, token_id in enumerate(token_ids) if token_id in eos_token_ids)
    return token_ids[: next(ends, None)]
