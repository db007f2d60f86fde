"""Making transformers' `generate_batch` and `init_continuous_batching` work on a sharded model."""

import copy
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.continuous_batching import (
    PackedManager,
    find_unsupported_feature,
    needs_default_manager,
)
from shardkit.model.patching import Method, wrap_method
from shardkit.runtime.batching.cache_size import create_cache_hooks
from shardkit.runtime.parallel.input_check import check_same_call

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Without hints about the workload. A GPU's memory is the limit there.
_MAX_TOKEN_COUNTS = {"cpu": 1 << 15, "cuda": 1 << 22}
# Each request may leave a page partly empty, and the scheduler keeps a margin free.
_SPARE_TOKENS_PER_REQUEST = 256
_SPARE_FACTOR = 1.25


def install_continuous_batching(model: "PreTrainedModel", communicator: Communicator) -> None:
    if hasattr(model, "generate_batch"):
        wrap_method(model, "init_continuous_batching", partial(_wrap_init, model, communicator))
        if communicator.size > 1:
            wrap_method(model, "generate_batch", partial(_wrap_generate_batch, model, communicator))


def _wrap_init(model: "PreTrainedModel", communicator: Communicator, init: Method) -> Method:
    @wraps(init)
    def init_continuous_batching(
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        feature = find_unsupported_feature(model)
        is_customized = needs_default_manager(model, continuous_batching_config)
        is_cached = hasattr(model, "_cached_continuous_batching_manager")
        if is_cached or (communicator.size == 1 and (feature or is_customized)):
            return init(generation_config, continuous_batching_config, workload_hints)
        if feature:
            raise ShardkitError(
                f"Continuous batching does not support {type(model).__name__}, which has "
                f"{feature}. Call generate() with a padded batch."
            )
        if is_customized:
            raise ShardkitError(
                f"With tp_size={communicator.size}, continuous batching supports no CUDA graphs, "
                "compilation, asynchronous batching or other attention. Remove those settings."
            )
        max_token_count = _MAX_TOKEN_COUNTS[communicator.device.type]
        if workload_hints and workload_hints.max_generated_length:
            length = workload_hints.max_prompt_length + workload_hints.max_generated_length
            length += _SPARE_TOKENS_PER_REQUEST
            max_token_count = int(_SPARE_FACTOR * length * workload_hints.num_requests)
        return PackedManager(
            model,
            copy.deepcopy(generation_config or model.generation_config),
            continuous_batching_config,
            create_cache_hooks(model, communicator, max_token_count=max_token_count),
            process_group=communicator.process_group if communicator.size > 1 else None,
            workload_hints=workload_hints,
        )

    return init_continuous_batching


def _wrap_generate_batch(
    model: "PreTrainedModel", communicator: Communicator, generate_batch: Method
) -> Method:
    """Only rank 0's prompts are used, so another rank would silently get the wrong results."""

    @wraps(generate_batch)
    def checked_generate_batch(*args: Any, **kwargs: Any) -> Any:
        arguments = {f"argument {index + 1}": value for index, value in enumerate(args)}
        arguments |= {key: value for key, value in kwargs.items() if key != "progress_bar"}
        arguments["the model's generation_config"] = model.generation_config
        with communicator.enter_call():  # The manager's thread takes the lock afterward.
            check_same_call(communicator, "generate_batch", arguments)
        return generate_batch(*args, **kwargs)

    return checked_generate_batch
