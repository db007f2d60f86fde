"""Selecting the files besides the weights that are copied into the shards."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath

from shardkit import limits
from shardkit.checkpoint.file_patterns import LICENSE_FILES, TOKENIZER_FILES, match_files
from shardkit.checkpoint.source import check_not_lfs_pointer
from shardkit.errors import wrap_errors
from shardkit.storage.base import Storage, list_directory

# Allow-lists, so that a training directory's optimizer state, logs and secrets are not copied.
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    *PROCESSOR_FILES,
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
)
# Every release copies these files. Valid shards from 0.1.0 have no other auxiliary files.
REQUIRED_FILES = (
    *("config.json", "generation_config.json", "tokenizer*.json", "tokenizer.model"),
    *("tokenizer.model.v*", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "*.tiktoken", "*.spm", "spiece.model", "sentencepiece*.model"),
    *("tekken.json", "chat_template.j*", "additional_chat_templates/*.jinja", "*.py"),
    *LICENSE_FILES,
)
_MODULE_FILES = ("*config.json", "model.safetensors", "pytorch_model.bin", *TOKENIZER_FILES)


def list_auxiliary_files(storage: Storage, with_code: bool = False) -> list[str]:
    """Return the config, tokenizer, processor, license and sentence-transformers files."""
    patterns = [*_CONFIG_FILES, *TOKENIZER_FILES, *LICENSE_FILES]
    if with_code:
        patterns.append("*.py")
    names = [name for name in match_files(storage.sizes, patterns) if not _is_weight_file(name)]
    names += _list_module_files(storage)
    names += _list_secondary_tokenizer_files(storage)
    return sorted({name for name in names if name.isprintable() and not _is_hidden(name)})


def list_omitted_files(storage: Storage, copied: Iterable[str]) -> list[str]:
    """Return the non-hidden files that are not in `copied`.

    A directory from which nothing is copied is reported as one entry.
    """
    copied = set(copied)
    used_directories = {name.partition("/")[0] for name in copied}
    omitted = {f"{name}/" for name in storage.directories - used_directories}
    omitted |= {
        name
        for name in storage.sizes.keys() - copied
        if "/" not in name or name.partition("/")[0] in used_directories
    }
    return sorted(name for name in omitted if not _is_hidden(name))


def _list_secondary_tokenizer_files(storage: Storage) -> list[str]:
    """A processor saves each tokenizer but the first in a directory, such as qformer_tokenizer."""
    return [
        name
        for directory in match_files(storage.directories, ("*_tokenizer",))
        for name in list_directory(storage, PurePosixPath(directory))
        if match_files([PurePosixPath(name).name], TOKENIZER_FILES) and not _is_weight_file(name)
    ]


def _list_module_files(storage: Storage) -> list[str]:
    """Return the files of the sentence-transformers modules that modules.json lists."""
    if "modules.json" not in storage.sizes:
        return []
    check_not_lfs_pointer(storage, "modules.json")
    with wrap_errors("Cannot read modules.json", ValueError, KeyError, TypeError, RecursionError):
        modules = json.loads(
            limits.read_bounded(storage.fetch_file("modules.json"), limits.MAX_CONFIG_BYTES)
        )
        directories = [PurePosixPath(module["path"]) for module in modules]
    names = [
        PurePosixPath(name)
        for directory in directories
        if directory.parts
        for name in list_directory(storage, directory, recursive=True)
    ]
    # sentence-transformers reads pytorch_model.bin only where there is no model.safetensors.
    duplicates = {
        name.with_name("pytorch_model.bin") for name in names if name.name == "model.safetensors"
    }
    return [
        str(name) for name in set(names) - duplicates if match_files([name.name], _MODULE_FILES)
    ]


def _is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors")


def _is_hidden(name: str) -> bool:
    return "/." in f"/{name}"
