"""Reading a config and choosing the model class."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from shardkit import limits
from shardkit.errors import ShardkitError, format_error, wrap_errors
from shardkit.storage.hub.timeouts import cap_timeouts
from shardkit.utils.logger import logger

TRANSFORMERS_VERSION: str = transformers.__version__
# transformers' shared code reads these from any config, whether or not its class declares them.
_COMMON_COUNT_FIELDS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")

# Pairs of a class name suffix and an auto class. They also resolve names that transformers no
# longer has, such as LLaMAForCausalLM and T5WithLMHeadModel.
_AUTO_CLASS_BY_SUFFIX = (
    ("ForCausalLM", "AutoModelForCausalLM"),
    ("LMHeadModel", "AutoModelForCausalLM"),
    ("LMHeadModel", "AutoModelForSeq2SeqLM"),
    ("ForConditionalGeneration", "AutoModelForSeq2SeqLM"),
    ("ForConditionalGeneration", "AutoModelForImageTextToText"),
    ("ForConditionalGeneration", "AutoModelForSpeechSeq2Seq"),
    ("ForMaskedLM", "AutoModelForMaskedLM"),
    ("ForSequenceClassification", "AutoModelForSequenceClassification"),
    ("ForTokenClassification", "AutoModelForTokenClassification"),
    ("ForQuestionAnswering", "AutoModelForQuestionAnswering"),
)


def read_config(directory: Path, trust_remote_code: bool) -> PreTrainedConfig:
    """Return the validated config in `directory`, without its `quantization_config`."""
    fields = limits.read_config_fields(directory / "config.json")
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise ShardkitError("config.json has no model_type, so the model's family is unknown.")
    if "configuration_files" in fields:
        raise ShardkitError(
            "config.json refers to other config files (configuration_files). Replace "
            "config.json with the file that applies."
        )
    names = fields.get("architectures") or []
    names = [*(names if isinstance(names, list) else [0]), fields.get("transformers_weights") or ""]
    if not all(isinstance(name, str) for name in names):
        raise ShardkitError(
            "architectures and transformers_weights in config.json must be strings."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" not in fields:
            raise ShardkitError(
                f"transformers {TRANSFORMERS_VERSION} does not know the model family "
                f"{model_type!r}. Upgrade transformers if the model is new."
            )
        if not trust_remote_code:
            raise create_remote_code_error(model_type)
    if trust_remote_code:  # transformers fetches code that lives in another repository.
        cap_timeouts()
    # A config's own validation can raise anything.
    with wrap_errors("config.json is not valid", Exception):
        _check_limits(fields, AutoConfig)
        config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    # shardkit decodes quantized weights itself. transformers' layers would cast or expand them.
    for section in (config, getattr(config, "text_config", None)):
        if hasattr(section, "quantization_config"):
            delattr(section, "quantization_config")
    return config


def _check_limits(fields: dict[str, Any], config_class: type[PreTrainedConfig]) -> None:
    """Check only the fields that `config_class` declares. Training scripts add others, such as
    `num_train_tokens`, which no model reads."""
    if not issubclass(config_class, PreTrainedConfig):
        model_type = fields.get("model_type")
        is_known = model_type in transformers.CONFIG_MAPPING
        config_class = transformers.CONFIG_MAPPING[model_type] if is_known else PreTrainedConfig
    declared_fields = {*dir(config_class), *config_class.attribute_map, *_COMMON_COUNT_FIELDS}
    for key, value in fields.items():
        if key in config_class.sub_configs and isinstance(value, dict):
            _check_limits(value, config_class.sub_configs[key])
        elif key in declared_fields:
            limits.check_counts(value, key)


def create_remote_code_error(model_type: str) -> ShardkitError:
    return ShardkitError(
        f"This {model_type} model runs Python code that comes with it. Read that code, then "
        "pass --trust-remote-code (in Python, trust_remote_code=True)."
    )


def get_model_class(
    config: PreTrainedConfig, directory: Path, architecture: str | None, trust_remote_code: bool
) -> type[PreTrainedModel]:
    """Return the class that the checkpoint was saved from, or else the default language model class
    for its model type."""
    name = architecture or next(iter(config.architectures or ()), None)
    name = name or _get_default_class_suffix(config)
    auto_names = [auto_name for suffix, auto_name in _AUTO_CLASS_BY_SUFFIX if name.endswith(suffix)]
    if trust_remote_code:
        auto_map = getattr(config, "auto_map", None) or {}
        references = [
            reference for reference in auto_map.values() if str(reference).endswith(f".{name}")
        ]
        for reference in references or [
            auto_map[auto_name] for auto_name in auto_names if auto_name in auto_map
        ]:
            with wrap_errors(f"Cannot import {reference}", Exception):
                return get_class_from_dynamic_module(reference, directory)
    named_class: Any = getattr(transformers, name, None)
    if isinstance(config, getattr(named_class, "config_class", None) or ()):
        return named_class
    for auto_name in auto_names:
        if type(config) in (mapping := getattr(transformers, auto_name)._model_mapping):
            return mapping[type(config)]
    raise ShardkitError(
        f"transformers {TRANSFORMERS_VERSION} has no class {name} for the model family "
        f"{config.model_type!r}. Check `architectures` in config.json, or name the class with "
        "--architecture."
    )


def _get_default_class_suffix(config: PreTrainedConfig) -> str:
    is_image_text = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_image_text or getattr(config, "is_encoder_decoder", False):
        return "ForConditionalGeneration"
    has_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (
        "ForMaskedLM"
        if has_masked_lm and not getattr(config, "is_decoder", False)
        else "ForCausalLM"
    )


def read_generation_config(directory: Path) -> GenerationConfig:
    """Return the generation config. As in `from_pretrained`, the settings come from config.json if
    generation_config.json is missing or is not valid JSON."""
    path = directory / "generation_config.json"
    if path.exists():
        try:
            fields = json.loads(limits.read_bounded(path, limits.MAX_CONFIG_BYTES))
        except (ValueError, RecursionError) as error:
            logger.warning(
                f"{path.name} is not valid JSON: {format_error(error)}. "
                "Using the generation settings of config.json, as transformers does."
            )
        else:
            with wrap_errors(f"{path.name} is not valid", Exception):
                config = GenerationConfig.from_dict(fields)
                # transformers compares this hash to detect edits.
                config._original_object_hash = hash(config)
                return config
    with wrap_errors("The generation settings in config.json are not valid", Exception):
        return GenerationConfig.from_pretrained(
            directory, config_file_name="config.json", _from_model_config=True
        )


def get_generation_overrides(model: PreTrainedModel, directory: Path) -> dict[str, Any]:
    """Return the generation settings that were assigned after `model` was built."""
    generation_config = model.generation_config
    initial_hash = getattr(generation_config, "_original_object_hash", None)
    if hash(generation_config) == initial_hash:
        return {}
    from_model_config = type(generation_config).from_model_config
    initial_config = from_model_config(model.config)
    if hash(initial_config) != initial_hash:  # model.config was edited too, as is common.
        initial_config = from_model_config(limits.read_config_fields(directory / "config.json"))
    initial = vars(initial_config)
    return {
        name: value
        for name, value in vars(generation_config).items()
        if not name.startswith("_") and (name not in initial or value != initial[name])
    }
