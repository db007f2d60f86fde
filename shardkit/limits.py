"""Limits on the sizes and counts in untrusted files. Each is well above any real model's."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError, wrap_errors

MAX_JSON_BYTES = 100_000_000
"""The limit for a manifest, an index or a safetensors header. The safetensors library uses it too.
"""
MAX_CONFIG_BYTES = 10_000_000
MAX_AXES = 16
MAX_AXIS_LENGTH = 2**40
MAX_RANKS = 4096
MAX_LAYERS = 4096
MAX_HEADS = 4096
MAX_OTHER_COUNT = 1_000_000
MAX_MODULES = 500_000
MAX_COMPUTED_BUFFER_BYTES = 4 << 30
READ_BUFFER_BYTES = 8192
"""The buffer size for small file reads. Python's default would add 128 KiB to each read."""

# Config classes build lists of these lengths, so they are checked before transformers sees them.
_COUNT_LIMITS = (
    (re.compile(r"(^|_)(n|num)_(\w+_)?(layer|block)s?$|layers$"), MAX_LAYERS),
    (re.compile(r"(^|_)(n_head|heads)$"), MAX_HEADS),
    (re.compile(r"(^|_)num_|experts$"), MAX_OTHER_COUNT),
)


def read_bounded(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    """Return the contents of the regular file `path`, and raise if it exceeds `limit` bytes."""
    with wrap_errors(f"Cannot read {path.name}", OSError):
        if not path.is_file():
            raise ShardkitError(f"{path.name} is missing or is not a regular file.")
        if (size := os.stat(path).st_size) > limit:
            raise ShardkitError(f"{path.name} is {size:,} bytes; the limit is {limit:,}.")
        return path.read_bytes()


def read_config_fields(path: Path) -> dict[str, Any]:
    error_types = ValueError, TypeError, RecursionError
    with wrap_errors("Cannot read config.json", *error_types):
        # Decode as transformers does, which rejects a byte order mark.
        return dict(json.loads(read_bounded(path, MAX_CONFIG_BYTES).decode()))


def check_counts(value: Any, key: str) -> None:
    """Raise if the config field `key` is a count and `value` exceeds its limit."""
    if key == "attention_types" and value:  # GPT-Neo lists (pattern, repeat count) pairs.
        check_counts(sum(len(pattern) * abs(int(repeats)) for pattern, repeats in value), "layers")
    elif isinstance(value, list):
        for item in value:
            check_counts(item, key)
    elif isinstance(value, int):
        limit = next((limit for pattern, limit in _COUNT_LIMITS if pattern.search(key)), None)
        if limit is not None and value > limit:
            raise ShardkitError(f"config.json has {key} = {value:,}; the limit is {limit:,}.")
