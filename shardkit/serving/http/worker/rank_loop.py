"""What every rank does: apply rank 0's commands, and generate while there are sequences."""

from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import torch

from shardkit.distributed.object_broadcast import ObjectBroadcast
from shardkit.distributed.process_group import init_default_group
from shardkit.errors import LostContact, ShardkitError
from shardkit.loader.options import LoadOptions
from shardkit.loader.tensor_parallel import load_model
from shardkit.loader.transfer.prefetch import Prefetcher
from shardkit.model.generation import check_generates_text, get_context_length, has_position_table
from shardkit.runtime.batching.batcher import Batcher, RejectedInputError
from shardkit.runtime.batching.selection import create_batcher, get_static_rope_length
from shardkit.runtime.batching.sequence import SampledToken, Sequence
from shardkit.runtime.engine import ShardEngine
from shardkit.serving.http.protocol import Accepted, ApiError, Failure, ReloadRequest
from shardkit.serving.http.settings import DEFAULT_CONTEXT_LENGTH, WorkerSettings
from shardkit.serving.http.worker.driver import Driver, RankCommand, SequenceRemoval
from shardkit.serving.http.worker.request_encoder import RequestEncoder
from shardkit.serving.model_location import ModelLocation
from shardkit.utils.device import select_device
from shardkit.utils.gpu_warm_up import start_gpu_warm_up

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# An idle rank 0 broadcasts this often. That avoids the collective's timeout, and detects a rank
# that has died on another node.
_HEARTBEAT_SECONDS = 1


@torch.no_grad()
def load_rank(
    model: ModelLocation,
    settings: WorkerSettings,
    store_url: str,
    prefetcher: Prefetcher,
    connection: Connection | None,
) -> "RankLoop":
    """Only rank 0 has a `connection` to the server process."""
    start_gpu_warm_up(None)
    # A missing tokenizer is reported before the weights are read.
    encoder = connection and RequestEncoder(model, trust_remote_code=settings.trust_remote_code)
    if model.tp > 1:
        init_default_group(select_device(None), store_url)
    options = LoadOptions(
        dtype=settings.dtype, trust_remote_code=settings.trust_remote_code, revision=model.revision
    )
    engine = load_model(model.location, options, prefetcher)
    check_generates_text(type(engine.module))
    batcher = create_batcher(
        engine.module,
        engine.communicator,
        context_length=_select_context_length(engine.module, settings.context_length),
        cache_tokens=settings.cache_tokens,
    )
    broadcast = ObjectBroadcast(engine.communicator)
    driver = Driver(connection, encoder, engine.module, batcher) if connection and encoder else None
    return RankLoop(engine, batcher, broadcast, driver)


def _select_context_length(model: "PreTrainedModel", requested: int | None) -> int:
    declared = get_context_length(model.config)
    if requested is None:
        return get_static_rope_length(model) or declared or DEFAULT_CONTEXT_LENGTH
    if declared and requested > declared and has_position_table(model):
        raise ShardkitError(
            f"context_length={requested:,} exceeds the model's {declared:,} positions. Lower it."
        )
    return requested


class RankLoop:
    def __init__(
        self,
        engine: ShardEngine,
        batcher: Batcher,
        broadcast: ObjectBroadcast,
        driver: Driver | None,
    ) -> None:
        self._engine = engine
        self._batcher = batcher
        self._broadcast = broadcast
        self._driver = driver
        self._reload_request: ReloadRequest | None = None
        self._is_stopping = False

    @torch.no_grad()
    def serve_commands(self) -> None:
        while not self._is_stopping:
            if self._reload_request:
                self._reload_model(self._reload_request)
                self._reload_request = None
            elif self._batcher.sequences:
                self._run_batch()
            else:
                self._apply_commands(timeout=_HEARTBEAT_SECONDS)

    def _run_batch(self) -> None:
        try:
            self._batcher.run_batch(self._finish_step)
        except RejectedInputError as error:
            if self._driver:
                self._driver.reject_sequences(error.sequences, str(error))
            self._apply_commands(timeout=0)

    def _finish_step(self, sequences: list[Sequence], tokens: list[SampledToken]) -> None:
        if self._driver:
            self._driver.decode_tokens(sequences, tokens)
        self._apply_commands(timeout=0)

    def _apply_commands(self, *, timeout: float) -> None:
        commands = self._driver.collect_commands(timeout) if self._driver else []
        for command in self._broadcast.broadcast_list(commands):
            self._apply_command(command)
        if self._driver:
            self._driver.flush_events()

    def _apply_command(self, command: RankCommand) -> None:
        match command:
            case Sequence():
                self._batcher.add_sequence(command)
            case SequenceRemoval():
                self._batcher.remove_sequence(command.sequence_id)
            case ReloadRequest():  # A padded batch of cancelled sequences has yet to return.
                self._reload_request = command
            case None:
                self._is_stopping = True
                for sequence_id in list(self._batcher.sequences):
                    self._batcher.remove_sequence(sequence_id)

    def _reload_model(self, request: ReloadRequest) -> None:
        reply: Accepted | Failure = Accepted(request.request_id)
        try:
            with self._engine.communicator.propagate_errors():
                encoder = self._driver and self._driver.load_encoder(request.model)
            self._batcher.clear_prefix_cache()
            self._engine.reload(request.model.location, revision=request.model.revision)
            if self._driver and encoder:
                self._driver.encoder = encoder
        except LostContact:
            raise
        except ShardkitError as error:
            reply = Failure(request.request_id, ApiError(400, str(error), "shards"))
        if self._driver:
            self._driver.flush_events(reply)
