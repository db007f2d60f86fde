"""Memory checks, and propagation of one rank's error to all ranks."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch

import shardkit
from shardkit import ShardkitError
from shardkit.shards.reader.shard_reader import ShardFile
from shardkit.utils.memory import MemoryInfo
from tests.utils.ranks import FORKSERVER_CONTEXT, RankPool
from tests.utils.reference import BACKENDS, get_load_error


def load_with_free_memory(memory_by_rank, shards, **options):
    rank = int(os.environ.get("RANK", 0))
    with mock.patch(
        "shardkit.loader.memory_check.get_host_memory",
        return_value=MemoryInfo(*memory_by_rank[rank]),
    ):
        return get_load_error(shards, **options)


def test_out_of_memory_error_suggests_tp_size(checkpoint, make_shards, ranks):
    source = checkpoint("llama")
    tp_3_bytes = max(rank.bytes for rank in shardkit.inspect(make_shards(source, 3)).ranks)
    tp_4_bytes = max(rank.bytes for rank in shardkit.inspect(make_shards(source, 4)).ranks)
    for free_bytes, expected_hint in (
        (tp_3_bytes, "TP 3 would"),
        (tp_3_bytes - 1, "TP 4 would"),
        (tp_4_bytes - 1, "No TP"),
    ):
        memory_by_rank = [("a", "the host", 10**9), ("b", "the host", free_bytes)]
        for message in ranks(2).run(load_with_free_memory, memory_by_rank, source):
            assert message.startswith("Rank 1: The weights need") and expected_hint in message


def test_memory_requirements_are_summed_per_host(checkpoint, make_shards, ranks):
    source = checkpoint("llama")
    rank_bytes = max(rank.bytes for rank in shardkit.inspect(make_shards(source, 2)).ranks)
    memory_by_rank = [("a", "the host", rank_bytes + 1)] * 2
    for message in ranks(2).run(load_with_free_memory, memory_by_rank, source):
        assert "of 2 ranks" in message


def test_mapped_weights_larger_than_memory_only_warn(checkpoint, make_shards, caplog):
    shards = make_shards(checkpoint("llama"), 1)
    assert load_with_free_memory([("a", "the host", 1000)], shards) is None
    assert "read from the disk" in caplog.text


@pytest.mark.gpu
def test_model_larger_than_gpu_memory_is_rejected(checkpoint, make_shards, monkeypatch):
    shards = make_shards(checkpoint("llama"), 1)
    # Filling the GPU would leave no memory for concurrent tests.
    model_bytes = shardkit.inspect(shards).model_bytes
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(0.6 * model_bytes), model_bytes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(ShardkitError, match="TP 2 would fit") as error:
        shardkit.load(shards, device="cuda")
    assert torch.cuda.get_device_name() in str(error.value)


def load_with_slow_and_failing_rank(shards, device):
    """Rank 0 takes 1 s to read each block; rank 1 fails on its first block."""
    block_indices = []

    def read_block(file, index, *_):
        if file.name.endswith(".safetensors"):
            if os.environ["RANK"] == "1":
                raise OSError(5, "Input/output error")
            block_indices.append(index)
            time.sleep(1)

    # A load onto the CPU reads a block by checking its mapping.
    with mock.patch.multiple(ShardFile, check_block=read_block, stream_block=read_block):
        return get_load_error(shards, device=device), len(block_indices)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_slow_rank_stops_reading_when_another_fails(
    device, backend, checkpoint, make_shards, ranks
):
    shards = make_shards(checkpoint("llama", vocab_size=400_000), 2)
    (message, blocks_read), (rank_1_message, _) = ranks(2, backend).run(
        load_with_slow_and_failing_rank, shards, device
    )
    assert message == rank_1_message == "Rank 1: OSError: Input/output error"
    assert blocks_read < 20  # The rank has 38 blocks.


def load_with_invalid_device(shards):
    return get_load_error(shards, device=["cpu", "cuda:99"][int(os.environ["RANK"])])


def test_invalid_device_raises_on_every_rank(shards, ranks):
    for message in ranks(2).run(load_with_invalid_device, shards):
        assert message.startswith("Rank 1: Cannot load onto")


def load_while_peer_is_killed(shards):
    shardkit.load(shards, device="cpu")
    if os.environ["RANK"] == "1":
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return None
    return get_load_error(shards)


def test_killed_rank_is_reported_as_lost_contact(shards):
    pool = RankPool(2, FORKSERVER_CONTEXT)
    try:
        assert "lost contact" in pool.run(load_while_peer_is_killed, shards)[0]
    finally:
        pool.stop()
