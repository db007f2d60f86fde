"""The interface between the server's ranks and the two ways to batch sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from shardkit.distributed.communicator import Communicator
from shardkit.model.logits_processors import create_logits_processors
from shardkit.runtime.batching.sampler import Sampler
from shardkit.runtime.batching.sequence import SampledToken, Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedModel

type StepCallback = Callable[[list[Sequence], list[SampledToken]], None]
"""Called after each forward pass, with the sequences that got a token. It may add and remove
sequences."""


class RejectedInputError(Exception):
    """The model raised on every rank for the inputs of `sequences`. The others are unaffected."""

    def __init__(self, message: str, sequences: list[Sequence]) -> None:
        super().__init__(message)
        self.sequences = sequences


class Batcher(ABC):
    """Every rank must make the same calls in the same order."""

    def __init__(
        self, model: "PreTrainedModel", communicator: Communicator, *, context_length: int
    ) -> None:
        self._model = model
        self._sampler = Sampler(communicator)
        self._checked_generation_config: object = None
        self._are_processors_configured = False
        self.context_length = context_length
        self.sequences: dict[str, Sequence] = {}
        """The unfinished sequences, by id, in order of arrival."""

    def add_sequence(self, sequence: Sequence) -> None:
        self.sequences[sequence.sequence_id] = sequence

    def remove_sequence(self, sequence_id: str) -> None:
        """Stop generating a sequence, and free its cache. An unknown id is ignored."""
        self.sequences.pop(sequence_id, None)

    @abstractmethod
    def run_batch(self, on_step: StepCallback) -> None:
        """Run one or more forward passes. There must be at least one sequence."""

    def get_cache_usage(self) -> float:
        """Return the fraction of a preallocated cache that sequences hold."""
        return 0

    def clear_prefix_cache(self) -> None:  # noqa: B027
        """Forget what earlier sequences computed. There must be no sequences."""

    def _has_logits_processors(self) -> bool:
        """Creating them takes milliseconds. A reload may replace the generation config."""
        if self._checked_generation_config is not self._model.generation_config:
            self._checked_generation_config = self._model.generation_config
            self._are_processors_configured = bool(create_logits_processors(self._model, [0], 1))
        return self._are_processors_configured

    def _remove_finished(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.finish_reason:
                self.remove_sequence(sequence.sequence_id)
