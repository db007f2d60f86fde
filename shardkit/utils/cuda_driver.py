"""Calls to the CUDA driver, which take a fraction of the GIL time that torch's take."""

import threading
from typing import Any

from shardkit.errors import ShardkitError

CAPTURE_LOCK = threading.Lock()
"""Held to capture a graph or to synchronize a device, which CUDA forbids during a capture."""


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the value in a `cuda.bindings` result of (status, value), or raise for its status."""
    status, *values = result
    if status:
        raise ShardkitError(f"A CUDA call failed with {status.name}.")
    return values[0] if values else None
