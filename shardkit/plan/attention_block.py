"""The `Attention` block, which is sharded by head."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from shardkit.errors import ShardkitError
from shardkit.plan.blocks import Splits, shard_columnwise, shard_rowwise
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.partition import merge_unit_ranges, partition_heads
from shardkit.plan.sharding_spec import HeadAssignment, Ranges, RankHeads, Role, Split

Layout = Literal["query", "kv", "packed", "grouped"]
Quantity = Literal["heads", "kv_heads", "groups", "width"]

# The attributes under which RMS norm classes store their epsilon.
EPSILON_ATTRIBUTES = ("variance_epsilon", "eps")


@dataclass(frozen=True)
class Attention:
    """An attention module, sharded at head boundaries. Names are relative to `path`."""

    path: str
    inputs: Mapping[str, Layout]
    """Each input projection, in q, k, v order, and how its outputs are laid out:
    - "query": one equal slice per query head (which may hold that head's q, k and v);
    - "kv": one equal slice per KV head;
    - "packed": all of q, then all of k, then all of v;
    - "grouped": for each KV head, its queries, then its k, then its v.
    """
    output: str
    head_size: str = "head_dim"
    """The attribute that holds the size of one head's output."""
    follows: Mapping[str, Quantity] = field(default_factory=dict)
    """The attributes that must be set to the rank's local value."""
    per_head: Mapping[str, int] = field(default_factory=dict)
    """Other tensors that have one entry per query head, if present, and their head axis."""
    per_head_arguments: Mapping[str, int] = field(default_factory=dict)
    """Arguments of `forward` that cover all heads, such as ALiBi, and their head axis."""
    optional: bool = False
    _: KW_ONLY
    per_kv_head: Mapping[str, int] = field(default_factory=dict)
    """Other tensors that have one entry per KV head, and their head axis."""
    norms: Mapping[str, Literal["query", "kv"]] = field(default_factory=dict)
    """The RMS norms across all query heads or all KV heads. Each costs one more all-reduce."""
    optional_names: Collection[str] = ()
    """The keys of `inputs`, `follows`, `per_kv_head` and `norms` that a layer may lack. A layer
    without its "kv" inputs reuses another layer's keys and values."""
    gather_weights: bool = False
    """Whether to all-gather the attention weights, for a model that indexes them by head."""

    def __post_init__(self) -> None:
        for field_name, allowed_values in (
            ("inputs", get_args(Layout)),
            ("norms", ("query", "kv")),
            ("follows", get_args(Quantity)),
        ):
            mapping = getattr(self, field_name)
            if not isinstance(mapping, Mapping) or not set(mapping.values()) <= set(allowed_values):
                raise ShardkitError(
                    f"Attention's {field_name} is {mapping!r}; "
                    f"it must map names to {' or '.join(allowed_values)}."
                )

    def get_output_weight_name(self, path: str) -> str:
        """Return the name of the output projection's weight, which keys `ShardingPlan.heads`."""
        return f"{path}.{self.output}.weight"

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return f"{path}.{self.output}" in model_spec.modules

    def assign_heads(self, model_spec: ModelSpec, path: str, tp: int) -> HeadAssignment:
        """Infer the head counts from the weight shapes and return their assignment to ranks."""
        head_size = model_spec.get_attribute(path, self.head_size)
        query_width = model_spec.get_feature_counts(f"{path}.{self.output}")[1]
        query_count = _divide_exactly(model_spec, path, query_width, head_size)
        kv_count = self._count_kv_heads(model_spec, path, query_count, head_size)
        for attribute in self._select_present(model_spec, path, self.follows):
            model_spec.get_attribute(path, attribute)  # Raises if the attribute is missing.
        return partition_heads(query_count, kv_count, head_size, tp)

    def _count_kv_heads(
        self, model_spec: ModelSpec, path: str, query_count: int, head_size: int
    ) -> int:
        for name, layout in reversed(self._select_present(model_spec, path, self.inputs).items()):
            width = model_spec.get_feature_counts(f"{path}.{name}")[0]
            if layout == "kv":
                return _divide_exactly(model_spec, path, width, head_size)
            if layout != "query":
                kv_width = width - query_count * head_size
                return _divide_exactly(model_spec, path, kv_width, 2 * head_size)
        if "kv" not in self.inputs.values():
            return query_count
        # Equal head counts give equal assignments, so the reused KV heads are on the same rank.
        for attribute, quantity in self.follows.items():
            if quantity == "groups":
                group_size = model_spec.get_attribute(path, attribute)
                return _divide_exactly(model_spec, path, query_count, group_size)
        raise model_spec.create_mismatch_error(
            f'{path} has no "kv" input, so `follows` must name its "groups" attribute'
        )

    def _select_present[Value](
        self, model_spec: ModelSpec, path: str, entries: Mapping[str, Value]
    ) -> dict[str, Value]:
        """Return `entries` without the `optional_names` that the module at `path` lacks."""
        return {
            name: value
            for name, value in entries.items()
            if name not in self.optional_names or _has_member(model_spec, f"{path}.{name}")
        }

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        return self.create_head_splits(model_spec, path, self.assign_heads(model_spec, path, tp))

    def create_head_splits(self, model_spec: ModelSpec, path: str, heads: HeadAssignment) -> Splits:
        def get_ranges(layout: Layout, width: int) -> tuple[Ranges, ...]:
            _divide_exactly(
                model_spec, path, width, {"query": heads.query, "kv": heads.kv}.get(layout, 1)
            )
            return tuple(
                _get_head_ranges(layout, width, heads, rank_heads) for rank_heads in heads.ranks
            )

        def split_tensor(name: str, layout: Layout, axis: int, role: Role = "column") -> Splits:
            if not (shape := model_spec.shapes.get(f"{path}.{name}")):
                raise model_spec.create_mismatch_error(f"{path} has no tensor {name}")
            ranges = get_ranges(layout, shape[axis])
            return {f"{path}.{name}": Split(role=role, axis=axis, ranges=ranges)}

        output_width = model_spec.get_feature_counts(f"{path}.{self.output}")[1]
        splits = shard_rowwise(
            model_spec, f"{path}.{self.output}", get_ranges("query", output_width)
        )
        for name, layout in self._select_present(model_spec, path, self.inputs).items():
            width = model_spec.get_feature_counts(f"{path}.{name}")[0]
            splits |= shard_columnwise(model_spec, f"{path}.{name}", get_ranges(layout, width))
        for name, axis in self.per_head.items():
            if f"{path}.{name}" in model_spec.shapes:
                splits |= split_tensor(name, "query", axis)
        for name, axis in self._select_present(model_spec, path, self.per_kv_head).items():
            splits |= split_tensor(name, "kv", axis)
        for name, layout in self._select_present(model_spec, path, self.norms).items():
            # One rank needs no all-reduce, so its shards stay in format 1.
            role: Role = "norm" if len(heads.ranks) > 1 else "column"
            splits |= split_tensor(f"{name}.weight", layout, 0, role)
            _check_rms_norm(model_spec, f"{path}.{name}")
        return splits

    def get_local_attributes(
        self, model_spec: ModelSpec, path: str, heads: HeadAssignment, rank: int
    ) -> dict[str, int]:
        """Return the value on `rank` of each attribute that depends on the head counts."""
        values = get_head_quantities(heads.ranks[rank], heads.size)
        follows = self._select_present(model_spec, path, self.follows)
        return {attribute: values[quantity] for attribute, quantity in follows.items()}


def _has_member(model_spec: ModelSpec, name: str) -> bool:
    """Return whether `name` is the path of a module, a tensor or a module's attribute."""
    owner_path, _, attribute = name.rpartition(".")
    owner = model_spec.modules.get(owner_path)
    has_attribute = owner is not None and owner.attributes.get(attribute) is not None
    return has_attribute or name in model_spec.modules or name in model_spec.shapes


def _check_rms_norm(model_spec: ModelSpec, path: str) -> None:
    norm = model_spec.modules[path]
    has_epsilon = any(norm.attributes.get(name) for name in EPSILON_ATTRIBUTES)
    is_vector = len(model_spec.shapes[f"{path}.weight"]) == 1
    has_bias = f"{path}.bias" in model_spec.shapes
    if "RMSNorm" not in norm.class_name or not has_epsilon or not is_vector or has_bias:
        raise model_spec.create_mismatch_error(
            f"{path} is a {norm.class_name}, but `norms` takes an RMSNorm with a 1-D weight, "
            f"no bias and a positive {' or '.join(EPSILON_ATTRIBUTES)}"
        )


def get_head_quantities(rank_heads: RankHeads, head_size: int) -> dict[Quantity, int]:
    return {
        "heads": rank_heads.count,
        "kv_heads": len(rank_heads.kv),
        "groups": rank_heads.count // len(rank_heads.kv),
        "width": rank_heads.count * head_size,
    }


def _divide_exactly(model_spec: ModelSpec, path: str, width: int, unit: int) -> int:
    """Return `width // unit`, and raise unless `width` is a positive multiple of `unit`."""
    if min(width, unit) < 1 or width % unit:
        raise model_spec.create_mismatch_error(
            f"{path} has a width of {width}, which is not a multiple of {unit}"
        )
    return width // unit


def _get_head_ranges(
    layout: Layout, width: int, heads: HeadAssignment, rank_heads: RankHeads
) -> Ranges:
    """Return one rank's output ranges in a projection that has `layout` and `width` outputs."""
    queries = range(*rank_heads.query)
    if layout == "query":
        return merge_unit_ranges(queries, width // heads.query)
    if layout == "kv":
        return merge_unit_ranges(rank_heads.kv, width // heads.kv)
    if layout == "packed":
        keys = [heads.query + head for head in rank_heads.kv]
        return merge_unit_ranges([*queries, *keys, *(heads.kv + key for key in keys)], heads.size)
    group_size = heads.query // heads.kv
    local_group_size = rank_heads.count // len(rank_heads.kv)
    units = []
    for index, head in enumerate(rank_heads.kv):
        units += [
            query + 2 * head for query in queries[index * local_group_size :][:local_group_size]
        ]
        units += [(head + 1) * (group_size + 2) - 2, (head + 1) * (group_size + 2) - 1]
    return merge_unit_ranges(units, heads.size)
