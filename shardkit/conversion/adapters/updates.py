"""Turning an adapter's LoRA layers into low-rank updates of the model's tensors."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from shardkit.checkpoint.adapter_config import MERGE_ADVICE, AdapterConfig
from shardkit.checkpoint.tensor_index import TensorMapping
from shardkit.conversion.adapters.weights import create_mismatch_error
from shardkit.errors import ShardkitError, format_names
from shardkit.model.key_mapping import match_keys
from shardkit.model.meta import MetaModel
from shardkit.tensors.constant import create_constant_tensor
from shardkit.tensors.lazy_tensor import LazyTensor, Shape
from shardkit.tensors.low_rank import LowRankUpdate, Magnitude
from shardkit.tensors.placement import Placement
from shardkit.tensors.views import append_axis, select_indices, squeeze_axes, transpose_matrix

_ONE = create_constant_tensor("float32", (1,), struct.pack("<f", 1))
_INPUT_MAJOR_TYPES = ("conv1d", "embedding")  # Their weights have the shape (inputs, outputs).
_LoraTensors = Mapping[str, LazyTensor]


@dataclass
class TensorUpdates:
    """The arguments of one `MergedTensor`."""

    updates: dict[Shape, list[LowRankUpdate]] = field(default_factory=dict)
    magnitude: Magnitude | None = None

    def add_update(self, matrix_index: Shape, update: LowRankUpdate) -> None:
        self.updates.setdefault(matrix_index, []).append(update)


def plan_updates(
    lora_layers: Mapping[str, _LoraTensors],
    config: AdapterConfig,
    model: MetaModel,
    mappings: Iterable[TensorMapping],
) -> dict[str, TensorUpdates]:
    """Return the updates by tensor name. `mappings` are those of the base checkpoint."""
    planner = _UpdatePlanner(config, model)
    shapes = model.spec.shapes
    placements_by_key = defaultdict(list)
    for mapping in mappings:
        for placement in mapping.placements or ():
            placements_by_key[placement.key].append((mapping.name, placement))
    names_by_key = match_keys(model.module, [f"{path}.weight" for path in lora_layers], shapes)
    for path, tensors in lora_layers.items():
        key = f"{path}.weight"
        if name := _find_target_parameter(path, config, model):
            planner.add_parameter(path, tensors, name)
        elif key in shapes:
            planner.add_module(path, tensors, key)
        elif key in placements_by_key:
            planner.add_checkpoint_matrix(path, tensors, placements_by_key[key])
        elif key in names_by_key:
            planner.add_module(path, tensors, names_by_key[key])
        else:
            raise create_mismatch_error(f"{type(model.module).__name__} has no module {path}")
    _check_all_layers_adapted(planner.results, config, model)
    return planner.results


def _find_target_parameter(path: str, config: AdapterConfig, model: MetaModel) -> str | None:
    """Return the parameter that the layer at `path` adapts, if `target_parameters` selects one.

    PEFT wraps a module once for each targeted parameter, so the outermost layer has the last one.
    """
    module_path, *wrappers = path.split(".base_layer")
    for full_path in (module_path, model.spec.prefix + module_path):
        if config.target_parameters and full_path in model.spec.modules:
            parameters = model.module.get_submodule(full_path).named_parameters(recurse=False)
            names = [
                f"{full_path}.{attribute}"
                for attribute, _ in parameters
                if config.is_target_parameter(f"{module_path}.{attribute}")
            ]
            if len(wrappers) < len(names):
                return names[-1 - len(wrappers)]
    return None


class _UpdatePlanner:
    """Collects the updates of each kind of LoRA layer. `path` is the layer's in the adapter."""

    def __init__(self, config: AdapterConfig, model: MetaModel) -> None:
        self.results: dict[str, TensorUpdates] = defaultdict(TensorUpdates)
        self._config = config
        self._spec = model.spec

    def add_module(self, path: str, tensors: _LoraTensors, name: str) -> None:
        """Add the layer of a linear, embedding or convolution module whose weight is `name`."""
        module_path = name.removesuffix(".weight")
        module = self._spec.modules.get(module_path)
        is_input_major = module is not None and module.module_type in _INPUT_MAJOR_TYPES
        shape = self._spec.shapes[name]
        output_major_shape = shape[::-1] if is_input_major else shape
        _check_shapes(path, tensors, output_major_shape, self._config.get_rank(path))
        scale = self._config.get_scale(path)
        factors = _orient_factors(squeeze_axes(tensors["B"], (0, 1)), tensors["A"], is_input_major)
        self.results[name].add_update((), LowRankUpdate(*factors, scale, (0,) * len(shape)))
        if magnitude := tensors.get("magnitude"):
            values = squeeze_axes(magnitude, (0 if len(shape) == 2 else 1,))
            self.results[name].magnitude = Magnitude(values, 1 if is_input_major else 0)
        if bias := tensors.get("bias"):
            if (bias_name := f"{module_path}.bias") not in self._spec.shapes:
                raise ShardkitError(
                    f"The adapter has lora_bias=True, but {module_path} has no bias into which "
                    "to merge it. Train the adapter without lora_bias."
                )
            update = LowRankUpdate(append_axis(bias), _ONE, scale, (0,))
            self.results[bias_name].add_update((), update)

    def add_parameter(self, path: str, tensors: _LoraTensors, name: str) -> None:
        """Add a layer of `target_parameters`, whose factors are those of all experts together."""
        self._check_plain_lora(path, tensors)
        module_path, _, attribute = name.rpartition(".")
        parameter_path = f"{path.split('.base_layer')[0]}.{attribute}"
        rank = self._config.get_rank(parameter_path)
        scale = self._config.get_scale(parameter_path)
        shape = self._spec.shapes[name]
        is_stacked = len(shape) == 3
        expert_count = shape[0] if is_stacked else 1
        attributes = self._spec.modules[module_path].attributes
        is_input_major = is_stacked and bool(attributes.get("is_transposed"))
        matrix_shape = shape[-2:][::-1] if is_input_major else shape[-2:]
        _check_shapes(path, tensors, matrix_shape, rank * expert_count)
        for expert in range(expert_count):
            # A has each expert's rows consecutively, and B interleaves the experts' columns.
            right = select_indices(tensors["A"], 0, range(expert * rank, (expert + 1) * rank))
            left = select_indices(tensors["B"], 1, range(expert, rank * expert_count, expert_count))
            update = LowRankUpdate(*_orient_factors(left, right, is_input_major), scale, (0, 0))
            self.results[name].add_update((expert,) if is_stacked else (), update)

    def add_checkpoint_matrix(
        self, path: str, tensors: _LoraTensors, placements: list[tuple[str, Placement]]
    ) -> None:
        """Add the layer of a linear module that transformers now stacks, fuses or splits."""
        self._check_plain_lora(path, tensors)
        if any(each.axes[-2:] not in ((0, 1), (1, 0)) for _, each in placements):
            raise create_mismatch_error(f"{path}.weight is not a matrix")
        ranges = [
            (_get_source_range(each, 0), _get_source_range(each, 1)) for _, each in placements
        ]
        shape = tuple(max(each.stop for each in axis) for axis in zip(*ranges, strict=True))
        _check_shapes(path, tensors, shape, self._config.get_rank(path))
        for (name, placement), (rows, columns) in zip(placements, ranges, strict=True):
            left = select_indices(tensors["B"], 0, rows)
            right = select_indices(tensors["A"], 1, columns)
            factors = _orient_factors(left, right, placement.axes[-1] == 0)
            update = LowRankUpdate(*factors, self._config.get_scale(path), placement.origin[-2:])
            self.results[name].add_update(placement.origin[:-2], update)

    def _check_plain_lora(self, path: str, tensors: _LoraTensors) -> None:
        if tensors.keys() != {"A", "B"}:
            raise ShardkitError(
                f"The adapter applies use_dora or lora_bias to {path}, which transformers stores "
                f"as part of another tensor. With the versions that trained it: {MERGE_ADVICE}"
            )


def _get_source_range(placement: Placement, axis: int) -> range:
    start = placement.corner[axis]
    return range(start, start + placement.shape[placement.axes.index(axis)])


def _orient_factors(
    left: LazyTensor, right: LazyTensor, is_transposed: bool
) -> tuple[LazyTensor, LazyTensor]:
    """Return the factors of `left @ right`, or of its transpose."""
    return (transpose_matrix(right), transpose_matrix(left)) if is_transposed else (left, right)


def _check_shapes(path: str, tensors: _LoraTensors, weight_shape: Shape, rank: int) -> None:
    """`weight_shape` is `(outputs, inputs, *kernel)`."""
    output_count, *input_shape = weight_shape
    kernel_ones = (1,) * (len(weight_shape) - 2)
    expected_shapes = {
        "A": (rank, *input_shape),
        "B": (output_count, rank, *kernel_ones),
        "bias": (output_count,),
        "magnitude": (1, output_count, *kernel_ones) if kernel_ones else (output_count,),
    }
    for role, tensor in tensors.items():
        if tensor.shape != expected_shapes[role]:
            raise create_mismatch_error(
                f"the LoRA tensor {role} of {path} has the shape {list(tensor.shape)}, but the "
                f"model and the rank in adapter_config.json require {list(expected_shapes[role])}"
            )


def _check_all_layers_adapted(
    adapted_names: Iterable[str], config: AdapterConfig, model: MetaModel
) -> None:
    """Raise if the adapter skips a targeted layer, as one for a model with fewer layers does.

    Only counterparts of adapted modules count, because training may have omitted a vision encoder.
    """
    adapted_paths = {name.removesuffix(".weight") for name in adapted_names}
    patterns = set(map(_remove_indices, adapted_paths))
    if missing_paths := [
        path
        for path in model.spec.modules.keys() - adapted_paths
        if _remove_indices(path) in patterns and config.requires_module(path)
    ]:
        raise create_mismatch_error(
            f"its target_modules select {format_names(missing_paths)}, for which it has no weights"
        )


def _remove_indices(path: str) -> str:
    return re.sub(r"\.\d+\.", "..", path)
