"""Random images or audio for a tiny multimodal model, in the layout that its processor produces."""

import inspect
import re

import torch

from tests.utils.models import make_prompts
from tests.utils.tiny_multimodal import (
    AUDIO_FRAME_COUNT,
    FIRST_SPECIAL_TOKEN_ID,
    IMAGE_SIZE,
    MEL_BIN_COUNT,
    PATCH_SIZE,
)

PROMPT_LENGTHS = [9, 6]
BATCH_SIZE = len(PROMPT_LENGTHS)
GRID_SIZE = IMAGE_SIZE // PATCH_SIZE
PATCH_COUNT = GRID_SIZE**2
PATCH_SHAPE = (3, PATCH_SIZE, PATCH_SIZE)
PATCH_VALUE_COUNT = 3 * PATCH_SIZE**2
IMAGE_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)
# How many placeholder tokens one image or audio clip may need, the most common first.
PLACEHOLDER_COUNTS = (16, 4, 8, 1, 2, 3, 5, 6, 7, 15, 17, 18, 20, 21, 32, 33, 34, 36, 37)
PLACEHOLDER_ERROR_PATTERN = re.compile("token|ones in mask")


def list_parameter_names(model):
    return inspect.signature(model.forward).parameters


def get_modality(model):
    names = list_parameter_names(model)
    return "image" if any(name.startswith("pixel_values") for name in names) else "audio"


def list_pixel_shapes(parameter_names):
    """Return the shapes of `pixel_values` that models with such parameters take."""
    all_patch_count = BATCH_SIZE * PATCH_COUNT
    if {"image_grid_thw", "image_grid_hw"} & {*parameter_names}:
        return [
            (all_patch_count, 2 * PATCH_VALUE_COUNT),  # Two frames per patch.
            (all_patch_count, PATCH_VALUE_COUNT),
            (all_patch_count, *PATCH_SHAPE),
            (all_patch_count // 4, 2 * PATCH_SIZE, 2 * PATCH_SIZE, 3),  # Merged 2x2 patches.
        ]
    if {"image_position_ids", "spatial_shapes"} & {*parameter_names}:
        return [(BATCH_SIZE, PATCH_COUNT, PATCH_VALUE_COUNT)]
    if "target_sizes" in parameter_names:
        return [(1, 3, PATCH_SIZE, all_patch_count * PATCH_SIZE)]
    return [
        (BATCH_SIZE, *IMAGE_SHAPE),
        (BATCH_SIZE, 1, *IMAGE_SHAPE),
        (BATCH_SIZE, 2, *IMAGE_SHAPE),
    ]


def iter_encoder_inputs(model):
    """Yield the candidates for the encoder's inputs, with arguments that `model` may not have."""
    names = list_parameter_names(model)
    generator = torch.Generator().manual_seed(0)
    if get_modality(model) == "audio":
        mask = torch.ones(BATCH_SIZE, AUDIO_FRAME_COUNT, dtype=torch.long)
        features = torch.randn(BATCH_SIZE, MEL_BIN_COUNT, AUDIO_FRAME_COUNT, generator=generator)
        yield {
            "input_features": features,
            "input_features_mask": mask,
            "feature_attention_mask": mask,
        }
        return

    def repeat_row(*row):
        return torch.tensor([row] * BATCH_SIZE)

    positions = torch.cartesian_prod(torch.arange(GRID_SIZE), torch.arange(GRID_SIZE))
    layout = {
        "image_sizes": repeat_row(IMAGE_SIZE, IMAGE_SIZE),
        "image_grid_thw": repeat_row(1, GRID_SIZE, GRID_SIZE),
        "image_grid_hw": repeat_row(GRID_SIZE, GRID_SIZE),
        "image_merge_sizes": torch.full([BATCH_SIZE], 2),
        "image_position_ids": positions.repeat(BATCH_SIZE, 1, 1),
        "spatial_shapes": repeat_row(GRID_SIZE, GRID_SIZE),
        "target_sizes": repeat_row(GRID_SIZE, GRID_SIZE),
        "qformer_input_ids": repeat_row(3, 4, 5),
    }
    if model.config.model_type == "llava":  # It reads `image_sizes` only for a Pixtral encoder.
        del layout["image_sizes"]
    if "fine_route" in names:  # Its mask has one entry per tile.
        layout["pixel_attention_mask"] = torch.ones(BATCH_SIZE, 1, dtype=torch.bool)
    if "spatial_shapes" in names:
        layout["pixel_attention_mask"] = torch.ones(BATCH_SIZE, PATCH_COUNT, dtype=torch.long)
    for shape in list_pixel_shapes(names):
        pixels = torch.randn(shape, generator=generator)
        yield {"pixel_values": pixels, "high_res_pixel_values": pixels} | layout


def make_placeholder_prompts(model, placeholder_count):
    """Return a left-padded batch, with `placeholder_count` placeholder tokens in each prompt."""
    config = model.config
    modality = get_modality(model)
    placeholder_id = getattr(config, f"{modality}_token_id", None)
    if placeholder_id is None:
        return {} if config.is_encoder_decoder else None
    lengths = [length + placeholder_count for length in PROMPT_LENGTHS]
    prompts = make_prompts(lengths, vocab_size=FIRST_SPECIAL_TOKEN_ID)
    input_ids = prompts["input_ids"]
    start = -3 - placeholder_count
    input_ids[:, start:-3] = placeholder_id
    if start_id := getattr(config, "vision_start_token_id", None):
        input_ids[:, start - 1] = start_id
    token_types = (input_ids == placeholder_id).long()
    token_type_names = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
    return prompts | dict.fromkeys(token_type_names, token_types)


@torch.no_grad()
def make_multimodal_inputs(model):
    """Return the first candidate that `model` accepts, and whose image or audio affects it."""
    names = list_parameter_names(model)
    errors = []
    for encoder_inputs in iter_encoder_inputs(model):
        for placeholder_count in PLACEHOLDER_COUNTS:
            prompts = make_placeholder_prompts(model, placeholder_count)
            assert prompts is not None, "its config has no placeholder token"
            inputs = {k: v for k, v in (prompts | encoder_inputs).items() if k in names}
            try:
                if is_affected_by_encoder(model, inputs):
                    return inputs
                raise ValueError("the encoder's input does not affect the logits")
            except (ValueError, RuntimeError, IndexError, TypeError, AssertionError) as error:
                errors.append(error)
                if not PLACEHOLDER_ERROR_PATTERN.search(str(error)):
                    break
    raise errors[0] from ExceptionGroup("No candidate input is valid.", errors)


def is_affected_by_encoder(model, inputs):
    if model.config.is_encoder_decoder:
        inputs = inputs | {"decoder_input_ids": torch.ones(BATCH_SIZE, 1, dtype=torch.long)}
    negated = {name: -value for name, value in inputs.items() if value.is_floating_point()}
    logits, other_logits = (model(**each).logits[:, -1] for each in (inputs, inputs | negated))
    return bool((logits - other_logits).abs().max() > 1e-3 * logits.std())
