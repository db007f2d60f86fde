"""The bytes that a single token adds to a text."""

import re
from collections.abc import Callable
from functools import cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_FALLBACK_PATTERN = re.compile("<0x([0-9A-F]{2})>")


def create_token_bytes_getter(tokenizer: PreTrainedTokenizerBase) -> Callable[[int], bytes]:
    """`decode` alone would drop a token's leading space, and turn part of a character to U+FFFD."""
    context_ids = tokenizer.encode("a", add_special_tokens=False)
    context_length = len(tokenizer.decode(context_ids))
    bytes_by_character = {character: byte for byte, character in bytes_to_unicode().items()}

    @cache
    def get_token_bytes(token_id: int) -> bytes:
        text = str(tokenizer.decode([*context_ids, token_id]))[context_length:]
        if "\ufffd" in text:
            token = tokenizer.convert_ids_to_tokens(token_id)
            if match := _BYTE_FALLBACK_PATTERN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(character in bytes_by_character for character in token):  # Byte-level BPE.
                return bytes(bytes_by_character[character] for character in token)
        return text.encode()

    return get_token_bytes
