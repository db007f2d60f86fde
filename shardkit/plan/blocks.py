"""The MLP, expert and embedding blocks of a family, and the splits that all blocks are made of.

A *column* projection is split along its outputs and needs no communication. A *row* projection is
split along its inputs: each rank computes a partial sum, and one all-reduce completes it. A block
consists of column projections followed by a row projection, so it costs one all-reduce.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from shardkit.errors import ShardkitError
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.partition import partition_aligned
from shardkit.plan.sharding_spec import Range, Ranges, Role, Split

Splits = dict[str, Split]


def shard_columnwise(
    model_spec: ModelSpec, path: str, ranges: Iterable[Ranges], role: Role = "column"
) -> Splits:
    """Return the splits of the projection at `path` along its outputs, including its bias."""
    ranges = tuple(ranges)
    splits = {
        f"{path}.weight": Split(role=role, axis=model_spec.get_weight_axes(path)[0], ranges=ranges)
    }
    if f"{path}.bias" in model_spec.shapes:
        splits[f"{path}.bias"] = Split(role=role, axis=0, ranges=ranges)
    return splits


def shard_rowwise(model_spec: ModelSpec, path: str, ranges: Iterable[Ranges]) -> Splits:
    """Return the split of the projection at `path` along its inputs.

    The bias is replicated, because it is added once, after the all-reduce.
    """
    return {
        f"{path}.weight": Split(
            role="row", axis=model_spec.get_weight_axes(path)[1], ranges=tuple(ranges)
        )
    }


def _partition_intermediate(
    model_spec: ModelSpec, path: str, weight_name: str, axis: int, tp: int
) -> list[Range]:
    """Partition the input `axis` of the output projection `weight_name`, relative to `path`."""
    width = model_spec.shapes[f"{path}.{weight_name}"][axis]
    if width < tp:
        raise ShardkitError(
            f"tp={tp} exceeds the intermediate size {width} of {path}. Use --tp {width} or lower."
        )
    return partition_aligned(width, tp, model_spec.get_alignment(f"{path}.{weight_name}", axis))


def _repeat_ranges(partitions: list[Range], width: int, count: int) -> tuple[Ranges, ...]:
    """Return each rank's range in each of `count` packed projections of `width` outputs."""
    return tuple(
        tuple((start + index * width, stop + index * width) for index in range(count))
        for start, stop in partitions
    )


@dataclass(frozen=True)
class MLP:
    """An MLP, gated or not, sharded along its intermediate size. Names are relative to `path`."""

    path: str
    inputs: tuple[str, ...]
    """The input projections; for a gated MLP, up and then gate."""
    output: str
    packed: bool = False
    """Whether one input projection holds the gate and up projections, concatenated."""
    optional: bool = False

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return f"{path}.{self.output}" in model_spec.modules

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        width = model_spec.get_feature_counts(f"{path}.{self.output}")[1]
        packed_count = 2 if self.packed else 1
        if width == 0:  # Configs use a size of 0 to disable the shared expert.
            return {}
        for child in model_spec.modules[path].children:
            is_undeclared = child not in (*self.inputs, self.output)
            if (
                is_undeclared
                and model_spec.modules[f"{path}.{child}"].module_type == "linear"
                and model_spec.shapes.get(f"{path}.{child}.weight", ())[:1] == (width,)
            ):
                raise model_spec.create_mismatch_error(
                    f"{path}.{child} has the MLP's intermediate size {width} but is not in `inputs`"
                )
        input_axis = model_spec.get_weight_axes(f"{path}.{self.output}")[1]
        partitions = _partition_intermediate(
            model_spec, path, f"{self.output}.weight", input_axis, tp
        )
        splits = shard_rowwise(
            model_spec, f"{path}.{self.output}", _repeat_ranges(partitions, width, 1)
        )
        for name in self.inputs:
            if (
                actual_width := model_spec.get_feature_counts(f"{path}.{name}")[0]
            ) != packed_count * width:
                raise model_spec.create_mismatch_error(
                    f"{path}.{name} has {actual_width} output features, "
                    f"expected {packed_count * width}"
                )
            splits |= shard_columnwise(
                model_spec, f"{path}.{name}", _repeat_ranges(partitions, width, packed_count)
            )
        return splits


@dataclass(frozen=True)
class Experts:
    """The stacked experts of transformers.

    Each expert is sharded like an MLP, so every rank has a partition of every expert and the load
    is balanced for any routing of tokens.
    """

    path: str
    optional: bool = False

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return "is_concatenated" in model_spec.modules[path].attributes

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        attributes = model_spec.modules[path].attributes
        up_name = "gate_up_proj" if attributes["has_gate"] else "up_proj"
        supported_names = {up_name, "down_proj", f"{up_name}_bias", "down_proj_bias"}
        tensor_names = _list_tensor_names(model_spec, path)
        if (
            attributes.get("has_post_expert_norm")
            or not {up_name, "down_proj"} <= tensor_names <= supported_names
        ):
            raise model_spec.create_mismatch_error(
                f"the experts in {path} have an unsupported norm or set of tensors: "
                f"{', '.join(sorted(tensor_names))}"
            )
        up_axis, down_axis = (2, 1) if attributes["is_transposed"] else (1, 2)
        width = model_spec.shapes[f"{path}.down_proj"][down_axis]
        partitions = _partition_intermediate(model_spec, path, "down_proj", down_axis, tp)
        # Gate and up outputs are interleaved.
        if attributes["has_gate"] and not attributes["is_concatenated"]:
            up_ranges = _repeat_ranges(
                [(2 * start, 2 * stop) for start, stop in partitions], width, 1
            )
        else:
            up_ranges = _repeat_ranges(partitions, width, 2 if attributes["has_gate"] else 1)
        down_ranges = _repeat_ranges(partitions, width, 1)
        splits = {
            up_name: Split(role="column", axis=up_axis, ranges=up_ranges),
            f"{up_name}_bias": Split(role="column", axis=1, ranges=up_ranges),
            "down_proj": Split(role="row", axis=down_axis, ranges=down_ranges),
        }
        return {f"{path}.{name}": split for name, split in splits.items() if name in tensor_names}


@dataclass(frozen=True)
class BatchedExperts:
    """Experts that multiply their own 3-D parameters, without the attributes that `Experts` reads.

    They are sharded like `Experts`. Names are relative to `path`.
    """

    path: str
    inputs: tuple[str, ...]
    output: str
    _: KW_ONLY
    packed: bool = False
    """Whether one input holds the gate and up projections, concatenated."""
    transposed: bool = False
    """Whether the parameters' axes are (expert, input, output), not (expert, output, input)."""
    optional: bool = False

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return f"{path}.{self.output}" in model_spec.shapes

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        tensor_names = _list_tensor_names(model_spec, path)
        if tensor_names != {*self.inputs, self.output}:
            raise model_spec.create_mismatch_error(
                f"{path} has the tensors {', '.join(sorted(tensor_names))}, "
                f"expected {', '.join(sorted({*self.inputs, self.output}))}"
            )
        up_axis, down_axis = (2, 1) if self.transposed else (1, 2)
        width = model_spec.shapes[f"{path}.{self.output}"][down_axis]
        partitions = _partition_intermediate(model_spec, path, self.output, down_axis, tp)
        up_ranges = _repeat_ranges(partitions, width, 2 if self.packed else 1)
        up_split = Split(role="column", axis=up_axis, ranges=up_ranges)
        down_split = Split(role="row", axis=down_axis, ranges=_repeat_ranges(partitions, width, 1))
        return {f"{path}.{name}": up_split for name in self.inputs} | {
            f"{path}.{self.output}": down_split
        }


def _list_tensor_names(model_spec: ModelSpec, path: str) -> set[str]:
    """Return the names, relative to `path`, of the tensors in that module and its descendants."""
    return {name[len(path) + 1 :] for name in model_spec.shapes if name.startswith(f"{path}.")}


@dataclass(frozen=True)
class Embedding:
    """An embedding other than the token embedding, which is sharded by token id in the same way."""

    path: str
    _: KW_ONLY
    optional: bool = False

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return model_spec.modules[path].module_type == "embedding"

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        return _shard_by_token(model_spec, path, tp)


def _shard_by_token(model_spec: ModelSpec, path: str, tp: int) -> Splits:
    """Return the splits of the embedding or output head at `path`."""
    module = model_spec.modules[path]
    if module.module_type not in ("embedding", "linear"):
        raise model_spec.create_mismatch_error(
            f"{path} is a {module.class_name}, expected an Embedding or Linear"
        )
    vocab_size = model_spec.shapes[f"{path}.weight"][0]
    if vocab_size < tp:
        return {}
    ranges = tuple((token_range,) for token_range in partition_aligned(vocab_size, tp))
    if module.module_type == "embedding":
        return {f"{path}.weight": Split(role="vocabulary", axis=0, ranges=ranges)}
    return shard_columnwise(model_spec, path, ranges, "vocabulary")


def shard_vocabulary(model_spec: ModelSpec, tp: int) -> Splits:
    """Return the splits of the token embedding, the output head and the tensors tied to them."""
    splits: Splits = {}
    for path in model_spec.vocabulary:
        splits |= _shard_by_token(model_spec, path, tp)
    # Tied tensors, such as a decoder's own embedding, get the same split. The second pass reaches
    # the aliases that precede the first split one.
    for alias, name in [*model_spec.ties.items()] * 2:
        if split := splits.get(alias, splits.get(name)):
            splits.setdefault(alias, split)
            splits.setdefault(name, split)
    return splits
