"""The open requests: admitting them, routing rank 0's events to them, and ending them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from shardkit.serving.http.metrics import Metrics
from shardkit.serving.http.protocol import (
    Accepted,
    ApiError,
    BatchStatus,
    Cancellation,
    ChoiceDelta,
    Command,
    Failure,
    GenerationRequest,
    ReloadRequest,
)
from shardkit.serving.model_location import ModelLocation

_RELOAD_ID = "reload"


class OpenRequest:
    """The events of one request. A slow client delays nobody, because they are buffered."""

    def __init__(self, request_id: str, choice_count: int) -> None:
        self.request_id = request_id
        self.choice_count = choice_count
        self.unfinished_count = choice_count
        self.prompt_token_count = 0
        self.start_time = time.monotonic()
        self.has_token = False
        self.events: asyncio.Queue[Accepted | ChoiceDelta | Failure] = asyncio.Queue()
        self.closed = asyncio.Event()
        """Set once the ranks send nothing more for it."""

    async def wait_until_accepted(self) -> None:
        event = await self._receive_event()
        assert isinstance(event, Accepted)
        self.prompt_token_count = event.prompt_token_count

    async def iter_deltas(self) -> AsyncIterator[ChoiceDelta]:
        while not (self.closed.is_set() and self.events.empty()):
            event = await self._receive_event()
            assert isinstance(event, ChoiceDelta)
            yield event

    async def _receive_event(self) -> Accepted | ChoiceDelta:
        event = await self.events.get()
        if isinstance(event, Failure):
            raise ApiError(*event.error.args)
        return event


class Dispatcher:
    """Call it only on the event loop."""

    def __init__(self, model: ModelLocation, metrics: Metrics, *, max_queue_length: int) -> None:
        self.model = model
        """The weights that the ranks hold, and load when they restart."""
        self.context_length: int | None = None
        self._metrics = metrics
        self._max_queue_length = max_queue_length
        self._send_command: Callable[[Command], object] | None = None
        self._requests: dict[str, OpenRequest] = {}
        self._queue_length = 0
        self._reload_lock = asyncio.Lock()
        self._deferred_requests: dict[str, GenerationRequest] | None = None
        metrics.queue_length.set_function(lambda: self._queue_length)

    @property
    def is_ready(self) -> bool:
        return self._send_command is not None

    def connect_ranks(self, send_command: Callable[[Command], object], context_length: int) -> None:
        self._send_command = send_command
        self.context_length = context_length

    def disconnect_ranks(self, message: str) -> None:
        """Fail every open request with `message`."""
        self._send_command = None
        for request_id in list(self._requests):
            self.handle_event(Failure(request_id, ApiError(503, message)))
        self.handle_event(BatchStatus(0, 0))

    def send_stop_command(self) -> None:
        if self.is_ready:
            self._send(None)

    def submit_request(self, request: GenerationRequest) -> OpenRequest:
        self.check_ready()
        if self._queue_length + request.choice_count > self._max_queue_length:
            raise ApiError(
                429 if request.choice_count <= self._max_queue_length else 400,
                f"The queue holds {self._queue_length:,} of {self._max_queue_length:,} choices, "
                f"and has no room for this request's {request.choice_count}.",
                code="queue_full",
            )
        if self._deferred_requests is None:
            self._send(request)
        else:
            self._deferred_requests[request.request_id] = request
        return self._open_request(request.request_id, request.choice_count)

    def cancel_request(self, request_id: str) -> None:
        if request_id in self._requests:
            self._send(Cancellation(request_id))
            self.handle_event(Failure(request_id, ApiError(499, "The client disconnected.")))

    async def reload_model(self, model: ModelLocation) -> None:
        """Open requests finish on the old weights. Later ones wait for the new weights."""
        async with self._reload_lock:
            deferred_requests: dict[str, GenerationRequest] = {}
            self._deferred_requests = deferred_requests
            try:
                for request in list(self._requests.values()):
                    await request.closed.wait()
                self.check_ready()
                self._send(ReloadRequest(_RELOAD_ID, model))
                await self._open_request(_RELOAD_ID, 0).wait_until_accepted()
                self.model = model
            finally:
                self._deferred_requests = None
                for deferred_request in deferred_requests.values():
                    self._send(deferred_request)

    def handle_event(self, event: BatchStatus | Accepted | ChoiceDelta | Failure) -> None:
        metrics = self._metrics
        if isinstance(event, BatchStatus):
            metrics.sequences.set(event.sequence_count)
            metrics.cache_usage.set(event.cache_usage)
            return
        request = self._requests.get(event.request_id)
        if request is None:  # It was cancelled.
            return
        request.events.put_nowait(event)
        if isinstance(event, Accepted):
            metrics.prompt_tokens.inc(event.prompt_token_count)
        elif isinstance(event, ChoiceDelta):
            self._record_delta(request, event)
        if isinstance(event, Failure) or request.unfinished_count == 0:
            self._close_request(request)

    def check_ready(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "The ranks are loading the model. Try again shortly.")

    def _send(self, command: Command) -> None:
        assert self._send_command is not None
        self._send_command(command)

    def _open_request(self, request_id: str, choice_count: int) -> OpenRequest:
        self._queue_length += choice_count
        self._requests[request_id] = OpenRequest(request_id, choice_count)
        return self._requests[request_id]

    def _close_request(self, request: OpenRequest) -> None:
        del self._requests[request.request_id]
        if self._deferred_requests:
            self._deferred_requests.pop(request.request_id, None)
        self._queue_length -= request.choice_count
        request.closed.set()

    def _record_delta(self, request: OpenRequest, delta: ChoiceDelta) -> None:
        elapsed_seconds = time.monotonic() - request.start_time
        self._metrics.generated_tokens.inc(delta.token_count)
        if not request.has_token:
            request.has_token = True
            self._metrics.first_token_seconds.observe(elapsed_seconds)
        if delta.finish_reason:
            request.unfinished_count -= 1
        if request.unfinished_count == 0:
            self._metrics.request_seconds.observe(elapsed_seconds)
