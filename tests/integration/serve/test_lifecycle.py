"""Starting, restarting and stopping a server, alone and under torchrun."""

import os
import shutil
import signal
import socket
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import openai
import psutil
import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.serving.http.server import _bind_socket
from tests.integration.serve.utils import (
    API_KEY,
    assert_replies_match,
)
from tests.utils.chat_models import (
    save_chat_checkpoint,
)
from tests.utils.daemon import use_private_socket, wait_for_process_status, wait_until
from tests.utils.models import build_model
from tests.utils.ranks import find_free_port, get_rank_environment
from tests.utils.server import (
    MESSAGES,
    SHARDKIT_COMMAND,
    get_reply,
    kill_rank,
    open_long_stream,
    run_server,
    send_chat,
    start_server,
)

GPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.client.base_url.port)) == 0


def assert_drains(server, reference):
    """`server` must have a long drain timeout."""
    stream = send_chat(server, stream=True, max_tokens=40)
    server.process.terminate()
    text = "".join(chunk.choices[0].delta.content for chunk in stream)
    assert text == reference.generate_reply(MESSAGES, 40)


@pytest.mark.parametrize("has_daemon", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_sigterm_drains_and_leaves_no_process(has_daemon, daemon, llama_shards, reference):
    socket_context = nullcontext() if has_daemon else use_private_socket()
    with socket_context, run_server(llama_shards, "--drain-timeout=600") as server:
        assert server.send_request("/reload", b"{}")[0] == 404
        kill_rank(server, 1)
        long_stream = open_long_stream(server)
        assert_drains(server, reference)
        wait_until(lambda: not is_listening(server))
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long_stream)
        assert server.process.wait(120) == 0
        wait_until(lambda: not server.list_processes(), 10)
        assert "Traceback" not in server.log


def test_health_fails_while_ranks_restart_and_lost_shards_end_the_server(
    daemon, llama_shards, tmp_path
):
    shards = shutil.copytree(llama_shards, tmp_path / "shards")
    with run_server(shards) as server:
        ranks = [server.find_rank_process(rank) for rank in range(2)]
        shutil.rmtree(shards / "rank-00001")
        ranks[1].suspend()  # Once it has stopped, SIGTERM stays pending and the restart waits.
        wait_for_process_status(ranks[1].pid, psutil.STATUS_STOPPED)
        ranks[0].kill()
        wait_until(lambda: not server.is_healthy())
        with pytest.raises(openai.InternalServerError, match="503"):
            send_chat(server)
        ranks[1].kill()
        assert server.process.wait(120) == 1
        assert "rank-00001" in server.log.splitlines()[-1]


def test_one_process_per_rank_as_under_torchrun(daemon, llama_shards, reference):
    port = find_free_port()
    environments = [get_rank_environment(rank, 2, port, "gloo") for rank in range(2)]
    for environment in environments:
        del environment["OMP_NUM_THREADS"], environment["HF_HUB_DISABLE_PROGRESS_BARS"]
    with (
        start_server(llama_shards, environment=environments[1]) as other,
        run_server(llama_shards, "--drain-timeout=600", environment=environments[0]) as server,
    ):
        other.process.terminate()
        assert_drains(server, reference)
        assert (server.process.wait(120), other.process.wait(120)) == (0, 0)


@pytest.mark.slow
def test_torchrun_on_two_nodes_restarts_a_killed_rank(llama_shards, reference):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{find_free_port()}"]
    command = [*torchrun, "--local-addr=127.0.0.1", *SHARDKIT_COMMAND[1:]]
    start_node = partial(
        start_server,
        llama_shards,
        f"--port={find_free_port()}",
        command=command,
        environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )
    with start_node() as first, start_node() as second:
        wait_until(lambda: "Serving model" in first.log + second.log, 300)
        server, other = (first, second) if "Serving model" in first.log else (second, first)
        server.wait_until_ready()
        assert_replies_match(server, reference)
        other.find_rank_process(1).kill()
        wait_until(lambda: (first.log + second.log).count("Serving model") == 2, 300)
        assert "Rank 1 was killed by SIGKILL" in other.log
        assert_replies_match(server, reference)
        for node in (first, second):
            node.process.terminate()
        wait_until(lambda: not first.list_processes() and not second.list_processes())


@pytest.mark.gpu
def test_nccl_replies_match_transformers(llama_shards, reference):
    port = find_free_port()
    first, second = (
        get_rank_environment(rank, 2, port, "nccl") | GPU_ENVIRONMENT for rank in range(2)
    )
    with (
        use_private_socket(),
        start_server(llama_shards, environment=second),
        run_server(llama_shards, environment=first | {"NCCL_DEBUG": "VERSION"}) as server,
    ):
        assert "NCCL version" in server.log
        assert_replies_match(server, reference, 16)
        samples = {get_reply(server, temperature=1, top_p=0.9, seed=1) for _ in range(2)}
        assert len(samples) == 1


@pytest.mark.slow
def test_stress_tool_passes(run):
    output = run(sys.executable, "-m", "tools.stress_server", "--requests=400", "--kills=2")
    assert "2 rank kills" in output


@pytest.mark.slow
def test_benchmark_runs(run, tmp_path):
    options = ["--shape=tiny", "--requests=4", "--new-tokens=8", "--runs=1", f"--work={tmp_path}"]
    assert run(sys.executable, "-m", "benchmarks.serve", *options).count("shardkit serve:") == 2


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"host": "0.0.0.0"}, "Pass --api-key, set SHARDKIT_API_KEY, or pass --no-auth"),
        ({"enable_reload": True}, "needs --api-key"),
        ({"api_key": ""}, "is empty"),
        ({"api_key": API_KEY, "no_auth": True}, "contradicts"),
        ({"port": 70000}, "port is 70000"),
        ({"context_length": 0}, "context_length is 0"),
    ],
)
def test_unsafe_or_invalid_options_are_rejected(options, expected_text, monkeypatch, tmp_path):
    monkeypatch.delenv("SHARDKIT_API_KEY", raising=False)
    with pytest.raises(ShardkitError, match=expected_text):
        shardkit.serve(tmp_path, **{"port": 0} | options)


def test_port_of_a_starting_server_is_reported_as_in_use(tmp_path):
    with (
        _bind_socket(mock.Mock(host="127.0.0.1", port=0)) as listener,
        pytest.raises(ShardkitError, match=r"Cannot listen.*Address already in use"),
    ):
        shardkit.serve(tmp_path, port=listener.getsockname()[1])


def test_model_that_does_not_generate_is_reported(daemon, tmp_path):
    with start_server(save_chat_checkpoint(build_model("bert"), tmp_path)) as server:
        assert server.process.wait(120) == 1
        assert "does not generate text" in server.log.splitlines()[-1]


@pytest.mark.parametrize("process_count", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_sigterm_during_startup_leaves_no_process(process_count, llama_shards):
    """The third process starts before the fork server's imports, and the fifth after them."""
    with use_private_socket(), start_server(llama_shards) as server:
        wait_until(lambda: len(server.list_processes()) >= process_count)
        server.process.terminate()
        assert server.process.wait(120) == 0
        wait_until(lambda: not server.list_processes())
        assert "Traceback" not in server.log
