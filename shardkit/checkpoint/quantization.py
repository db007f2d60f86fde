"""Deciding from the tensors whether a checkpoint is quantized.

Dequantizing scripts often leave `quantization_config` in config.json, so it alone proves nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardkit.errors import QuantizedWeightsError, ShardkitError

_CONFIG_KEY = "quantization_config"
_EARLY_CONFIG_KEY = "compression_config"  # compressed-tensors wrote this key before the other.
# Packed weights and scales of GPTQ, AWQ, compressed-tensors, FP8, bitsandbytes, MXFP4, HQQ,
# AQLM and quanto.
_QUANTIZED_KEY_PATTERN = re.compile(
    r"\.(qweight|weight_packed|weight_scale|SCB|absmax|W_q|codebooks|weight\._data)$"
    r"|_(scale_inv|proj_blocks)$"
)


def get_quantization_config(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the quantization settings in the `fields` of a config.json, or an empty mapping."""
    for config in (fields, fields.get("text_config")):
        if isinstance(config, dict):
            for key in (_CONFIG_KEY, _EARLY_CONFIG_KEY):
                if _is_quantization_config(key, config.get(key)):
                    return config[key]
    return {}


def _is_quantization_config(key: str, value: object) -> bool:
    if not (isinstance(value, dict) and value):
        return False
    return key == _CONFIG_KEY or (key == _EARLY_CONFIG_KEY and "quant_method" in value)


def quantizes_only_kv_cache(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` is valid for a checkpoint whose weights are all plain."""
    return bool(settings.get("kv_cache_scheme")) and not settings.get("config_groups")


def remove_quantization_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the `fields` of a config.json without the quantization settings."""
    return {
        key: remove_quantization_config(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not _is_quantization_config(key, value)
    }


def check_unquantized(
    keys: Iterable[str],
    model_names: Collection[str],
    settings: Mapping[str, Any],
    *,
    ignored_patterns: Collection[str],
) -> None:
    """Raise if the model needs a quantizer for `keys`, even where they are floating-point.

    `ignored_patterns` match the keys that the model never loads.
    """
    if settings.get("quantization_mode") == "online" or settings.get("transform_config"):
        raise QuantizedWeightsError(f"its {_CONFIG_KEY} alters the weights or inputs at run time.")
    for key in sorted(set(keys).difference(model_names)):
        module, _, attribute = key.rpartition(".")
        is_weight_metadata = f"{module}.weight" in model_names and attribute != "bias"
        is_quantized = _QUANTIZED_KEY_PATTERN.search(key) or (settings and is_weight_metadata)
        if is_quantized and not any(re.search(pattern, key) for pattern in ignored_patterns):
            raise QuantizedWeightsError(f"it has the tensor {key}.")


@contextmanager
def wrap_quantization_errors(settings: Mapping[str, Any], *, cause: str = "") -> Iterator[None]:
    """Complete the message of a `QuantizedWeightsError` with the method, the sentences in `cause`
    and the remedy."""
    try:
        yield
    except QuantizedWeightsError as error:
        method = f" with {settings['quant_method']}" if "quant_method" in settings else ""
        sentences = (
            f"The checkpoint is quantized{method}: {error}",
            cause,
            "Convert the unquantized model that it was made from.",
        )
        raise ShardkitError(" ".join(filter(None, sentences))) from error
