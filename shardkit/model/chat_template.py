"""Encoding a conversation with the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardkit.errors import ShardkitError, wrap_errors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

type Message = Mapping[str, Any]
"""A `role` and its `content`, as in transformers and the OpenAI API."""


def check_chat_template(encoder: "PreTrainedTokenizerBase | ProcessorMixin") -> None:
    if not encoder.chat_template:
        raise ShardkitError(
            "The model has no chat template. Use an instruction-tuned model, or continue a plain "
            "text prompt instead of chatting."
        )


def encode_chat(
    encoder: "PreTrainedTokenizerBase | ProcessorMixin",
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """Return the inputs of `generate`, as a batch of one, for the reply to `messages`.

    A `content` is a string or a list of parts. For a processor, the parts may include images.
    """
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(_apply_chat_template(encoder, messages, tools=tools, **options))


def render_chat(
    encoder: "PreTrainedTokenizerBase | ProcessorMixin",
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
) -> str:
    """Return the text that `encode_chat` tokenizes."""
    return str(_apply_chat_template(encoder, messages, tools=tools, tokenize=False))


def _apply_chat_template(
    encoder: "PreTrainedTokenizerBase | ProcessorMixin", messages: Sequence[Message], **options: Any
) -> Any:
    check_chat_template(encoder)
    apply_template: Any = encoder.apply_chat_template
    # A template can raise anything, such as an error for roles that do not alternate.
    with wrap_errors("Cannot apply the chat template to the messages", Exception):
        if _requires_content_parts(encoder):
            messages = list(map(_convert_content_to_parts, messages))
        return apply_template(list(messages), add_generation_prompt=True, **options)


def _requires_content_parts(encoder: "PreTrainedTokenizerBase | ProcessorMixin") -> bool:
    """Many multimodal templates iterate over `content`, and render a string as no text at all."""
    probe = "shardkit-probe"
    apply_template: Any = encoder.apply_chat_template
    try:
        return probe not in apply_template([{"role": "user", "content": probe}], tokenize=False)
    except Exception:  # The template needs other messages. Any error in those is reported.
        return False


def _convert_content_to_parts(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}
