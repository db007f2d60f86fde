"""The schema of `shardkit.json`. It is written last, so it marks the shards as complete."""

import json
import re
from collections.abc import Collection
from math import prod
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from shardkit import dtypes, limits
from shardkit.errors import ShardkitError
from shardkit.plan.quantization import QuantizedWeight, find_weight_key, list_tensor_names
from shardkit.plan.sharding_spec import FrozenModel, HeadAssignment, Split, get_local_shape
from shardkit.shards.checksums import compute_checksum, count_blocks
from shardkit.tensors.placement import Placement
from shardkit.utils.garbage_collection import disable_gc

MANIFEST_FILE = "shardkit.json"
FORMAT_VERSION = 2
"""The highest version that this release reads."""
_FORMAT_1_ROLES = ("column", "row", "vocabulary")
_FORMAT_2_FIELDS = ("adapter", "quantized", "quantized_with")
SHARED_DIRECTORY = "shared"
UNUSED_DIRECTORY = "unused"
_PART_DIRECTORY = r"(rank-\d{5}|shared|unused)"
_PART_PATTERN = re.compile(rf"{_PART_DIRECTORY}/\d{{5}}-[0-9a-f]{{16}}\.safetensors")
# An auxiliary file with such a name would be mistaken for a part or for the output of `merge`.
_RESERVED_NAME_PATTERN = re.compile(rf"({_PART_DIRECTORY}/.*|model[^/]*)\.safetensors")


def is_part(name: str) -> bool:
    """Return whether `name` is a part, which is a safetensors file of sharded weights.

    Every other file that a manifest lists is an auxiliary file.
    """
    return bool(_PART_PATTERN.fullmatch(name))


def _validate_file_name(name: str) -> str:
    path = PurePosixPath(name)
    is_reserved = name == MANIFEST_FILE or any(
        component.startswith(".") for component in name.split("/")
    )
    if path.is_absolute() or is_reserved or str(path) != name or not name.isprintable():
        raise ValueError(f"{name!r} is not a plain relative path")
    return name


def _validate_dtype(name: str) -> str:
    if name not in dtypes.SIZES:
        raise ValueError(f"{name!r} is not a dtype")
    return name


FileName = Annotated[str, AfterValidator(_validate_file_name)]
Dtype = Annotated[str, AfterValidator(_validate_dtype)]


def get_rank_directory(rank: int) -> str:
    return f"rank-{rank:05}"


class SourceRecord(FrozenModel):
    id: str
    commit: str | None
    licence: dict[str, str] = Field(default_factory=dict)
    """The license fields of the source's model card."""


class TensorRecord(FrozenModel):
    source_keys: Annotated[tuple[str, ...], Field(min_length=1)]
    placements: tuple[Placement, ...] | None = None
    """How the tensor is assembled from `source_keys`, or None if each key stores it unchanged."""
    shape: Annotated[
        tuple[Annotated[int, Field(ge=0, le=limits.MAX_AXIS_LENGTH)], ...],
        Field(max_length=limits.MAX_AXES),
    ]
    dtype: Dtype
    split: Split | None = None
    """None if the tensor is replicated on every rank, and stored once in `shared/`."""

    def get_local_shape(self, rank: int) -> tuple[int, ...]:
        return get_local_shape(self.shape, self.split, rank)

    def get_local_byte_count(self, rank: int) -> int:
        return prod(self.get_local_shape(rank)) * dtypes.SIZES[self.dtype]


class FileRecord(FrozenModel):
    size: NonNegativeInt
    checksums: tuple[str, ...]


class Manifest(FrozenModel):
    layout: Literal["tp"] = "tp"
    tp: Annotated[int, Field(ge=1, le=limits.MAX_RANKS)]
    source: SourceRecord
    adapter: SourceRecord | None = None
    """The PEFT adapter that is merged into the weights of `source`."""
    model_type: str
    architecture: str
    remote_code: bool
    transformers_version: str
    dtype: Dtype
    heads: dict[str, HeadAssignment]
    tensors: dict[str, TensorRecord]
    quantized: dict[str, QuantizedWeight] = Field(default_factory=dict)
    """The quantized parameters. `tensors` has the tensors that store them."""
    quantized_with: Literal["int8", "fp8", "int4"] | None = None
    """The `quantize` option of `convert`, if the source was not quantized."""
    ties: dict[str, str]
    unused: dict[str, TensorRecord]
    files: dict[FileName, FileRecord]

    @property
    def format_version(self) -> int:
        """The lowest version that describes these shards, so that most readers accept them."""
        format_2_features = (
            self.adapter is not None,
            self.quantized,
            any(tensor.dtype in dtypes.FLOAT8S for tensor in self.unused.values()),
            any(name.endswith(".safetensors") for name in self.auxiliary_files),
            any(
                tensor.split and tensor.split.role not in _FORMAT_1_ROLES
                for tensor in self.tensors.values()
            ),
        )
        return 2 if any(format_2_features) else 1

    def get_parameter_records(self) -> dict[str, TensorRecord]:
        """Return a record for each of the model's stored parameters and buffers.

        That of a quantized one has its dequantized shape, and one key that it would have then.
        """
        excluded_names = list_tensor_names(self.quantized)
        records = {name: each for name, each in self.tensors.items() if name not in excluded_names}
        for name, weight in self.quantized.items():
            tensor = next(weight.iter_tensors(name))
            key = find_weight_key(self.tensors[tensor.name].source_keys[0], tensor.suffix)
            records[name] = TensorRecord(
                source_keys=(key or name,), shape=weight.shape, dtype=self.dtype, split=weight.split
            )
        return records

    def list_parts(self, directory: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{directory}/") and is_part(name)]

    def get_directory_tensors(self, directory: str) -> dict[str, TensorRecord]:
        if directory == UNUSED_DIRECTORY:
            return self.unused
        return {
            name: record
            for name, record in self.tensors.items()
            if (record.split is None) == (directory == SHARED_DIRECTORY)
        }

    def list_rank_files(self, ranks: Collection[int] | None) -> list[str]:
        """Return the files that `ranks` need in order to run, or every file if `ranks` is None."""
        if ranks is None:
            return list(self.files)
        directories = [*map(get_rank_directory, sorted(ranks)), SHARED_DIRECTORY] if ranks else []
        return [
            *self.auxiliary_files,
            *(name for directory in directories for name in self.list_parts(directory)),
        ]

    @property
    def auxiliary_files(self) -> list[str]:
        return [name for name in self.files if not is_part(name)]

    @disable_gc()
    def to_bytes(self) -> bytes:
        # A format 1 reader rejects unknown fields, even if they are null.
        omitted = {name for name in _FORMAT_2_FIELDS if not getattr(self, name)}
        fields = {"format_version": self.format_version}
        fields |= self.model_dump(mode="json", exclude=omitted)
        return _encode_compact_json(fields | {"digest": _compute_digest(fields)}) + b"\n"

    def find_error(self) -> str | None:
        for name, tensor in self.tensors.items():
            if tensor.split and (error := tensor.split.find_error(tensor.shape, self.tp)):
                return f"the split of {name} {error}"
            if not all(
                placement.is_valid_for(tensor.shape) for placement in tensor.placements or ()
            ):
                return f"the placements of {name} are invalid for shape {list(tensor.shape)}"
        for name, weight in self.quantized.items():
            if error := weight.find_error(self.tp) or self._find_storage_error(name, weight):
                return f"the quantized weight {name} {error}"
        if any(
            tensor.split or tensor.placements or name in self.tensors
            for name, tensor in self.unused.items()
        ):
            return "an unused tensor has a split, placements or the name of a model tensor"
        for name, file in self.files.items():
            if _RESERVED_NAME_PATTERN.fullmatch(name) and not is_part(name):
                return f"{name} is not the name of a part"
            block_count = count_blocks(file.size)
            if len(file.checksums) != block_count:
                return f"{name} has {len(file.checksums)} checksums, expected {block_count}"
        for name, assignment in self.heads.items():
            if len(assignment.ranks) != self.tp or not all(
                local_heads.kv and local_heads.count > 0 for local_heads in assignment.ranks
            ):
                return f"the heads of {name} are not assigned to each of tp={self.tp} ranks"
        if {*self.ties.values(), *self.heads} - self.tensors.keys() - self.quantized.keys():
            return "it refers to a tensor that it does not list"
        return None if "config.json" in self.files else "it does not list config.json"

    def _find_storage_error(self, name: str, weight: QuantizedWeight) -> str | None:
        for tensor in weight.iter_tensors(name):
            record = self.tensors.get(tensor.name)
            part_shape = weight.get_part_shape(tensor.part_index)
            if (
                record is None
                or record.split != weight.get_tensor_split(tensor)
                or not tensor.layout.is_valid_for(record.dtype, record.shape, part_shape)
            ):
                return f"does not match the tensor {tensor.name}"
        return None


@disable_gc()
def parse_manifest(data: bytes) -> tuple[Manifest, str]:
    """Validate `data`, and return the manifest and its digest."""

    def create_error(reason: str) -> ShardkitError:
        return ShardkitError(f"{MANIFEST_FILE} is corrupt: {reason}. Copy or pull it again.")

    try:
        fields = json.loads(data)
        version = fields["format_version"]
        digest = fields.pop("digest")
        if version > FORMAT_VERSION:
            raise ShardkitError(
                f"These shards are in format {version}; this shardkit reads up to "
                f"{FORMAT_VERSION}. Upgrade shardkit."
            )
        if digest != _compute_digest(fields):
            raise create_error("it does not match its own digest")
        del fields["format_version"]
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise create_error(
            f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise create_error("it is not a valid JSON manifest") from error
    if reason := manifest.find_error():
        raise create_error(reason)
    if version != manifest.format_version:
        raise create_error(
            f"format_version is {version}, but its content is in format {manifest.format_version}"
        )
    return manifest, digest


def _encode_compact_json(fields: dict[str, Any], *, sort_keys: bool = False) -> bytes:
    return json.dumps(fields, separators=(",", ":"), sort_keys=sort_keys).encode()


def _compute_digest(fields: dict[str, Any]) -> str:
    return compute_checksum(_encode_compact_json(fields, sort_keys=True))
