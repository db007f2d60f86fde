"""A model as plain data, which is all that the planner knows about it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from shardkit.errors import ShardkitError
from shardkit.plan.quantization import QuantizedWeight

ModuleType = Literal["linear", "conv1d", "embedding", "other"]


@dataclass(frozen=True)
class ModuleSpec:
    module_type: ModuleType
    class_name: str
    attributes: Mapping[str, Any]
    children: tuple[str, ...]


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    remote_code: bool
    config: Mapping[str, Any]
    tp_plan: Mapping[str, str]
    """The config's `base_model_tp_plan`."""
    prefix: str
    """The path of the base model under the task head, such as "model.", or "" for a base model."""
    modules: Mapping[str, ModuleSpec]
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of every stored tensor, including both names of a tied pair."""
    ties: Mapping[str, str]
    vocabulary: tuple[str, ...]
    """The paths of the token embedding and the output head."""
    text_model_type: str | None = None
    """Set if the spec is rooted at the language model of a multimodal model. `config`, `tp_plan`
    and `prefix` then describe that language model."""
    alignments: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each axis of each quantized weight, the number of features that share a scale or word."""

    def align_to(self, weights: Mapping[str, QuantizedWeight]) -> Self:
        return replace(self, alignments={name: each.alignments for name, each in weights.items()})

    def get_alignment(self, name: str, axis: int) -> int:
        return self.alignments[name][axis] if name in self.alignments else 1

    def find_modules(self, pattern: str) -> list[str]:
        """Return the paths of the base model's modules that match. `*` matches one component."""
        if "*" not in pattern:
            return [self.prefix + pattern] if self.prefix + pattern in self.modules else []
        regex = re.compile(re.escape(self.prefix + pattern).replace(r"\*", r"[^.]+"))
        return [path for path in self.modules if regex.fullmatch(path)]

    def get_attribute(self, path: str, name: str) -> Any:
        """Return the attribute `name` of the module at `path`, and raise if it is missing.

        `name` may refer to a child module's attribute, or to a config field as "config.name".
        """
        owner_path, _, attribute_name = f"{path}.{name}".rpartition(".")
        if owner_path == f"{path}.config":
            attributes = self.config
        else:
            attributes = self.modules[owner_path].attributes if owner_path in self.modules else {}
        if attribute_name not in attributes:
            raise self.create_mismatch_error(f"{path} has no attribute {name}")
        return attributes[attribute_name]

    def get_weight_axes(self, path: str) -> tuple[int, int]:
        """Return the (output, input) axes of a projection's weight."""
        module_type = self.modules[path].module_type if path in self.modules else None
        if module_type not in ("linear", "conv1d"):
            raise self.create_mismatch_error(f"{path} is not a linear layer")
        return (0, 1) if module_type == "linear" else (1, 0)

    def get_feature_counts(self, path: str) -> tuple[int, int]:
        """Return the (output, input) feature counts of a projection."""
        output_axis, input_axis = self.get_weight_axes(path)
        shape = self.shapes[f"{path}.weight"]
        return shape[output_axis], shape[input_axis]

    def create_mismatch_error(self, detail: str) -> ShardkitError:
        return ShardkitError(f"Cannot split this {self.model_type} model: {detail}.")
