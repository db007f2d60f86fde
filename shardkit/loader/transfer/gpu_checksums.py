"""Computing block checksums on the GPU, from the weights in their final location.

This leaves the host's cores to read, and also covers the copy to the GPU. The kernel is compiled
once per machine, in the background; until then the host computes the checksums.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

from shardkit.errors import ShardkitError
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum
from shardkit.shards.writer.staging import write_synced
from shardkit.utils.cuda_driver import check_status
from shardkit.utils.paths import get_build_cache_directory

_SOURCE_PATH = Path(__file__).with_name("xxh3.cu")
_WARP_SIZE = 32
_WORD_BYTES = 8


class BlockCopy(NamedTuple):
    """`length` bytes at `offset` in a block, and their address on the GPU."""

    offset: int
    length: int
    address: int


def can_hash_on_gpu(copies: Sequence[BlockCopy]) -> bool:
    """Return whether `copies` hold all of a full block, in aligned words."""
    is_aligned = not any((copy.offset | copy.address) % _WORD_BYTES for copy in copies)
    return is_aligned and sum(copy.length for copy in copies) == BLOCK_BYTES


def get_checksum_kernel(device: torch.device) -> Any | None:
    """Return the kernel for the current device, or None if it is not compiled yet."""
    path = _get_cubin_path(device)
    if path.exists():
        return _load_kernel(path, device)
    start_compilation(device)
    return None


@cache
def start_compilation(device: torch.device) -> threading.Thread:
    arguments = _get_architecture(device), _get_cubin_path(device)
    thread = threading.Thread(target=_compile_kernel, args=arguments)
    thread.start()
    return thread


def hash_blocks(
    kernel: Any, blocks: Sequence[Sequence[BlockCopy]], device: torch.device
) -> list[str]:
    """Return the checksum of each block, for all of which `can_hash_on_gpu` holds."""
    segments = [
        (copy.address - copy.offset, (copy.offset + copy.length) // _WORD_BYTES)
        for copies in blocks
        for copy in copies
    ]
    first_segment_indices = list(accumulate(map(len, blocks), initial=0))
    hashes = torch.empty(len(blocks), dtype=torch.int64, device=device)
    tables = [torch.tensor(values, device=device) for values in (segments, first_segment_indices)]
    addresses = tuple(tensor.data_ptr() for tensor in (*tables, hashes))
    arguments = addresses, (ctypes.c_void_p,) * len(addresses)
    stream = torch.cuda.current_stream(device).cuda_stream
    grid_and_block = len(blocks), 1, 1, _WARP_SIZE, 1, 1
    check_status(driver.cuLaunchKernel(kernel, *grid_and_block, 0, stream, arguments, 0))
    return [f"{value % 2**64:016x}" for value in hashes.tolist()]


def _get_architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@cache
def _get_cubin_path(device: torch.device) -> Path:
    version = f"{compute_checksum(_SOURCE_PATH.read_bytes())}-cuda{torch.version.cuda}"
    return get_build_cache_directory() / f"xxh3-{version}-{_get_architecture(device)}.cubin"


@cache  # A module belongs to the context of one device.
def _load_kernel(path: Path, _device: torch.device) -> Any | None:
    with suppress(ShardkitError):
        module = check_status(driver.cuModuleLoad(os.fsencode(path)))
        return check_status(driver.cuModuleGetFunction(module, b"hash_blocks"))
    return None


def _compile_kernel(architecture: str, path: Path) -> None:
    """Without NVRTC or a writable cache, the host keeps computing the checksums."""
    with suppress(OSError, RuntimeError, ShardkitError):
        path.parent.mkdir(parents=True, exist_ok=True)
        source = _SOURCE_PATH.read_bytes()
        program = check_status(nvrtc.nvrtcCreateProgram(source, b"xxh3.cu", 0, [], []))
        check_status(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()]))
        cubin = bytearray(check_status(nvrtc.nvrtcGetCUBINSize(program)))
        check_status(nvrtc.nvrtcGetCUBIN(program, cubin))
        check_status(nvrtc.nvrtcDestroyProgram(program))
        temporary_path = path.with_suffix(f".{os.uname().nodename}-{os.getpid()}")
        write_synced(temporary_path, bytes(cubin))
        temporary_path.replace(path)
