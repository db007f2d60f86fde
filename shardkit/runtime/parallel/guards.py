"""Rejecting operations that would treat a rank's shard as the full model."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.inference.engine import InferenceEngine
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardkit.errors import ShardkitError
from shardkit.model.patching import Method, wrap_method
from shardkit.runtime.parallel.collective import get_required_collectives

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MODIFY_SOURCE_ADVICE = "Modify the source checkpoint and convert it again."
_ADVICE_BY_FULL_MODEL_METHOD = {
    "resize_token_embeddings": _MODIFY_SOURCE_ADVICE,
    "set_input_embeddings": _MODIFY_SOURCE_ADVICE,
    "set_output_embeddings": _MODIFY_SOURCE_ADVICE,
    "save_pretrained": "Use the source checkpoint.",
    "push_to_hub": "Use the source checkpoint.",
}


def disable_full_model_methods(model: "PreTrainedModel", tp_size: int) -> None:
    """Disable copying and, if `tp_size > 1`, the methods that require unsharded weights."""
    for module in model.modules():
        if inspect.isfunction(vars(module).get("forward")):
            disable_copying(module)
    for module in {model, model.base_model}:
        disable_copying(module)
        for method, advice in _ADVICE_BY_FULL_MODEL_METHOD.items() if tp_size > 1 else ():
            vars(module)[method] = _make_raising_method(
                f"{method}() requires unsharded weights and is not supported with "
                f"tp_size={tp_size}. {advice}"
            )
    _install_peft_check()


@cache  # The hook is process-wide, so it is registered once.
def _install_peft_check() -> None:
    """Reject PEFT on a sharded model or on an engine.

    PEFT sizes its tensors and finds the embedding by the unsharded shapes. Each of its entry points
    assigns the model to a wrapper module before it changes a layer, which triggers this hook.
    """

    def check_wrapper(wrapper: nn.Module, _name: str, child: nn.Module | None) -> None:
        if child is None or torch.compiler.is_compiling():
            return
        if not any(cls.__module__.startswith("peft.") for cls in type(wrapper).mro()):
            return
        for module in child.modules():
            for collective in get_required_collectives(module):
                raise ShardkitError(
                    f"PEFT's {type(wrapper).__name__} requires unsharded weights and is not "
                    f"supported with tp_size={collective.communicator.size}. Merge the adapter "
                    "with `shardkit convert --adapter`, or load at TP 1."
                )
        if isinstance(child, InferenceEngine) and hasattr(child, "load_plan"):
            raise ShardkitError(
                "PEFT would not match an adapter's keys to the engine's parameter names, which "
                'begin with "module.". Pass engine.module instead of the engine.'
            )

    register_module_module_registration_hook(check_wrapper)


def guard_zero3_model(model: "PreTrainedModel") -> None:
    """Disable copying, and saving of parameters that are still partitioned."""
    disable_copying(model)
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            wrap_method(module, "save_pretrained", partial(_reject_partitioned_save, module))


def disable_copying(module: nn.Module) -> None:
    """Make copying `module` raise, because a copy's wrappers would use the original's weights."""
    raise_error = _make_raising_method(
        "A loaded model and its wrapped modules cannot be copied. Load the model again."
    )
    vars(module)["__deepcopy__"] = raise_error
    if "forward" in vars(module):  # A shallow copy would also use the original's settings.
        vars(module)["__reduce_ex__"] = raise_error


def _reject_partitioned_save(module: nn.Module, save: Method) -> Method:
    """Return a `save_pretrained` that raises if it would write ungathered parameters."""

    @wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(save).bind(*args, **kwargs).arguments
        state_dict = arguments.get("state_dict")
        if state_dict is None:
            state_dict = module.state_dict()
        if arguments.get("is_main_process", True) and any(
            name in state_dict and state_dict[name].numel() < getattr(parameter, "ds_numel", 0)
            for name, parameter in module.named_parameters()
        ):
            raise ShardkitError(
                "save_pretrained() would write empty tensors, because the parameters are "
                "partitioned. Use Trainer.save_model() or the engine's save_16bit_model()."
            )
        return save(*args, **kwargs)

    return save_pretrained


def _make_raising_method(message: str) -> Callable[..., None]:
    def raise_error(*_: Any, **__: Any) -> None:
        raise ShardkitError(message)

    return raise_error
