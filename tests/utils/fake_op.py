"""A torch implementation of DeepSpeed's CUDA op, for testing the calling code on a CPU.

Like the op, it returns views of one scratch buffer, at the same offsets, and adds in place. Only
the `gpu` tests cover the kernels themselves.
"""

import threading
from unittest import mock

import pytest
import torch
from torch.nn import functional

import shardkit
from shardkit.loader.transfer.arena import allocate_arena
from shardkit.loader.transfer.cpu import map_parts
from shardkit.runtime.wrappers import _disable_cudnn_attention

ACTIVATIONS = {
    1: lambda x: functional.gelu(x, approximate="tanh"),
    2: functional.relu,
    3: functional.gelu,
    4: functional.silu,
}
SCRATCH = torch.empty(1 << 22, dtype=torch.int16)
SCRATCH_LOCK = threading.Lock()


def copy_to_scratch(values, like, offset):
    scratch = SCRATCH.view(like.dtype)
    return scratch[offset : offset + values.numel()].view(values.shape).copy_(values)


def matmul(values, weight, transposed):
    assert weight.is_contiguous()
    return values.to(weight.dtype).float() @ (weight.T if transposed else weight).float()


def layer_norm(values, norm_weight, norm_bias, epsilon):
    return functional.layer_norm(
        values.float(), norm_weight.shape, norm_weight.float(), norm_bias.float(), epsilon
    )


def rms_norm(values, norm_weight, epsilon):
    return functional.rms_norm(values.float(), norm_weight.shape, norm_weight.float(), epsilon)


class FakeOp:
    def __getattr__(self, name):
        return object.__getattribute__(self, name.rpartition("_")[0])

    def qkv_gemm(
        self, x, weight, _scale, bias, norm_weight, norm_bias, epsilon, add_bias, _int8, transposed
    ):
        qkv = matmul(layer_norm(x, norm_weight, norm_bias, epsilon), weight, transposed)
        return copy_to_scratch(qkv + bias if add_bias else qkv, x, 0), None

    def rms_qkv_gemm(self, x, weight, _scale, norm_weight, epsilon, _int8, transposed):
        return copy_to_scratch(
            matmul(rms_norm(x, norm_weight, epsilon), weight, transposed), x, 0
        ), None

    def mlp_gemm(
        self, x, residual, x_bias, up, down, bias, norm_weight, norm_bias, epsilon, *options
    ):
        _, after_attention, _, _, _, activation, transposed = options
        hidden_states = x.float() + residual + x_bias if after_attention else residual
        normed = copy_to_scratch(
            layer_norm(hidden_states, norm_weight, norm_bias, epsilon), x, 2 * x.numel()
        )
        mlp = matmul(
            ACTIVATIONS[activation](matmul(normed, up, transposed) + bias), down, transposed
        )
        return copy_to_scratch(mlp, x, x.numel()), normed

    def _layer_norm_residual(self, x, bias, residual, norm_weight, norm_bias, epsilon):
        return layer_norm(x.float() + bias + residual, norm_weight, norm_bias, epsilon).to(x.dtype)

    def rms_mlp_gemm(self, x, residual, up_gate, down, norm_weight, epsilon, *options):
        *_, activation, transposed = options
        normed = rms_norm(residual.add_(x), norm_weight, epsilon)
        up, gate = matmul(normed, up_gate, transposed).chunk(2, dim=-1)
        mlp = matmul(up * ACTIVATIONS[activation](gate), down, transposed)
        return copy_to_scratch(mlp, x, x.numel()), residual

    def residual_add_bias(self, mlp, residual, attention, attention_bias, final_bias, *options):
        assert options == (1, True, True, True)
        residual.copy_(residual.float() + attention + attention_bias + final_bias + mlp)


def _read_into_arena(
    plan, weights, communicator, contiguous_groups, verify, raise_if_cancelled, **_
):
    specs = plan.get_tensor_specs(communicator.rank)
    groups = [[plan.stored_names[name] for name in group] for group in contiguous_groups]
    mapped = map_parts(weights.parts, verify)
    return {
        name: t.copy_(mapped[name])
        for name, t in allocate_arena(specs, groups, communicator.device).items()
    }


def load(shards, **options):
    with (
        mock.patch("shardkit.runtime.kernels.selection.check_eligible"),
        mock.patch("shardkit.runtime.kernels.selection.load_op", FakeOp),
        mock.patch("shardkit.loader.tensor_parallel._read_weights", _read_into_arena),
        mock.patch(
            "shardkit.runtime.kernels.workspace.Workspace.reserve", return_value=SCRATCH_LOCK
        ),
    ):
        engine = shardkit.load(shards, device="cpu", **options)
    _disable_cudnn_attention(engine.module.base_model)  # As on a GPU.
    return engine


LOADERS = [
    pytest.param(load, id="fake-op"),
    pytest.param(shardkit.load, id="gpu", marks=pytest.mark.gpu),
]
