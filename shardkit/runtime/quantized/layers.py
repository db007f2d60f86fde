"""Modules whose weights are quantized.

A module keeps its class as a base, and stores the checkpoint's tensors as buffers. Reading a
quantized parameter gives a temporary dequantized tensor, so any `forward` computes the right
result. Linear layers and stacked experts get a `forward` that needs less.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from shardkit.errors import ShardkitError
from shardkit.model.binding import set_size_attributes
from shardkit.model.introspection import get_module_type, has_plain_linear_forward
from shardkit.plan.quantization import QuantizedWeight, get_buffer_name
from shardkit.runtime.quantized.local_weight import LocalWeight
from shardkit.runtime.quantized.routing import Routing

_IN_PLACE_PATTERN = re.compile(r"__setitem__|[a-z]\w*_")


def install_quantized_layers(
    model: nn.Module,
    weights: Mapping[str, QuantizedWeight],
    tensor_dtypes: Mapping[str, str],
    rank: int,
) -> None:
    """Replace each meta parameter in `weights` with the buffers that `bind_tensors` assigns."""
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(path)
        delattr(module, attribute)
        if not isinstance(module, QuantizedModule):
            module.quantized_weights = {}
            module.quantized_buffer_names = []
            module.dequantized_dtype = getattr(torch, tensor_dtypes[name])
            module.__class__ = create_quantized_class(_select_mixin(module), module.__class__)
        for tensor in weight.iter_tensors(attribute):
            buffer_name = get_buffer_name(attribute, tensor)
            module.register_buffer(buffer_name, torch.empty(0, device="meta"))
            module.quantized_buffer_names.append(buffer_name)
        local_weight = LocalWeight(attribute, weight, rank)
        module.quantized_weights[attribute] = local_weight
        set_size_attributes(module, attribute, local_weight.shape)


def disable_quantized_saving(model: nn.Module) -> None:
    """Reject `save_pretrained`, whose result no program could load."""

    def raise_error(*_: object, **__: object) -> None:
        raise ShardkitError(
            "A quantized model cannot be saved. Use `shardkit merge` on its shards."
        )

    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(
            isinstance(child, QuantizedModule) for child in module.modules()
        ):
            vars(module)["save_pretrained"] = raise_error


def _select_mixin(module: nn.Module) -> type:
    if has_plain_linear_forward(type(module)):
        return QuantizedLinear
    # transformers sets this attribute on the experts that implement its common interface.
    return QuantizedExperts if "is_concatenated" in vars(module) else QuantizedModule


@cache  # A new class for each load would make torch.compile recompile.
def create_quantized_class(mixin: type, cls: type) -> type:
    # transformers records outputs by class name.
    return type(cls.__name__, (mixin, cls), {})


class _DequantizedWeight(torch.Tensor):
    """A temporary tensor that rejects edits, such as PEFT's merge, because they would be lost."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first_argument = args[0] if args else kwargs.get("tensor")  # `nn.init` passes a keyword.
        if isinstance(first_argument, cls) and _IN_PLACE_PATTERN.fullmatch(function.__name__):
            raise _create_edit_error()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            if not isinstance(first_argument, cls):
                return result
            if type(result) is tuple:
                return tuple(map(first_argument._protect_view, result))
            return first_argument._protect_view(result)

    def _protect_view(self, value: Any) -> Any:
        is_view = type(value) is torch.Tensor and value.untyped_storage() is self.untyped_storage()
        return value.as_subclass(type(self)) if is_view else value

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise _create_edit_error()


def _create_edit_error() -> ShardkitError:
    return ShardkitError("A quantized weight cannot be edited. Convert with --dequantize.")


class QuantizedModule(nn.Module):
    quantized_weights: dict[str, LocalWeight]
    quantized_buffer_names: list[str]
    dequantized_dtype: torch.dtype

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("quantized_weights", ()):  # A copy starts empty.
            return super().__getattr__(name)
        weight = self.quantized_weights[name].dequantize(self, self.dequantized_dtype).contiguous()
        return weight if torch.compiler.is_compiling() else weight.as_subclass(_DequantizedWeight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.quantized_weights:
            raise _create_edit_error()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Move the stored tensors, but do not cast them: `to(dtype)` would widen 8-bit floats and
        round the scales."""
        stored = {name: getattr(self, name) for name in self.quantized_buffer_names}
        device = next(iter(stored.values())).device
        probe = fn(torch.empty(0, dtype=self.dequantized_dtype, device=device))
        self._buffers.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: each.to(probe.device) for name, each in stored.items()})
        self.dequantized_dtype = probe.dtype
        return self


class QuantizedLinear(QuantizedModule):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._multiply(input, self.bias)

    def _multiply(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        has_input_rows = get_module_type(self) == "conv1d"
        weight = self.quantized_weights["weight"]
        return weight.multiply(self, inputs, bias, has_input_rows=has_input_rows)


class QuantizedRowParallelLinear(QuantizedLinear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return this rank's partial sum, without the bias."""
        return self._multiply(input, None)


class QuantizedExperts(QuantizedModule):
    """transformers' interface of stacked experts. Only the routed ones are read."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        routing = Routing(top_k_index, next(iter(self.quantized_weights.values())).shape[0])
        states = hidden_states[:, None].expand(*top_k_index.shape, -1).flatten(0, 1)
        if self.has_gate:
            states = self._apply_gate(self._project("gate_up_proj", states, routing))
        else:
            states = self.act_fn(self._project("up_proj", states, routing))
        states = self._project("down_proj", states, routing)
        if getattr(self, "has_post_expert_norm", False):
            states = self._apply_post_expert_norm(states, routing.expert_indices)
        weighted_states = states.unflatten(0, top_k_index.shape) * top_k_weights[..., None].float()
        return weighted_states.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, states: torch.Tensor, routing: Routing) -> torch.Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        if weight := self.quantized_weights.get(name):
            return weight.multiply(
                self, states, bias, has_input_rows=self.is_transposed, routing=routing
            )

        def apply_plain_weight(inputs: torch.Tensor, expert_index: torch.Tensor) -> torch.Tensor:
            matrix = getattr(self, name)[expert_index][0]
            expert_bias = None if bias is None else bias[expert_index][0]
            return functional.linear(
                inputs, matrix.mT if self.is_transposed else matrix, expert_bias
            )

        return routing.map_experts(apply_plain_weight, states)
