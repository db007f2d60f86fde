"""The logits processors that `generate` would apply, for decoding loops that do not call it."""

import copy

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel


def create_logits_processors(
    model: PreTrainedModel,
    prompt_ids: list[int],
    max_new_tokens: int,
    generation_config: GenerationConfig | None = None,
) -> LogitsProcessorList:
    """Return the processors of greedy decoding, such as a repetition penalty.

    As in `generate`, the model's own config supplies the settings that `generation_config` lacks.
    """
    config, _ = model._prepare_generation_config(generation_config)
    config.do_sample = False
    config.num_beams = 1
    config.max_length = len(prompt_ids) + max_new_tokens
    return _create_processors(model, config, prompt_ids)


def create_sampling_warpers(
    model: PreTrainedModel, generation_config: GenerationConfig
) -> LogitsProcessorList:
    """Return the processors that only sampling adds, such as temperature and top-p."""
    greedy_types = set(map(type, create_logits_processors(model, [0], 1, generation_config)))
    processors = _create_processors(model, copy.copy(generation_config), [0])
    return LogitsProcessorList(each for each in processors if type(each) not in greedy_types)


def _create_processors(
    model: PreTrainedModel, config: GenerationConfig, prompt_ids: list[int]
) -> LogitsProcessorList:
    model._prepare_special_tokens(config, True, device=model.device)
    return model._get_logits_processor(
        config,
        input_ids_seq_length=len(prompt_ids),
        encoder_input_ids=torch.tensor([prompt_ids], device=model.device),
        device=model.device,
    )
