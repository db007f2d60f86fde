"""Finding the quantized matrices among a checkpoint's tensors, and the scheme of each."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from shardkit import dtypes
from shardkit.checkpoint.quantized_formats import FORMATS
from shardkit.checkpoint.quantized_formats.base import QuantizedFormat
from shardkit.errors import QuantizedWeightsError, format_names
from shardkit.plan.quantization import (
    QuantizationScheme,
    SchemeTensor,
    find_weight_key,
    get_tensor_key,
)
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.quantized_matrix import QuantizedMatrix

_METADATA = SchemeTensor(role="metadata")
# The dtypes that a tensor of the encoding "plain" may have.
_PLAIN_DTYPES = {
    "codes": ("int8", "float8_e4m3fn"),
    "scale": (*dtypes.FLOATS, "float8_e4m3fn"),
    "global_scale": dtypes.FLOATS,
    "zero_point": ("int8", "float8_e4m3fn"),
    "group_index": ("int32", "int64"),
}


def find_format(settings: Mapping[str, Any]) -> type[QuantizedFormat] | None:
    """Return the format that a `quantization_config` names, if shardkit reads it."""
    # The first bitsandbytes checkpoints have no quant_method.
    default = "bitsandbytes" if settings.get("load_in_8bit") else None
    return FORMATS.get(str(settings.get("quant_method", default)).lower())


def describe_missing_format(settings: Mapping[str, Any]) -> str:
    """Return why `find_format` finds none, or an empty string if it does."""
    if find_format(settings):
        return ""
    if "quant_method" in settings:
        return (
            f"quant_method={settings['quant_method']!r:.80} is not supported, only "
            f"{', '.join(FORMATS)}."
        )
    return (
        "config.json has no quantization_config with a quant_method. If the settings are in "
        "another file, such as quantize_config.json, copy them there; otherwise the format is not "
        "supported."
    )


def find_quantized_matrices(
    stored: Mapping[str, LazyTensor],
    settings: Mapping[str, Any],
    *,
    read_weights: bool = False,
    ignored_patterns: Collection[str] = (),
) -> dict[str, QuantizedMatrix]:
    """Return the quantized matrices in `stored`, each by the key that it would have unquantized.

    `settings` is validated only if there is one, because it is otherwise stale. A key that matches
    `ignored_patterns` need not fit a scheme, but the model may still load it: GLM-4.5 ignores layer
    46, which only its smaller variant lacks. With `read_weights`, one matrix's metadata is checked.
    """
    format_class = find_format(settings)
    if format_class is None:
        return {}
    tensors_by_key = dict(_iter_tensor_groups(stored, format_class))
    required_keys = {
        key
        for key in tensors_by_key
        if not any(re.search(pattern, key) for pattern in ignored_patterns)
    }
    if not required_keys:
        return {}
    # Hundreds of experts share one scheme object.
    schemes: dict[str, QuantizationScheme] = {}
    matrices = {}
    with _wrap_settings_errors():
        quantized_format = format_class.model_validate(settings)
        for key, tensors in tensors_by_key.items():
            try:
                matrix = _match_scheme(quantized_format, key, tensors)
            except QuantizedWeightsError:
                if key in required_keys:
                    raise
                continue
            scheme = schemes.get(matrix.scheme.name)
            if scheme != matrix.scheme:
                scheme = schemes[matrix.scheme.name] = matrix.scheme
            matrices[key] = replace(matrix, scheme=scheme)
    if read_weights:  # One program writes all of them, and each read may be a request.
        key = next(filter(required_keys.__contains__, matrices))
        quantized_format.check_metadata(key, matrices[key])
    return matrices


def _iter_tensor_groups(
    stored: Mapping[str, LazyTensor], format_class: type[QuantizedFormat]
) -> Iterator[tuple[str, dict[str, LazyTensor]]]:
    """Yield each quantized weight's key, and its tensors by suffix."""
    suffixes = (*format_class.other_suffixes, *format_class.metadata_suffixes)
    for key, codes in stored.items():
        if codes.dtype in dtypes.FLOATS or len(codes.shape) < 2:
            continue
        for codes_suffix in format_class.codes_suffixes:
            if weight_key := find_weight_key(key, codes_suffix):
                tensors = {
                    suffix: stored[tensor_key]
                    for suffix in (codes_suffix, *suffixes)
                    if (tensor_key := get_tensor_key(weight_key, suffix)) in stored
                }
                # Without a second tensor, any other key is an integer buffer or a scale.
                if len(tensors) > 1 or key.endswith(f".{codes_suffix}"):
                    yield weight_key, tensors
                break


def _match_scheme(
    quantized_format: QuantizedFormat, key: str, tensors: Mapping[str, LazyTensor]
) -> QuantizedMatrix:
    """Return the matrix in the first scheme that fits `tensors`, or raise the first one's error."""
    tensor_dtypes = {suffix: tensor.dtype for suffix, tensor in tensors.items()}
    metadata = {
        suffix: _METADATA for suffix in quantized_format.metadata_suffixes if suffix in tensors
    }
    errors = []
    for scheme in quantized_format.iter_schemes(key.removesuffix(".weight"), tensor_dtypes):
        if metadata:
            scheme = scheme.model_copy(update={"tensors": scheme.tensors | metadata})
        error = _find_dtype_error(scheme, key, tensors)
        if error is None:
            matrix = QuantizedMatrix.from_tensors(scheme, tensors)
            error = _find_shape_error(matrix, key)
            if error is None:
                return matrix
        errors.append(f"for {scheme.name}, {error}.")
    raise QuantizedWeightsError(
        errors[0] if errors else f"quantization_config has no scheme for {key}."
    )


def _find_dtype_error(
    scheme: QuantizationScheme, key: str, tensors: Mapping[str, LazyTensor]
) -> str | None:
    for problem, suffixes in (
        ("it lacks", scheme.tensors.keys() - tensors.keys()),
        ("it should not have", tensors.keys() - scheme.tensors.keys()),
    ):
        if suffixes:
            return f"{problem} {format_names(get_tensor_key(key, each) for each in suffixes)}"
    for suffix, layout in scheme.tensors.items():
        dtype = tensors[suffix].dtype
        if layout.encoding == "plain":
            is_valid = dtype in _PLAIN_DTYPES.get(layout.role, (dtype,))
        else:
            is_valid = dtype not in dtypes.FLOATS and layout.count_trailing_elements(dtype) > 0
        if not is_valid:
            return f"{get_tensor_key(key, suffix)} cannot be {dtype}"
    return None


def _find_shape_error(matrix: QuantizedMatrix, key: str) -> str | None:
    if suffix := matrix.find_misshapen_tensor():
        return (
            f"{get_tensor_key(key, suffix)} has the shape {list(matrix.tensors[suffix].shape)}, "
            f"which does not fit a weight of shape {list(matrix.shape)}"
        )
    return None


@contextmanager
def _wrap_settings_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        detail = error.errors()[0]
        field = ".".join(map(str, detail["loc"]))
        if detail["type"] == "missing":
            raise QuantizedWeightsError(f"quantization_config lacks {field}.") from error
        raise QuantizedWeightsError(
            f"{field}={detail['input']!r:.80} is not supported. {detail['msg']}."
        ) from error
    except re.error as error:
        raise QuantizedWeightsError(
            f"quantization_config has the invalid pattern {error.pattern!r}: {error}."
        ) from error
