"""One rank's work for a `GenerateRequest`: encode, validate, generate and reply."""

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.distributed.fork_server.child import get_client_pipe, send_message
from shardkit.distributed.process_group import create_communicator, init_default_group
from shardkit.errors import ShardkitError
from shardkit.loader.options import LoadOptions
from shardkit.loader.tensor_parallel import load_model
from shardkit.loader.transfer.prefetch import Prefetcher
from shardkit.model.chat_template import check_chat_template, encode_chat
from shardkit.model.config import get_model_class, read_config
from shardkit.model.generation import (
    Prompt,
    check_generates_text,
    check_prompt,
    encode_prompt,
    get_context_length,
    load_required_tokenizer,
)
from shardkit.model.image_prompts import encode_image_prompts
from shardkit.model.streaming import CancellationCriteria, TextStreamer
from shardkit.model.token_generation import generate_tokens, get_eos_token_ids
from shardkit.serving.generate_protocol import (
    Completion,
    GenerateRequest,
    Rejection,
    SessionOptions,
)
from shardkit.serving.model_location import ModelLocation
from shardkit.utils.device import select_device
from shardkit.utils.gpu_warm_up import start_gpu_warm_up
from shardkit.utils.logger import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class RequestHandler:
    """Every rank handles every request. Whatever needs no weights is checked before the load."""

    def __init__(
        self,
        location: ModelLocation,
        options: SessionOptions,
        store_path: str,
        prefetcher: Prefetcher,
    ) -> None:
        start_gpu_warm_up(None)
        self._location = location
        self._options = options
        self._store_path = store_path
        self._prefetcher = prefetcher
        self._rank = int(os.environ["RANK"])
        self._check_model_class()
        self._tokenizer = self._load_tokenizer()

    def handle_request(self, request: GenerateRequest) -> None:
        prompts = self._encode_prompts(request.prompts)
        if isinstance(prompts, Rejection):
            self._send_reply(prompts)
        elif rejection := self._find_invalid_prompt(self._model, prompts):
            self._send_reply(rejection)
        else:
            for batch in batched(prompts, self._options.batch_size):
                self._generate_batch(batch)
            self._send_reply(None)

    def _send_reply(self, message: object) -> None:
        if self._rank == 0:
            send_message(message)

    def _check_model_class(self) -> None:
        directory = self._location.directory
        trust_remote_code = self._options.trust_remote_code and self._location.has_remote_code
        config = read_config(directory, trust_remote_code)
        check_generates_text(
            get_model_class(config, directory, self._location.architecture, trust_remote_code),
            has_images=bool(self._options.image_paths),
        )

    def _load_tokenizer(self) -> "PreTrainedTokenizerBase":
        options = self._options
        tokenizer = load_required_tokenizer(
            self._location.directory,
            self._location.auxiliary_files,
            trust_remote_code=options.trust_remote_code,
        )
        if options.use_chat_template:
            check_chat_template(tokenizer)
        elif tokenizer.chat_template and not options.image_paths and self._rank == 0:
            logger.info("The model has a chat template. Pass --chat to apply it to each prompt.")
        return tokenizer

    @cached_property
    def _model(self) -> "PreTrainedModel":
        if (tp := self._location.tp) > 1:
            url = f"file://{self._store_path}?rank={self._rank}&world_size={tp}"
            init_default_group(select_device(None), url)
        load_options = LoadOptions(
            kernel_inject=self._options.kernel_inject,
            dtype=self._options.dtype,
            trust_remote_code=self._options.trust_remote_code,
            revision=self._location.revision,
        )
        self._engine = load_model(self._location.location, load_options, self._prefetcher)
        torch.manual_seed(self._options.seed)  # Once, so that a repeated prompt gets a new sample.
        return self._engine.module

    @cached_property
    def _communicator(self) -> Communicator:
        return create_communicator(None, self._model.device)

    def _encode_prompts(self, prompts: Sequence[Any]) -> list[Prompt] | Rejection:
        options = self._options
        if options.image_paths:
            return encode_image_prompts(
                self._location.directory,
                prompts,
                options.image_paths,
                trust_remote_code=options.trust_remote_code,
            )
        encoded_prompts = []
        for index, prompt in enumerate(prompts):
            try:
                encoded_prompts.append(self._encode_prompt(prompt))
            except ShardkitError as error:
                return Rejection(index, str(error))
        return encoded_prompts

    def _encode_prompt(self, prompt: Any) -> Prompt:
        if self._options.is_conversation:
            return encode_chat(self._tokenizer, prompt)
        if self._options.use_chat_template:
            return encode_chat(self._tokenizer, [{"role": "user", "content": prompt}])
        return encode_prompt(self._tokenizer, prompt)

    def _find_invalid_prompt(
        self, model: "PreTrainedModel", prompts: Sequence[Prompt]
    ) -> Rejection | None:
        for index, prompt in enumerate(prompts):
            try:
                check_prompt(model, prompt, self._get_token_limit(prompt))
            except ShardkitError as error:
                return Rejection(index, str(error))
        return None

    def _get_token_limit(self, prompt: Prompt) -> int:
        """Return `max_new_tokens`, which in a conversation is reduced to the unused context."""
        max_new_tokens: int = self._options.settings["max_new_tokens"]
        context_length = get_context_length(self._model.config)
        if not self._options.is_conversation or context_length is None:
            return max_new_tokens
        token_count: int = prompt["input_ids"].shape[1]
        if token_count >= context_length:
            raise ShardkitError(
                f"With this message, the conversation has {token_count:,} tokens, which leaves "
                f"none of the model's context length of {context_length:,} for a reply. "
                "Shorten the message, or enter /clear to start a new conversation."
            )
        return min(max_new_tokens, context_length - token_count)

    def _generate_batch(self, prompts: Sequence[Prompt]) -> None:
        options = self._options
        token_limit = self._get_token_limit(prompts[0])
        settings = options.settings | {"max_new_tokens": token_limit}
        if options.is_conversation:
            settings["stopping_criteria"] = [CancellationCriteria(self._is_cancelled)]
        has_streamer = options.is_streamed and len(prompts) == 1 and self._rank == 0
        if has_streamer:
            settings["streamer"] = TextStreamer(self._tokenizer, send_message)
        for token_ids in generate_tokens(self._model, self._tokenizer, prompts, settings):
            completion = self._create_completion(token_ids, token_limit)
            if options.is_streamed and not has_streamer:
                self._send_reply(completion.text)
            self._send_reply(completion)

    def _is_cancelled(self) -> bool:
        """A `Cancellation` reaches the ranks at different steps, so they follow rank 0."""
        has_message = get_client_pipe().poll()
        if self._location.tp == 1:
            return has_message
        return bool(self._communicator.all_gather_integer(torch.tensor(int(has_message)))[0])

    def _create_completion(self, token_ids: list[int], token_limit: int) -> Completion:
        text = str(self._tokenizer.decode(token_ids, skip_special_tokens=True))
        if len(token_ids) < token_limit or token_ids[-1] in get_eos_token_ids(self._model):
            return Completion(text, token_ids, None)
        if token_limit < self._options.settings["max_new_tokens"]:
            return Completion(text, token_ids, "context_length")
        return Completion(text, token_ids, "max_new_tokens")
