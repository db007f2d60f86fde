"""Backend and device selection, waiting for slow ranks, and exiting after an error."""

import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given
from hypothesis import strategies as st

import shardkit
from shardkit.distributed import store_barrier
from shardkit.distributed.process_group import create_communicator
from shardkit.distributed.store_barrier import StoreBarrier
from shardkit.runtime.parallel import spmd
from shardkit.runtime.parallel.input_check import hash_tokens
from shardkit.shards.reader.shard_reader import ShardReader
from tests.utils.daemon import wait_until
from tests.utils.models import make_prompts
from tests.utils.ranks import find_free_port, get_rank_environment
from tests.utils.reference import (
    BACKENDS,
    assert_matches_reference,
    compare_with_reference,
    get_error_message,
)


def get_backend_and_device():
    return dist.get_backend(), str(dist.group.WORLD.bound_device_id)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize(("name", "tp"), [("llama-gqa-tied", 3), ("mixtral", 2), ("t5", 2)])
def test_load_and_generate_match_transformers(
    name, tp, device, backend, checkpoint, make_shards, ranks
):
    source = checkpoint(name)
    pool = ranks(tp, backend)
    assert_matches_reference(
        pool.run(compare_with_reference, source, make_shards(source, tp), device=device)
    )
    if backend == "nccl":
        assert pool.run(get_backend_and_device) == [("nccl", "cuda:0")] * tp


def load_with_a_slow_rank(source, shards, device):
    """Rank 1 takes longer to open its files than the process group's timeout."""
    shardkit.load(shards, device=device)
    group = dist.new_group(timeout=timedelta(seconds=4))
    open_rank = ShardReader.open_rank

    def open_rank_slowly(self, rank):
        time.sleep(8 * rank)
        return open_rank(self, rank)

    with mock.patch.object(ShardReader, "open_rank", open_rank_slowly):
        return compare_with_reference(source, shards, group=group, device=device)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_slow_rank_does_not_time_out_a_collective(device, backend, source, shards, ranks):
    assert_matches_reference(ranks(2, backend).run(load_with_a_slow_rank, source, shards, device))


def test_store_barrier_times_out_only_without_heartbeats(monkeypatch):
    store = dist.HashStore()
    fast, slow = (StoreBarrier(store, "test", world_size=2) for _ in range(2))
    # This clock advances 1 s per heartbeat, so a stalled thread cannot cause a timeout.
    clock = SimpleNamespace(monotonic=lambda: store.add("test/heartbeat", 0), sleep=time.sleep)
    monkeypatch.setattr(store_barrier, "HEARTBEAT_INTERVAL_SECONDS", 0.02)
    with mock.patch.object(store_barrier, "time", clock), ThreadPoolExecutor(1) as pool:
        future = pool.submit(fast.wait, heartbeat_timeout=2)
        with slow.send_heartbeats():
            wait_until(lambda: clock.monotonic() > 20)
        assert not future.done()
        slow.wait(heartbeat_timeout=2)
        future.result()
    with pytest.raises(TimeoutError, match=r"heartbeat for 0\.1 s"):
        fast.wait(heartbeat_timeout=0.1)


def test_store_barrier_does_not_count_store_latency_as_missing_heartbeats():
    clock = mock.Mock(**{"monotonic.return_value": 0})
    arrival_counts = iter([1, 1, 2])

    def add_to_counter(key, _amount):
        if key == "test/arrivals":
            return next(arrival_counts)
        clock.monotonic.return_value = 10  # The first read of the heartbeat takes 10 s.
        return 1

    with mock.patch.object(store_barrier, "time", clock):
        StoreBarrier(mock.Mock(add=add_to_counter), "test", world_size=2).wait(heartbeat_timeout=2)


def count_token_check_operations(device):
    """Return the collectives and the GPU synchronizations of one step's token check."""
    with mock.patch("shardkit.distributed.communicator.create_shm_communicator", return_value=None):
        communicator = create_communicator(
            None, torch.device(device, 0) if device == "cuda" else torch.device(device)
        )
    tokens = make_prompts([40, 3], device)["input_ids"]
    spmd._check_same_tokens(communicator, tokens)
    collective_count = communicator.process_group._get_sequence_number_for_group()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        spmd._check_same_tokens(communicator, tokens)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    collective_count = (
        communicator.process_group._get_sequence_number_for_group() - collective_count
    )
    sync_count = sum("called a synchronizing" in str(warning.message) for warning in caught)
    shorter_tokens = tokens[:, : 40 - communicator.rank]
    return (
        collective_count,
        sync_count,
        get_error_message(spmd._check_same_tokens, communicator, shorter_tokens),
    )


@pytest.mark.parametrize(("device", "backend"), [BACKENDS[0], BACKENDS[2]])
def test_token_check_uses_one_collective_and_one_host_read(device, backend, ranks):
    for collectives, syncs, message in ranks(2, backend).run(count_token_check_operations, device):
        assert (collectives, syncs) == (1, int(device == "cuda"))
        assert "Ranks 0 and 1 chose different tokens" in message


TOKEN_LISTS = st.lists(st.integers(0, 3) | st.integers(0, 300_000), max_size=12)


@given(TOKEN_LISTS, TOKEN_LISTS)
def test_different_tokens_have_different_hashes(first, second):
    assume(first != second)
    hashes = [hash_tokens(torch.tensor([ids], dtype=torch.long)) for ids in (first, second)]
    assert hashes[0] != hashes[1]


EXITING_PROGRAM = """
import sys, torch, shardkit
engine = shardkit.load(sys.argv[1])
input_ids = torch.tensor([[5, 6]], device=engine.device)
engine.generate(input_ids, max_new_tokens=2)
if sys.argv[2] != "none":
    if engine.tp_rank == 1:
        {"exception": lambda: 1 / 0, "exit": lambda: sys.exit(1)}[sys.argv[2]]()
    engine.generate(input_ids, max_new_tokens=2)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("failure", ["none", "exception", "exit"])
def test_nccl_rank_exits_while_another_waits_in_a_collective(failure, shards):
    port = find_free_port()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", EXITING_PROGRAM, shards, failure],
            env=os.environ | get_rank_environment(rank, 2, port, "nccl"),
        )
        for rank in range(2)
    ]
    try:
        assert processes[1].wait(timeout=90) == (0 if failure == "none" else 1)
        if failure == "none":
            assert processes[0].wait(timeout=30) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
