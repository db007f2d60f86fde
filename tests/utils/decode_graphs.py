"""Loading a model whose `ModelRunner` works on a CPU, and observing the runner's replays."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import shardkit
from shardkit.runtime.decode.model_runner import ModelRunner
from shardkit.utils.cuda_driver import CAPTURE_LOCK


class RejectHostReads(TorchDispatchMode):
    """Raises where a CUDA capture would fail."""

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError(f"{operator} reads a tensor on the host")
        return operator(*args, **kwargs or {})


class FakeGraph:
    def __init__(self, step):
        self.replay = step

    def is_valid(self):
        return True


class FakeRecorder:
    """Replaces the capture with a plain call of the step on its static buffers."""

    total_bytes = 1 << 32

    def __init__(self, communicator):
        self.is_sharded = communicator.size > 1

    def get_available_bytes(self):
        return self.total_bytes

    def synchronize(self):
        pass

    def capture(self, step):
        if not self.is_sharded:  # The shared-memory collectives read their key on the host.
            with CAPTURE_LOCK, RejectHostReads():  # torch has one flag for all threads' modes.
                step()
        return FakeGraph(step)


def load_with_fake_graphs(shards, **options):
    with mock.patch("shardkit.runtime.decode.model_runner.create_recorder", FakeRecorder):
        return shardkit.load(shards, device="cpu", **options)


@contextmanager
def record_replays():
    """Yield a list that receives the graph of each step whose result came from a replay."""
    graphs = []
    replay = ModelRunner._replay

    def replay_and_record(runner, graph, *args):
        output = replay(runner, graph, *args)
        if output is not None:
            graphs.append(graph)
        return output

    with mock.patch.object(ModelRunner, "_replay", replay_and_record):
        yield graphs


GRAPH_LOADERS = [
    pytest.param(load_with_fake_graphs, id="fake-graphs"),
    pytest.param(shardkit.load, id="gpu", marks=pytest.mark.gpu),
]
