"""A `shardkit serve` process on a free loopback port, and requests to it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from openai import APIError, OpenAI
from prometheus_client.parser import text_string_to_metric_families

from tests.utils.chat_models import create_messages
from tests.utils.daemon import is_running, wait_until

MESSAGES = create_messages("w5 w6 w7")
MODEL_NAME = "model"
SHARDKIT_COMMAND = (sys.executable, "-m", "shardkit")


class Server:
    def __init__(self, process, log_path, api_key):
        self.process = process
        self._log_path = log_path
        self._api_key = api_key

    def wait_until_ready(self):
        wait_until(lambda: "Serving model at" in self.log or self.process.poll() is not None, 300)
        match = re.search(r" at (http://\S+)/v1", self.log)
        assert match, self.log
        self.url = match[1]
        self.client = OpenAI(base_url=f"{self.url}/v1", api_key=self._api_key, max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    def send_request(self, path, body=None, *, api_key=None):
        """Return the status and the text of the response."""
        headers = {"Authorization": f"Bearer {api_key or self._api_key}"}
        request = urllib.request.Request(self.url + path, body, headers)
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def is_healthy(self):
        return self.send_request("/health")[0] == 200

    def get_metric(self, name):
        """Return the sum over all labels."""
        families = text_string_to_metric_families(self.send_request("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        values = [sample.value for sample in samples if sample.name == f"shardkit_{name}"]
        assert values, name
        return sum(values)

    def list_processes(self):
        """Return every process that writes to this server's log, including a daemon's children."""
        processes = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/2") == str(self._log_path):
                    processes.append(process)
        return [process for process in processes if is_running(process.pid)]

    def find_rank_process(self, rank):
        """A rank on a CPU maps its own shard."""
        (process,) = (
            process
            for process in self.list_processes()
            if f"rank-{rank:05}/" in Path(f"/proc/{process.pid}/maps").read_text()
        )
        return process


@contextmanager
def start_server(shards, *options, api_key=None, command=SHARDKIT_COMMAND, environment=None):
    """Yield a `Server` that may not be ready yet."""
    environment = os.environ | (environment or {})
    environment.pop("SHARDKIT_API_KEY", None)
    if api_key:
        environment["SHARDKIT_API_KEY"] = api_key
    arguments = [*command, "serve", shards, "--port=0", f"--model-name={MODEL_NAME}", *options]
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(
            list(map(str, arguments)),
            env=environment,
            stdout=log,
            stderr=log,
            # A shell's background job, which pytest may be, ignores SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        server = Server(process, Path(log.name).resolve(), api_key or "unused")
        try:
            yield server
        except BaseException:
            print(server.log, file=sys.stderr)
            raise
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.terminate()
                process.wait(10)
            process.kill()
            process.wait()


@contextmanager
def run_server(shards, *options, **keywords):
    with start_server(shards, *options, **keywords) as server:
        server.wait_until_ready()
        yield server


def send_chat(server, messages=MESSAGES, **options):
    options = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 12} | options
    return server.client.chat.completions.create(messages=messages, **options)


def get_reply(server, messages=MESSAGES, *, stream=False, **options):
    response = send_chat(server, messages, stream=stream, **options)
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in response)
    return response.choices[0].message.content


def open_long_stream(server, **options):
    """Return a stream that has a token, and would run for minutes."""
    stream = send_chat(server, stream=True, max_tokens=None, **options)
    next(stream)
    return stream


def wait_until_idle(server):
    names = ("queue_length", "sequences", "cache_usage_ratio")
    wait_until(lambda: not any(map(server.get_metric, names)))


def kill_rank(server, rank):
    """Kill it during a request. Once the ranks have restarted, return the time of the kill."""
    restart_count = server.get_metric("rank_restarts_total")
    with open_long_stream(server) as stream:
        server.find_rank_process(rank).kill()
        kill_time = time.monotonic()
        with pytest.raises(APIError, match="A rank failed"):
            list(stream)
    wait_until(lambda: server.get_metric("rank_restarts_total") == restart_count + 1)
    wait_until(server.is_healthy)
    return kill_time
