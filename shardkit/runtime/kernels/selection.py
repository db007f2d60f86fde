"""Deciding at load time whether a model uses the fused kernels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.meta import MetaModel
from shardkit.model.patch_detection import find_modified_modules, find_patched_modules
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import HeadAssignment
from shardkit.runtime.kernels.attention import SUPPORTED_ATTENTION_IMPLEMENTATIONS
from shardkit.runtime.kernels.decoder_layer import DTYPE_SUFFIXES
from shardkit.runtime.kernels.injection import KernelInjection, get_contiguous_weight_groups
from shardkit.runtime.kernels.op_builder import KernelUnavailableError, load_op

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_MAX_TOKENS = 4096


def check_eligible(
    model: "PreTrainedModel", family: Family, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise `KernelUnavailableError` if the device, family, dtype or attention is unsupported."""
    if device.type != "cuda":
        raise KernelUnavailableError("they need a CUDA GPU")
    if family.kernels is None:
        raise KernelUnavailableError(f"they do not support the {model.config.model_type} family")
    if dtype not in DTYPE_SUFFIXES:
        raise KernelUnavailableError(
            "they compute in float16 or bfloat16; convert with --dtype to use them"
        )
    if (
        implementation := model.config._attn_implementation
    ) not in SUPPORTED_ATTENTION_IMPLEMENTATIONS:
        raise KernelUnavailableError(f"the model uses {implementation} attention")


def _check_layers(model: MetaModel, family: Family) -> None:
    assert family.kernels is not None
    layer_paths = model.spec.find_modules(family.kernels.layers)
    modified_path = next(find_patched_modules(model.module, layer_paths), None)
    if model.is_user_model and not modified_path:
        modified_path = next(find_modified_modules(model, layer_paths), None)
    if modified_path:
        raise KernelUnavailableError(f"{modified_path} differs from what transformers builds")


class KernelSelector:
    """Selects the execution path. `kernel_inject` is True to require the fused kernels, False to
    disable them, and None to use them where possible."""

    def __init__(self, kernel_inject: bool | None, max_tokens: int | None) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise ShardkitError(f"max_tokens is {max_tokens}. Use 1 or more.")
        self.kernel_inject = kernel_inject
        self.max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self.execution_path = "the TP layers"
        self._op = None

    def prepare(
        self, model: MetaModel, family: Family, device: torch.device, *, is_quantized: bool
    ) -> list[list[str]]:
        """Load the op if the model is eligible, before any weight is read. Return the groups of
        tensors that must be adjacent in memory."""
        if self.kernel_inject is not False:
            with self._fall_back_if_unavailable():
                if is_quantized:
                    raise KernelUnavailableError("they do not read quantized weights")
                check_eligible(model.module, family, device, getattr(torch, model.dtype))
                _check_layers(model, family)
                self._op = load_op()
                return get_contiguous_weight_groups(model.spec, family)
        return []

    def inject(
        self,
        model: "PreTrainedModel",
        model_spec: ModelSpec,
        family: Family,
        head_assignments: Mapping[str, HeadAssignment],
        communicator: Communicator,
    ) -> KernelInjection | None:
        """Install and return the fused layers, or return None if the TP layers run the model."""
        if self._op is not None:
            with self._fall_back_if_unavailable():
                injection = KernelInjection(
                    self._op,
                    model,
                    model_spec,
                    family,
                    head_assignments=head_assignments,
                    communicator=communicator,
                    max_tokens=self.max_tokens,
                )
                injection.install(require_kernels=self.kernel_inject is True)
                self.execution_path = "the fused kernels"
                return injection
        return None

    @contextmanager
    def _fall_back_if_unavailable(self) -> Iterator[None]:
        try:
            yield
        except KernelUnavailableError as reason:
            if self.kernel_inject:
                raise ShardkitError(
                    f"Cannot use the fused kernels: {reason}. Load with kernel_inject=None "
                    "(without --kernel-inject) to fall back to the TP layers."
                ) from reason
            self.execution_path = f"the TP layers (no fused kernels: {reason})"
