from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from shardkit.distributed.store_namespace import create_fresh_namespace


def test_each_start_gets_one_empty_namespace_despite_stale_requests():
    store = dist.HashStore()
    for _ in range(3):
        with ThreadPoolExecutor(3) as threads:
            views = list(threads.map(lambda rank: create_fresh_namespace(store, rank, 3), range(3)))
        assert not any(view.check(["address"]) for view in views)
        views[1].set("address", "value")
        assert all(view.check(["address"]) for view in views)
