"""Checking that all ranks make the same calls and generate the same tokens.

Ranks that feed different tokens into one all-reduce get plausible but wrong output, with no error.
A forward pass therefore compares the ranks' inputs. `generate` compares their arguments, samples
with rank 0's RNG state, and compares the tokens before each step and after the last.
"""

from collections.abc import Iterable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.patching import Method, wrap_method
from shardkit.runtime.parallel.input_check import check_same_call, create_input_checker, hash_tokens
from shardkit.runtime.parallel.rng import StreamerWithEndCallback, sync_rng_state

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# These arguments only report output, so they may differ: typically only rank 0 streams tokens.
_RANK_LOCAL_ARGUMENTS = {"streamer"}


def install_spmd_checks(
    model: "PreTrainedModel", vocabulary_modules: Iterable[nn.Module], communicator: Communicator
) -> None:
    """Add the checks to the model's own methods, so that they also apply to pipelines.

    `vocabulary_modules` are the sharded embeddings and LM heads. Programs call them directly, as
    they do base models and encoders.
    """
    with_call_lock = partial(_wrap_with_call_lock, communicator)
    if communicator.size == 1:  # There is nothing to compare, but a reload must wait for calls.
        wrap_method(model, "forward", with_call_lock)
        if hasattr(model, "generate"):
            wrap_method(model, "generate", with_call_lock)
        return
    checker = _ForwardChecker(communicator)
    for module in model.modules():
        if hasattr(module, "base_model_prefix"):
            wrap_method(module, "forward", checker.wrap_forward)
            wrap_method(module, "forward", with_call_lock)
    for module in vocabulary_modules:
        checker.register_hook(module)
    if hasattr(model, "generate"):
        wrap_method(model, "generate", partial(_wrap_generate, model, communicator, checker))
        wrap_method(model, "generate", with_call_lock)
        # A model with a custom `generate` may not have this method.
        if hasattr(model, "prepare_inputs_for_generation"):
            with_token_check = partial(_wrap_prepare_inputs, communicator, checker)
            wrap_method(model, "prepare_inputs_for_generation", with_token_check)


def _wrap_with_call_lock(communicator: Communicator, method: Method) -> Method:
    @wraps(method)
    def call_with_lock(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A compiled graph cannot hold a lock.
            return method(*args, **kwargs)
        with communicator.enter_call():
            return method(*args, **kwargs)

    return call_with_lock


class _ForwardChecker:
    """Compares the inputs of one model's forward passes across ranks.

    It skips nested passes, and steps of `generate`, whose tokens have already been compared.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._is_in_forward = False
        self.is_generating = False
        self.skip_next_check = False

    def wrap_forward(self, forward: Method) -> Method:
        check_inputs = create_input_checker(forward, self._communicator)

        @wraps(forward)
        def checked_forward(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_forward:
                return forward(*args, **kwargs)
            if not self.skip_next_check:
                args, kwargs = check_inputs(args, kwargs)
            self._is_in_forward = True
            self.skip_next_check = False
            try:
                return forward(*args, **kwargs)
            finally:
                self._is_in_forward = False

        return checked_forward

    def register_hook(self, module: nn.Module) -> None:
        """Check the inputs of `module` in a hook. With a wrapped `forward`, a copy of the module
        would use the original's weights."""
        check_inputs = create_input_checker(module.forward, self._communicator)
        module.register_forward_pre_hook(
            lambda _, args, kwargs: None if self._is_in_forward else check_inputs(args, kwargs),
            with_kwargs=True,
        )


def _check_same_tokens(communicator: Communicator, tokens: Any) -> None:
    """Raise unless `tokens` is equal on all ranks.

    The same collective runs before each step and after the last, so a rank that stops early is also
    detected.
    """
    hashes = communicator.all_gather_integer(hash_tokens(tokens))
    if rank := next((rank for rank, value in enumerate(hashes) if value != hashes[0]), None):
        raise ShardkitError(
            f"Ranks 0 and {rank} chose different tokens. While generate() samples, no "
            "other thread may draw from torch's default random generator, and logits "
            "processors and stopping criteria must give the same result on every rank."
        )


def _wrap_prepare_inputs(
    communicator: Communicator, checker: _ForwardChecker, prepare: Method
) -> Method:
    @wraps(prepare)
    def checked_prepare(*args: Any, **kwargs: Any) -> Any:
        _check_same_tokens(communicator, args[0] if args else kwargs.get("input_ids"))
        inputs = prepare(*args, **kwargs)
        checker.skip_next_check = checker.is_generating
        return inputs

    return checked_prepare


def _wrap_generate(
    model: "PreTrainedModel", communicator: Communicator, checker: _ForwardChecker, generate: Method
) -> Method:
    @wraps(generate)
    def checked_generate(*args: Any, **kwargs: Any) -> Any:
        arguments = {f"argument {index + 1}": value for index, value in enumerate(args)}
        arguments |= {
            key: value for key, value in kwargs.items() if key not in _RANK_LOCAL_ARGUMENTS
        }
        arguments["the model's generation_config"] = model.generation_config
        check_same_call(communicator, "generate", arguments)
        with sync_rng_state(communicator, model.device) as restore_rng_state:
            if kwargs.get("streamer") is not None:
                kwargs["streamer"] = StreamerWithEndCallback(kwargs["streamer"], restore_rng_state)
            checker.is_generating = True
            try:
                output = generate(*args, **kwargs)
            finally:
                checker.is_generating = checker.skip_next_check = False
        tokens = output.get("sequences") if isinstance(output, Mapping) else output
        _check_same_tokens(communicator, tokens)
        return output

    return checked_generate
