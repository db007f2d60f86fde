"""Temporarily disables Python's garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()  # A finalizer may reenter.
_active_block_count = 0
_was_enabled = False


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable garbage collection until every thread has left its block.

    Importing, planning and building a model allocate many objects and no garbage. That would
    trigger full collections, each of which traverses every object of torch and transformers.
    """
    global _active_block_count, _was_enabled
    with _lock:
        if _active_block_count == 0:
            _was_enabled = gc.isenabled()
        gc.disable()
        _active_block_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_block_count -= 1
            if _active_block_count == 0 and _was_enabled:
                gc.enable()
