"""The server process, from binding its port to draining its requests."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvicorn

from shardkit.distributed.fork_server.client import ForkClient, handle_signals
from shardkit.distributed.fork_server.protocol import STOP_SIGNALS
from shardkit.distributed.launcher import join_ranks
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.serving.http.dispatcher import Dispatcher
from shardkit.serving.http.metrics import Metrics
from shardkit.serving.http.rank_supervisor import RankSupervisor, start_workers
from shardkit.serving.http.routes import create_app
from shardkit.serving.http.settings import API_KEY_VARIABLE, ServerSettings, WorkerSettings
from shardkit.serving.model_location import ModelLocation, fetch_model
from shardkit.serving.preloading import open_fork_server
from shardkit.utils.logger import logger

# After the drain, for sending the errors of the requests that remain.
_CLOSE_TIMEOUT_SECONDS = 1
# Longer than clients and load balancers keep a connection, so that none is closed as it is reused.
_KEEP_ALIVE_SECONDS = 75


class _StartupInterrupt(BaseException):
    """A stop signal arrived before the event loop started."""


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would raise the signal again before the ranks have stopped."""
        return nullcontext()


def run_server(
    location: str,
    settings: ServerSettings,
    worker_settings: WorkerSettings,
    *,
    tp: int | None,
    revision: str | None,
) -> None:
    """Serve until a stop signal. Under torchrun, only rank 0's process listens."""
    is_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if is_torchrun:
        world_size = int(os.environ["WORLD_SIZE"])
        if tp not in (None, world_size):
            raise ShardkitError(f"tp is {tp}, but WORLD_SIZE is {world_size}. Omit --tp.")
        tp = world_size
        if int(os.environ["RANK"]) > 0:
            model = ModelLocation(
                location=location, revision=revision, directory=Path(), auxiliary_files=[], tp=tp
            )
            _run_other_rank(model, worker_settings)
            return

    def interrupt_startup(_signal_number: int) -> None:
        raise _StartupInterrupt

    with (
        suppress(_StartupInterrupt),
        handle_signals(STOP_SIGNALS, interrupt_startup),
        _bind_socket(settings) as listener,
        open_fork_server() as client,
    ):
        fetch = partial(_fetch_model, client, worker_settings, is_torchrun)
        model = fetch(tp, location, revision)
        client.wait_until_ready()
        metrics = Metrics()
        dispatcher = Dispatcher(model, metrics, max_queue_length=settings.max_queue_length)
        supervisor = RankSupervisor(
            client,
            dispatcher,
            metrics,
            worker_settings,
            is_torchrun=is_torchrun,
            ready_message=f"Serving {settings.model_name} at {_format_url(listener)}",
        )
        config = uvicorn.Config(
            create_app(settings, dispatcher, metrics, partial(fetch, model.tp)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # A query string may hold a key or a prompt.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        asyncio.run(_serve(_HttpServer(config), listener, supervisor, settings.drain_timeout))


def _fetch_model(
    client: ForkClient,
    settings: WorkerSettings,
    is_torchrun: bool,
    tp: int | None,
    location: str,
    revision: str | None,
) -> ModelLocation:
    model = fetch_model(
        client,
        location,
        tp=tp,
        revision=revision,
        trust_remote_code=settings.trust_remote_code,
        ranks=[0] if is_torchrun else None,
    )
    # Other nodes do not have this one's download directory.
    return replace(model, location=location, revision=revision) if is_torchrun else model


def _run_other_rank(model: ModelLocation, settings: WorkerSettings) -> None:
    """torchrun passes a stop signal to every rank, but they must run until rank 0 has drained."""
    with open_fork_server() as client, ExitStack() as handlers:
        client.wait_until_ready()
        start_workers(client, model, settings, is_torchrun=True).close()
        for signal_number in STOP_SIGNALS:
            previous_handler = signal.signal(signal_number, signal.SIG_IGN)
            handlers.callback(signal.signal, signal_number, previous_handler)
        join_ranks(client)


@contextmanager
def _bind_socket(settings: ServerSettings) -> Iterator[socket.socket]:
    """Reserve the port before the slow steps. Connections wait until uvicorn has started."""
    context = f"Cannot listen on host {settings.host}, port {settings.port}"
    with wrap_errors(context, OSError, UnicodeError):
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, address = min(addresses)  # IPv4 comes first.
    is_loopback = ipaddress.ip_address(address[0]).is_loopback
    if not (is_loopback or settings.api_key or settings.no_auth):
        raise ShardkitError(
            f"Other machines can reach host {settings.host}. Pass --api-key, set "
            f"{API_KEY_VARIABLE}, or pass --no-auth."
        )
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with wrap_errors(context, OSError):
            listener.bind(address)
            listener.listen()  # Until then, SO_REUSEADDR lets another server bind the same port.
        yield listener


def _format_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


async def _serve(
    server: uvicorn.Server, listener: socket.socket, supervisor: RankSupervisor, timeout: float
) -> None:
    """The first stop signal starts a drain of at most `timeout` seconds. A second one ends it."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def queue_signal(signal_number: int) -> None:
        loop.call_soon_threadsafe(signals.put_nowait, signal_number)

    with handle_signals(STOP_SIGNALS, queue_signal):
        http_task = asyncio.create_task(server.serve([listener]))
        ranks_task = asyncio.create_task(supervisor.run_ranks())

        async def wait_for_signal_or_exit(timeout: float | None) -> None:
            tasks = [http_task, ranks_task, asyncio.create_task(signals.get())]
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

        await wait_for_signal_or_exit(None)
        server.should_exit = True
        if not ranks_task.done():
            logger.info(f"Stopping. Open requests have {timeout:g} s to finish.")
        await wait_for_signal_or_exit(timeout)
        supervisor.stop_ranks()
        await asyncio.wait([http_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        await ranks_task
        if http_task.done():
            http_task.result()
