"""Starting the ranks, relaying their messages, and restarting them after a failure."""

import asyncio
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from shardkit.distributed.fork_server.client import ForkClient
from shardkit.distributed.launcher import RankFailedError, join_ranks, start_ranks
from shardkit.serving.http.dispatcher import Dispatcher
from shardkit.serving.http.metrics import Metrics
from shardkit.serving.http.protocol import Command, Ready
from shardkit.serving.http.settings import WorkerSettings
from shardkit.serving.http.worker.entry_point import run_worker
from shardkit.serving.model_location import ModelLocation
from shardkit.utils.logger import logger

_MAX_FAILED_RESTARTS = 3
_EXIT_TIMEOUT_SECONDS = 3


def start_workers(
    client: ForkClient, model: ModelLocation, settings: WorkerSettings, *, is_torchrun: bool
) -> Connection:
    """Return the connection to rank 0. Under torchrun, start only this process's rank."""
    start_ranks(
        client, run_worker, [model, settings, is_torchrun], None if is_torchrun else model.tp
    )
    connection, rank_connection = Pipe()
    # The ranks' rendezvous file has no name, so it is removed however this process ends.
    with rank_connection, tempfile.TemporaryFile() as store_file:
        client.send_descriptor(rank_connection.fileno())
        client.send_descriptor(store_file.fileno())
    return connection


class RankSupervisor:
    def __init__(
        self,
        client: ForkClient,
        dispatcher: Dispatcher,
        metrics: Metrics,
        settings: WorkerSettings,
        *,
        is_torchrun: bool,
        ready_message: str,
    ) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._settings = settings
        self._is_torchrun = is_torchrun
        self._ready_message = ready_message
        self._is_stopping = False
        self._kill_event = threading.Event()
        self._remaining_restarts = 0

    async def run_ranks(self) -> None:
        """Return after `stop_ranks`. Raise if the ranks cannot load the model, or under torchrun,
        which restarts the ranks of all nodes itself."""
        while not self._is_stopping:
            try:
                await self._run_job()
            except RankFailedError as error:
                if self._is_stopping:
                    return
                if self._is_torchrun or self._remaining_restarts == 0:
                    raise
                self._remaining_restarts -= 1
                self._metrics.rank_restarts.inc()
                logger.warning(f"{error} Restarting the ranks.")

    def stop_ranks(self) -> None:
        """Fail the open requests. Ranks that do not exit by themselves are terminated."""
        self._is_stopping = True
        delay = _EXIT_TIMEOUT_SECONDS if self._dispatcher.is_ready else 0
        asyncio.get_running_loop().call_later(delay, self._kill_event.set)
        self._dispatcher.send_stop_command()
        self._dispatcher.disconnect_ranks("The server is shutting down.")

    async def _run_job(self) -> None:
        connection = await asyncio.to_thread(
            start_workers,
            self._client,
            self._dispatcher.model,
            self._settings,
            is_torchrun=self._is_torchrun,
        )
        # The event loop must not block on a large message, and commands must stay in order.
        with connection, ThreadPoolExecutor(1) as sender:
            exits = asyncio.create_task(
                asyncio.to_thread(join_ranks, self._client, stop_event=self._kill_event)
            )
            with suppress(EOFError, OSError):
                await self._receive_events(connection, sender)
            self._dispatcher.disconnect_ranks("A rank failed. Try again once /health succeeds.")
            await exits

    async def _receive_events(self, connection: Connection, sender: ThreadPoolExecutor) -> None:
        def send_command(command: Command) -> None:
            sender.submit(connection.send, command)

        while True:
            for event in await asyncio.to_thread(connection.recv):
                if not isinstance(event, Ready):
                    self._dispatcher.handle_event(event)
                elif not self._is_stopping:
                    self._remaining_restarts = _MAX_FAILED_RESTARTS
                    self._dispatcher.connect_ranks(send_command, event.context_length)
                    logger.info(
                        f"{self._ready_message}, with a context of {event.context_length:,} tokens."
                    )
