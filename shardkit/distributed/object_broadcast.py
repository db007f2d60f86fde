"""Sending rank 0's commands to the other ranks, through the CPU."""

from typing import Any

import torch
import torch.distributed as dist

from shardkit.distributed.communicator import Communicator
from shardkit.distributed.shm_communicator import create_lost_contact_error
from shardkit.errors import format_error


class ObjectBroadcast:
    """Has its own gloo group, on which a waiting rank sleeps. On NCCL or shared memory it polls.

    Create it on every rank of the default group.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._rank = communicator.rank
        self._group: Any = dist.new_group(backend="gloo") if communicator.size > 1 else None

    def broadcast_list[Item](self, items: list[Item]) -> list[Item]:
        """Return rank 0's `items`. An empty list takes one small collective."""
        if self._group is None:
            return items
        item_count = torch.tensor([len(items)], device="cpu")
        holder = [items]
        try:
            dist.broadcast(item_count, src=0, group=self._group)
            if item_count:
                dist.broadcast_object_list(holder, src=0, group=self._group)
        except RuntimeError as error:
            raise create_lost_contact_error(self._rank, format_error(error)) from error
        return holder[0]
