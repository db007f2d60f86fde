"""What a load binds to a model, as frozen data that is checked before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from shardkit import dtypes
from shardkit.model.binding import map_parameter_names
from shardkit.model.meta import MetaModel
from shardkit.plan.quantization import QuantizedWeight, get_buffer_name, get_tensor_splits
from shardkit.plan.sharding_spec import HeadAssignment, ShardingPlan, Split, get_local_shape
from shardkit.shards.manifest import Manifest


@dataclass(frozen=True)
class TensorSpec:
    """One rank's slice of a tensor, as it will be in memory."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]


@dataclass(frozen=True)
class LoadPlan:
    manifest: Manifest
    dtype: str
    """The dtype that the model runs in."""
    parameter_names: Mapping[str, str]
    """The manifest's name for each of the meta model's tensors. Tied tensors have the same one."""
    stored_names: Mapping[str, str]
    """The same for the loaded model, which has buffers in place of each quantized parameter."""
    tensor_dtypes: Mapping[str, str]
    """The dtype in memory of each of the loaded model's tensors."""

    @property
    def splits(self) -> dict[str, Split]:
        """The split of each of the meta model's sharded tensors."""
        records = self._select_by_model_name(self.manifest.get_parameter_records())
        return {name: record.split for name, record in records.items() if record.split}

    @property
    def head_assignments(self) -> dict[str, HeadAssignment]:
        """Each attention module's head assignment, by the model's name for its output weight."""
        return self._select_by_model_name(self.manifest.heads)

    @property
    def quantized(self) -> dict[str, QuantizedWeight]:
        return self._select_by_model_name(self.manifest.quantized)

    def _select_by_model_name[Value](self, table: Mapping[str, Value]) -> dict[str, Value]:
        return {
            name: table[stored_name]
            for name, stored_name in self.parameter_names.items()
            if stored_name in table
        }

    def get_tensor_specs(self, rank: int) -> dict[str, TensorSpec]:
        """Return the tensors that `rank` holds, by the manifest's names."""
        return {
            stored_name: TensorSpec(
                self.tensor_dtypes[name], self.manifest.tensors[stored_name].get_local_shape(rank)
            )
            for name, stored_name in self.stored_names.items()
        }

    def count_bytes(self, rank: int) -> int:
        return sum(spec.byte_count for spec in self.get_tensor_specs(rank).values())

    def count_resharded_bytes(self, plan: ShardingPlan) -> list[int]:
        """Return each rank's bytes if the tensors were sharded by `plan`."""
        splits = get_tensor_splits(
            {self.parameter_names[name]: split for name, split in plan.splits.items()},
            self.manifest.quantized,
        )
        byte_counts = [0] * plan.tp
        for stored_name, spec in self.get_tensor_specs(0).items():
            shape = self.manifest.tensors[stored_name].shape
            for rank in range(plan.tp):
                local_shape = get_local_shape(shape, splits.get(stored_name), rank)
                byte_counts[rank] += TensorSpec(spec.dtype, local_shape).byte_count
        return byte_counts

    @property
    def needs_cast(self) -> bool:
        records = self.manifest.tensors
        return any(
            self.tensor_dtypes[name] != records[stored_name].dtype
            for name, stored_name in self.stored_names.items()
        )


def create_load_plan(model: MetaModel, manifest: Manifest) -> LoadPlan:
    """Match the manifest's tensors to the model's, and raise if either side has one left over."""
    parameter_names = map_parameter_names(model.module, model.spec, manifest)
    stored_names = {}
    tensor_dtypes = {}
    for name, stored_name in parameter_names.items():
        if weight := manifest.quantized.get(stored_name):
            for tensor, stored in weight.pair_tensors(name, stored_name):
                buffer_name = get_buffer_name(name, tensor)
                stored_names[buffer_name] = stored.name
                tensor_dtypes[buffer_name] = manifest.tensors[stored.name].dtype
        else:
            stored_names[name] = stored_name
            tensor_dtypes[name] = model.tensor_dtypes[name]
    return LoadPlan(manifest, model.dtype, parameter_names, stored_names, tensor_dtypes)
