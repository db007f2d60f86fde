"""Comparing a call's arguments across ranks before they reach an all-reduce."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError, format_names
from shardkit.shards.checksums import compute_checksum

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# These arguments change what a forward pass returns, but not what it all-reduces.
_OUTPUT_OPTIONS = {"output_attentions", "output_hidden_states", "return_dict"}
_HASH_BASE = 0x5851F42D4C957F2D
# Up to this size, a copy to the host is faster than launching the kernels of a hash.
_MAX_HOST_COPY_ELEMENTS = 256
_HASH_CHUNK_ELEMENTS = 1 << 22
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16}

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


def compute_fingerprint(value: Any) -> Any:
    """Return a small, picklable summary of `value` to compare across ranks."""
    if isinstance(value, torch.Tensor) and not value.is_meta:
        if value.numel() > _MAX_HOST_COPY_ELEMENTS:
            return tuple(value.shape), _hash_on_device(value)
        # Always copy, because a one-element tensor counts as contiguous with any stride.
        contiguous = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return tuple(value.shape), compute_checksum(contiguous.view(-1).view(torch.uint8).numpy())
    if isinstance(value, np.generic | np.ndarray):
        return compute_fingerprint(value.tolist())
    if isinstance(value, list | tuple):
        return [compute_fingerprint(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): compute_fingerprint(item) for key, item in value.items()}
    if hasattr(value, "get_seq_length"):  # A cache.
        return int(value.get_seq_length())
    if hasattr(value, "to_diff_dict"):  # A config.
        return compute_fingerprint(_get_public_settings(value))
    if value is None or isinstance(value, int | float | str | range | slice):
        return repr(value) if value is not None else None
    return type(value).__name__


def hash_tokens(tokens: Any) -> torch.Tensor:
    """Return an int64 scalar. A tensor of token ids is hashed on its device, with no host read."""
    if not isinstance(tokens, torch.Tensor) or tokens.is_floating_point():
        digest = compute_checksum(repr(compute_fingerprint(tokens)).encode())
        return torch.tensor(int(digest, 16) >> 1, device="cpu")
    return _hash_integers(tokens) + hash(tuple(tokens.shape))


def _hash_on_device(tensor: torch.Tensor) -> list[int]:
    """Hash the bits of `tensor`, and copy only one integer per chunk to the host."""
    integer_dtype = _INTEGER_DTYPES.get(tensor.element_size(), torch.int32)
    bits = tensor.detach().contiguous().view(-1).view(integer_dtype)
    return torch.stack([_hash_integers(each) for each in bits.split(_HASH_CHUNK_ELEMENTS)]).tolist()


def _hash_integers(integers: torch.Tensor) -> torch.Tensor:
    # A polynomial modulo 2**64. Its coefficients are odd, so any one changed value changes it.
    values = integers.flatten().long()
    coefficients = torch.full_like(values, _HASH_BASE).cumprod(0)
    return (values * coefficients).sum()


def _get_public_settings(config: "PreTrainedConfig") -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if not name.startswith("_")}


def check_same_call(communicator: Communicator, method: str, arguments: Mapping[str, Any]) -> None:
    """Raise on every rank unless all ranks pass equal `arguments` to the same model."""
    fingerprints = {name: compute_fingerprint(value) for name, value in arguments.items()}
    if mismatch := communicator.find_mismatch(
        fingerprints | {"the model": communicator.key.item()}
    ):
        rank, expected, actual = mismatch
        mismatched_names = {
            name for name in expected | actual if expected.get(name, ...) != actual.get(name, ...)
        }
        raise ShardkitError(
            f"Ranks 0 and {rank} called {method}() with different values for "
            f"{format_names(mismatched_names)}. Every rank must make the same calls."
        )


def check_same_model(communicator: Communicator, model: "PreTrainedModel") -> None:
    """Raise unless the model's class and config match on all ranks. A user's model can have
    different settings even if its weights are equal."""
    settings = _get_public_settings(model.config)
    arguments = {f"config.{name}": settings[name] for name in settings.keys() - _OUTPUT_OPTIONS}
    check_same_call(communicator, "load", arguments | {"the model's class": type(model).__name__})


def create_input_checker(
    forward: Callable[..., Any], communicator: Communicator
) -> Callable[[Any, Any], CallArguments]:
    """Return a function that compares the `(args, kwargs)` of `forward` across ranks, and returns
    the arguments to call it with."""
    parameter_names = list(inspect.signature(forward).parameters)

    def check_inputs(args: Sequence[Any], kwargs: dict[str, Any]) -> CallArguments:
        names = [name for name, _ in zip(chain(parameter_names, count()), args, strict=False)]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        inputs = tensors | _encode_non_tensor_inputs(arguments)
        copies = _compare_inputs(
            list(inputs.values()), ",".join(str(name) for name in inputs), communicator.key
        )
        arguments |= dict(zip(tensors, copies, strict=False))
        return tuple(arguments[name] for name in names), {key: arguments[key] for key in kwargs}

    return check_inputs


def _encode_non_tensor_inputs(arguments: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """Return the non-tensor arguments as tensors.

    Numbers are added to a zero tensor because `as_tensor` would recompile for each value.
    """
    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    encoded = {"the cache's length": zero}
    for name, value in arguments.items():
        if name in _OUTPUT_OPTIONS:
            continue
        if hasattr(value, "get_seq_length"):
            encoded["the cache's length"] = zero + value.get_seq_length()
        elif name == "encoder_outputs" and value is not None:
            encoded[name] = value[0]  # Its attention weights differ by rank.
        elif name == "attention_mask" and isinstance(value, dict):  # One mask per layer type.
            encoded |= {f"{name}.{k}": v for k, v in value.items() if isinstance(v, torch.Tensor)}
        elif name == "mm_encoder_outputs" or (name == "pixel_values" and isinstance(value, list)):
            encoded |= _collect_tensors(name, value)
        elif isinstance(value, (int, float)):
            encoded[name] = zero + 1 * value  # torch.jit cannot add a bool.
        elif isinstance(value, (np.generic, np.ndarray)):
            with suppress(TypeError):  # An array of strings, which no model accepts.
                encoded[name] = zero + torch.as_tensor(value.copy(), device="cpu")
        elif numbers := _flatten_numbers(value):
            encoded[name] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return encoded


def _collect_tensors(name: str, value: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in nested mappings and sequences, by their dotted paths."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    tensors: dict[str, torch.Tensor] = {}
    for key, item in value.items() if isinstance(value, Mapping) else ():
        tensors |= _collect_tensors(f"{name}.{key}", item)
    return tensors


def _flatten_numbers(value: Any) -> list[Any]:
    if isinstance(value, slice):
        return [-0.5 if bound is None else bound for bound in (value.start, value.stop, value.step)]
    if isinstance(value, (list, tuple, range)):
        return [number for item in value for number in _flatten_numbers(item)]
    return [value] if isinstance(value, (int, float, np.number, np.bool_)) else []


@torch.library.custom_op("shardkit::compare_inputs", mutates_args=())
def _compare_inputs(
    tensors: Sequence[torch.Tensor], names: str, key: torch.Tensor
) -> list[torch.Tensor]:
    """Compare `tensors` across ranks and return copies of them.

    The model must use the copies, or tracers and compilers would remove this operator as dead code.
    """
    communicator = Communicator.from_key(key)
    if communicator.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        with communicator.enter_call():  # A compiled model has not acquired the call lock.
            check_same_call(
                communicator, "forward", dict(zip(names.split(","), tensors, strict=True))
            )
    return _clone_tensors(tensors)


@_compare_inputs.register_fake
def _clone_tensors(tensors: Sequence[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in tensors]


@_compare_inputs.register_vmap
def _compare_batched_inputs(_info: object, axes: Any, tensors: Any, names: str, key: Any) -> Any:
    return _compare_inputs(tensors, names, key), axes[0]
