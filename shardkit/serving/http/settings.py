"""The server's options and fixed limits."""

from dataclasses import dataclass, field

from shardkit.errors import ShardkitError

API_KEY_VARIABLE = "SHARDKIT_API_KEY"
MAX_BODY_BYTES = 16 << 20
MAX_CHOICE_COUNT = 128
"""Per request: the number of prompts times `n`."""
MAX_STOP_COUNT = 16
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROB_COUNT = 20
MAX_IMAGE_COUNT = 16
MAX_PIXEL_COUNT = 50_000_000
"""For all images of a request."""
DEFAULT_CONTEXT_LENGTH = 2048
"""For a model that declares none."""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    dtype: str | None
    trust_remote_code: bool
    context_length: int | None
    cache_tokens: int | None

    def __post_init__(self) -> None:
        _check_minimum("context_length", self.context_length, 2)
        _check_minimum("cache_tokens", self.cache_tokens, 1)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: int
    model_name: str
    api_key: str | None = field(repr=False)
    no_auth: bool
    enable_reload: bool
    max_queue_length: int
    drain_timeout: float

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ShardkitError(f"port is {self.port}, expected 0 to 65535.")
        _check_minimum("max_queue_length", self.max_queue_length, 1)
        _check_minimum("drain_timeout", self.drain_timeout, 0)
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ShardkitError(
                f"The API key (--api-key or {API_KEY_VARIABLE}) is empty, or has a space or a "
                "character that is not printable ASCII."
            )
        if self.no_auth and key is not None:
            raise ShardkitError(
                f"--no-auth contradicts the API key (--api-key or {API_KEY_VARIABLE}). Remove one."
            )
        if self.enable_reload and key is None:
            raise ShardkitError(
                f"--enable-reload lets clients replace the weights, so it needs --api-key or "
                f"{API_KEY_VARIABLE}."
            )


def _check_minimum(parameter: str, value: float | None, minimum: int) -> None:
    if value is not None and not value >= minimum:
        raise ShardkitError(f"{parameter} is {value}, expected at least {minimum}.")
