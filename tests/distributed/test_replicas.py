"""Four processes as two TP 2 replicas of the same shards."""

import os
import threading
import time
from functools import cache
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import shardkit
from tests.utils.files import flip_byte, get_part_path
from tests.utils.models import load_reference_model, make_prompts
from tests.utils.ranks import FORKSERVER_CONTEXT, RankPool
from tests.utils.reference import assert_matches_reference, compare_with_reference, get_load_error


@pytest.fixture(scope="module")
def pool():
    """Four ranks, separate from `ranks` because the last test terminates two of them."""
    processes = RankPool(4, FORKSERVER_CONTEXT)
    yield processes
    processes.stop()


@cache
def get_replica_group():
    dist.init_process_group("gloo")
    group, _ = dist.new_subgroups(2)
    return dist.get_rank() // 2, group


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the other replica"
        time.sleep(0.05)


def run_replicas_sequentially(source, shards, done_marker):
    replica, group = get_replica_group()
    if replica == 0:
        wait_until(done_marker.exists)
    results = [compare_with_reference(source, shards, group=group) for _ in range(1 + replica)]
    done_marker.touch()
    return results


def test_replicas_do_not_wait_for_each_other(pool, checkpoint, make_shards, tmp_path):
    """Runs first, so that it covers one-time initialization in each process."""
    source = checkpoint("llama")
    for results in pool.run(
        run_replicas_sequentially, source, make_shards(source, 2), tmp_path / "done"
    ):
        assert_matches_reference(results)


def wait_for_other_replica(_tokens, scores):
    dist.barrier()
    return scores


def run_replicas_concurrently(source, shards, do_sample):
    replica, group = get_replica_group()
    engine = shardkit.load(shards, group=group, device="cpu")
    assert (engine.tp_rank, engine.tp_size) == (dist.get_rank() % 2, 2)
    arguments = make_prompts([[7, 3], [4, 9, 2]][replica]) | {
        "max_new_tokens": 12,
        "do_sample": do_sample,
    }
    torch.manual_seed(dist.get_rank())
    actual = engine.generate(**arguments, logits_processor=[wait_for_other_replica])
    reference = load_reference_model(source)
    torch.manual_seed(2 * replica)
    return actual.tolist(), reference.generate(**arguments).tolist()


@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampled"])
def test_replicas_generate_for_different_prompts_concurrently(
    do_sample, pool, checkpoint, make_shards
):
    source = checkpoint("llama")
    actual, expected = zip(
        *pool.run(run_replicas_concurrently, source, make_shards(source, 2), do_sample), strict=True
    )
    assert actual == expected and actual[0] == actual[1] != actual[2] == actual[3]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def load_with_failing_replica(source, shards, corrupt_shards, exiting_pid=None):
    replica, group = get_replica_group()
    if replica == 0:
        message = get_load_error(corrupt_shards, group=group)
        if exiting_pid:
            threading.Timer(0.5, os._exit, [0]).start()
        return message
    if exiting_pid:
        wait_until(lambda: has_exited(exiting_pid))
    # Poll for other ranks' errors on every read, as a slow load would.
    with mock.patch("shardkit.distributed.communicator._ERROR_POLL_INTERVAL_SECONDS", 0):
        return compare_with_reference(source, shards, group=group)


@pytest.mark.parametrize("exits", [False, True], ids=["stays", "exits"])
def test_load_failure_does_not_affect_other_replica(exits, pool, checkpoint, make_shards, shards):
    """Process 0 hosts the store of all four ranks, so its exit closes the store."""
    source = checkpoint("llama")
    flip_byte(get_part_path(shards, 1), -5)
    exiting_pid = pool.run(os.getpid)[0] if exits else None
    results = pool.run(
        load_with_failing_replica, source, make_shards(source, 2), shards, exiting_pid
    )
    assert all(message.startswith("Rank 1: rank-00001/") for message in results[:2])
    assert_matches_reference(results[2:])
