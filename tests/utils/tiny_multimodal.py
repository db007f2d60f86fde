"""Builds a tiny multimodal model of any type, around the tiny config of its language model."""

import copy
import re

import torch
import transformers

from tests.utils.models import BASE_CONFIG, MODELS, randomize_weights
from tests.utils.tiny_configs import TINY_SIZES, create_tiny_config

TEXT_WIDTH = TINY_SIZES["hidden_size"]
ENCODER_WIDTH = 32
IMAGE_SIZE = 16
PATCH_SIZE = 4
MEL_BIN_COUNT = 16
AUDIO_FRAME_COUNT = 32
FIRST_SPECIAL_TOKEN_ID = 180
MAX_PARAMETER_COUNT = 40_000_000
AUTO_CLASSES = (
    transformers.AutoModelForImageTextToText,
    transformers.AutoModelForMultimodalLM,
    transformers.AutoModelForSpeechSeq2Seq,
)
# Those auto classes list these causal LMs too, which have no separate language model.
TEXT_INPUT_TYPES = ("mistral4", "phi4_multimodal")
SPECIAL_TOKEN_PATTERN = re.compile(r"(?!bos_|eos_|_?pad_|decoder_).*(_token_(id|index)|^im_.*_id)")

ENCODER_SIZES = {
    **dict.fromkeys(
        [
            *("hidden_size", "d_model", "encoder_hidden_size", "output_channels", "mlp_dim"),
            *("intermediate_size", "encoder_ffn_dim", "moe_intermediate_size", "adapter_in_dim"),
            *("projection_intermediate_size", "projection_hidden_dim", "projector_hidden_size"),
            *("projection_hidden_size", "downsample_hidden_size", "vision_hidden_size"),
            *("alignment_intermediate_size", "base_channels", "latent_channels", "codebook_size"),
            *("num_embeddings", "adapter_input_size", "hidden_dim"),
        ],
        ENCODER_WIDTH,
    ),
    **dict.fromkeys(
        [
            *("out_hidden_size", "text_hidden_size", "projection_dim", "output_dim"),
            *("adapter_out_dim", "projector_input_dim", "projector_output_dim"),
        ],
        TEXT_WIDTH,
    ),
    **dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "n_layers", "num_layers"], 2),
    **dict.fromkeys(
        ["num_attention_heads", "num_heads", "num_key_value_heads", "encoder_attention_heads"], 2
    ),
    **dict.fromkeys(["num_position_embeddings", "num_patches", "position_embedding_size"], 16),
    **dict.fromkeys(["mm_tokens_per_image", "num_query_tokens", "resampler_n_latents"], 4),
    "head_dim": 16,
    "vocab_size": TINY_SIZES["vocab_size"],
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "window_size": 8,
    "deepstack_visual_indexes": [1],
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "image_grid_pinpoints": [[IMAGE_SIZE, IMAGE_SIZE]],
    "insert_layer_id": 0,
    "num_mel_bins": MEL_BIN_COUNT,
    "max_source_positions": AUDIO_FRAME_COUNT // 2,
}
# The default configs list these per layer, so they are derived again for the tiny depth.
DERIVED_FIELDS = ("layer_types", "mlp_layer_types", "per_layer_config")


def create_mrope(*section, **parameters):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}
    return {"rope_parameters": rope | parameters}


# By the type of the config, whether it is a multimodal one or a part of one.
OVERRIDES = {
    "qwen2_vl_text": create_mrope(4, 2, 2),
    "qwen2_5_vl_text": create_mrope(4, 2, 2),
    "qwen2_5_omni_text": create_mrope(4, 2, 2),
    "paddleocr_vl_text": create_mrope(4, 2, 2),
    "glm4v_text": create_mrope(4, 2, 2),
    "glm_ocr_text": create_mrope(4, 2, 2),
    "glm4v_moe_text": create_mrope(2, 1, 1, partial_rotary_factor=0.5),
    "cosmos3_edge_text": create_mrope(4, 2, 2),
    "hunyuan_vl_text": create_mrope(2, 2, 2, 2),
    "hy_v4_vl_text": create_mrope(2, 1, 1),
    "ernie4_5_vl_moe_text": create_mrope(3, 3, 2) | {"moe_intermediate_size": [48, 40]},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 200},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 200},
    "gemma4_unified_vision": {"pooling_kernel_size": 1},
    "qwen2_vl_vision": {"embed_dim": ENCODER_WIDTH, "hidden_size": TEXT_WIDTH},
    "idefics2_perceiver": {"hidden_size": TEXT_WIDTH, "resampler_head_dim": 8},
    "llama4_vision_model": {
        "intermediate_size": 4 * ENCODER_WIDTH,
        "vision_output_dim": TEXT_WIDTH,
    },
    "gemma4_vision": {"pooling_kernel_size": 2},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "muse_glimmer": {"out_hidden_size": 4 * ENCODER_WIDTH},
    "muse_spark": {"out_hidden_size": 4 * ENCODER_WIDTH, "audio_config": None},
}


def find_auto_class(model_type):
    """Return the auto class of a multimodal type, or None for a text-only type."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type in TEXT_INPUT_TYPES:
        return None
    for auto_class in AUTO_CLASSES:
        if config_class in auto_class._model_mapping:
            return auto_class
    return None


def create_config(name, **overrides):
    model_type, settings = MODELS[name]
    return transformers.AutoConfig.for_model(model_type, **BASE_CONFIG | settings | overrides)


def create_text_config(model_type):
    if model_type in MODELS:
        return create_config(model_type, hidden_size=TEXT_WIDTH, max_position_embeddings=512)
    return create_tiny_config(model_type, **OVERRIDES.get(model_type, {}))


def shrink_config(config, text_config, *, is_root):
    """Return the arguments that build a tiny version of `config`."""
    defaults = config.to_dict()
    settings = {} if is_root else copy.deepcopy(defaults)
    sizes = ENCODER_SIZES | ({"hidden_size": TEXT_WIDTH} if is_root else {})
    for name, default in defaults.items():
        if name in sizes:
            is_pair = isinstance(default, list | tuple) and isinstance(sizes[name], int)
            settings[name] = [sizes[name]] * len(default) if is_pair else sizes[name]
        elif name in DERIVED_FIELDS:
            settings.pop(name, None)
    special_names = filter(SPECIAL_TOKEN_PATTERN.fullmatch, defaults)
    settings |= {name: FIRST_SPECIAL_TOKEN_ID + index for index, name in enumerate(special_names)}
    settings |= {name: TINY_SIZES[name] for name in {"pad_token_id"} & defaults.keys()}
    for name, sub_config_class in config.sub_configs.items():
        sub_config = getattr(config, name)
        if sub_config is None and name == "vision_config":
            sub_config = sub_config_class()
        if sub_config is text_config:
            settings[name] = create_text_config(text_config.model_type).to_dict()
        elif sub_config is not None:
            settings[name] = shrink_config(sub_config, text_config, is_root=False)
    return settings | copy.deepcopy(OVERRIDES.get(config.model_type, {}))


def build_multimodal_model(model_type, **overrides):
    default_config = transformers.AutoConfig.for_model(model_type)
    if default_config.sub_configs:
        text_config = default_config.get_text_config(decoder=True)
        settings = shrink_config(default_config, text_config, is_root=True)
        config = type(default_config)(**settings | overrides)
    else:
        assert model_type in MODELS, "it has no tiny config"
        config = create_config(model_type, num_mel_bins=MEL_BIN_COUNT, **overrides)
    auto_class = find_auto_class(model_type)
    with torch.device("meta"):
        parameter_count = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    assert parameter_count < MAX_PARAMETER_COUNT, f"{parameter_count:,} parameters"
    return randomize_weights(auto_class.from_config(config))
