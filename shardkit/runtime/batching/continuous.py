"""The batcher on transformers' continuous batching, which admits sequences at every step."""

from typing import TYPE_CHECKING, Any

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.model.continuous_batching import StepScheduler
from shardkit.model.kernel_check import is_kernel_dtype
from shardkit.model.logits_processors import create_logits_processors
from shardkit.runtime.batching.batcher import Batcher, StepCallback
from shardkit.runtime.batching.sequence import SampledToken, Sequence
from shardkit.runtime.batching.step_graphs import StepGraphs
from shardkit.runtime.decode.cuda_graph import create_recorder

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class ContinuousBatcher(Batcher):
    def __init__(
        self,
        model: "PreTrainedModel",
        communicator: Communicator,
        scheduler: StepScheduler,
        *,
        context_length: int,
    ) -> None:
        context_length = scheduler.get_max_sequence_length(context_length)
        super().__init__(model, communicator, context_length=context_length)
        self._scheduler = scheduler
        self._step_runner = None
        # Without its kernel, attention reads the requests' lengths on the host.
        if is_kernel_dtype(model.dtype) and (recorder := create_recorder(communicator)):
            bytes_per_key = scheduler.count_transient_bytes_per_token()
            graphs = StepGraphs(model, communicator, recorder, bytes_per_key=bytes_per_key)
            self._step_runner = graphs.run_step
        self._logits_processors: dict[str, Any] = {}

    def add_sequence(self, sequence: Sequence) -> None:
        super().add_sequence(sequence)
        self._scheduler.add_request(sequence.prompt_ids, request_id=sequence.sequence_id)
        if self._has_logits_processors():
            self._logits_processors[sequence.sequence_id] = create_logits_processors(
                self._model, sequence.prompt_ids, sequence.max_new_tokens
            )

    def remove_sequence(self, sequence_id: str) -> None:
        if self.sequences.pop(sequence_id, None):
            self._logits_processors.pop(sequence_id, None)
            self._scheduler.remove_request(sequence_id)

    def run_batch(self, on_step: StepCallback) -> None:
        sequences: list[Sequence] = []
        tokens: list[SampledToken] = []

        def select_tokens(sequence_ids: list[str], logits: torch.Tensor) -> list[int]:
            sequences.extend(self.sequences[sequence_id] for sequence_id in sequence_ids)
            for row, sequence in enumerate(sequences):
                if processors := self._logits_processors.get(sequence.sequence_id):
                    history = sequence.prompt_ids + sequence.token_ids
                    history_tensor = torch.tensor([history], device=logits.device)
                    logits[row] = processors(history_tensor, logits[None, row])[0]
            tokens.extend(self._sampler.append_tokens(sequences, logits))
            return [token.token_id for token in tokens]

        self._scheduler.run_step(select_tokens, self._step_runner)
        self._remove_finished(sequences)
        on_step(sequences, tokens)

    def get_cache_usage(self) -> float:
        return self._scheduler.get_cache_usage()

    def clear_prefix_cache(self) -> None:
        self._scheduler.clear_prefix_cache()
