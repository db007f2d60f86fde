"""Validating the arguments of `generate` and `chat`."""

import os
import secrets
from collections.abc import Sequence
from typing import Any

from shardkit.errors import ShardkitError

_FILE_BATCH_SIZE = 16

ImagePaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def parse_prompts(prompt: str | list[str] | None) -> list[str]:
    prompts = [prompt] if isinstance(prompt, str) else prompt
    if not (
        isinstance(prompts, list | tuple)
        and prompts
        and all(isinstance(text, str) for text in prompts)
    ):
        raise ShardkitError(
            f"prompt is {prompt!r:.80}. Pass a string, a non-empty list of strings, or prompt_file."
        )
    return prompts


def parse_image_paths(image: ImagePaths | None) -> list[str]:
    """Return the absolute path of each image file."""
    if image is None:
        return []
    paths: Sequence[Any] = image if isinstance(image, list | tuple) else [image]
    for path in paths:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            raise ShardkitError(f"image is {path!r:.200}, expected the path of an image file.")
    return [os.path.abspath(path) for path in paths]


def create_generation_settings(
    max_new_tokens: int, *, temperature: float | None, top_p: float | None
) -> dict[str, Any]:
    if max_new_tokens < 1:
        raise ShardkitError(f"max_new_tokens is {max_new_tokens}, expected at least 1.")
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise ShardkitError(f"temperature is {temperature}, expected a finite value of 0 or more.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ShardkitError(f"top_p is {top_p}, expected 0 < top_p <= 1.")
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": False}
    if temperature != 0 and (temperature, top_p) != (None, None):
        sampling = {"temperature": float(temperature or 1), "top_p": top_p or 1.0}
        settings |= {"do_sample": True, **sampling}
    return settings


def resolve_batch_size(batch_size: int | None, *, has_prompt_file: bool) -> int:
    if batch_size is None:
        return _FILE_BATCH_SIZE if has_prompt_file else 1
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ShardkitError(f"batch_size is {batch_size!r}, expected an integer of 1 or more.")
    return batch_size


def resolve_seed(seed: int | None) -> int:
    """Return `seed` in the range that torch accepts, or a random seed if it is None."""
    return secrets.randbits(63) if seed is None else seed % 2**64
