"""Decoding tokens to text while they are generated."""

import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

# A character whose last bytes are in a later token decodes to U+FFFD.
_INCOMPLETE_SUFFIX = re.compile("\ufffd*\\Z")
# `clean_up_tokenization_spaces` also removes spaces around punctuation, as in "do n ' t".
_INCOMPLETE_CLEAN_UP_SUFFIX = re.compile("(?:[ '][ 'nrv]*)?\ufffd*\\Z")


class IncrementalDetokenizer:
    """Decodes one sequence to chunks of text that never end inside a character.

    The chunks concatenate to the text that `tokenizer.decode` gives for the whole sequence. The
    time per token does not depend on the sequence's length. tokenizers' `DecodeStream` supports
    only its own backend, and cannot flush its buffer.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, *, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._incomplete_suffix = _INCOMPLETE_SUFFIX
        if tokenizer.clean_up_tokenization_spaces:
            self._incomplete_suffix = _INCOMPLETE_CLEAN_UP_SUFFIX
        # The window starts with the previous chunk's tokens, because a token decodes differently
        # at the start of a text: it may lose its leading space.
        self._window: list[int] = []
        self._context_token_count = 0
        self._returned_length = 0

    def add_tokens(self, token_ids: Iterable[int]) -> str:
        """Return the text that `token_ids` complete, which may be empty."""
        self._window.extend(token_ids)
        text = self._decode(self._window)
        chunk = self._incomplete_suffix.sub("", text)[self._returned_length :]
        self._returned_length += len(chunk)
        if chunk and self._returned_length == len(text):
            del self._window[: self._context_token_count]
            self._context_token_count = len(self._window)
            self._returned_length = len(self._decode(self._window))
        return chunk

    def flush_text(self) -> str:
        """Return the buffered text. Call it once, after the last token."""
        return self._decode(self._window)[self._returned_length :]

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens))
