"""Extracting the language model of a multimodal model as a causal LM."""

from copy import deepcopy
from dataclasses import dataclass

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from shardkit.errors import ShardkitError, format_names
from shardkit.model.introspection import create_model_spec, find_language_model
from shardkit.model.meta import MetaModel, build_meta_model

# Generation prefers these fields of a multimodal config to those of its text config.
_TOKEN_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class TextModel:
    model: MetaModel
    source_names: dict[str, str]
    """The multimodal model's name for each tensor of `model`."""
    config_json: bytes


def extract_text_model(multimodal: MetaModel) -> TextModel | None:
    """Return the language model as `AutoModelForCausalLM` builds it from the text config, or None
    if `multimodal` is text-only already."""
    source = multimodal.module
    if (path := find_language_model(source)) is None:
        return None
    source_base_model = source.get_submodule(path)
    source_head = source.get_output_embeddings()
    config = _create_text_config(source, source_base_model.config)

    def create_error(reason: str) -> ShardkitError:
        return ShardkitError(
            f"Cannot extract the language model of {type(source).__name__}: {reason}. Omit "
            "--text-only; the multimodal model also accepts text alone."
        )

    if source_head is None:
        raise create_error("it has no language modeling head")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise create_error(f"AutoModelForCausalLM has no class for {config.model_type}")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [model_class.__name__]
    config_json = config.to_json_string().encode()
    module = build_meta_model(config, model_class, multimodal.dtype)
    spec = create_model_spec(module)

    source_paths = {child: name for name, child in source.named_modules()}
    source_prefixes = {spec.prefix: f"{path}."} | {
        f"{name}.": f"{source_paths[source_head]}."
        for name, child in module.named_modules()
        if child is module.get_output_embeddings()
    }
    source_names = {
        name: source_prefix + name.removeprefix(prefix)
        for name in spec.shapes
        for prefix, source_prefix in source_prefixes.items()
        if name.startswith(prefix)
    }
    expected_shapes = {
        name: shape
        for name, shape in multimodal.spec.shapes.items()
        if name.startswith(tuple(source_prefixes.values()))
    }
    actual_shapes = {source_names.get(name, name): shape for name, shape in spec.shapes.items()}
    if differing := {name for name, _ in expected_shapes.items() ^ actual_shapes.items()}:
        raise create_error(f"it differs from {model_class.__name__} in {format_names(differing)}")
    return TextModel(MetaModel(module, spec, multimodal.dtype), source_names, config_json)


def _create_text_config(source: PreTrainedModel, text_config: PreTrainedConfig) -> PreTrainedConfig:
    """Return `text_config` with the settings that only the multimodal config holds."""
    config = deepcopy(text_config)
    tied_names = source.get_expanded_tied_weights_keys(all_submodels=True)
    head = source.get_output_embeddings()
    config.tie_word_embeddings = any(
        f"{path}.weight" in (*tied_names, *tied_names.values())
        for path, module in source.named_modules()
        if module is head
    )
    for field in _TOKEN_ID_FIELDS:
        token_id = getattr(source.config, field, None)
        # The class's default, as in SmolVLM, can be outside this model's vocabulary.
        is_out_of_range = isinstance(token_id, int) and token_id >= config.vocab_size
        if token_id is not None and not is_out_of_range:
            setattr(config, field, token_id)
    return config
