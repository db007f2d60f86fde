"""The `shardkit` logger, which writes to stderr until the program sets up logging itself."""

import logging
import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control characters escaped. Checkpoint names are untrusted."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.getLogger().handlers:
            print(f"shardkit: {escape_control_characters(record.getMessage())}", file=sys.stderr)


logger = logging.getLogger("shardkit")
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
