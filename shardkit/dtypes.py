"""The supported dtypes, keyed by their torch names. This module does not import torch."""

from shardkit.errors import ShardkitError

# name: (safetensors code, bytes per element)
_DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
CODES = {name: code for name, (code, _) in _DTYPES.items()}
SIZES = {name: size for name, (_, size) in _DTYPES.items()}
FLOATS = ("float64", "float32", "float16", "bfloat16")
"""The dtypes that a model computes in. The 8-bit floats only store quantized weights."""
FLOAT8S = ("float8_e4m3fn", "float8_e8m0fnu")
_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}


def get_dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def parse_target_dtype(dtype: object) -> str | None:
    """Return the canonical name of a requested dtype, given as a string or a `torch.dtype`."""
    if dtype is None:
        return None
    name = get_dtype_name(dtype).lower()
    name = _ALIASES.get(name, name)
    if name not in ("float32", "float16", "bfloat16"):
        raise ShardkitError(f"Cannot cast to {dtype}. Use float16, bfloat16 or float32.")
    return name
