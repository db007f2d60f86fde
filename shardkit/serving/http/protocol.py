"""The messages between the server process and rank 0.

The server sends one command at a time, and None to stop the ranks. Rank 0 sends lists of events.
A `GenerationRequest` gets `Accepted`, then `ChoiceDelta`s until every choice has a finish reason.
A `ReloadRequest` gets only `Accepted`. A `Failure` ends either at any point.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardkit.runtime.batching.sequence import SamplingParameters
from shardkit.serving.model_location import ModelLocation


class ApiError(Exception):
    """An error for one client. Its message may quote the request, so it is never logged."""

    def __init__(
        self, status: int, message: str, parameter: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, parameter, code)
        self.status = status
        self.message = message
        self.parameter = parameter
        self.code = code


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """In transformers' format, except that an image part holds the bytes of its file."""
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    request_id: str
    prompts: list[str | list[int] | Conversation]
    choices_per_prompt: int
    max_new_tokens: int | None
    """None fills the context."""
    sampling: SamplingParameters
    stop_strings: list[str]
    ignore_eos: bool

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt


class ReloadRequest(NamedTuple):
    request_id: str
    model: ModelLocation


class Cancellation(NamedTuple):
    request_id: str


class Ready(NamedTuple):
    context_length: int


class BatchStatus(NamedTuple):
    sequence_count: int
    cache_usage: float


class Accepted(NamedTuple):
    request_id: str
    prompt_token_count: int = 0


class Failure(NamedTuple):
    request_id: str
    error: ApiError


class TokenLogprob(NamedTuple):
    token: bytes
    """It may be part of a character."""
    logprob: float
    alternatives: tuple["TokenLogprob", ...] = ()


@dataclass
class ChoiceDelta:
    """What some tokens add to one choice."""

    request_id: str
    index: int
    token_count: int = 0
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    reasoning: str | None = None
    tool_calls: list[tuple[str, str]] = field(default_factory=list)
    """Each function's name, and its arguments as JSON."""
    finish_reason: str | None = None


type Command = GenerationRequest | ReloadRequest | Cancellation | None
type Event = Ready | BatchStatus | Accepted | Failure | ChoiceDelta
