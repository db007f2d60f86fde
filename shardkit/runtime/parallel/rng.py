"""Synchronizing the RNG state with rank 0, so that all ranks sample the same tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardkit.distributed.communicator import Communicator


@contextmanager
def sync_rng_state(
    communicator: Communicator, device: torch.device
) -> Iterator[Callable[[], None]]:
    """Use rank 0's RNG state inside the block. Yield a function that restores the local state
    early.

    A rank whose state already equals rank 0's is not restored, so ranks with the same seed stay
    synchronized.
    """
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    local_state = generator.get_state()
    states = communicator.all_gather_object(local_state.numpy().tobytes())
    with ExitStack() as restore_stack:
        if states[communicator.rank] != states[0]:
            generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
            restore_stack.callback(generator.set_state, local_state)
        yield restore_stack.close


class StreamerWithEndCallback:
    """A streamer proxy that calls `on_end` before `end`, after which its consumer may set a
    seed."""

    def __init__(self, streamer: Any, on_end: Callable[[], None]) -> None:
        self._streamer = streamer
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self._on_end()
        self._streamer.end()
