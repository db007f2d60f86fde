"""The names of a checkpoint's tokenizer and license files."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatch

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer.model.v*",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
    "tekken.json",
    "*vocab.json",
    "vocab-*.json",
    "vocab.txt",
)
CHAT_TEMPLATE_FILES = ("chat_template.j*", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "normalizer.json",
    "word_pronunciation.json",
    "word_shape.json",
    *CHAT_TEMPLATE_FILES,
)
LICENSE_FILES = ("licen[cs]e*", "notice*", "copying*", "use_policy*")


def match_files(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Return the `names` that match a glob pattern, ignoring case. `*` does not match `/`."""
    return sorted(
        name
        for name in names
        if any(
            name.count("/") == pattern.count("/") and fnmatch(name.lower(), pattern)
            for pattern in patterns
        )
    )
