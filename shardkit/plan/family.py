"""Family declarations, which the planner and the loader both read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from shardkit.errors import ShardkitError
from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import Splits
from shardkit.plan.model_spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig


@runtime_checkable
class Block(Protocol):
    """A module whose tensors are either all sharded together or all replicated."""

    @property
    def path(self) -> str:
        """The pattern of the module's path in the base model. `*` matches one component."""

    @property
    def optional(self) -> bool:
        """Whether a model may have no module that matches."""

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        """Return whether the module at `path`, which matches the pattern, is such a block."""

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        """Return the splits of the module at `path`, keyed by full tensor name."""


@dataclass(frozen=True)
class DecoderLayerSpec:
    """The parts of a decoder layer's computation that its weights do not determine."""

    activation: str
    norm: Literal["layer", "rms"] = "layer"
    scale: float | None = None
    """The scale of attention scores. None means `1 / sqrt(head_size)`."""
    window: int | None = None
    """The size of a sliding window that the layer applies in addition to the attention mask."""
    order: Literal["sequential", "parallel", "post-norm"] = "sequential"
    """In a parallel layer the MLP reads the layer's input, not the result of attention."""
    head_norms: tuple[Any, Any] | None = None
    """The RMS norm modules for query heads and for key heads."""
    paired_rotary: int | None = None
    """The number of dimensions per head that are rotated in adjacent pairs, as in GPT-J."""
    mlp: "Callable[[Tensor], Tensor] | None" = None
    """The unfused MLP computation, for a layer that has no MLP module to call."""
    unsupported_reason: str | None = None
    """The config setting, if any, that the fused kernels do not support."""


@dataclass(frozen=True)
class KernelSpec:
    """How a family's decoder layers map onto the fused kernels."""

    layers: str
    attention_norm: str
    mlp_norm: str
    create_layer_spec: Callable[["PreTrainedConfig", Any], DecoderLayerSpec]
    """Returns the spec of one layer, given the model's config and that layer."""


@dataclass(frozen=True)
class Family:
    """The declaration of how a model type is sharded and, optionally, run on fused kernels."""

    blocks: tuple[Block, ...]
    kernels: KernelSpec | None = None
    split_vocabulary: bool = True
    """False for a model that reads its embedding's or head's weight without calling the module."""

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, tuple | list) or not all(
            isinstance(block, Block) for block in self.blocks
        ):
            raise ShardkitError("A Family takes a tuple of blocks, such as Attention and MLP.")

    def iter_blocks(self, model_spec: ModelSpec) -> Iterator[tuple[Block, str]]:
        """Yield `(block, path)` for each module that a block matches."""
        for block in self.blocks:
            paths = [
                path
                for path in model_spec.find_modules(block.path)
                if block.matches_module(model_spec, path)
            ]
            if not paths and not block.optional:
                required_child = getattr(block, "output", f"the weights of {type(block).__name__}")
                raise model_spec.create_mismatch_error(
                    f"it has no {model_spec.prefix}{block.path} that contains {required_child}"
                )
            for name in block.per_head if isinstance(block, Attention) else ():
                if paths and not any(f"{path}.{name}" in model_spec.shapes for path in paths):
                    raise model_spec.create_mismatch_error(f"{paths[0]} has no tensor {name}")
            for path in paths:
                yield block, path


Declaration = Family | Callable[[ModelSpec], Family]
