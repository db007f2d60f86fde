"""Rejecting calls that would search a sharded embedding for the token ids of `inputs_embeds`.

Models with per-layer embeddings need token ids. Given only `inputs_embeds`, they compare it with
each row of the token embedding, of which a rank has only a part.
"""

from functools import wraps
from typing import Any, NoReturn

from torch import nn

from shardkit.errors import ShardkitError
from shardkit.model.patching import Method, wrap_method


def reject_embedding_search(model: nn.Module, tp_size: int) -> None:
    if tp_size == 1:
        return

    def raise_error(*_: Any, **__: Any) -> NoReturn:
        raise ShardkitError(
            f"{type(model).__name__} needs token ids for its per-layer embeddings, and cannot "
            f"recover them from inputs_embeds with tp_size={tp_size}. Pass input_ids instead."
        )

    def require_input_ids(method: Method) -> Method:
        @wraps(method)
        def call_with_input_ids(input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            return raise_error() if input_ids is None else method(input_ids, *args, **kwargs)

        return call_with_input_ids

    for module in model.modules():
        if hasattr(module, "reverse_embedding"):  # Qwen 4.
            vars(module)["reverse_embedding"] = raise_error
        if hasattr(module, "get_per_layer_inputs"):  # Gemma 4.
            wrap_method(module, "get_per_layer_inputs", require_input_ids)
