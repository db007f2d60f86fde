"""Trials that read one safetensors file into GPU memory.

Each `prepare_*` function does its imports and returns the call to time.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from benchmarks.trial import Trial

type ReadFunction = Callable[[], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class ReaderSettings:
    name: str
    prepare_reader: Callable[[str], ReadFunction]
    environment: dict[str, str] = field(default_factory=dict)
    reserve_memory: bool = False
    """Make one CUDA allocation first, for a reader that allocates each tensor separately."""


def prepare_shardkit(path: str, *, verify: bool) -> ReadFunction:
    import torch

    from shardkit.loader.load_plan import TensorSpec
    from shardkit.loader.transfer.arena import allocate_arena
    from shardkit.loader.transfer.cuda import transfer_to_gpu
    from shardkit.shards.reader.shard_reader import ShardReader

    root = Path(path).parents[1]
    device = torch.device("cuda", 0)

    def read_tensors() -> dict[str, torch.Tensor]:
        reader = ShardReader(root)
        file = reader.open(str(Path(path).relative_to(root)))
        specs = {name: TensorSpec(info.dtype, info.shape) for name, info in file.tensors.items()}
        tensors = allocate_arena(specs, [], device)
        transfer_to_gpu([file], tensors, device, verify=verify, raise_if_cancelled=lambda: None)
        return tensors

    return read_tensors


def prepare_instanttensor(path: str, *, backend: str, **options: Any) -> ReadFunction:
    from instanttensor import Backend, safe_open

    def read_tensors() -> dict[str, torch.Tensor]:
        with safe_open(path, "pt", 0, backend=Backend[backend], **options) as file:
            return dict(file.tensors())

    return read_tensors


def prepare_fastsafetensors(path: str, *, block_mebibytes: int, **options: Any) -> ReadFunction:
    from fastsafetensors import SafeTensorsFileLoader

    def read_tensors() -> dict[str, torch.Tensor]:
        loader = SafeTensorsFileLoader(None, "cuda:0", nogds=True, **options)
        loader.add_filenames({0: [path]})
        buffer = loader.copy_files_to_device(max_copy_block_size=block_mebibytes << 20)
        return {name: buffer.get_tensor(name) for name in loader.get_keys()}

    return read_tensors


def prepare_runai(path: str) -> ReadFunction:
    from runai_model_streamer import SafetensorsStreamer

    def read_tensors() -> dict[str, torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(path, device="cuda:0")
            return {name: tensor.cuda() for name, tensor in streamer.get_tensors()}

    return read_tensors


def prepare_safetensors(path: str, **options: Any) -> ReadFunction:
    from safetensors.torch import load_file

    return lambda: load_file(path, device="cuda:0", **options)


SHARDKIT_READERS = [
    ReaderSettings("shardkit", partial(prepare_shardkit, verify=True)),
    ReaderSettings("shardkit, no checksums", partial(prepare_shardkit, verify=False)),
]


def _configure_instanttensor(
    backend: str, *, chunk_size: int | None = None, io_depth: int | None = None
) -> ReaderSettings:
    return ReaderSettings(
        f"InstantTensor {backend}",
        partial(prepare_instanttensor, backend=backend, chunk_size=chunk_size, io_depth=io_depth),
        environment={"INSTANTTENSOR_CACHE_BUFFER": "1"},
        reserve_memory=True,
    )


def get_peer_readers(*, warm_cache: bool) -> list[ReaderSettings]:
    """Return each peer with the fastest of the settings that were measured on the GPU host."""
    if warm_cache:
        mmap = _configure_instanttensor("MMAP", chunk_size=1 << 20)
        aio_buffered = _configure_instanttensor("AIO_BUFFERED", chunk_size=2 << 20, io_depth=16)
        fastsafetensors = partial(
            prepare_fastsafetensors, block_mebibytes=128, bbuf_size_kb=24 << 10, max_threads=12
        )
    else:
        mmap = _configure_instanttensor("MMAP")
        aio_buffered = _configure_instanttensor("AIO_BUFFERED")
        fastsafetensors = partial(prepare_fastsafetensors, block_mebibytes=64)
    return [
        mmap,
        # URING and AIO use direct I/O, and would pin 4 GiB by default.
        _configure_instanttensor("URING", chunk_size=4 << 20, io_depth=16),
        _configure_instanttensor("URING_BUFFERED", chunk_size=1 << 20, io_depth=32),
        _configure_instanttensor("AIO", chunk_size=4 << 20, io_depth=16),
        aio_buffered,
        _configure_instanttensor("CUFILE"),
        # The next two bypass the page cache by default, which is much slower if it is warm.
        ReaderSettings("fastsafetensors", fastsafetensors, {"FASTSAFETENSORS_ODIRECT": "0"}),
        ReaderSettings(
            "Run:ai streamer",
            prepare_runai,
            {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered", "RUNAI_STREAMER_CONCURRENCY": "16"},
        ),
        ReaderSettings(
            "safetensors",
            partial(prepare_safetensors, backend="mmap" if warm_cache else "pread"),
            reserve_memory=True,
        ),
    ]


def time_gpu_read(settings: ReaderSettings, path: Path) -> Trial:
    """Return the sum of each tensor's bit patterns."""
    import torch

    os.environ.update(settings.environment)
    read_tensors = settings.prepare_reader(str(path))
    torch.zeros(1, device="cuda")
    yield None
    if settings.reserve_memory:
        torch.empty(path.stat().st_size, dtype=torch.uint8, device="cuda")
    tensors = read_tensors()
    yield "read"
    assert all(tensor.is_cuda for tensor in tensors.values())
    return [tensor.view(torch.int16).sum().item() for _, tensor in sorted(tensors.items())]


def time_direct_read(path: Path, *, thread_count: int, block_bytes: int) -> Trial:
    """Measure the disk's throughput with O_DIRECT reads whose data is discarded."""
    from concurrent.futures import ThreadPoolExecutor

    from shardkit.utils.page_cache import allocate_aligned_buffer

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    offsets = iter(range(0, path.stat().st_size, block_bytes))

    def read_blocks(buffer: memoryview) -> None:
        for offset in offsets:
            os.preadv(descriptor, [buffer], offset)

    buffers = [allocate_aligned_buffer(block_bytes) for _ in range(thread_count)]
    for buffer in buffers:
        buffer[:] = bytes(block_bytes)
    yield None
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(read_blocks, buffers))
    yield "read"
    return None
