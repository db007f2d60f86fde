"""The batcher on `generate`, for any model. A sequence waits until the current batch has ended."""

from typing import TYPE_CHECKING, Any

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import format_error
from shardkit.model.introspection import get_dominant_dtype
from shardkit.model.token_generation import is_padding_invariant, pad_prompts
from shardkit.runtime.batching.batcher import Batcher, RejectedInputError, StepCallback
from shardkit.runtime.batching.sequence import Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The prompts of a batch take one forward pass, so this bounds its activations.
_MAX_PROMPT_TOKENS = 8192
# Settings in a generation config that select another decoding loop, or end it early.
_PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "prompt_lookup_num_tokens": None,
    "stop_strings": None,
    "max_time": None,
}


class PaddedBatcher(Batcher):
    def __init__(
        self,
        model: "PreTrainedModel",
        communicator: Communicator,
        *,
        context_length: int,
        max_batch_size: int,
    ) -> None:
        super().__init__(model, communicator, context_length=context_length)
        self._max_batch_size = max_batch_size
        self._is_encoder_decoder = bool(model.config.is_encoder_decoder)

    def run_batch(self, on_step: StepCallback) -> None:
        batch = self._select_batch()
        inputs = self._create_inputs(batch)
        step_count = max(each.max_new_tokens - len(each.token_ids) for each in batch)
        if not self._is_encoder_decoder:
            # Padding takes positions. A sequence that is cut short continues in the next batch.
            step_count = min(step_count, self.context_length - inputs["input_ids"].shape[1])
        settings: dict[str, Any] = _PLAIN_DECODING | {"max_new_tokens": step_count}
        if batch[0].eos_token_ids:  # Finished rows are fed this token, which has an embedding.
            settings["pad_token_id"] = min(batch[0].eos_token_ids)
        else:
            settings["eos_token_id"] = None

        def select_tokens(_input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            rows = [row for row, each in enumerate(batch) if each.sequence_id in self.sequences]
            sequences = [batch[row] for row in rows]
            tokens = self._sampler.append_tokens(sequences, logits[rows])
            self._remove_finished(sequences)
            on_step(sequences, tokens)
            scores = torch.zeros_like(logits)
            scores[rows, [token.token_id for token in tokens]] = 1
            return scores

        def find_finished(input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            is_finished = [each.sequence_id not in self.sequences for each in batch]
            return torch.tensor(is_finished, device=input_ids.device)

        try:
            self._model.generate(
                **inputs,
                logits_processor=[select_tokens],
                stopping_criteria=[find_finished],
                **settings,
            )
        # Such as for more placeholders than images, or a video placeholder without a video.
        except (ValueError, IndexError, TypeError) as error:
            rejected = [each for each in batch if self.sequences.pop(each.sequence_id, None)]
            raise RejectedInputError(format_error(error), rejected) from error

    def _select_batch(self) -> list[Sequence]:
        """Return the oldest sequence, and the next ones that can share a batch with it."""
        first, *others = self.sequences.values()
        batch = [first]
        if first.image_inputs:  # Each model has its own way to batch images.
            return batch
        can_pad = is_padding_invariant(self._model)
        # A processor may force a token at the batch's last step.
        shares_token_limit = self._has_logits_processors()
        width = _count_tokens(first)
        for sequence in others:
            if (
                sequence.image_inputs
                or sequence.eos_token_ids != first.eos_token_ids
                or (not can_pad and _count_tokens(sequence) != _count_tokens(first))
                or (shares_token_limit and sequence.max_new_tokens != first.max_new_tokens)
            ):
                continue
            width = max(width, _count_tokens(sequence))
            if len(batch) == self._max_batch_size or width * (len(batch) + 1) > _MAX_PROMPT_TOKENS:
                break
            batch.append(sequence)
        return batch

    def _create_inputs(self, batch: list[Sequence]) -> dict[str, Any]:
        inputs = dict(batch[0].image_inputs)
        if not inputs:
            prompts = [
                {"input_ids": torch.tensor([each.prompt_ids + each.token_ids])} for each in batch
            ]
            inputs = dict(pad_prompts(prompts, is_right_padded=self._is_encoder_decoder))
        dtype = get_dominant_dtype(self._model)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                value_dtype = dtype if value.is_floating_point() else value.dtype
                inputs[name] = value.to(self._model.device, value_dtype)
        return inputs


def _count_tokens(sequence: Sequence) -> int:
    return len(sequence.prompt_ids) + len(sequence.token_ids)
