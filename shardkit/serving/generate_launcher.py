"""Starting the ranks of `generate` and `chat`, and sending them requests."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardkit.distributed.fork_server.client import ForkClient
from shardkit.distributed.launcher import join_ranks, start_ranks
from shardkit.errors import ShardkitError
from shardkit.loader.transfer.prefetch import Prefetcher
from shardkit.serving.generate_protocol import (
    Cancellation,
    Completion,
    GenerateRequest,
    Rejection,
    SessionOptions,
)
from shardkit.serving.generate_worker import serve_requests
from shardkit.serving.model_location import fetch_model
from shardkit.serving.preloading import open_fork_server
from shardkit.storage.registry import Location

_POLL_INTERVAL_SECONDS = 0.1


class InvalidPromptError(ShardkitError):
    """The prompt at `index` was rejected. The session can still serve other requests."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class GenerateSession:
    """Running ranks, which keep the model loaded between requests."""

    def __init__(self, client: ForkClient) -> None:
        self._client = client

    def load_model(self) -> None:
        """Load the model now, instead of at the first request."""
        list(self.generate_completions([]))

    def generate_completions(
        self,
        prompts: Sequence[object],
        on_text: Callable[[str], object] = lambda _: None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> Iterator[Completion]:
        """Yield each prompt's completion. Exhaust the iterator before the next request."""
        client = self._client
        client.send_message(GenerateRequest(prompts))
        is_cancellation_sent = False
        while True:
            if not is_cancellation_sent and is_cancelled():
                client.send_message(Cancellation())
                is_cancellation_sent = True
            if not client.messages:
                self._receive_messages()
                continue
            match client.messages.popleft():
                case str(chunk):
                    on_text(chunk)
                case Completion() as completion:
                    yield completion
                case Rejection(index, message):
                    raise InvalidPromptError(message, index)
                case None:
                    return

    def _receive_messages(self) -> None:
        if self._client.exit_codes:
            join_ranks(self._client)
            raise ShardkitError("The ranks exited before they replied.")
        self._client.receive_events(_POLL_INTERVAL_SECONDS)


@contextmanager
def start_session(
    location: Location, options: SessionOptions, *, tp: int | None, revision: str | None
) -> Iterator[GenerateSession]:
    """Start one worker per rank. If the block raises or this process dies, they are killed."""
    with open_fork_server() as client:
        model = fetch_model(
            client, location, tp=tp, revision=revision, trust_remote_code=options.trust_remote_code
        )
        _prefetch_until_ready(client, model.directory)
        start_ranks(client, serve_requests, [model, options], model.tp)
        # The ranks' rendezvous file has no name, so it is removed however this process ends.
        with tempfile.TemporaryFile() as store_file:
            client.send_descriptor(store_file.fileno())
        yield GenerateSession(client)
        client.send_message(None)
        join_ranks(client)


def _prefetch_until_ready(client: ForkClient, directory: Path) -> None:
    """The disk is idle during the imports. Afterward, each rank prefetches its own files."""
    prefetcher = Prefetcher(sorted(directory.glob("rank-*/*")))
    try:
        client.wait_until_ready()
    finally:
        prefetcher.stop()
