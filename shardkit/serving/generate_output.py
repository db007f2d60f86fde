"""Sending a list or a file of prompts to a session, and streaming the text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from shardkit.errors import ShardkitError
from shardkit.serving.generate_launcher import GenerateSession, InvalidPromptError
from shardkit.serving.generate_protocol import Completion
from shardkit.serving.prompt_file import PromptLine, iter_prompts
from shardkit.utils.logger import escape_control_characters


def complete_prompts(
    session: GenerateSession,
    prompts: Sequence[object],
    stream: TextIO | None,
    *,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Iterator[Completion]:
    """Yield each completion, after writing its text to `stream` as it arrived."""

    def write_text(text: str) -> None:
        if stream is not None:
            print(escape_control_characters(text), end="", file=stream, flush=True)

    for completion in session.generate_completions(prompts, write_text, is_cancelled):
        write_text("\n")
        yield completion


def complete_file(
    session: GenerateSession, path: str, batch_size: int, stream: TextIO | None
) -> Iterator[tuple[str, Completion]]:
    """Yield each prompt with its completion. One batch is in memory at a time.

    An invalid line raises once every line before it has been yielded.
    """
    for lines in _iter_batches(iter_prompts(path), batch_size):
        prompts = [line.prompt for line in lines]
        error = None
        while prompts:
            try:
                yield from zip(prompts, complete_prompts(session, prompts, stream), strict=True)
                break
            except InvalidPromptError as rejection:
                error = ShardkitError(f"{lines[rejection.index].origin}: {rejection}")
                prompts = prompts[: rejection.index]
        if error:
            raise error


def _iter_batches(lines: Iterable[PromptLine], batch_size: int) -> Iterator[list[PromptLine]]:
    """Unlike `itertools.batched`, yield the incomplete batch before an error in `lines`."""
    batch = []
    try:
        for line in lines:
            batch.append(line)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except ShardkitError:
        yield batch
        raise
    yield batch
