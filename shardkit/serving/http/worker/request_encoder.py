"""Tokenizing and validating a request, on rank 0."""

import io
import random
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from shardkit.errors import wrap_errors
from shardkit.model.chat_template import encode_chat, render_chat
from shardkit.model.generation import encode_prompt, load_required_tokenizer
from shardkit.model.image_prompts import convert_to_upright_rgb, load_processor
from shardkit.model.token_bytes import create_token_bytes_getter
from shardkit.model.token_generation import get_eos_token_ids
from shardkit.model.tool_calls import create_tool_call_parser
from shardkit.runtime.batching.sequence import Sequence
from shardkit.serving.http.protocol import ApiError, Conversation, GenerationRequest
from shardkit.serving.http.settings import MAX_IMAGE_COUNT, MAX_PIXEL_COUNT
from shardkit.serving.http.worker.choice_decoder import ChoiceDecoder
from shardkit.serving.http.worker.prompt_length import reject_oversized_text, select_token_limit
from shardkit.serving.model_location import ModelLocation

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

# Pillow would run other programs for some other formats.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class EncodedRequest(NamedTuple):
    prompt_token_count: int
    decoders: list[ChoiceDecoder]
    """One for each choice, with its sequence."""


class RequestEncoder:
    """Several threads may call it."""

    def __init__(self, location: ModelLocation, *, trust_remote_code: bool) -> None:
        tokenizer = load_required_tokenizer(
            location.directory, location.auxiliary_files, trust_remote_code=trust_remote_code
        )
        self.trust_remote_code = trust_remote_code
        self._directory = location.directory
        self._tokenizer = tokenizer
        self._get_token_bytes = create_token_bytes_getter(tokenizer)

    def encode_request(
        self, request: GenerationRequest, model: "PreTrainedModel", context_length: int
    ) -> EncodedRequest:
        eos_token_ids = frozenset(() if request.ignore_eos else get_eos_token_ids(model))
        # Consecutive seeds would give a request's second choice to another's first.
        seeds = random.Random(request.sampling.seed)
        decoders: list[ChoiceDecoder] = []
        prompt_token_count = 0
        for prompt in request.prompts:
            is_chat = isinstance(prompt, Conversation)
            prompt_ids, image_inputs = self._encode_prompt(prompt, model, context_length)
            _check_vocabulary(prompt_ids, model, has_images=bool(image_inputs))
            max_new_tokens = select_token_limit(request, len(prompt_ids), model, context_length)
            prompt_token_count += len(prompt_ids)
            parse_tool_calls = None
            if isinstance(prompt, Conversation) and prompt.tools:
                parse_tool_calls = create_tool_call_parser(
                    self._tokenizer, model.config, prompt_ids, prompt.tools
                )
            for _ in range(request.choices_per_prompt):
                sequence = Sequence(
                    sequence_id=f"{request.request_id}/{len(decoders)}",
                    prompt_ids=prompt_ids,
                    max_new_tokens=max_new_tokens,
                    sampling=replace(request.sampling, seed=seeds.getrandbits(63)),
                    eos_token_ids=eos_token_ids,
                    image_inputs=image_inputs,
                )
                decoder = ChoiceDecoder(
                    request,
                    len(decoders),
                    sequence,
                    self._tokenizer,
                    get_token_bytes=self._get_token_bytes,
                    parse_tool_calls=parse_tool_calls,
                    continues_prompt=not (is_chat or model.config.is_encoder_decoder),
                )
                decoders.append(decoder)
        return EncodedRequest(prompt_token_count, decoders)

    def _encode_prompt(
        self, prompt: str | list[int] | Conversation, model: "PreTrainedModel", context_length: int
    ) -> tuple[list[int], dict[str, Any]]:
        """Return the token ids and, if there are images, all inputs of `generate`."""
        if isinstance(prompt, list):
            return prompt, {}
        if isinstance(prompt, str):
            reject_oversized_text(self._tokenizer, prompt, context_length)
            return encode_prompt(self._tokenizer, prompt)["input_ids"][0].tolist(), {}
        image_parts = [
            part
            for message in prompt.messages
            if isinstance(message["content"], list)
            for part in message["content"]
            if part["type"] == "image"
        ]
        if image_parts and "image" not in model.input_modalities:
            raise ApiError(400, "This model takes no images.", "messages")
        _decode_images(image_parts)
        encoder = self._processor if image_parts else self._tokenizer
        text = render_chat(encoder, prompt.messages, tools=prompt.tools)
        if prompt.tools and text == render_chat(encoder, prompt.messages):
            raise ApiError(400, "tools: The model's chat template does not use them.", "tools")
        reject_oversized_text(self._tokenizer, text, context_length)
        inputs = encode_chat(encoder, prompt.messages, tools=prompt.tools)
        token_ids = inputs["input_ids"][0].tolist()
        if not token_ids:
            raise ApiError(400, "The chat template gives no tokens for the messages.", "messages")
        return token_ids, inputs if image_parts else {}

    @cached_property
    def _processor(self) -> "ProcessorMixin":
        return load_processor(self._directory, trust_remote_code=self.trust_remote_code)


def _decode_images(parts: list[dict[str, Any]]) -> None:
    """Replace the bytes in each part with an image. A small file can hold a huge image."""
    pixel_count = 0
    for part in parts:
        context = f"Cannot read an image as one of {', '.join(_IMAGE_FORMATS)}"
        with wrap_errors(context, OSError, SyntaxError):
            image = Image.open(io.BytesIO(part["image"]), formats=_IMAGE_FORMATS)
            pixel_count += image.width * image.height
            if len(parts) > MAX_IMAGE_COUNT or pixel_count > MAX_PIXEL_COUNT:
                limits = f"{MAX_IMAGE_COUNT} images, with {MAX_PIXEL_COUNT:,} pixels in total"
                raise ApiError(400, f"A request may have at most {limits}.", "messages")
            part["image"] = convert_to_upright_rgb(image)


def _check_vocabulary(token_ids: list[int], model: "PreTrainedModel", *, has_images: bool) -> None:
    """An id outside the embedding would crash the ranks."""
    vocab_size = model.config.get_text_config().vocab_size
    invalid_ids = {token_id for token_id in token_ids if token_id >= vocab_size}
    if has_images:  # Placeholders are replaced before the embedding.
        invalid_ids.discard(getattr(model.config, "image_token_id", -1))
    if invalid_ids:
        message = f"The prompt has token id {max(invalid_ids)}, but vocab_size is {vocab_size}."
        raise ApiError(400, message, "prompt")
