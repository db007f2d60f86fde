"""Initializes or joins a process group, and initializes DeepSpeed's communication on it."""

import atexit
import os
import sys
import time
from functools import cache
from importlib import import_module
from typing import Any

import deepspeed.comm
import torch
import torch.distributed as dist

from shardkit.distributed.communicator import Communicator, get_backends
from shardkit.distributed.store_namespace import create_fresh_namespace
from shardkit.errors import ShardkitError, format_error

_NO_GPU = "-"
_EXIT_TIMEOUT_SECONDS = 30


def create_communicator(
    process_group: dist.ProcessGroup | None, device: torch.device
) -> Communicator:
    """Return a communicator for `process_group`, or for the default group if it is None.

    The default group is initialized here if a launcher has set the environment for it.
    """
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return Communicator(None, device)
        init_default_group(device, "env://")
    communicator = Communicator(
        dist.group.WORLD if process_group is None else process_group, device
    )
    if communicator.rank < 0:
        raise ShardkitError("This process is not a member of the group passed to shardkit.load().")
    if communicator.size > 1:
        _check_group_device(communicator.process_group, device)
        init_deepspeed_comm()
        _register_gloo_exit_delay()
        communicator.initialize()
    return communicator


def _check_group_device(process_group: Any, device: torch.device) -> None:
    backends = get_backends(process_group)
    if device.type == "cpu" and "cpu" not in backends:
        raise ShardkitError("An NCCL group cannot run on the CPU. Pass a gloo group.")
    bound_device = process_group.bound_device_id
    is_nccl = "nccl" in backends.get(device.type, "")
    if is_nccl and bound_device not in (None, device):
        raise ShardkitError(
            f"The NCCL group is bound to {bound_device}, but this rank loads onto {device}. "
            "Pass the same device to init_process_group(device_id=...) and to load(device=...)."
        )


def init_default_group(device: torch.device, url: str) -> None:
    """Initialize the default process group through a rendezvous at `url`."""
    try:
        store, rank, world_size = next(dist.rendezvous(url))
    except ValueError as error:
        raise ShardkitError(
            f"Cannot start a process group: {format_error(error)}. "
            "Launch with torchrun or deepspeed."
        ) from error
    if url == "env://" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = create_fresh_namespace(store, rank, world_size)
    else:
        store = dist.PrefixStore("shardkit", store)
    init_process_group(store, rank, world_size, device)


def init_process_group(store: dist.Store, rank: int, world_size: int, device: torch.device) -> None:
    """Initialize with NCCL if every rank has its own GPU, as NCCL requires, or else with gloo."""
    store.set(f"gpu/{rank}", _get_gpu_id(device))
    gpu_ids = {store.get(f"gpu/{peer_rank}") for peer_rank in range(world_size)} - {
        _NO_GPU.encode()
    }
    use_nccl = len(gpu_ids) == world_size
    dist.init_process_group(
        "nccl" if use_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        # Without it, torch 2.15 and later bind the group to LOCAL_RANK's GPU.
        device_id=device if use_nccl else None,
    )
    atexit.register(_close_process_group, device)


def _get_gpu_id(device: torch.device) -> str:
    if device.type != "cuda":
        return _NO_GPU
    # NCCL accepts two ranks on one GPU if their NCCL_HOSTID values differ.
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


@cache
def _register_gloo_exit_delay() -> None:
    """Sleep briefly at exit, so that gloo's threads finish before the interpreter shuts down.

    A gloo thread needs the GIL to release the tensors of its last collective. If shutdown has begun
    by then, the process aborts with "terminate called without an active exception", which affects
    about one in three short scripts.
    """
    atexit.register(time.sleep, 0.1)


def _close_process_group(device: torch.device) -> None:
    """Destroy the default process group, or abort it if it has no CPU backend.

    Destroying an NCCL group is a collective, so a rank that exits alone would hang, and its
    launcher would never stop the others. Aborting the group needs no other rank.
    """
    if not dist.is_initialized():
        return
    if "cpu" in get_backends(None):
        dist.destroy_process_group()
        return
    if not hasattr(sys, "last_exc"):  # Python sets it after an uncaught exception.
        _wait_for_queued_kernels(device)
    dist.distributed_c10d._abort_process_group()


def _wait_for_queued_kernels(device: torch.device) -> None:
    """Wait until the current stream is idle, because other ranks may need its last collective.

    The wait has a timeout, because they may also never enter that collective.
    """
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while not torch.cuda.current_stream(device).query() and time.monotonic() < deadline:
        time.sleep(0.01)


def init_deepspeed_comm() -> None:
    """Initialize `deepspeed.comm` on the existing process group, without its shared-memory op.

    On a CPU, DeepSpeed would compile that op here, which needs g++ and crashes under torchrun.
    """
    if deepspeed.comm.is_initialized():
        return
    backend: Any = import_module("deepspeed.comm.torch")
    original_build_shm_op = backend.build_shm_op
    backend.build_shm_op = lambda: None
    try:
        deepspeed.comm.init_distributed(dist.get_backend(), verbose=False)
    finally:
        backend.build_shm_op = original_build_shm_op
