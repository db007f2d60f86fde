"""The config fields in which fine-tunes of one model differ, though they compute alike."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

FieldPath = tuple[str, ...]

GENERATION_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
"""No step of a decoder's `generate` depends on these. Other models may, except on `use_cache`."""

_METADATA_FIELD = re.compile(
    r"_.*|unsloth_.*|dtype|transformers_(version|weights)|gradient_checkpointing"
)
_TRAINING_RATE_FIELD = re.compile(r".*(dropout|pdrop|layerdrop|loss_coef).*|initializer_range")


def iter_config_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], parent: FieldPath = ()
) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and new value of each differing field that inference can read."""
    for name in sorted({*old, *new}, key=str):
        values = old.get(name), new.get(name)
        path = (*parent, str(name))
        if values[0] == values[1] or _METADATA_FIELD.fullmatch(path[-1]):
            continue
        # ESM's boolean `token_dropout` also acts in inference.
        if _TRAINING_RATE_FIELD.fullmatch(path[-1]) and bool not in map(type, values):
            continue
        if all(isinstance(value, Mapping) for value in values):
            yield from iter_config_changes(old[name], new[name], path)
        else:
            yield path, values[1]
