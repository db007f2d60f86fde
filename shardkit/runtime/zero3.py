"""Creating ZeRO-3 parameters directly as partitions, without materializing the full tensors.

DeepSpeed flattens a parameter, pads it with zeros to a multiple of the world size, and keeps one
equal partition on each rank. By default it slices that partition from a full, broadcast parameter.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import zero
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero.partition_parameters import free_param
from torch import nn

from shardkit import dtypes
from shardkit.distributed.communicator import Communicator
from shardkit.distributed.process_group import init_deepspeed_comm, init_process_group
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.utils.device import get_local_rank

FlatPartitions = Mapping[str, tuple[int, torch.Tensor]]
"""By tensor name, the index of the first element to read and the flat tensor to read into."""


def get_zero3_device() -> str:
    """Return DeepSpeed's device for this rank. Unlike shardkit's choice, it does not assign GPUs
    round-robin."""
    local_rank = str(get_local_rank())
    os.environ["LOCAL_RANK"] = local_rank  # DeepSpeed reads this variable.
    return str(get_accelerator().device_name(local_rank))


class Zero3Partitioner:
    """Allocates this rank's parameter partitions in the layout that `zero.Init` produces."""

    def __init__(self, settings: Mapping[str, Any], communicator: Communicator) -> None:
        if not dist.is_initialized():  # ZeRO requires a process group even for a single rank.
            os.environ.update(RANK="0", WORLD_SIZE="1")
            init_process_group(dist.HashStore(), 0, 1, communicator.device)
        init_deepspeed_comm()
        with wrap_errors("DeepSpeed cannot start ZeRO-3", Exception):
            self._zero_init = zero.Init(config_dict_or_path=settings)
        self._communicator = communicator
        self.dtype = dtypes.get_dtype_name(self._zero_init.dtype)
        self.is_offloaded = self._zero_init.remote_device != self._zero_init.local_device

    def convert_parameters(self, model: nn.Module) -> None:
        """Convert full-shape placeholders to ZeRO parameters that have no partitions yet."""
        for parameter in model.parameters():
            self._zero_init._convert_to_deepspeed_param(parameter)
            free_param(parameter)
        self._zero_init._keep_in_fp32(model)
        if self._zero_init.mem_efficient_linear:
            self._zero_init._enable_mem_efficient_linear()

    def count_bytes_in_memory(self, model: nn.Module) -> int:
        """Return the total size of this rank's partitions, excluding those swapped to NVMe."""
        in_memory = (
            parameter for parameter in model.parameters() if not self._is_swapped(parameter)
        )
        return sum(
            self._get_partition_length(parameter) * parameter.itemsize for parameter in in_memory
        )

    def load_partitions(
        self, parameters: Mapping[str, Any], read: Callable[[FlatPartitions], None]
    ) -> None:
        """Allocate each parameter's partition and call `read` to load its values."""
        in_memory = {}
        for name, parameter in parameters.items():
            if not self._is_swapped(parameter):
                in_memory[name] = self._attach_partition(
                    parameter, self._allocate_partition(parameter), None
                )
                continue
            swapper = self._zero_init.param_swapper
            length = self._get_partition_length(parameter)
            if length > swapper.elements_per_buffer:
                raise ShardkitError(
                    f"Each rank's partition of {name} has {length:,} elements, but "
                    f"offload_param.buffer_size is {swapper.elements_per_buffer:,}. Set "
                    f"buffer_size to at least {length}."
                )
            read(
                {
                    name: self._attach_partition(
                        parameter, swapper.get_buffer(parameter, length), "nvme"
                    )
                }
            )
            swapper.swap_out_and_release([parameter])
        read(in_memory)

    def _get_partition_length(self, parameter: Any) -> int:
        return int(-(-parameter.ds_numel // self._communicator.size))

    def _is_swapped(self, parameter: Any) -> bool:
        swapper = self._zero_init.param_swapper
        return swapper is not None and swapper.swappable_tensor(
            numel=self._get_partition_length(parameter)
        )

    def _allocate_partition(self, parameter: Any) -> torch.Tensor:
        """Return a separate allocation, because DeepSpeed frees each partition as it flattens them
        for an optimizer."""
        length = self._get_partition_length(parameter)
        dtype = parameter.dtype
        if self._zero_init.pin_memory:
            return get_accelerator().pin_empty(length, dtype=dtype)
        return torch.empty(
            length, dtype=dtype, device="cpu" if self.is_offloaded else parameter.device
        )

    def _attach_partition(
        self, parameter: Any, buffer: torch.Tensor, location: str | None
    ) -> tuple[int, torch.Tensor]:
        """Make `buffer` the partition of `parameter`, and zero its padding.

        Return the index of the partition's first element and the view of `buffer` to read into.
        """
        partition: Any = buffer.data
        partition.ds_numel = len(buffer)
        partition.final_location = location
        partition.status = PartitionedParamStatus.AVAILABLE
        parameter.ds_tensor = partition
        parameter.ds_numel_aligned = len(buffer) * self._communicator.size
        start = self._communicator.rank * len(buffer)
        unpadded_length = max(0, parameter.ds_numel - start)
        buffer[unpadded_length:].zero_()
        return start, buffer[:unpadded_length]
