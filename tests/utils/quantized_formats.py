"""Quantizers for each published format. Each maps a matrix of shape (outputs, inputs) to its
tensors by suffix and to the values that they represent, without using shardkit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn import functional

GROUP_SIZE = 32
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Format:
    config: dict
    quantize: Callable
    scale_suffix: str


def split_blocks(weight, block):
    """Return the zero-padded matrix with the shape (block rows, block columns, block elements)."""
    padded = functional.pad(weight, (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]))
    return padded.unfold(0, block[0], block[0]).unfold(1, block[1], block[1]).flatten(2)


def expand_blocks(grid, block, shape):
    return torch.kron(grid.float().contiguous(), torch.ones(block))[: shape[0], : shape[1]]


def pack_words(values, bits, order=None):
    """Pack the last axis into int32 words, lowest bits first."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def quantize_fp8(weight, *, block, suffix="weight_scale_inv", exponents=False):
    scale = split_blocks(weight, block or weight.shape).abs().amax(-1) / 448
    if exponents:
        scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    expanded = expand_blocks(scale, block or weight.shape, weight.shape)
    codes = (weight / expanded).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, suffix: scale}
    if block is None:
        tensors |= {suffix: scale.squeeze(), "activation_scale": torch.tensor(0.5)}
    return tensors, codes.float() * expanded


def quantize_mxfp4(weight):
    exponents = (split_blocks(weight, (1, 32)).abs().amax(-1) / 6).log2().ceil()
    scale = expand_blocks(exponents.exp2(), (1, 32), weight.shape)
    codes = ((weight / scale)[..., None] - E2M1_VALUES).abs().argmin(-1)
    blocks = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).unflatten(1, (-1, 16))
    tensors = {"blocks": blocks, "scales": (exponents + 127).to(torch.uint8)}
    return tensors, E2M1_VALUES[codes] * scale


def quantize_deepseek_v4_expert(weight):
    tensors, values = quantize_mxfp4(weight)
    codes = tensors["blocks"].flatten(1).view(torch.int8)
    return {"weight": codes, "scale": tensors["scales"].view(torch.float8_e8m0fnu)}, values


def quantize_bitsandbytes(weight):
    maxima = weight.abs().amax(1)
    codes = (127 * weight / maxima[:, None]).round().to(torch.int8)
    tensors = {"weight": codes, "SCB": maxima, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, codes * maxima[:, None] / 127


def round_to_integers(weight, bits, group_indices):
    """Return codes, zero points, scales and values, all with the outputs as their last axis."""
    groups = [weight.T[group_indices == index] for index in range(group_indices.max() + 1)]
    minima = torch.stack([group.amin(0).clamp(max=0) for group in groups])
    maxima = torch.stack([group.amax(0).clamp(min=0) for group in groups])
    scales = ((maxima - minima) / (2**bits - 1)).half()
    zeros = (-minima / scales).round().clamp(0, 2**bits - 1)
    zeros[0, 0] = 0  # GPTQ version 1 stores this as the largest value.
    codes = (weight.T / scales[group_indices] + zeros[group_indices]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, (codes - zeros[group_indices]) * scales[group_indices]


def pack_gptq(codes, zeros, bits, version):
    stored_zeros = (zeros - 1) % 2**bits if version == 1 else zeros
    return {"qweight": pack_words(codes.T, bits).T, "qzeros": pack_words(stored_zeros, bits)}


def quantize_gptq(weight, *, bits, group_size=GROUP_SIZE, desc_act=False, version=1):
    input_count = weight.shape[1]
    positions = torch.randperm(input_count) if desc_act else torch.arange(input_count)
    group_indices = positions // (group_size if group_size > 0 else input_count)
    codes, zeros, scales, values = round_to_integers(weight, bits, group_indices)
    tensors = pack_gptq(codes, zeros, bits, version)
    return tensors | {"scales": scales, "g_idx": group_indices.int()}, values.T


def pack_awq(codes, zeros):
    return {"qweight": pack_words(codes, 4, AWQ_ORDER), "qzeros": pack_words(zeros, 4, AWQ_ORDER)}


def quantize_awq(weight):
    group_indices = torch.arange(weight.shape[1]) // GROUP_SIZE
    codes, zeros, scales, values = round_to_integers(weight, 4, group_indices)
    return pack_awq(codes, zeros) | {"scales": scales}, values.T


def quantize_with_compressed_tensors(weight, *, format_name, arguments):
    """The library computes the scales and the codes, and decodes them."""
    block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    is_per_tensor = arguments.strategy == "tensor"
    minima, maxima = split_blocks(weight, weight.shape if is_per_tensor else block).aminmax(dim=-1)
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(
        minima, maxima, arguments, state.get("weight_global_scale")
    )
    state["weight_scale"] = scale.flatten() if is_per_tensor else scale
    if not arguments.symmetric:
        state["weight_zero_point"] = zero_point
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format_name)
    tensors = compressor.compress(state, scheme)
    if arguments.strategy == "tensor_group":
        # The library would round the values to bfloat16, but their scales need float32.
        unit_scales = {"weight_scale": torch.ones_like(scale), "weight_global_scale": torch.ones(1)}
        codes = compressor.decompress(tensors | unit_scales, scheme)["weight"].float()
        scale = tensors["weight_scale"].float() / tensors["weight_global_scale"]
        return tensors, codes * expand_blocks(scale, block, weight.shape)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def create_compressed_tensors_format(format_name, **settings):
    arguments = QuantizationArgs(**settings)
    group = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json")}
    config = {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    quantize = partial(
        quantize_with_compressed_tensors, format_name=format_name, arguments=arguments
    )
    return Format(config, quantize, "weight_scale")


def create_gptq_format(*, bits, group_size=GROUP_SIZE, desc_act=False, version=1):
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Format(config | settings, partial(quantize_gptq, version=version, **settings), "scales")


BLOCK = (32, 64)
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
FORMATS = {
    "fp8": Format(FP8_CONFIG, partial(quantize_fp8, block=BLOCK), "weight_scale_inv"),
    "fp8-tensor": Format(
        FP8_CONFIG | {"activation_scheme": "static", "weight_block_size": None},
        partial(quantize_fp8, block=None),
        "weight_scale_inv",
    ),
    "fp8-e8m0": Format(
        FP8_CONFIG | {"scale_fmt": "ue8m0"},
        partial(quantize_fp8, block=BLOCK, suffix="scale", exponents=True),
        "scale",
    ),
    "fp4": Format(FP8_CONFIG | {"scale_fmt": "ue8m0"}, quantize_deepseek_v4_expert, "scale"),
    "ct-fp8-tensor": create_compressed_tensors_format(
        "float-quantized", type="float", strategy="tensor"
    ),
    "ct-fp8-block": create_compressed_tensors_format(
        "float-quantized", type="float", strategy="block", block_structure=[16, 32]
    ),
    "ct-w8a8": create_compressed_tensors_format("int-quantized", strategy="channel"),
    "ct-w8a8-asymmetric": create_compressed_tensors_format(
        "int-quantized", strategy="channel", symmetric=False
    ),
    "ct-w8a16": create_compressed_tensors_format("pack-quantized", strategy="channel"),
    "ct-w4a16": create_compressed_tensors_format(
        "pack-quantized", num_bits=4, group_size=GROUP_SIZE
    ),
    "ct-w4a16-asymmetric": create_compressed_tensors_format(
        "pack-quantized", num_bits=4, group_size=GROUP_SIZE, symmetric=False
    ),
    "ct-nvfp4": create_compressed_tensors_format(
        "nvfp4-pack-quantized",
        type="float",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype=torch.float8_e4m3fn,
    ),
    "gptq": create_gptq_format(bits=4),
    "gptq-desc-act": create_gptq_format(bits=4, desc_act=True),
    "gptq-v2-8-bits": create_gptq_format(bits=8, version=2, desc_act=True),
    "gptq-channel": create_gptq_format(bits=8, group_size=-1),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "GEMM"},
        quantize_awq,
        "scales",
    ),
    "mxfp4": Format({"quant_method": "mxfp4"}, quantize_mxfp4, "scales"),
    "bitsandbytes": Format(
        {"quant_method": "bitsandbytes", "load_in_8bit": True}, quantize_bitsandbytes, "SCB"
    ),
}
