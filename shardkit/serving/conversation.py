"""A conversation on the standard streams. Replies go to stdout, and notices to stderr."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from shardkit.distributed.fork_server.client import handle_signals
from shardkit.serving.generate_launcher import GenerateSession, InvalidPromptError
from shardkit.serving.generate_output import complete_prompts
from shardkit.serving.generate_protocol import Completion
from shardkit.serving.prompt_file import STDIN_PATH, iter_prompts
from shardkit.utils.logger import logger

_CLEAR_COMMAND = "/clear"
_INPUT_PROMPT = ">>> "
_LIMIT_NOTICES = {
    "max_new_tokens": "The reply reached --max-new-tokens. Raise it for longer replies.",
    "context_length": "The reply reached the model's context length. "
    f"Enter {_CLEAR_COMMAND} to start a new conversation.",
}


def run_conversation(session: GenerateSession, system_prompt: str | None) -> list[dict[str, str]]:
    """Reply to each line of stdin. Return the messages since the last /clear."""
    is_terminal = sys.stdin.isatty()
    initial_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages = initial_messages
    lines = (line.prompt for line in iter_prompts(STDIN_PATH))
    for line in _read_terminal_lines() if is_terminal else lines:
        if line.strip() == _CLEAR_COMMAND:
            messages = initial_messages
            continue
        request = [*messages, {"role": "user", "content": line}]
        try:
            reply = _stream_reply(session, request, is_cancellable=is_terminal)
        except InvalidPromptError as error:
            if not is_terminal:  # The lines that follow would be answered without this one.
                raise
            logger.error(str(error))
            continue
        messages = [*request, {"role": "assistant", "content": reply.text}]
        if reply.reached_limit:
            logger.warning(_LIMIT_NOTICES[reply.reached_limit])
    return messages


def _read_terminal_lines() -> Iterator[str]:
    """Yield each line that is not blank, until Ctrl-D. Ctrl-C discards the current line."""
    with suppress(ImportError):  # Importing it adds line editing and history to `input`.
        readline = import_module("readline")
        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    logger.info(f"Ctrl-C stops a reply, {_CLEAR_COMMAND} starts a new conversation, Ctrl-D exits.")
    while True:
        try:
            line = _read_terminal_line()
        except KeyboardInterrupt:
            print(file=sys.stderr)
            continue
        except EOFError:
            print(file=sys.stderr)
            return
        if line.strip():
            yield line


def _read_terminal_line() -> str:
    if sys.stdout.isatty():
        return input(_INPUT_PROMPT)
    print(_INPUT_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would write it to stdout.
    return input()


def _stream_reply(
    session: GenerateSession, messages: list[dict[str, str]], *, is_cancellable: bool
) -> Completion:
    """Ctrl-C ends a cancellable reply after the current step. It never stops the ranks."""
    cancelled = threading.Event()
    with handle_signals([signal.SIGINT] if is_cancellable else [], lambda _: cancelled.set()):
        (reply,) = complete_prompts(session, [messages], sys.stdout, is_cancelled=cancelled.is_set)
    return reply
