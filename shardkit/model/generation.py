"""Loading a tokenizer, and validating a model and a prompt for generation."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from shardkit import limits
from shardkit.checkpoint.file_patterns import VOCABULARY_FILES, match_files
from shardkit.errors import ShardkitError, format_error, wrap_errors
from shardkit.model.introspection import find_language_model
from shardkit.storage.hub.timeouts import cap_timeouts
from shardkit.utils.logger import logger

_TOKENIZER_CONFIG = "tokenizer_config.json"
# A multimodal checkpoint may have its chat template only in this file, which processors read.
_PROCESSOR_TEMPLATE = "chat_template.json"
# transformers looks for these whatever the tokenizer's class declares.
_GENERIC_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer.model*",
    "tekken.json",
    "tiktoken.model",
)
_POSITION_TABLE_PATTERN = re.compile(r"wpe|position|pos_(emb|enc)")

TEXT_INPUT_NAMES = frozenset({"input_ids", "attention_mask"})

Prompt = Mapping[str, Any]
"""The inputs of `generate` for a batch of one: `input_ids`, and those of any images."""


class UntrustedTokenizerError(ShardkitError):
    """The tokenizer needs `trust_remote_code`."""


def load_tokenizer(
    directory: Path, files: Collection[str], *, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer that `files` in `directory` define, or None if they define none."""
    has_vocabulary = bool(match_files(files, VOCABULARY_FILES))
    is_declared = _TOKENIZER_CONFIG in files or limits.read_config_fields(
        directory / "config.json"
    ).get("tokenizer_class")
    if not has_vocabulary and not is_declared:
        return None
    if trust_remote_code:  # The tokenizer's code may be downloaded from another repository.
        cap_timeouts()
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            directory, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        if not trust_remote_code and _list_code_references(directory):
            raise UntrustedTokenizerError(
                "The tokenizer runs Python code that comes with it. Read that code, then pass "
                "--trust-remote-code (in Python, trust_remote_code=True)."
            ) from error
        if not has_vocabulary and _TOKENIZER_CONFIG not in files:
            return None
        names = ", ".join(match_files(files, (*VOCABULARY_FILES, _TOKENIZER_CONFIG)))
        raise ShardkitError(
            f"Cannot load the tokenizer from {names}: {format_error(error)}"
        ) from error
    if not tokenizer.chat_template and _PROCESSOR_TEMPLATE in files:
        with wrap_errors(f"Cannot read {_PROCESSOR_TEMPLATE}", ValueError, AttributeError):
            fields = json.loads(limits.read_bounded(directory / _PROCESSOR_TEMPLATE))
            tokenizer.chat_template = fields.get("chat_template")
    # A byte-level tokenizer declares no files. Any other that finds none is built empty.
    declared_files = set(tokenizer.vocab_files_names.values()) - {_TOKENIZER_CONFIG}
    if declared_files and declared_files.isdisjoint(files):
        return tokenizer if match_files(files, _GENERIC_VOCABULARY_FILES) else None
    return tokenizer


def load_required_tokenizer(
    directory: Path, files: Collection[str], *, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(directory, files, trust_remote_code=trust_remote_code)
    if tokenizer is None:
        raise ShardkitError(
            "The model has no tokenizer. Save one in the checkpoint's directory and, for shards, "
            "convert again."
        )
    return tokenizer


def check_tokenizer(
    directory: Path, files: Collection[str], *, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """Raise if `generate` could not load the tokenizer from `files`; log if there is none.
    Return it, unless it runs untrusted code."""
    try:
        tokenizer = load_tokenizer(directory, files, trust_remote_code=trust_remote_code)
    except UntrustedTokenizerError:
        # Code in another repository ("org/name--module.Class") is fetched at run time.
        if not all("--" in reference for reference in _list_code_references(directory)):
            raise
        logger.info("The tokenizer runs remote code, so `generate` needs --trust-remote-code.")
        return None
    if tokenizer is None:
        logger.warning(
            "The source has no tokenizer, so `shardkit generate` will not run on these shards. "
            "To add one, save it into the source and convert with --force."
        )
    return tokenizer


def _list_code_references(directory: Path) -> list[str]:
    """Return the custom tokenizer classes in the `auto_map` of the config files."""
    references = []
    for path in (directory / _TOKENIZER_CONFIG, directory / "config.json"):
        if path.exists():
            with wrap_errors(f"Cannot read {path.name}", ValueError, AttributeError, TypeError):
                auto_map = json.loads(limits.read_bounded(path)).get("auto_map") or {}
                classes = auto_map if isinstance(auto_map, list) else auto_map.get("AutoTokenizer")
                references += [str(name) for name in classes or () if name]
    return references


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> Prompt:
    with wrap_errors("Cannot tokenize the prompt", TypeError, ValueError):
        token_ids: list[int] = tokenizer(prompt)["input_ids"]
    if not token_ids:
        raise ShardkitError("The prompt is empty.")
    input_ids = torch.tensor([token_ids])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def check_generates_text(model_class: type[PreTrainedModel], *, has_images: bool = False) -> None:
    """Raise unless `model_class` generates tokens from a text prompt and any images."""
    name = model_class.__name__
    if not model_class.can_generate():
        raise ShardkitError(f"{name} does not generate text. Use shardkit.load() and call it.")
    input_name = model_class.main_input_name
    if input_name != "input_ids" and not has_images:
        raise ShardkitError(
            f"{name} generates from {input_name}, not from a text prompt. Use shardkit.load() "
            "with the model's processor."
        )


def get_context_length(config: PreTrainedConfig) -> int | None:
    """Return the number of tokens that the model is meant for, or None if it declares none."""
    text_config = config.get_text_config()
    length: int | None = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    # Users enable YaRN without editing max_position_embeddings, as Qwen's model cards instruct.
    if length and rope.get("rope_type") == "yarn":
        original_length = rope.get("original_max_position_embeddings", length)
        return max(length, int(original_length * (rope.get("factor") or 1)))
    return length


def check_prompt(model: PreTrainedModel, prompt: Prompt, max_new_tokens: int) -> None:
    """Raise if `model` cannot generate `max_new_tokens` tokens from `prompt`."""
    token_ids = prompt["input_ids"][0].tolist()
    check_generates_text(type(model), has_images=bool(prompt.keys() - TEXT_INPUT_NAMES))
    config = model.config.get_text_config()
    length = len(token_ids) + max_new_tokens
    if model.config.is_encoder_decoder:
        length = max(len(token_ids), 1 + max_new_tokens)
    max_positions = getattr(config, "max_position_embeddings", None)
    if max_positions and length > max_positions and has_position_table(model):
        raise ShardkitError(
            f"The prompt's {len(token_ids):,} tokens plus max_new_tokens={max_new_tokens:,} "
            f"exceed this model's {max_positions:,} positions. Shorten the prompt or lower "
            "max_new_tokens."
        )
    # An image placeholder is replaced before the embedding, so it can be outside the vocabulary.
    max_token_id = max(set(token_ids) - {getattr(model.config, "image_token_id", None)}, default=0)
    if max_token_id >= config.vocab_size:
        raise ShardkitError(
            f"The tokenizer produced token id {max_token_id}, but the model has "
            f"vocab_size={config.vocab_size}. Check that the tokenizer matches the model."
        )


def has_position_table(model: PreTrainedModel) -> bool:
    """Return whether the model has a table of absolute positions. Rotary, ALiBi and relative
    positions have none, and therefore no maximum length."""
    if getattr(model.config.get_text_config(), "rope_parameters", None):
        return False
    language_model = model.get_submodule(find_language_model(model) or "")
    tensors = chain(language_model.named_parameters(), language_model.named_buffers())
    return any(_POSITION_TABLE_PATTERN.search(name) for name, _ in tensors)
