"""Matching a source's tensors to a model's, and rejecting missing or misshapen tensors."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from shardkit import dtypes
from shardkit.errors import QuantizedWeightsError, ShardkitError, format_names
from shardkit.plan.quantization import QuantizedWeight, list_tensor_names
from shardkit.tensors.lazy_tensor import LazyTensor, Shape
from shardkit.tensors.placement import Placement, assemble_tensor
from shardkit.tensors.slice_reader import has_equal_values
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.logger import logger


@dataclass(frozen=True)
class TensorMapping:
    """Describes how one of the model's tensors is built from the source's tensors."""

    name: str
    shape: Shape
    keys: tuple[str, ...]
    placements: tuple[Placement, ...] | None = None
    """None if the source stores the tensor unchanged under each of `keys`."""


@dataclass(frozen=True)
class TensorIndex:
    tensors: dict[str, TensorSource]
    """The tensors by parameter name, in the model's order. A tied tensor appears once."""
    mappings: dict[str, TensorMapping]
    ties: dict[str, str]
    """Maps each alias of a tied tensor to the name under which the tensor is stored."""
    unused: Mapping[str, TensorSource]
    """The tensors that the model does not load, by source key."""
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)
    """The quantized parameters, without splits. `tensors` has the tensors that store them."""

    @property
    def dtype(self) -> str:
        """The floating-point dtype of most of the unquantized bytes."""
        excluded_names = list_tensor_names(self.quantized)
        return find_dominant_dtype(
            tensor for name, tensor in self.tensors.items() if name not in excluded_names
        )


def find_dominant_dtype(tensors: Iterable[TensorSource]) -> str:
    """Return the floating-point dtype of most of the bytes, or float32 if there is none."""
    byte_counts: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.dtype in dtypes.FLOATS:
            byte_counts[tensor.dtype] += tensor.nbytes
    return max(byte_counts, key=byte_counts.__getitem__, default="float32")


def build_tensor_index(
    source_tensors: Mapping[str, LazyTensor],
    mappings: Iterable[TensorMapping],
    expected: Mapping[str, tuple[str, Shape]],
    ties: Mapping[str, str],
    *,
    read_weights: bool = True,
) -> TensorIndex:
    """Apply `mappings` to `source_tensors` and check the result against the model.

    `expected` has the dtype and shape of each of the model's tensors. If `read_weights` is false,
    two stored copies of a tied tensor are assumed to be equal.
    """
    mappings_by_name: dict[str, TensorMapping] = {}
    for mapping in mappings:
        if mapping.name in mappings_by_name:
            raise ShardkitError(
                f"The checkpoint contains {mapping.name} twice, as "
                f"{mappings_by_name[mapping.name].keys[0]} and as {mapping.keys[0]}. "
                "Remove the outdated tensor."
            )
        _check_dtype_and_shape(
            mapping, source_tensors[mapping.keys[0]].dtype, *expected[mapping.name]
        )
        mappings_by_name[mapping.name] = mapping
    used_keys = {key for mapping in mappings_by_name.values() for key in mapping.keys}
    unused = {key: source_tensors[key] for key in sorted(source_tensors.keys() - used_keys)}

    kept_ties = {}
    for alias, name in ties.items():
        if alias in mappings_by_name and name in mappings_by_name:
            copies = (
                build_tensor(mappings_by_name[each], source_tensors) for each in (alias, name)
            )
            if read_weights and not has_equal_values(*copies):
                logger.info(
                    f"config.json ties {alias} to {name}, but their values differ. "
                    "Both are kept, as transformers does."
                )
                continue
            mappings_by_name[name] = replace(
                mappings_by_name[name],
                keys=mappings_by_name[name].keys + mappings_by_name.pop(alias).keys,
            )
        elif alias in mappings_by_name:
            mappings_by_name[name] = mappings_by_name.pop(alias)
        kept_ties[alias] = name
    if missing := set(expected) - set(mappings_by_name) - set(kept_ties):
        hint = f"It has unexpected keys: {format_names(unused, 2)}. " if unused else ""
        raise ShardkitError(
            f"The checkpoint lacks {format_names(missing)}. {hint}"
            "Check that it is complete and that config.json belongs to it."
        )
    tensors: dict[str, TensorSource] = {
        name: build_tensor(mappings_by_name[name], source_tensors)
        for name in expected
        if name in mappings_by_name
    }
    return TensorIndex(tensors, mappings_by_name, kept_ties, unused)


def build_tensor(mapping: TensorMapping, source_tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    if mapping.placements is None:
        return source_tensors[mapping.keys[0]]
    return assemble_tensor(mapping.placements, mapping.shape, source_tensors)


def _check_dtype_and_shape(
    mapping: TensorMapping, dtype: str, expected_dtype: str, expected_shape: Shape
) -> None:
    label = mapping.keys[0]
    if mapping.placements is not None:
        label = f"{mapping.name}, made of {len(mapping.keys)} tensors such as {label},"
    if expected_dtype in dtypes.FLOATS and dtype not in dtypes.FLOATS:
        raise QuantizedWeightsError(f"{label} is {dtype}.")
    if mapping.shape != expected_shape:
        raise ShardkitError(
            f"{label} has the shape {list(mapping.shape)}, but config.json expects "
            f"{list(expected_shape)}. Check that config.json belongs to these weights."
        )
