"""Small collectives between the ranks of one host, through shared memory.

gloo runs each collective on its own threads, which compete with the ranks for cores. That costs a
millisecond or more, twice per layer.
"""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from shardkit.distributed.shm_buffer import ShmBuffer, TimeoutGetter, open_shm_buffer
from shardkit.dtypes import get_dtype_name
from shardkit.errors import LostContact, ShardkitError, format_error

SHARED_BYTES = 4 << 20
"""The total for all ranks, because each rank reads every slot. Larger messages use gloo."""
MAX_RANKS = 64
# A description of the operation, then one byte that says whether data follows.
_HEADER_BYTES = 128
_RELOAD_HINT = "Load the model again."


def _encode_header(operation: str, has_data: bool) -> bytes:
    return operation.encode().ljust(_HEADER_BYTES)[: _HEADER_BYTES - 1] + bytes([has_data])


def _decode_operation(header: bytes) -> str:
    return header[:-1].decode().rstrip()


class ShmCommunicator:
    """Each collective returns every rank's value, or None on all ranks if any is too large."""

    def __init__(self, rank: int, buffer: ShmBuffer) -> None:
        self._rank = rank
        self._buffer = buffer
        self._headers = [[slot[:_HEADER_BYTES] for slot in slots] for slots in buffer.slots]
        self._bodies = [[slot[_HEADER_BYTES:] for slot in slots] for slots in buffer.slots]
        self._slot_capacity = len(self._bodies[0][0])
        # The signature, header and slot views of the most recent tensor collective.
        self._last_call: tuple[object, bytes, list[list[torch.Tensor]]] = None, b"", []

    def all_gather_object(self, value: object) -> list[Any] | None:
        data = pickle.dumps(value)
        bodies = self._bodies[self._get_buffer_index()]
        if fits := len(data) <= self._slot_capacity:
            bodies[self._rank][: len(data)] = data
        all_have_data = self._exchange_headers(_encode_header("comparing arguments", fits))
        return list(map(pickle.loads, bodies)) if all_have_data else None

    def all_gather_tensor(
        self, operation_name: str, tensor: torch.Tensor
    ) -> list[torch.Tensor] | None:
        """Return every rank's `tensor` as CPU views that are valid until the next collective.

        The caller must not modify them. `operation_name` describes the collective in error
        messages.
        """
        signature = (operation_name, tensor.shape, tensor.dtype)
        buffer_index = self._get_buffer_index()
        # The views are reused because each torch call is slow after the weights have evicted the
        # CPU caches.
        if signature != self._last_call[0]:
            fits = 0 < tensor.nbytes <= self._slot_capacity
            operation = f"{operation_name} {list(tensor.shape)} in {get_dtype_name(tensor.dtype)}"
            self._last_call = (
                signature,
                _encode_header(operation, fits),
                self._create_views(tensor) if fits else [],
            )
        _, header, views = self._last_call
        if views:
            views[buffer_index][self._rank].copy_(tensor)
        return views[buffer_index] if self._exchange_headers(header) else None

    def abort(self) -> None:
        """Make the ranks that wait for this rank raise."""
        self._buffer.abort()

    def record_failure(self) -> None:
        self._buffer.record_failure()

    def _create_views(self, template: torch.Tensor) -> list[list[torch.Tensor]]:
        def create_view(body: memoryview) -> torch.Tensor:
            return torch.frombuffer(body[: template.nbytes], dtype=template.dtype).view(
                template.shape
            )

        # Otherwise a later call outside inference mode could not write to the views.
        with torch.inference_mode(False):
            return [list(map(create_view, bodies)) for bodies in self._bodies]

    def _get_buffer_index(self) -> int:
        if self._buffer.is_aborted:
            raise ShardkitError(f"An earlier call left the ranks out of sync. {_RELOAD_HINT}")
        return self._buffer.buffer_index

    def _exchange_headers(self, header: bytes) -> bool:
        """Exchange `header` with all ranks, and return whether every rank has written its data."""
        # Mark the header, so that the next call of a rank that failed alone cannot pair with the
        # rest of its peers' current call.
        if self._buffer.has_failed_this_round(self._rank):
            header = _encode_header(f"{_decode_operation(header)} after an error", bool(header[-1]))
        slots = self._headers[self._buffer.buffer_index]
        slots[self._rank][:] = header
        try:
            self._buffer.signal_and_wait()
            headers = list(map(bytes, slots))
            if headers.count(header) == len(headers):
                return bool(header[-1])
            _check_same_operation(list(map(_decode_operation, headers)))
            return False
        except BaseException as error:
            self.abort()  # Otherwise a later call would read this call's messages.
            if isinstance(error, OSError):
                raise create_lost_contact_error(
                    self._rank, f"{format_error(error)}. {_RELOAD_HINT}"
                ) from error
            raise


def create_lost_contact_error(rank: int, detail: str) -> LostContact:
    return LostContact(
        f"Rank {rank} lost contact with another rank, "
        f"which may have failed or been killed: {detail}"
    )


def _check_same_operation(operations: list[str]) -> None:
    for rank, operation in enumerate(operations):
        if operation != operations[0]:
            raise ShardkitError(
                f"Rank 0 is {operations[0]} while rank {rank} is {operation}. "
                f"Every rank must make the same calls, and finish them. {_RELOAD_HINT}"
            )


def create_shm_communicator(
    rank: int,
    world_size: int,
    all_gather_object: Callable[[Any], list[Any]],
    get_timeout: TimeoutGetter,
) -> ShmCommunicator | None:
    """Call on every rank. None on all of them unless they can share memory."""
    if world_size > MAX_RANKS:
        return None
    slot_bytes = _HEADER_BYTES + SHARED_BYTES // (2 * world_size) // _HEADER_BYTES * _HEADER_BYTES
    buffer = open_shm_buffer(rank, world_size, slot_bytes, get_timeout, all_gather_object)
    return ShmCommunicator(rank, buffer) if buffer else None
