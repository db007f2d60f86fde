"""Reading prompts from a file or from stdin, one line at a time."""

import json
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from shardkit.errors import ShardkitError, wrap_errors

STDIN_PATH = "-"
# Bytes that are not UTF-8 decode to surrogates. UTF-16 has a NUL beside each ASCII character.
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")


class PromptLine(NamedTuple):
    origin: str
    """The file and line number, for messages."""
    prompt: str


def check_prompt_file(path: str) -> None:
    """Raise if a line is invalid or there is no prompt. A pipe is not checked, since it can be
    read only once."""
    is_repeatable = os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)
    if path != STDIN_PATH and is_repeatable and not sum(1 for _ in iter_prompts(path)):
        raise ShardkitError(f"prompt_file {path} has no prompts. Write one on each line.")


def iter_prompts(path: str) -> Iterator[PromptLine]:
    """Yield each line that is not blank or, from a .jsonl file, the prompt that it contains."""
    is_stdin = path == STDIN_PATH
    name = "stdin" if is_stdin else path
    with (
        wrap_errors(f"Cannot read the prompts in {name}", OSError),
        open(
            sys.stdin.fileno() if is_stdin else path,
            encoding="utf-8-sig",
            errors="surrogateescape",
            closefd=not is_stdin,
        ) as file,
    ):
        for line_number, line in enumerate(file, 1):
            origin = f"{name}, line {line_number}"
            if _INVALID_CHARACTER.search(line):
                raise ShardkitError(f"{origin} is not UTF-8 text. Save it with the UTF-8 encoding.")
            if not line.strip():
                continue
            if path.lower().endswith(".jsonl"):
                yield PromptLine(origin, _parse_json_line(line, origin))
            else:
                yield PromptLine(origin, line.removesuffix("\n"))


def _parse_json_line(line: str, origin: str) -> str:
    with wrap_errors(f"{origin} is not valid JSON", ValueError, RecursionError):
        value = json.loads(line)
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ShardkitError(
            f'{origin} is {line.strip():.80}, expected a string or {{"prompt": string}}.'
        )
    return prompt
