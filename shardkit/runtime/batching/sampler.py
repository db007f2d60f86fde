"""Selecting the next token of sequences that each have their own sampling parameters."""

from weakref import WeakKeyDictionary

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.runtime.batching.sequence import SampledToken, Sequence

# Dividing by a lower temperature could overflow, and it selects the most likely token anyway.
_MIN_TEMPERATURE = 1e-5
# JSON has no infinity. The OpenAI API uses this value instead.
_MIN_LOGPROB = -9999.0


class Sampler:
    """Rank 0 selects the tokens for all ranks.

    Each sequence has its own random generator, so its seed gives the same text in any batch.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._generators: WeakKeyDictionary[Sequence, torch.Generator] = WeakKeyDictionary()

    def append_tokens(self, sequences: list[Sequence], logits: torch.Tensor) -> list[SampledToken]:
        """Call on every rank, with one row of `logits` per sequence. Only rank 0's result has log
        probabilities, which precede temperature and top-p."""
        is_first_rank = self._communicator.rank == 0
        if is_first_rank:
            selected = self._select_tokens(sequences, logits)
        else:
            selected = torch.zeros(len(sequences), dtype=torch.long, device=logits.device)
        selected = self._communicator.all_reduce(selected)
        tokens = [SampledToken(token_id) for token_id in selected.tolist()]
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.token_ids.append(token.token_id)
        if is_first_rank:
            _add_logprobs(tokens, sequences, logits, selected)
        return tokens

    def _select_tokens(self, sequences: list[Sequence], logits: torch.Tensor) -> torch.Tensor:
        selected = logits.argmax(-1)
        rows = [
            row
            for row, sequence in enumerate(sequences)
            if sequence.sampling.temperature >= _MIN_TEMPERATURE
        ]
        if not rows:
            return selected
        parameters = [sequences[row].sampling for row in rows]
        temperatures = logits.new_tensor([[each.temperature] for each in parameters])
        probabilities = (logits[rows] / temperatures).softmax(-1)
        if any(each.top_p < 1 for each in parameters):
            # Rounding can make a cumulative sum exceed 1.
            thresholds = [[each.top_p if each.top_p < 1 else torch.inf] for each in parameters]
            ordered, order = probabilities.sort(-1, descending=True)
            is_outside = ordered.cumsum(-1) - ordered >= logits.new_tensor(thresholds)
            is_outside[:, 0] = False
            probabilities.scatter_(-1, order, ordered.masked_fill(is_outside, 0))
        # Unlike a search in the cumulative sum, this form of the Gumbel-max trick almost never
        # changes its token with the rounding errors that depend on the rest of the batch.
        noise = torch.empty_like(probabilities)
        for row, row_noise in zip(rows, noise, strict=True):
            row_noise.exponential_(generator=self._get_generator(sequences[row]))
        selected[rows] = (probabilities / noise.clamp_min(torch.finfo().tiny)).argmax(-1)
        return selected

    def _get_generator(self, sequence: Sequence) -> torch.Generator:
        if sequence not in self._generators:
            generator = torch.Generator(self._communicator.device)
            self._generators[sequence] = generator.manual_seed(sequence.sampling.seed)
        return self._generators[sequence]


def _add_logprobs(
    tokens: list[SampledToken],
    sequences: list[Sequence],
    logits: torch.Tensor,
    selected: torch.Tensor,
) -> None:
    counts = {
        row: sequence.sampling.top_logprob_count
        for row, sequence in enumerate(sequences)
        if sequence.sampling.top_logprob_count is not None
    }
    if not counts:
        return
    rows = list(counts)
    logprobs = logits[rows].log_softmax(-1).nan_to_num(_MIN_LOGPROB).clamp_min(_MIN_LOGPROB)
    selected_logprobs = logprobs.gather(-1, selected[rows, None])[:, 0].tolist()
    top = logprobs.topk(min(max(counts.values()), logprobs.shape[-1]))
    for row, logprob, top_ids, top_values in zip(
        rows, selected_logprobs, top.indices.tolist(), top.values.tolist(), strict=True
    ):
        alternatives = tuple(zip(top_ids, top_values, strict=True))[: counts[row]]
        tokens[row] = SampledToken(tokens[row].token_id, logprob, alternatives)
