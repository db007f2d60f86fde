"""Reading row-major element ranges of unsharded tensors into preallocated tensors, for ZeRO-3."""

from collections.abc import Callable, Iterator, Mapping

import torch

from shardkit import dtypes
from shardkit.loader.transfer.cpu import get_reader_thread_count
from shardkit.loader.transfer.cuda import transfer_to_gpu
from shardkit.runtime.zero3 import FlatPartitions
from shardkit.shards.checksums import get_block_range
from shardkit.shards.reader.shard_reader import BlockReader, iter_blocks
from shardkit.shards.reader.virtual_file import create_virtual_range
from shardkit.tensors.slice_reader import TensorSlice
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.thread_pool import run_in_threads


def read_flat_partitions(
    tensors: Mapping[str, TensorSource],
    partitions: FlatPartitions,
    raise_if_cancelled: Callable[[], None],
) -> None:
    targets = {name: target for name, (_, target) in partitions.items()}
    host_readers: list[BlockReader] = []
    gpu_readers: list[BlockReader] = []
    for name, (element_offset, target) in partitions.items():
        # For a GPU target, the cast runs on the GPU.
        dtype = tensors[name].dtype if target.is_cuda else dtypes.get_dtype_name(target.dtype)
        reader = create_virtual_range(
            TensorSlice(name, tensors[name], dtype), element_offset, target.numel()
        )
        (gpu_readers if target.is_cuda else host_readers).append(reader)

    def read_blocks(blocks: Iterator[tuple[BlockReader, int]]) -> None:
        for reader, index in blocks:
            memory = targets[reader.name].view(torch.uint8).numpy().data
            reader.read_block(index, memory[slice(*get_block_range(index, reader.size))])

    run_in_threads(
        iter_blocks(host_readers, raise_if_cancelled), read_blocks, get_reader_thread_count()
    )
    if gpu_readers:
        device = targets[gpu_readers[0].name].device
        transfer_to_gpu(
            gpu_readers, targets, device, verify=False, raise_if_cancelled=raise_if_cancelled
        )
