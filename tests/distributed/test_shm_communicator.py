"""Collectives through shared memory, on real ranks."""

import os
import random
import signal
import time
from datetime import timedelta
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardkit
from shardkit.distributed.process_group import create_communicator
from shardkit.distributed.shm_buffer import ShmBuffer
from shardkit.distributed.shm_communicator import SHARED_BYTES
from shardkit.utils.device import select_device
from tests.utils.ranks import FORKSERVER_CONTEXT, RankPool
from tests.utils.reference import BACKENDS, get_error_message

CPU = torch.device("cpu")


def run_random_collectives(seed, device):
    """Uses integer values, so that the result does not depend on the reduction order."""
    communicator = create_communicator(None, select_device(device))
    rng = random.Random(seed)
    jitter_rng = random.Random(communicator.rank)
    slot_bytes = SHARED_BYTES // (2 * communicator.size)
    for _ in range(150):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.float64])
        boundary_size = slot_bytes // dtype.itemsize + rng.randint(-70, 70)
        shape = rng.choice([(1, 1, 64), (1, 1, 64), (3, rng.randint(1, 99)), (boundary_size,)])
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        inputs = torch.randint(-9, 9, (communicator.size, *shape), generator=generator).to(
            device, dtype
        )
        texts = [
            "x" * rng.choice([0, 9, 9, 9, slot_bytes]) + str(r) for r in range(communicator.size)
        ]
        time.sleep(jitter_rng.choice([0, 0, 0, 0.01]))
        with torch.inference_mode(rng.random() < 0.5):
            operation = rng.choice(["all_reduce", "all_reduce", "all_gather", "all_gather_object"])
            local_input = inputs[communicator.rank].clone()
            if operation == "all_reduce":
                assert torch.equal(communicator.all_reduce(local_input), inputs.sum(0))
            elif operation == "all_gather":
                widths = [shape[-1] - rank % 2 for rank in range(communicator.size)]
                slices = [tensor[..., :width] for tensor, width in zip(inputs, widths, strict=True)]
                assert torch.equal(
                    communicator.all_gather(slices[communicator.rank], widths),
                    torch.cat(slices, -1),
                )
            else:
                assert communicator.all_gather_object(texts[communicator.rank]) == texts


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_random_collective_sequences_are_correct(size, device, backend, ranks):
    ranks(size, backend).run(run_random_collectives, size, device)


def all_reduce_floats(remote_rank):
    """`remote_rank` finds a different file at rank 0's path, as it would on another host."""
    readlink = Path.readlink
    if int(os.environ["RANK"]) == remote_rank:
        readlink = lambda _: Path("/some/other/file")  # noqa: E731
    with mock.patch.object(Path, "readlink", readlink):
        communicator = create_communicator(None, CPU)
    inputs = torch.randn(communicator.size, 999, generator=torch.Generator().manual_seed(0))
    with mock.patch("torch.distributed.all_reduce", wraps=dist.all_reduce) as gloo_all_reduce:
        total = communicator.all_reduce(inputs[communicator.rank].clone())
    torch.testing.assert_close(total, inputs.sum(0))
    return gloo_all_reduce.called, torch.equal(total, reduce(torch.add, inputs))


def test_shm_all_reduce_is_bitwise_identical_across_ranks(ranks):
    assert ranks(3).run(all_reduce_floats, None) == [(False, True)] * 3


def test_remote_rank_makes_all_ranks_use_gloo(ranks):
    assert all(used_gloo for used_gloo, _ in ranks(3).run(all_reduce_floats, 2))


def call_with_mismatched_lengths(shards, token_count):
    engine = shardkit.load(shards, device="cpu")
    ids = torch.ones(1, [3, token_count][engine.tp_rank], dtype=torch.long)
    hidden_states = torch.ones(*ids.shape, engine.module.config.hidden_size)
    mlp = engine.module.model.layers[0].mlp  # Unlike the model, it has no input check.
    return get_error_message(mlp, hidden_states), get_error_message(engine, ids[:, :3])


@pytest.mark.parametrize("token_count", [4, 20_000], ids=["small", "larger than the buffer"])
def test_mismatched_all_reduce_shapes_raise(token_count, shards, ranks):
    for first_error, later_error in ranks(2).run(call_with_mismatched_lengths, shards, token_count):
        assert "Rank 0 is all-reducing [1, 3, " in first_error
        assert f"1 is all-reducing [1, {token_count}, " in first_error
        assert "Load the model again" in later_error


def interrupt_all_reduce():
    communicator = create_communicator(None, CPU)
    if communicator.rank == 0:
        # Only a rank that has published its slot and waits for a peer calls this method.
        interrupt = mock.patch.object(ShmBuffer, "_get_peer_failure", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            communicator.all_reduce(torch.ones(4))
    dist.barrier()
    if communicator.rank == 1:
        assert communicator.all_reduce(torch.ones(4)).tolist() == [2] * 4
    message = get_error_message(communicator.all_reduce, torch.ones(4))
    dist.barrier()
    return message


def test_interrupted_all_reduce_invalidates_communicator(ranks):
    rank_0_error, rank_1_error = ranks(2).run(interrupt_all_reduce)
    assert "Load the model again" in rank_0_error and "rank 0 has exited or aborted" in rank_1_error


def fail_on_rank_0(shards, method, next_action):
    engine = shardkit.load(shards, device="cpu")
    ids = torch.tensor([[5, 6]])

    def predict_token():
        if method == "generate":
            return engine.generate(ids, max_new_tokens=1)[0, -1].item()
        return engine(ids).logits[0, -1].argmax().item()

    def raise_error(*_):
        raise KeyError

    expected = predict_token()
    message = None
    if engine.tp_rank == 0:
        with (
            engine.module.model.layers[1].register_forward_pre_hook(raise_error),
            pytest.raises(KeyError),
        ):
            predict_token()
        message = get_error_message(predict_token) if next_action == "call" else None
    else:
        message = get_error_message(predict_token)
    # Keep a reference to the failed engine: freeing it would also unblock the other rank.
    _failed_engine = engine
    engine = shardkit.load(shards, device="cpu")
    return message, predict_token() == expected


@pytest.mark.parametrize("next_action", ["load", "call"])
@pytest.mark.parametrize("method", ["generate", "forward"])
def test_error_on_one_rank_aborts_calls_on_others(method, next_action, shards, ranks):
    (rank_0_error, rank_0_recovered), (rank_1_error, rank_1_recovered) = ranks(2).run(
        fail_on_rank_0, shards, method, next_action
    )
    assert "Load the model again" in rank_1_error and rank_0_recovered and rank_1_recovered
    if next_action == "call":
        assert "Load the model again" in rank_0_error
    else:
        assert "rank 0 raised an error" in rank_1_error


def all_reduce_after_error():
    communicator = create_communicator(None, CPU)
    communicator.all_reduce(torch.ones(4))
    dist.barrier()
    if communicator.rank == 0:
        with pytest.raises(KeyError), communicator.enter_call():
            raise KeyError
    return get_error_message(communicator.all_reduce, torch.ones(4))


def test_all_reduce_after_error_raises_on_every_rank(ranks):
    for message in ranks(2).run(all_reduce_after_error):
        assert "Load the model again" in message


def all_reduce_with_unresponsive_rank():
    create_communicator(None, CPU)
    process_group = dist.new_group()
    communicator = create_communicator(process_group, CPU)
    process_group.set_timeout(timedelta(seconds=1))  # It must not apply to the collectives above.
    message = (
        None if communicator.rank else get_error_message(communicator.all_reduce, torch.ones(4))
    )
    dist.barrier()
    return message


def test_process_group_timeout_is_applied(ranks):
    assert "rank 1 did not respond within 1 s" in ranks(2).run(all_reduce_with_unresponsive_rank)[0]


def all_reduce_while_peer_dies():
    communicator = create_communicator(None, CPU)
    if communicator.rank == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.5)  # Unhandled SIGALRM kills the process.
        all_reduce_while_peer_dies.communicator = communicator
        return None
    return get_error_message(communicator.all_reduce, torch.ones(4))


def test_dead_rank_is_detected_before_timeout():
    pool = RankPool(2, FORKSERVER_CONTEXT)
    try:
        assert "rank 1 has exited or aborted" in pool.run(all_reduce_while_peer_dies)[0]
    finally:
        pool.stop()


def is_shm_used(backend):
    create_communicator(None, CPU)
    return create_communicator(dist.new_group(backend=backend), CPU)._shm is not None


def test_shm_is_used_with_device_prefixed_gloo_backend(ranks):
    assert ranks(2).run(is_shm_used, "cpu:gloo") == [True, True]
