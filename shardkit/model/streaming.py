"""Observing and cancelling a call of transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, StoppingCriteria
from transformers.generation import BaseStreamer

from shardkit.model.detokenization import IncrementalDetokenizer


class TextStreamer(BaseStreamer):
    """Passes the text of one sequence to `on_text`, in chunks of whole characters."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], object]
    ) -> None:
        self._detokenizer = IncrementalDetokenizer(tokenizer)
        self._on_text = on_text
        self._has_received_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if not self._has_received_prompt:
            self._has_received_prompt = True
        elif chunk := self._detokenizer.add_tokens(value.flatten().tolist()):
            self._on_text(chunk)

    def end(self) -> None:
        if chunk := self._detokenizer.flush_text():
            self._on_text(chunk)


class CancellationCriteria(StoppingCriteria):
    """Stops every sequence after the step at which `is_cancelled` returns True."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled = is_cancelled

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        return torch.full((len(input_ids),), self._is_cancelled(), device=input_ids.device)
