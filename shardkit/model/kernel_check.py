"""Choosing between a Triton kernel and the torch code that defines its result.

Triton compiles a variant of a kernel for each set of constants and each GPU. The first result of a
variant is compared with the reference's, and a variant that fails is not used again.
"""

from collections.abc import Callable, Hashable

import torch

from shardkit.errors import format_error
from shardkit.model.logit_comparison import are_logits_close
from shardkit.utils.logger import logger

KERNEL_DEVICE_TYPES = ("cuda",)
KERNEL_DTYPES = (torch.float16, torch.bfloat16)
# The kernels gain nothing from fused multiply-adds, and Triton warns unless the option is given.
COMPILER_OPTIONS = {"enable_fp_fusion": False}
MIN_BLOCK_COUNT = 256  # About two for each multiprocessor of an H100.

_is_variant_correct: dict[Hashable, bool] = {}


def is_kernel_dtype(dtype: torch.dtype) -> bool:
    return dtype in KERNEL_DTYPES


def can_use_kernel(inputs: torch.Tensor, *other_operands: torch.Tensor | None) -> bool:
    """Return False for a call that torch must see, to trace, cast or differentiate it."""
    if torch.compiler.is_compiling() or inputs.device.type not in KERNEL_DEVICE_TYPES:
        return False
    needs_gradients = torch.is_grad_enabled() and any(
        operand is not None and operand.requires_grad for operand in (inputs, *other_operands)
    )
    return (
        is_kernel_dtype(inputs.dtype)
        and inputs.numel() > 0
        and not (needs_gradients or torch.is_autocast_enabled(inputs.device.type))
    )


def run_checked_kernel(
    run_kernel: Callable[[], torch.Tensor],
    run_reference: Callable[[], torch.Tensor],
    *,
    name: str,
    constants: Hashable,
    inputs: torch.Tensor,
) -> torch.Tensor:
    """`constants` and the dtype and device of `inputs` identify the variant."""
    variant = name, constants, inputs.dtype, inputs.device
    is_correct = _is_variant_correct.get(variant)
    with torch.cuda.device_of(inputs):
        if is_correct:
            return run_kernel()
        expected = run_reference()
        if is_correct is False or not _can_compare_with(expected):
            return expected
        try:
            output = run_kernel()
            is_close = are_logits_close(output, expected, inputs.dtype)
            failure = None if is_close else "its result differs from torch's"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # For example, there is no C compiler.
            failure = format_error(error)
    if failure and all(_is_variant_correct.values()):
        logger.warning(f"Using slower code instead of the Triton kernel for {name}: {failure}")
    _is_variant_correct[variant] = not failure
    return expected if failure else output


def _can_compare_with(expected: torch.Tensor) -> bool:
    if expected.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return 0 < float(expected.float().norm()) < torch.inf
