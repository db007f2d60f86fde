"""Choosing continuous batching where it reproduces the model's own logits, or else padding."""

from typing import TYPE_CHECKING

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import LostContact, format_error
from shardkit.model.continuous_batching import (
    CacheHooks,
    StepScheduler,
    find_unsupported_feature,
)
from shardkit.model.logit_comparison import are_logits_close
from shardkit.runtime.batching.batcher import Batcher
from shardkit.runtime.batching.cache_size import create_cache_hooks
from shardkit.runtime.batching.continuous import ContinuousBatcher
from shardkit.runtime.batching.padded import PaddedBatcher
from shardkit.utils.logger import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAX_CONTINUOUS_BATCH_SIZE = 256
_MAX_PADDED_BATCH_SIZE = 16
# A CPU cannot make use of many sequences at once, and the whole cache is resident from the start.
_HOST_CACHE_TOKENS = 16384
_PROBE_SEQUENCES = {"long": [11, 25, 14, 37, 22, 19, 30], "short": [33, 12, 28]}


def create_batcher(
    model: "PreTrainedModel",
    communicator: Communicator,
    *,
    context_length: int,
    cache_tokens: int | None,
) -> Batcher:
    """Call on every rank. The batcher's context length is lower if the cache requires that."""
    is_rope_shared = context_length > (get_static_rope_length(model) or context_length)
    if is_rope_shared:
        reason: str | None = "rotary frequencies that depend on the longest sequence"
    elif model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder:
        reason = "inputs other than text"
    else:
        reason = find_unsupported_feature(model) or _probe_model(model, communicator)
    if reason:
        if communicator.rank == 0:
            logger.info(f"Serving padded batches, because the model has {reason}.")
        max_batch_size = 1 if is_rope_shared else _MAX_PADDED_BATCH_SIZE
        return PaddedBatcher(
            model, communicator, context_length=context_length, max_batch_size=max_batch_size
        )
    max_token_count = _MAX_CONTINUOUS_BATCH_SIZE * context_length
    if communicator.device.type == "cpu":
        max_token_count = max(context_length, _HOST_CACHE_TOKENS)
    hooks = create_cache_hooks(
        model,
        communicator,
        max_token_count=cache_tokens or max_token_count,
        is_required=cache_tokens is not None,
    )
    scheduler = StepScheduler(model, hooks, max_batch_size=_MAX_CONTINUOUS_BATCH_SIZE)
    return ContinuousBatcher(model, communicator, scheduler, context_length=context_length)


def get_static_rope_length(model: "PreTrainedModel") -> int | None:
    """Return the length beyond which one sequence changes the rotary embedding of a whole batch."""
    config = model.config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") == "longrope":
        return parameters.get("original_max_position_embeddings", config.max_position_embeddings)
    return config.max_position_embeddings if parameters.get("rope_type") == "dynamic" else None


def _probe_model(model: "PreTrainedModel", communicator: Communicator) -> str | None:
    """Return why two packed sequences do not get the logits of a plain forward pass, or None.

    A model can declare support and still mix tokens outside attention, or take positions from the
    length of its input.
    """
    expected = torch.cat(
        [
            model(input_ids=torch.tensor([token_ids], device=model.device)).logits[0, -2:]
            for token_ids in _PROBE_SEQUENCES.values()
        ]
    )
    hooks = create_cache_hooks(model, communicator, max_token_count=1024)
    reason = None
    try:
        if not are_logits_close(_compute_packed_logits(model, hooks), expected, model.dtype):
            reason = "other logits in a packed batch"
    except LostContact:
        raise
    except Exception as error:  # The model's code raises the same error on every rank.
        reason = f"an error in a packed batch ({format_error(error)})"
    return next(filter(None, communicator.all_gather_object(reason)), None)


def _compute_packed_logits(model: "PreTrainedModel", hooks: CacheHooks) -> torch.Tensor:
    """Return each probe sequence's last two rows of logits, from a prefill and a decode step."""
    rows: dict[str, list[torch.Tensor]] = {name: [] for name in _PROBE_SEQUENCES}

    def select_tokens(names: list[str], logits: torch.Tensor) -> list[int]:
        for name, row in zip(names, logits, strict=True):
            rows[name].append(row)
        return [_PROBE_SEQUENCES[name][-1] for name in names]

    scheduler = StepScheduler(model, hooks, max_batch_size=len(rows))
    try:
        for name, token_ids in _PROBE_SEQUENCES.items():
            scheduler.add_request(token_ids[:-1], request_id=name)
        scheduler.run_step(select_tokens)
        scheduler.run_step(select_tokens)
    finally:
        scheduler.restore_attention()
    return torch.stack([row for name in rows for row in rows[name]])
