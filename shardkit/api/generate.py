"""`generate`: continue prompts in rank processes that are started on this machine."""

import os
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TextIO, TypedDict, Unpack, overload

from shardkit import dtypes
from shardkit.errors import ShardkitError
from shardkit.serving.generate_launcher import GenerateSession, start_session
from shardkit.serving.generate_output import complete_file, complete_prompts
from shardkit.serving.generate_protocol import SessionOptions
from shardkit.serving.generate_request import (
    ImagePaths,
    create_generation_settings,
    parse_image_paths,
    parse_prompts,
    resolve_batch_size,
    resolve_seed,
)
from shardkit.serving.prompt_file import check_prompt_file

type _Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]
    """The generated tokens, which decode to `text`."""


@dataclass(frozen=True)
class FileGeneration(Generation):
    prompt: str


class _Options(TypedDict, total=False):
    chat: bool
    image: ImagePaths | None
    max_new_tokens: int
    batch_size: int | None
    stream: TextIO | None
    kernel_inject: bool | None
    dtype: object
    temperature: float | None
    top_p: float | None
    seed: int | None
    trust_remote_code: bool
    tp: int | None
    revision: str | None


@overload
def generate(shards: _Path, prompt: str, **options: Unpack[_Options]) -> Generation: ...
@overload
def generate(shards: _Path, prompt: list[str], **options: Unpack[_Options]) -> list[Generation]: ...
@overload
def generate(
    shards: _Path, *, prompt_file: _Path, **options: Unpack[_Options]
) -> Generator[FileGeneration]: ...
def generate(
    shards: _Path,
    prompt: str | list[str] | None = None,
    *,
    prompt_file: _Path | None = None,
    chat: bool = False,
    image: ImagePaths | None = None,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    stream: TextIO | None = None,
    kernel_inject: bool | None = None,
    dtype: object = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
    tp: int | None = None,
    revision: str | None = None,
) -> Generation | list[Generation] | Generator[FileGeneration]:
    """Continue a prompt, or each of a list of prompts, in one launch of the ranks.

    `shards` may also be a plain checkpoint, or have another TP size than `tp`. Decoding is greedy
    unless `temperature` or `top_p` is given. With `chat`, each prompt is a user's message in the
    model's chat template. `image` is the path of an image file, or a list of them. Each prompt then
    becomes a chat message that follows those images. Text is written to `stream` as it is
    generated, with control characters escaped and a newline after each prompt's.

    `prompt_file` has one prompt per line, or is "-" for stdin. The result is then an iterator, and
    the ranks run until it is exhausted or closed. `batch_size` defaults to 16 for a file, and
    otherwise to 1.
    """
    if prompt is not None and prompt_file is not None:
        raise ShardkitError("Both prompt and prompt_file are set. Pass only one of them.")
    options = SessionOptions(
        settings=create_generation_settings(max_new_tokens, temperature=temperature, top_p=top_p),
        seed=resolve_seed(seed),
        kernel_inject=kernel_inject,
        dtype=dtypes.parse_target_dtype(dtype),
        trust_remote_code=trust_remote_code,
        use_chat_template=chat,
        image_paths=parse_image_paths(image),
        batch_size=resolve_batch_size(batch_size, has_prompt_file=prompt_file is not None),
        is_streamed=stream is not None,
    )
    session_context = start_session(shards, options, tp=tp, revision=revision)
    if prompt_file is not None:
        path = os.fspath(prompt_file)
        check_prompt_file(path)
        return _generate_from_file(session_context, path, options.batch_size, stream)
    prompts = parse_prompts(prompt)
    with session_context as session:
        completions = list(complete_prompts(session, prompts, stream))
    generations = [Generation(each.text, each.token_ids) for each in completions]
    return generations[0] if isinstance(prompt, str) else generations


def _generate_from_file(
    session_context: AbstractContextManager[GenerateSession],
    path: str,
    batch_size: int,
    stream: TextIO | None,
) -> Generator[FileGeneration]:
    with session_context as session:
        for prompt, completion in complete_file(session, path, batch_size, stream):
            yield FileGeneration(completion.text, completion.token_ids, prompt)
