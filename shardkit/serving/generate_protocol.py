"""The messages between `generate` or `chat` and their ranks.

The client sends every rank the same `GenerateRequest`, or None to end the session. Rank 0 replies
with a `Rejection`, or with a `Completion` per prompt, in order, and then None. Chunks of streamed
text precede their `Completion` as strings. The client may send `Cancellation` during a reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    settings: dict[str, Any]
    """Keyword arguments for transformers' `generate`."""
    seed: int
    kernel_inject: bool | None
    dtype: str | None
    trust_remote_code: bool
    use_chat_template: bool
    image_paths: list[str] = field(default_factory=list)
    batch_size: int = 1
    is_streamed: bool = False
    is_conversation: bool = False
    """Whether a reply can be cancelled, and ends at the model's context length."""


@dataclass(frozen=True)
class GenerateRequest:
    prompts: Sequence[Any]
    """Each is a string or, in a conversation, a list of messages. The first request loads the
    model, even if it has no prompts."""


class Cancellation:
    """Ends the current reply of a conversation. It is ignored between replies."""


@dataclass(frozen=True)
class Rejection:
    """Nothing was generated, because the prompt at `index` is invalid."""

    index: int
    message: str


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    reached_limit: Literal["max_new_tokens", "context_length"] | None
