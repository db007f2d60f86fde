"""Translating the Hub client's errors into messages that never contain a token."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from random import SystemRandom

from huggingface_hub import get_token
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers

from shardkit.errors import ShardkitError, format_error
from shardkit.utils.logger import logger

_BACKOFF_SECONDS = (1, 2, 4)
# By X-Error-Code, since huggingface_hub 2.0 has no exception classes for these.
_QUOTA_MESSAGES = {
    "EgressLimitReached": "your account has reached its egress (download) quota on the Hub. "
    "Wait for it to renew, or raise it.",
    "StorageLimitReached": "the repository or its owner has reached a storage quota on the Hub. "
    "Free some storage, or raise the quota.",
}


class HubUnreachableError(ShardkitError):
    """The Hub gave no usable response, or offline mode is on. The cache may still be usable."""


class _RetryableError(HubUnreachableError):
    def __init__(self, message: str, retry_seconds: int = 0) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


def call_with_retry[Result](repo_id: str, action: str, call: Callable[[], Result]) -> Result:
    """Return the result of `call`, retrying after a 429 or 5xx, which the client does not do.

    `action` completes the error message "Cannot {action} {repo_id}".
    """
    for backoff_seconds in _BACKOFF_SECONDS:
        try:
            with translate_hub_errors(repo_id, action):
                return call()
        except _RetryableError as error:
            retry_seconds = error.retry_seconds
        if retry_seconds:
            logger.warning(f"The Hub is limiting your requests; retrying in {retry_seconds} s.")
        # The jitter stops ranks that were rejected at the same time from retrying in sync.
        time.sleep(retry_seconds + backoff_seconds * (1 + SystemRandom().random()))
    with translate_hub_errors(repo_id, action):
        return call()


@contextmanager
def translate_hub_errors(repo_id: str, action: str) -> Iterator[None]:
    """Raise any error as a `ShardkitError`.

    The original error is not chained, because it may quote a request's headers.
    """
    try:
        yield
    except ShardkitError:
        raise
    # The client raises httpx's errors and built-in ones besides its own.
    except Exception as error:
        raise _translate_error(error, repo_id, action) from None


def _translate_error(error: Exception, repo_id: str, action: str) -> ShardkitError:
    # Downloads wrap the failed response in an error about the cache.
    http_error = error if hasattr(error, "response") else error.__cause__
    response = getattr(http_error, "response", None)
    status = response.status_code if response else 0
    prefix = f"Cannot {action} {repo_id}"
    if response and (quota_message := _QUOTA_MESSAGES.get(response.headers.get("X-Error-Code"))):
        detail = " ".join((getattr(http_error, "server_message", None) or "").split())
        return ShardkitError(f"{prefix}: {quota_message} {_redact_token(detail)}".rstrip())
    if isinstance(error, GatedRepoError):
        return ShardkitError(
            f"{repo_id} is gated. Accept its terms on the Hub, then run `hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return ShardkitError(f"{repo_id} has no such revision.")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return ShardkitError(
            f"{repo_id} is neither a directory nor a Hub repository that you can read. "
            "Check the name; for a private repository, run `hf auth login`."
        )
    if status == 401:
        return ShardkitError(
            f"{prefix}: the Hub did not accept your token, or needs one. "
            "Run `hf auth login`, or check HF_TOKEN."
        )
    if status == 403:
        return ShardkitError(
            f"{prefix}: the Hub denied access (403). Check the name and your token's permissions."
        )
    if status == 412:
        return ShardkitError(
            f"{prefix}: another commit was made concurrently. Run the command again."
        )
    if response and status == 429:
        return _RetryableError(
            f"{prefix}: the Hub is limiting your requests (429). Run the command again later.",
            _get_retry_seconds(response.headers),
        )
    if status >= 500:
        return _RetryableError(
            f"{prefix}: the Hub returned a server error ({status}). Run the command again later."
        )
    error_type = ShardkitError if status else HubUnreachableError
    return error_type(f"{prefix}: {_redact_token(format_error(error))}")


def _get_retry_seconds(headers: Mapping[str, str]) -> int:
    """Return the delay of a 429, from the `RateLimit` header or else from `Retry-After`."""
    if (rate_limit := parse_ratelimit_headers(headers)) and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


def _redact_token(text: str) -> str:
    text = re.sub(r"Bearer [^'\"]*", "<token>", text)
    return text.replace(token, "<token>") if (token := get_token()) else text
