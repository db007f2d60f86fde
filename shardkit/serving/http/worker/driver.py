"""Rank 0's extra job: turning the server's requests into sequences, and tokens into events."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from shardkit.errors import format_error
from shardkit.runtime.batching.batcher import Batcher
from shardkit.runtime.batching.sequence import SampledToken, Sequence
from shardkit.serving.http.protocol import (
    Accepted,
    ApiError,
    BatchStatus,
    Cancellation,
    Event,
    Failure,
    GenerationRequest,
    Ready,
    ReloadRequest,
)
from shardkit.serving.http.worker.choice_decoder import ChoiceDecoder
from shardkit.serving.http.worker.request_encoder import EncodedRequest, RequestEncoder
from shardkit.serving.model_location import ModelLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Tokenizers and image decoders release the GIL, so a long prompt delays neither the model nor the
# requests behind it.
_ENCODER_THREAD_COUNT = 4


class SequenceRemoval(NamedTuple):
    sequence_id: str


class _EncodingDone(NamedTuple):
    request_id: str


type RankCommand = Sequence | SequenceRemoval | ReloadRequest | None
"""What rank 0 broadcasts. None stops the ranks."""


class Driver:
    """Call it from the thread that runs the model."""

    def __init__(
        self,
        connection: Connection,
        encoder: RequestEncoder,
        model: "PreTrainedModel",
        batcher: Batcher,
    ) -> None:
        self.encoder = encoder
        self._connection = connection
        self._model = model
        self._batcher = batcher
        self._inbox: SimpleQueue[_EncodingDone | Cancellation | ReloadRequest | None]
        self._inbox = SimpleQueue()
        self._encodings: dict[str, Future[EncodedRequest]] = {}
        self._decoders: dict[str, ChoiceDecoder] = {}  # By sequence id.
        self._commands: list[RankCommand] = []
        self._events: list[Event] = []
        self._status = BatchStatus(0, 0)
        threading.Thread(target=self._read_commands, daemon=True).start()
        self.flush_events(Ready(batcher.context_length))

    def load_encoder(self, model: ModelLocation) -> RequestEncoder:
        """A fine-tune may have its own chat template."""
        return RequestEncoder(model, trust_remote_code=self.encoder.trust_remote_code)

    def collect_commands(self, timeout: float) -> list[RankCommand]:
        """Return the commands for all ranks. Wait up to `timeout` seconds for the first message."""
        with suppress(Empty):
            while True:
                message = self._inbox.get(timeout=timeout)
                timeout = 0
                if isinstance(message, _EncodingDone):
                    self._start_request(message.request_id)
                elif isinstance(message, Cancellation):
                    self._cancel_request(message.request_id)
                else:
                    self._commands.append(message)
        commands = self._commands
        self._commands = []
        return commands

    def decode_tokens(self, sequences: list[Sequence], tokens: list[SampledToken]) -> None:
        for sequence, token in zip(sequences, tokens, strict=True):
            delta = self._decoders[sequence.sequence_id].decode_token(token)
            self._events.append(delta)
            if delta.finish_reason:
                del self._decoders[sequence.sequence_id]
            if delta.finish_reason and not sequence.finish_reason:  # It reached a stop string.
                self._commands.append(SequenceRemoval(sequence.sequence_id))

    def reject_sequences(self, sequences: list[Sequence], reason: str) -> None:
        for sequence in sequences:
            if decoder := self._decoders.get(sequence.sequence_id):
                error = ApiError(400, f"The model rejected the input: {reason}")
                self._events.append(Failure(decoder.request_id, error))
                self._cancel_request(decoder.request_id)

    def flush_events(self, *events: Event) -> None:
        """Send the buffered events and `events` as one message."""
        self._events += events
        status = BatchStatus(len(self._batcher.sequences), self._batcher.get_cache_usage())
        if status != self._status:
            self._status = status
            self._events.append(status)
        if self._events:
            self._connection.send(self._events)
            self._events = []

    def _read_commands(self) -> None:
        encoder_threads = ThreadPoolExecutor(_ENCODER_THREAD_COUNT)
        try:
            with suppress(EOFError, OSError):
                while (command := self._connection.recv()) is not None:
                    if isinstance(command, GenerationRequest):
                        self._submit_encoding(encoder_threads, command)
                    else:
                        self._inbox.put(command)
        finally:
            self._inbox.put(None)

    def _submit_encoding(self, threads: ThreadPoolExecutor, request: GenerationRequest) -> None:
        future = threads.submit(
            self.encoder.encode_request, request, self._model, self._batcher.context_length
        )
        self._encodings[request.request_id] = future
        future.add_done_callback(lambda _: self._inbox.put(_EncodingDone(request.request_id)))

    def _start_request(self, request_id: str) -> None:
        future = self._encodings.pop(request_id, None)
        if future is None:  # It was cancelled.
            return
        if error := future.exception():
            # A tokenizer, a template or an image decoder can raise anything for a client's input.
            if not isinstance(error, ApiError):
                error = ApiError(400, format_error(error))
            self._events.append(Failure(request_id, error))
            return
        request = future.result()
        self._events.append(Accepted(request_id, request.prompt_token_count))
        for decoder in request.decoders:
            self._decoders[decoder.sequence.sequence_id] = decoder
            self._commands.append(decoder.sequence)

    def _cancel_request(self, request_id: str) -> None:
        if future := self._encodings.pop(request_id, None):
            future.cancel()
        for sequence_id, decoder in list(self._decoders.items()):
            if decoder.request_id == request_id:
                del self._decoders[sequence_id]
                self._commands.append(SequenceRemoval(sequence_id))
