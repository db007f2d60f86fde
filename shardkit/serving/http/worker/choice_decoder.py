"""Turning one sequence's tokens into the deltas of a choice, on rank 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from shardkit.model.detokenization import IncrementalDetokenizer
from shardkit.model.tool_calls import ToolCallParser
from shardkit.runtime.batching.sequence import SampledToken, Sequence
from shardkit.serving.http.protocol import ChoiceDelta, GenerationRequest, TokenLogprob
from shardkit.serving.http.worker.stop_strings import StopStringFilter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Four tokens hold any character in byte tokens.
_CONTEXT_TOKEN_COUNTS = range(4, 17)


class ChoiceDecoder:
    def __init__(
        self,
        request: GenerationRequest,
        index: int,
        sequence: Sequence,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        get_token_bytes: Callable[[int], bytes],
        parse_tool_calls: ToolCallParser | None,
        continues_prompt: bool,
    ) -> None:
        self.request_id = request.request_id
        self.sequence = sequence
        self._index = index
        self._tokenizer = tokenizer
        self._get_token_bytes = get_token_bytes
        self._parse_tool_calls = parse_tool_calls
        self._detokenizer = IncrementalDetokenizer(tokenizer)
        self._stop_strings = request.stop_strings
        self._stop_filter = StopStringFilter(request.stop_strings)
        self._withheld_chunks: list[str] = []
        self._buffered_prompt_length = 0
        if continues_prompt:  # At the start of a text, a token may lose its leading space.
            self._detokenizer.add_tokens(_select_context_tokens(tokenizer, sequence.prompt_ids))
            self._buffered_prompt_length = len(self._detokenizer.flush_text())

    def decode_token(self, token: SampledToken) -> ChoiceDelta:
        """`token` is the last one of the sequence."""
        delta = ChoiceDelta(self.request_id, self._index, token_count=1)
        finish_reason = self.sequence.finish_reason
        text = ""
        if finish_reason != "stop":
            text = self._detokenizer.add_tokens([token.token_id])
            text = text or self._decode_special_stop_token(token.token_id)
            delta.logprobs = self._create_logprobs(token)
        if finish_reason:
            text += self._detokenizer.flush_text()
        skipped_length = min(len(text), self._buffered_prompt_length)
        self._buffered_prompt_length -= skipped_length
        delta.text = self._stop_filter.add_text(text[skipped_length:], is_last=bool(finish_reason))
        delta.finish_reason = "stop" if self._stop_filter.has_matched else finish_reason
        if self._parse_tool_calls:
            self._withhold_text(delta, self._parse_tool_calls)
        return delta

    def _decode_special_stop_token(self, token_id: int) -> str:
        """The detokenizer skips special tokens. Return the text of one that a stop string has."""
        text = str(self._tokenizer.decode([token_id]))
        is_in_stop_string = any(text in stop for stop in self._stop_strings)
        if is_in_stop_string and not self._tokenizer.decode([token_id], skip_special_tokens=True):
            return text
        return ""

    def _create_logprobs(self, token: SampledToken) -> list[TokenLogprob]:
        if token.logprob is None:
            return []
        alternatives = tuple(
            TokenLogprob(self._get_token_bytes(token_id), logprob)
            for token_id, logprob in token.top_logprobs
        )
        return [TokenLogprob(self._get_token_bytes(token.token_id), token.logprob, alternatives)]

    def _withhold_text(self, delta: ChoiceDelta, parse_tool_calls: ToolCallParser) -> None:
        """Only the whole reply shows whether it has valid calls, so the last delta holds it all."""
        self._withheld_chunks.append(delta.text)
        delta.text = ""
        if not delta.finish_reason:
            return
        reply = parse_tool_calls(self.sequence.token_ids)
        if reply is None:
            delta.text = "".join(self._withheld_chunks)
            return
        delta.text = StopStringFilter(self._stop_strings).add_text(reply.content, is_last=True)
        delta.reasoning = reply.reasoning
        delta.tool_calls = reply.calls
        if delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"


def _select_context_tokens(tokenizer: "PreTrainedTokenizerBase", token_ids: list[int]) -> list[int]:
    """Return the last few `token_ids`, from the start of a character if possible.

    SentencePiece decodes a whole run of byte tokens to U+FFFD if the run starts inside a character.
    """
    for count in _CONTEXT_TOKEN_COUNTS:
        if not str(tokenizer.decode(token_ids[-count:])).startswith("\ufffd"):
            break
    return token_ids[-count:]
