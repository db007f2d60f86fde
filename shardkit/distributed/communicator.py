"""Collectives between the ranks that run one model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

import deepspeed.comm
import torch
import torch.distributed as dist

from shardkit.distributed.call_lock import CallLock
from shardkit.distributed.error_propagation import propagate_errors
from shardkit.distributed.local_call_lock import LocalCallLock
from shardkit.distributed.shm_communicator import (
    ShmCommunicator,
    create_lost_contact_error,
    create_shm_communicator,
)
from shardkit.distributed.store_barrier import StoreBarrier
from shardkit.errors import ShardkitError, format_error

_ERROR_POLL_INTERVAL_SECONDS = 0.25


class RankMismatch(NamedTuple):
    """The first rank whose value differs from rank 0's, and both values."""

    rank: int
    first: Any
    """Rank 0's value."""
    other: Any


_COMMUNICATORS_BY_ID: WeakValueDictionary[float, "Communicator"] = WeakValueDictionary()


def get_backends(process_group: dist.ProcessGroup | None) -> dict[str, str]:
    """Return the backend's name for each device type, such as {"cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(process_group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


class Communicator:
    """Runs collectives on a process group, or as no-ops in a single process that has no group."""

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.process_group = process_group
        self.device = device
        self.size = 1 if process_group is None else dist.get_world_size(process_group)
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        group_name = getattr(process_group, "group_name", None)
        self.call_lock = LocalCallLock() if self.size == 1 else CallLock(group_name)
        # Identifies this communicator in a custom op's arguments, and differs for each load. It is
        # a tensor because torch.compile would recompile for each new integer.
        self.key = torch.tensor(0, device="cpu")
        # Every collective goes through shared memory first, which detects ranks that are in
        # different collectives.
        self._shm: ShmCommunicator | None = None

    @staticmethod
    def from_key(key: torch.Tensor) -> "Communicator":
        return _COMMUNICATORS_BY_ID[key.item()]

    def initialize(self) -> None:
        """Set up shared memory and the key. Every rank must call this before any collective."""
        process_group: Any = self.process_group
        self._is_gloo = set(get_backends(process_group).values()) == {"gloo"}
        if self._is_gloo:  # NCCL has its own transports between the GPUs of one host.
            options = process_group._get_backend(torch.device("cpu")).options
            self._shm = create_shm_communicator(
                self.rank,
                self.size,
                self.all_gather_object,
                lambda: options._timeout.total_seconds(),
            )
        if self._shm:
            self.call_lock.on_abort = self._shm.abort
        key = self.all_gather_object(uuid4().int >> 65)[0]
        self.key = torch.tensor(key, device="cpu")
        _COMMUNICATORS_BY_ID[key] = self
        self._barrier = StoreBarrier(process_group.get_group_store(), f"shardkit/{key}", self.size)

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        self.call_lock.check()
        if self._shm and (shm_values := self._shm.all_gather_object(value)):
            return shm_values
        values: list[Any] = [None] * self.size
        # NCCL uses the current GPU, which is the first one in a new thread.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            try:
                dist.all_gather_object(values, value, group=self.process_group)
            except RuntimeError as error:
                raise create_lost_contact_error(self.rank, format_error(error)) from error
        return values

    def all_gather_integer(self, value: torch.Tensor) -> list[int]:
        """Return every rank's int64 scalar, with one fixed-size collective and one host read."""
        if self._shm:
            return self.all_gather_object(int(value))
        self.call_lock.check()
        try:
            return self._backend_all_gather(value.to(self.device).view(1)).view(-1).tolist()
        except RuntimeError as error:
            raise create_lost_contact_error(self.rank, format_error(error)) from error

    def find_minimum(self, value: int) -> int:
        """Return the lowest `value` of any rank."""
        if self.size == 1:
            return value
        tensor = torch.full((), int(value), dtype=torch.long, device=self.device)
        return min(self.all_gather_integer(tensor))

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        """Hold the call lock. With shared memory, an error also ends the other ranks' calls."""
        with self.call_lock.acquire():
            try:
                yield
            except BaseException:
                if self._shm:
                    self._shm.record_failure()
                raise

    def find_mismatch(self, value: object) -> RankMismatch | None:
        """Return the first rank whose `value` differs from rank 0's, or None, on every rank."""
        first, *others = self.all_gather_object(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                return RankMismatch(rank, first, other)
        return None

    def propagate_errors(self) -> AbstractContextManager[Callable[[], None]]:
        """Return a context that raises on every rank if its block raises on any rank.

        No rank is then left waiting in a collective. Long-running work should regularly call the
        function that the context yields, which raises once another rank has failed. The block
        itself must not call a collective.
        """
        if self.process_group is None or self.size == 1:
            return nullcontext(lambda: None)
        return propagate_errors(
            self.process_group,
            barrier=self._barrier,
            all_gather_object=self.all_gather_object,
            failure_key=f"shardkit/failed/{self.key.item()}",
            poll_interval=_ERROR_POLL_INTERVAL_SECONDS,
            is_gloo=self._is_gloo,
        )

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of every rank's `tensor`. `tensor` may be overwritten."""
        if self.size == 1:
            return tensor
        self._check_preconditions(tensor)
        if self._shm:
            return _SHM_ALL_REDUCE_OP(tensor, self.key, self.size)
        return self._backend_all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor, widths: list[int]) -> torch.Tensor:
        """Return every rank's `tensor`, concatenated along the last axis.

        `widths` holds each rank's size along that axis.
        """
        self._check_preconditions(tensor)
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[-1])).contiguous()
        if self._shm:
            gathered = _SHM_ALL_GATHER_OP(padded, self.key, self.size)
        else:
            gathered = self._backend_all_gather(padded)
        return torch.cat([gathered[rank, ..., :width] for rank, width in enumerate(widths)], dim=-1)

    def _check_preconditions(self, tensor: torch.Tensor) -> None:
        self.call_lock.check_no_waiters()
        if tensor.requires_grad:
            raise ShardkitError(
                "A tensor-parallel engine is for inference: gradients would miss the other ranks' "
                "terms. Call it under torch.no_grad()."
            )

    def _backend_all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        # `inference_all_reduce` is avoided because it compiles a CUDA op during the first token.
        deepspeed.comm.all_reduce(tensor, group=self.process_group)
        return tensor

    def _backend_all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(self.size, *tensor.shape)
        deepspeed.comm.all_gather(list(gathered), tensor, group=self.process_group)
        return gathered


def _shm_all_reduce(communicator: Communicator, tensor: torch.Tensor) -> torch.Tensor:
    assert communicator._shm is not None
    if gathered := communicator._shm.all_gather_tensor("all-reducing", tensor):
        # Add in rank order, so that the result is bitwise identical on all ranks.
        return reduce(torch.add, gathered).to(tensor.device)
    return communicator._backend_all_reduce(tensor.clone(memory_format=torch.contiguous_format))


def _shm_all_gather(communicator: Communicator, tensor: torch.Tensor) -> torch.Tensor:
    assert communicator._shm is not None
    if gathered := communicator._shm.all_gather_tensor("all-gathering", tensor):
        return torch.stack(gathered).to(tensor.device)
    return communicator._backend_all_gather(tensor.contiguous())


def _register_op(
    collective: Callable[..., torch.Tensor], fake_impl: Callable[..., torch.Tensor]
) -> Any:
    """Register `collective` as a torch custom op, and return the op.

    Tracers and compilers treat the op as opaque. They would otherwise record its copies but not its
    synchronization.
    """

    def run_collective(tensor: torch.Tensor, key: torch.Tensor, _size: int) -> torch.Tensor:
        communicator = Communicator.from_key(key)
        # A compiled model does not hold the lock yet.
        with communicator.call_lock.acquire(timeout=0):
            return collective(communicator, tensor)

    name = collective.__name__.lstrip("_")
    torch.library.define(f"shardkit::{name}", "(Tensor tensor, Tensor key, int size) -> Tensor")
    torch.library.impl(f"shardkit::{name}", "default", run_collective)
    torch.library.register_fake(f"shardkit::{name}", fake_impl)
    return getattr(torch.ops.shardkit, name).default


_SHM_ALL_REDUCE_OP = _register_op(
    _shm_all_reduce, lambda tensor, *_: tensor.new_empty(tensor.shape)
)
_SHM_ALL_GATHER_OP = _register_op(
    _shm_all_gather, lambda tensor, _, size: tensor.new_empty(size, *tensor.shape)
)
