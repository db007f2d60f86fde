"""The exception classes, and helpers that format their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ShardkitError(Exception):
    """The base class of errors that a user can act on. The message needs no traceback."""


class NotResumableError(ShardkitError):
    """An error after which a rerun of the same command cannot reuse the partial output."""


class QuantizedWeightsError(ShardkitError):
    """The weights are quantized. The message is the evidence, such as a key and its dtype."""


class LostContact(ShardkitError):
    """Another rank failed, died or stalled. Its own error, if it has one, is the cause."""


@contextmanager
def wrap_errors(context: str, *error_types: type[BaseException]) -> Iterator[None]:
    """Re-raise exceptions of `error_types` as `ShardkitError("<context>: <cause>")`."""
    try:
        yield
    except ShardkitError:
        raise
    except error_types as error:
        raise ShardkitError(f"{context}: {format_error(error)}") from error


def format_error(error: BaseException) -> str:
    """Return a one-line description of a library's exception."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f" ({error.filename})" if error.filename else "")
    if isinstance(error, KeyError) and " " not in str(error):  # The message is only the key.
        return f"nothing is named {str(error)[:500]}"
    return " ".join(str(error).split("\n\n")[0].split())[:500] or type(error).__name__


def format_names(names: Iterable[str], max_count: int = 4) -> str:
    """Return the first `max_count` names in sorted order, followed by the count of the rest."""
    sorted_names = sorted(names)
    suffix = f" and {len(sorted_names) - max_count:,} more" if len(sorted_names) > max_count else ""
    return ", ".join(sorted_names[:max_count]) + suffix
