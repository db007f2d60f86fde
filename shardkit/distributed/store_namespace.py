"""Separating one start of the ranks from earlier ones in torchrun's store, which outlives them.

`TORCHELASTIC_RESTART_COUNT` cannot name a start: it counts only the failures on its own node.
"""

import time
from uuid import uuid4

import torch.distributed as dist

from shardkit.errors import LostContact

_POLL_INTERVAL_SECONDS = 0.005
_TIMEOUT_SECONDS = 1800  # The default of a process group.


def create_fresh_namespace(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """Return an empty view of `store`, the same on all ranks. Call it on every rank."""
    token = uuid4().hex
    if rank > 0:
        store.set(f"shardkit/request/{rank}", token)
        prefix = store.get(f"shardkit/reply/{token}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    prefix = f"shardkit/{token}"
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    peers = list(range(1, world_size))
    # A request may be left from an earlier start, so rank 0 replies until each rank confirms.
    while peers:
        if time.monotonic() > deadline:
            raise LostContact(f"Rank {peers[0]} did not start within {_TIMEOUT_SECONDS:,} s.")
        for peer in peers:
            peer_token = store.get(f"shardkit/request/{peer}").decode()
            store.set(f"shardkit/reply/{peer_token}", prefix)
        time.sleep(_POLL_INTERVAL_SECONDS)
        peers = [peer for peer in peers if not store.check([f"{prefix}/joined/{peer}"])]
    return dist.PrefixStore(prefix, store)
