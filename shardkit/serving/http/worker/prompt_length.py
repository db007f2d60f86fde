"""Checking a prompt against the context length."""

from typing import TYPE_CHECKING

from shardkit.serving.http.protocol import ApiError, GenerationRequest

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_CHUNK_LENGTH = 1 << 16
# Cutting a text inside a word or a special token adds far fewer tokens than this.
_EXTRA_TOKENS_PER_CHUNK = 128
_ERROR_CODE = "context_length_exceeded"


def reject_oversized_text(
    tokenizer: "PreTrainedTokenizerBase", text: str, context_length: int
) -> None:
    """Raise once the start of `text` is known to exceed `context_length` tokens.

    Tokenizing a whole request body at once would take gigabytes, and delay other requests.
    """
    if len(text) <= _CHUNK_LENGTH:
        return
    min_token_count = 0
    for start in range(0, len(text), _CHUNK_LENGTH):
        chunk = text[start : start + _CHUNK_LENGTH]
        min_token_count += len(tokenizer(chunk, verbose=False)["input_ids"])
        min_token_count -= _EXTRA_TOKENS_PER_CHUNK
        if min_token_count > context_length:
            raise ApiError(
                400,
                f"The prompt has at least {min_token_count:,} tokens, which exceeds the context "
                f"length of {context_length:,}. Shorten the prompt.",
                code=_ERROR_CODE,
            )


def select_token_limit(
    request: GenerationRequest, prompt_length: int, model: "PreTrainedModel", context_length: int
) -> int:
    """Return the most tokens to generate. Raise unless they and the prompt fit in the context."""
    # A decoder that follows an encoder holds one start token instead of the prompt.
    available_count = context_length - (1 if model.config.is_encoder_decoder else prompt_length)
    if prompt_length > context_length or available_count < 1:
        raise ApiError(
            400,
            f"The prompt's {prompt_length:,} tokens leave none of the context length of "
            f"{context_length:,} for a reply. Shorten the prompt.",
            code=_ERROR_CODE,
        )
    token_limit = request.max_new_tokens or available_count
    if token_limit > available_count:
        raise ApiError(
            400,
            f"The prompt's {prompt_length:,} tokens and max_tokens={token_limit:,} exceed the "
            f"context length of {context_length:,}. Shorten the prompt or lower max_tokens.",
            "max_tokens",
            _ERROR_CODE,
        )
    return token_limit
