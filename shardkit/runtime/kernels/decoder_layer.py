"""One decoder layer on the fused kernels.

The kernels are called directly, because DeepSpeed's layer classes number layers with process-wide
counters, keep extra copies of weights and add Llama's attention output twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from deepspeed.utils.types import ActivationFuncType
from torch import nn
from torch.nn.functional import linear, pad

from shardkit.distributed.communicator import Communicator
from shardkit.plan.family import DecoderLayerSpec
from shardkit.runtime.kernels.attention import ForwardContext, SelfAttention
from shardkit.runtime.kernels.op_builder import KernelUnavailableError
from shardkit.runtime.kernels.workspace import Workspace

if TYPE_CHECKING:
    from transformers import Cache

DTYPE_SUFFIXES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Keyed by norm type and transformers' activation name. The kernels' plain GELU is the tanh
# approximation; the gated one is exact.
_ACTIVATIONS = {
    ("layer", "gelu_new"): ActivationFuncType.GELU,
    ("layer", "gelu_fast"): ActivationFuncType.GELU,
    ("layer", "gelu_pytorch_tanh"): ActivationFuncType.GELU,
    ("layer", "relu"): ActivationFuncType.ReLU,
    ("rms", "silu"): ActivationFuncType.GATED_SILU,
    ("rms", "gelu"): ActivationFuncType.GATED_GELU,
}
_VECTOR_WIDTH = 8  # The kernels load eight values at a time and do not check for a remainder.
_MAX_HIDDEN_SIZE = 16384  # Above this size the norm kernels are silently not launched.
# Up to this hidden size the norm kernels process rows in fixed groups, and run past the last row
# unless the input is padded.
_MAX_PADDED_HIDDEN_SIZE = 128
_ROW_ALIGNMENT = 256
_UNUSED_TENSOR = torch.empty(1, device="cpu")


class Projection(Protocol):
    """An `nn.Linear`, a `Conv1D` or a row-parallel layer."""

    weight: torch.Tensor
    bias: torch.Tensor | None


class Norm(Protocol):
    """A layer norm, which has `eps`, or an RMS norm, which has `variance_epsilon`."""

    weight: torch.Tensor
    eps: float
    variance_epsilon: float

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class LayerModules:
    """The submodules of one decoder layer, by role."""

    attention: nn.Module
    attention_norm: Norm
    qkv: Sequence[Projection]
    attention_output: Projection
    mlp_norm: Norm
    mlp: Callable[[torch.Tensor], torch.Tensor]
    mlp_inputs: Sequence[Projection]
    mlp_output: Projection


def view_as_concatenated(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return one view of `tensors` along axis 0. They must be adjacent in memory."""
    first = tensors[0].data
    next_address = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != next_address or not tensor.is_contiguous():
            raise KernelUnavailableError("a layer's weights are not contiguous in memory")
        next_address += tensor.nbytes
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


class FusedLayer:
    """Computes a decoder layer from the weights of `modules`, without copying them.

    The op's functions accept only positional arguments. If `activation` is None, no kernel supports
    the MLP, and the layer's own modules compute it.
    """

    def __init__(
        self,
        op: Any,
        modules: LayerModules,
        layer_spec: DecoderLayerSpec,
        self_attention: SelfAttention,
        communicator: Communicator,
    ) -> None:
        self.modules = modules
        self.order = layer_spec.order
        self.self_attention = self_attention
        self.communicator = communicator
        self.is_rms_norm = layer_spec.norm == "rms"
        self.is_transposed = isinstance(modules.qkv[0], nn.Linear)
        self.qkv_weight = view_as_concatenated([module.weight for module in modules.qkv])
        self.up_weight = view_as_concatenated([module.weight for module in modules.mlp_inputs])
        self.down_weight = modules.mlp_output.weight
        output = modules.attention_output.weight
        self.output_weight = output.T if self.is_transposed else output
        self.hidden_size = self.output_weight.shape[1]
        qkv_width = self.qkv_weight.numel() // self.hidden_size
        self.up_width = self.up_weight.numel() // self.hidden_size
        self._check_widths(qkv_width)
        # The kernel stores the normalized input at offset 3 * hidden_size per token in the
        # workspace, so a wider QKV output would overwrite it.
        self.uses_qkv_kernel = qkv_width <= 3 * self.hidden_size and self.order != "post-norm"

        def get_bias_or_zeros(module: Projection | Norm, width: int) -> torch.Tensor:
            bias = getattr(module, "bias", None)
            return self.qkv_weight.new_zeros(width) if bias is None else bias

        biases = [module.bias for module in modules.qkv if module.bias is not None]
        if 0 < len(biases) < len(modules.qkv):
            raise KernelUnavailableError("only some of q, k and v have a bias")
        self.qkv_bias = view_as_concatenated(biases) if biases else None
        self.output_bias = modules.attention_output.bias
        norms = modules.attention_norm, modules.mlp_norm
        if any(hasattr(norm, "variance_epsilon") != self.is_rms_norm for norm in norms):
            raise KernelUnavailableError("a layer's norm type does not match its family")
        self.norm_parameters = [
            (norm.weight, None, norm.variance_epsilon)
            if self.is_rms_norm
            else (norm.weight, get_bias_or_zeros(norm, self.hidden_size), norm.eps)
            for norm in norms
        ]
        self.activation = _ACTIVATIONS.get((layer_spec.norm, layer_spec.activation))
        has_mlp_bias = any(
            module.bias is not None for module in (*modules.mlp_inputs, modules.mlp_output)
        )
        if self.is_rms_norm and (has_mlp_bias or len(modules.mlp_inputs) != 2):
            # The RMS kernel requires up and gate weights, in that order, and no biases.
            self.activation = None
        if not self.is_rms_norm:
            self.output_bias = get_bias_or_zeros(modules.attention_output, self.hidden_size)
            self.up_bias = get_bias_or_zeros(modules.mlp_inputs[0], self.up_width)
            self.down_bias = get_bias_or_zeros(modules.mlp_output, self.hidden_size)

        prefix = "rms_" if self.is_rms_norm else ""
        suffix = DTYPE_SUFFIXES[self.qkv_weight.dtype]
        try:
            self.qkv_kernel = getattr(op, f"{prefix}qkv_gemm_{suffix}")
            self.mlp_kernel = getattr(op, f"{prefix}mlp_gemm_{suffix}")
            self.residual_kernel = getattr(op, f"residual_add_bias_{suffix}")
            self.residual_norm_kernel = op._layer_norm_residual
        except AttributeError as error:
            raise KernelUnavailableError(
                f"DeepSpeed's CUDA op was built without {suffix}"
            ) from error

    def _check_widths(self, qkv_width: int) -> None:
        mlp_width = self.down_weight.numel() // self.hidden_size
        widths = {"hidden size": self.hidden_size, "QKV width": qkv_width, "MLP width": mlp_width}
        for name, width in widths.items():
            if width % _VECTOR_WIDTH:
                raise KernelUnavailableError(
                    f"a rank's {name}, {width}, is not a multiple of {_VECTOR_WIDTH}"
                )
        if self.hidden_size > _MAX_HIDDEN_SIZE:
            raise KernelUnavailableError(
                f"the hidden size, {self.hidden_size}, exceeds {_MAX_HIDDEN_SIZE}"
            )

    def count_workspace_elements(self, token_count: int) -> int:
        return (token_count + _ROW_ALIGNMENT) * (
            3 * self.hidden_size + max(self.hidden_size, self.up_width)
        )

    def __call__(
        self,
        hidden_states: torch.Tensor,
        context: ForwardContext,
        cache: "Cache | None",
        workspace: Workspace,
    ) -> torch.Tensor:
        """Return the layer's output, outside the workspace. `hidden_states` is not modified.

        The workspace is never held across an all-reduce: the ranks of two models could acquire it
        in different orders and deadlock.
        """
        hidden_states = hidden_states.contiguous()
        context.rotation = context.rotation or self.self_attention.compute_rotation(
            context, hidden_states
        )
        cos_sin, rotary_dim = context.rotation
        batch_shape = hidden_states.shape[:2]
        hidden_states = self._pad_rows(hidden_states)
        with workspace:
            qkv = self._unpad_rows(self._project_qkv(hidden_states), *batch_shape)
            heads = self.self_attention.split_qkv(qkv, *cos_sin, *rotary_dim)
            head_outputs = self.self_attention.compute_attention(heads, context, cache)
            del qkv, heads  # Free them before the MLP allocates.
        attention_output = self.communicator.all_reduce(head_outputs @ self.output_weight)
        output = self._apply_mlp_and_residuals(
            hidden_states, self._pad_rows(attention_output), workspace
        )
        return self._unpad_rows(output, *batch_shape)

    def _project_qkv(self, hidden_states: torch.Tensor) -> torch.Tensor:
        norm_weight, norm_bias, epsilon = self.norm_parameters[0]
        bias = self.qkv_bias
        if not self.uses_qkv_kernel:
            if self.order != "post-norm":
                hidden_states = self.modules.attention_norm(hidden_states)
            return linear(
                hidden_states, self.qkv_weight if self.is_transposed else self.qkv_weight.T, bias
            )
        if self.is_rms_norm:
            qkv, _ = self.qkv_kernel(
                hidden_states, self.qkv_weight, _UNUSED_TENSOR, norm_weight, epsilon, False,
                self.is_transposed,
            )  # fmt: skip
            return qkv if bias is None else qkv.add_(bias)
        qkv, _ = self.qkv_kernel(
            hidden_states, self.qkv_weight, _UNUSED_TENSOR,
            _UNUSED_TENSOR if bias is None else bias, norm_weight, norm_bias, epsilon,
            bias is not None, False, self.is_transposed,
        )  # fmt: skip
        return qkv

    def _apply_mlp_and_residuals(
        self,
        hidden_states: torch.Tensor,
        attention_output: torch.Tensor,
        workspace: Workspace,
    ) -> torch.Tensor:
        """Return the layer's output, from the MLP and both residual connections."""
        if self.output_bias is not None and (self.is_rms_norm or self.activation is None):
            attention_output.add_(self.output_bias)
        if self.activation is None:
            return self._run_unfused_mlp(hidden_states, attention_output.add_(hidden_states))
        with workspace:
            mlp_output, normalized = self._run_mlp_kernel(hidden_states, attention_output)
            if self.communicator.size == 1:
                return self._add_residuals(hidden_states, attention_output, mlp_output, normalized)
            # Copy the results out of the workspace, which is released for the all-reduce.
            mlp_output = mlp_output.clone()
            if self.order == "post-norm":
                normalized = normalized.clone()
        mlp_output = self.communicator.all_reduce(mlp_output)
        with workspace:  # Only to select the CUDA device.
            return self._add_residuals(hidden_states, attention_output, mlp_output, normalized)

    def _run_mlp_kernel(
        self, hidden_states: torch.Tensor, attention_output: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """Return this rank's partial MLP output and the normalized MLP input.

        The RMS kernel accumulates into its residual argument, so it receives `attention_output`
        there.
        """
        norm_weight, norm_bias, epsilon = self.norm_parameters[
            0 if self.order == "post-norm" else 1
        ]
        if self.is_rms_norm:
            return self.mlp_kernel(
                hidden_states, attention_output, self.up_weight, self.down_weight, norm_weight,
                epsilon, _UNUSED_TENSOR, _UNUSED_TENSOR, False, self.activation, self.is_transposed,
            )  # fmt: skip
        return self.mlp_kernel(
            attention_output, hidden_states, self.output_bias, self.up_weight, self.down_weight,
            self.up_bias, norm_weight, norm_bias, epsilon, True, self.order != "parallel",
            _UNUSED_TENSOR, _UNUSED_TENSOR, False, self.activation, self.is_transposed,
        )  # fmt: skip

    def _add_residuals(
        self,
        hidden_states: torch.Tensor,
        attention_output: torch.Tensor,
        mlp_output: torch.Tensor,
        normalized: torch.Tensor,
    ) -> torch.Tensor:
        if self.is_rms_norm:
            return attention_output.add_(mlp_output)
        if self.order == "post-norm":
            return self.residual_norm_kernel(
                mlp_output, self.down_bias, normalized, *self.norm_parameters[1]
            )
        self.residual_kernel(
            mlp_output,
            attention_output,
            hidden_states,
            self.output_bias,
            self.down_bias,
            1,
            True,
            True,
            True,
        )
        return attention_output

    def _run_unfused_mlp(self, hidden_states: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        modules = self.modules
        if self.order == "post-norm":
            normalized = modules.attention_norm(residual)
            return modules.mlp_norm(normalized + modules.mlp(normalized))
        normalized = modules.mlp_norm(hidden_states if self.order == "parallel" else residual)
        return residual.add_(modules.mlp(normalized))

    def _pad_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if self.hidden_size > _MAX_PADDED_HIDDEN_SIZE:
            return rows
        rows = rows.flatten(0, 1)
        return pad(rows, (0, 0, 0, -len(rows) % _ROW_ALIGNMENT))[None]

    def _unpad_rows(self, rows: torch.Tensor, batch_size: int, token_count: int) -> torch.Tensor:
        if self.hidden_size > _MAX_PADDED_HIDDEN_SIZE:
            return rows
        return rows[0, : batch_size * token_count].unflatten(0, (batch_size, token_count))
