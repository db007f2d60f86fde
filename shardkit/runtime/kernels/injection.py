"""Dispatching each call of a decoder layer to the fused kernels or to the TP layers.

Both read the same weights, write the same cache and all-reduce at the same points, so either can
run any step of a sequence.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.code_locations import find_code_locations
from shardkit.model.patching import Method, wrap_method
from shardkit.model.static_cache import StepCache
from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import MLP
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import HeadAssignment
from shardkit.runtime.kernels.attention import (
    SUPPORTED_ATTENTION_IMPLEMENTATIONS,
    ForwardContext,
    SelfAttention,
)
from shardkit.runtime.kernels.decoder_layer import FusedLayer, LayerModules
from shardkit.runtime.kernels.layer_snapshot import snapshot_layer
from shardkit.runtime.kernels.op_builder import KernelUnavailableError
from shardkit.runtime.kernels.workspace import Workspace
from shardkit.runtime.parallel.collective import get_required_collectives
from shardkit.runtime.parallel.guards import disable_copying
from shardkit.utils.logger import logger

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

_MAX_ELEMENTS = 2**31 - 1  # The kernels index with 32 bits.
# transformers' names for the cache differ by family.
_CACHE_ARGUMENTS = ("cache", "layer_past")
_SUPPORTED_ARGUMENTS = {
    "hidden_states",
    "attention_mask",
    "position_embeddings",
    "position_ids",
    "alibi",
    "use_cache",
    "output_hidden_states",
    "return_dict",
    *_CACHE_ARGUMENTS,
}
_INJECTIONS: "weakref.WeakSet[KernelInjection]" = weakref.WeakSet()


def _iter_layers(
    model_spec: ModelSpec, family: Family
) -> Iterator[tuple[str, Attention, str, MLP, str]]:
    """Yield `(layer_path, attention, attention_path, mlp, mlp_path)` for each decoder layer."""
    assert family.kernels is not None
    attention = next(block for block in family.blocks if isinstance(block, Attention))
    mlp = next(block for block in family.blocks if isinstance(block, MLP))
    pattern = family.kernels.layers
    for layer_path in model_spec.find_modules(pattern):
        attention_path = layer_path + attention.path.removeprefix(pattern)
        mlp_path = layer_path + mlp.path.removeprefix(pattern)
        yield layer_path, attention, attention_path, mlp, mlp_path


def get_contiguous_weight_groups(model_spec: ModelSpec, family: Family) -> list[list[str]]:
    """Return the groups of tensor names that must be adjacent in memory, because the kernels read
    each group as one tensor."""
    groups = []
    for _, attention, attention_path, mlp, mlp_path in _iter_layers(model_spec, family):
        for path, inputs in ((attention_path, attention.inputs), (mlp_path, mlp.inputs)):
            for attribute in ("weight", "bias"):
                names = [f"{path}.{name}.{attribute}" for name in inputs]
                groups.append([name for name in names if name in model_spec.shapes])
    return groups


class KernelInjection:
    """Builds a model's fused layers. `install` then dispatches the model's calls to them."""

    def __init__(
        self,
        op: Any,
        model: "PreTrainedModel",
        model_spec: ModelSpec,
        family: Family,
        *,
        head_assignments: Mapping[str, HeadAssignment],
        communicator: Communicator,
        max_tokens: int,
    ) -> None:
        assert family.kernels is not None
        self.config = model.config
        self.max_tokens = max_tokens
        self.used_fused_kernels = False
        self._thread_state = threading.local()
        self._logged_reasons: set[str] = set()
        # The cache lasts for one load only, because patches can change between loads.
        self._find_code_locations = functools.cache(find_code_locations)
        self._layers: list[tuple[nn.Module, FusedLayer]] = []
        self._snapshot_checks: list[Callable[[], bool]] = []
        for index, layer_blocks in enumerate(_iter_layers(model_spec, family)):
            path, attention_block, attention_path, mlp_block, mlp_path = layer_blocks
            layer, attention, mlp = map(model.get_submodule, (path, attention_path, mlp_path))
            layer_spec = family.kernels.create_layer_spec(model.config, layer)
            if layer_spec.unsupported_reason:
                raise KernelUnavailableError(f"they cannot compute {layer_spec.unsupported_reason}")
            modules = LayerModules(
                attention=attention,
                attention_norm=layer.get_submodule(family.kernels.attention_norm),
                qkv=[attention.get_submodule(name) for name in attention_block.inputs],
                attention_output=attention.get_submodule(attention_block.output),
                mlp_norm=layer.get_submodule(family.kernels.mlp_norm),
                mlp=layer_spec.mlp or mlp,
                mlp_inputs=[mlp.get_submodule(name) for name in mlp_block.inputs],
                mlp_output=mlp.get_submodule(mlp_block.output),
            )
            head_assignment = head_assignments[
                attention_block.get_output_weight_name(attention_path)
            ]
            is_interleaved = list(attention_block.inputs.values()) == ["query"]
            self_attention = SelfAttention(
                head_assignment,
                layer_spec,
                rank=communicator.rank,
                is_interleaved=is_interleaved,
                layer_index=index,
            )
            self._layers.append(
                (layer, FusedLayer(op, modules, layer_spec, self_attention, communicator))
            )
        element_count = max(
            fused_layer.count_workspace_elements(max_tokens) for _, fused_layer in self._layers
        )
        if element_count > _MAX_ELEMENTS:
            raise KernelUnavailableError(
                f"max_tokens={max_tokens:,} exceeds their 32-bit index range; lower max_tokens"
            )
        weight = self._layers[0][1].qkv_weight
        self.dtype = weight.dtype
        self.device = weight.device
        self.workspace = Workspace.reserve(op, self.device, element_count * weight.itemsize)
        self._process_group = communicator.process_group if communicator.size > 1 else None
        _INJECTIONS.add(self)

    def get_layer_states(self) -> list[bool]:
        """Return, for each layer, whether it is unchanged since loading."""
        return [is_unchanged() for is_unchanged in self._snapshot_checks]

    def shares_workspace_across_groups(self) -> bool:
        """Return whether this model and one on another process group both run collectives. If
        either held the workspace across an all-reduce, as a graph does, they could deadlock."""
        groups = {injection._process_group for injection in list(_INJECTIONS)} - {None}
        return self._process_group is not None and len(groups) > 1

    def install(self, *, require_kernels: bool) -> None:
        """Wrap each layer's `forward`. With `require_kernels`, an unsupported call raises."""
        for index, (layer, _) in enumerate(self._layers):
            make_wrapper = functools.partial(self._wrap_forward, index, require_kernels)
            wrap_method(layer, "forward", make_wrapper)
            # This must precede the snapshot, which would otherwise report it as a change.
            disable_copying(layer)
            self._snapshot_checks.append(snapshot_layer(layer, self._find_code_locations))

    def _wrap_forward(self, index: int, require_kernels: bool, unfused_forward: Method) -> Method:
        layer, fused_layer = self._layers[index]
        parameter_names = list(inspect.signature(unfused_forward).parameters)
        is_last = index == len(self._layers) - 1
        # Layers that can return their attention weights return a tuple.
        returns_tuple = "output_attentions" in parameter_names
        collectives = get_required_collectives(layer)

        def forward(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
            cache = next((arguments[key] for key in _CACHE_ARGUMENTS if key in arguments), None)
            reason = self._get_fallback_reason(
                layer, fused_layer.modules.attention, arguments, cache
            )
            if reason is None and not self._snapshot_checks[index]():
                reason = "a layer that was changed after loading"
            self.used_fused_kernels = reason is None and (self.used_fused_kernels or index == 0)
            if reason is not None:
                self._handle_fallback(reason, require_kernels)
                return unfused_forward(*args, **kwargs)
            expected_index, context = getattr(self._thread_state, "next_layer", (None, None))
            if index != expected_index or context is None or not context.matches(arguments):
                context = ForwardContext(arguments)
            self._thread_state.next_layer = index + 1, None if is_last else context
            output = fused_layer(arguments["hidden_states"], context, cache, self.workspace)
            for collective in collectives:  # The fused layer has issued the same all-reduces.
                collective.completed = True
            return (output, None) if returns_tuple else output

        return forward

    def _get_fallback_reason(
        self,
        layer: nn.Module,
        attention: nn.Module,
        arguments: dict[str, Any],
        cache: "Cache | None",
    ) -> str | None:
        """Return why the fused kernels cannot run this call, or None if they can."""
        hidden_states = arguments["hidden_states"]
        mask = arguments.get("attention_mask")
        for key in arguments.keys() - _SUPPORTED_ARGUMENTS:
            if arguments[key] is not None and (arguments[key] is not False or key == "is_causal"):
                return f"the argument {key}"
        # Other caches may keep a reference to keys that live in the workspace.
        if cache is not None and type(cache).__name__ not in ("DynamicCache", StepCache.__name__):
            return f"a {type(cache).__name__}"
        token_count = hidden_states.shape[0] * hidden_states.shape[1]
        if token_count > self.max_tokens:
            return f"{token_count:,} tokens in one pass, which exceeds max_tokens={self.max_tokens}"
        if (
            hidden_states.dtype != self.dtype
            or hidden_states.device != self.device
            or torch.is_autocast_enabled()
        ):
            return "autocast, or inputs of another dtype or device"
        if layer.training or hidden_states.requires_grad:
            return "training or gradients"
        if mask is not None and (
            type(mask) is not torch.Tensor or mask.ndim != 4 or mask.shape[1] != 1
        ):
            return "this form of attention mask"
        if torch.compiler.is_compiling():
            return "torch.compile"
        implementation = vars(attention).get("config", self.config)._attn_implementation
        if implementation not in SUPPORTED_ATTENTION_IMPLEMENTATIONS:
            return f"{implementation} attention"
        return "output_attentions" if self.config.output_attentions else None

    def _handle_fallback(self, reason: str, require_kernels: bool) -> None:
        if require_kernels:
            raise ShardkitError(
                f"The fused kernels do not support {reason}. Load with kernel_inject=None to "
                "fall back to the TP layers for such calls."
            )
        reason_key = reason.lstrip("0123456789,")
        # torch.compile cannot trace a logging call.
        if not torch.compiler.is_compiling() and reason_key not in self._logged_reasons:
            self._logged_reasons.add(reason_key)
            logger.info(f"Falling back to the TP layers for calls with {reason}.")
