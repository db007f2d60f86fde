"""One sequence that a batcher generates. Every rank holds the same copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class SamplingParameters:
    temperature: float = 0
    """0 selects the most likely token."""
    top_p: float = 1
    seed: int = 0
    top_logprob_count: int | None = None
    """None computes no log probabilities, and 0 only the selected token's."""


class SampledToken(NamedTuple):
    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """The most likely token ids, with their log probabilities."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    sequence_id: str
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: SamplingParameters = SamplingParameters()
    eos_token_ids: frozenset[int] = frozenset()
    image_inputs: Mapping[str, Any] = field(default_factory=dict)
    """For a prompt with images, all inputs of `generate` as a batch of one."""
    token_ids: list[int] = field(default_factory=list)
    """The tokens that have been generated."""

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.token_ids and self.token_ids[-1] in self.eos_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_new_tokens else None
