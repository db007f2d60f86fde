"""vLLM's `sharded_state` format: each rank's state dict, as vLLM's own modules hold it."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

from shardkit import dtypes
from shardkit.conversion.exporters.vllm.validation import get_padded_vocabulary_size
from shardkit.errors import ShardkitError
from shardkit.plan.partition import partition_range
from shardkit.shards.manifest import Manifest
from shardkit.tensors.constant import create_constant_tensor
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement, assemble_tensor
from shardkit.tensors.safetensors_layout import MAX_FILE_BYTES, SafetensorsLayout, pack_slices
from shardkit.tensors.slice_reader import TensorSlice

_FUSED_MODULES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_VOCABULARY_WEIGHTS = ("model.embed_tokens.weight", "lm_head.weight")
_SCALAR_ONE = create_constant_tensor("float32", (), struct.pack("<f", 1))


def render_serve_options(tp: int) -> bytes:
    """Return a `vllm serve` config file that sets the load format and the TP size.

    With too few ranks vLLM only warns, and nothing in the weight files can make it fail.
    """
    return f"load-format: sharded_state\ntensor-parallel-size: {tp}\n".encode()


def get_config_overrides(manifest: Manifest) -> dict[str, object]:
    """Return the config fields from which vLLM builds the model before it opens the weights."""
    return {
        # Without `architectures` vLLM would build an embedding model.
        "architectures": [manifest.architecture],
        # Without `dtype` vLLM would infer it from the tensors, and the scales are float32.
        "dtype": manifest.dtype,
        "tie_word_embeddings": bool(manifest.ties),
    }


def plan_vllm_files(
    manifest: Manifest, tensors: Mapping[str, LazyTensor]
) -> list[SafetensorsLayout]:
    parts = []
    slices_by_rank = zip(*_iter_rank_slices(manifest, tensors), strict=True)
    for rank, slices in enumerate(slices_by_rank):
        ordered = (replace(tensor_slice, order=index) for index, tensor_slice in enumerate(slices))
        parts += [
            SafetensorsLayout(f"model-rank-{rank}-part-{index}.safetensors", group)
            for index, group in enumerate(pack_slices(ordered, MAX_FILE_BYTES))
        ]
    if manifest.tp == 1:
        # vLLM's default loader would accept unsharded tensors and leave a tied embedding
        # uninitialized. It reads every safetensors file, so an unknown tensor name makes it fail.
        sentinel = TensorSlice("use_load_format_sharded_state", _SCALAR_ONE, _SCALAR_ONE.dtype)
        parts.append(SafetensorsLayout("sharded-state-only.safetensors", [sentinel]))
    return parts


def _iter_rank_slices(
    manifest: Manifest, tensors: Mapping[str, LazyTensor]
) -> Iterator[list[TensorSlice]]:
    """Yield each of vLLM's tensors as a list with one slice per rank."""
    for name, source_names in _map_vllm_names(manifest).items():
        yield _shard_tensor(name, {source: tensors[source] for source in source_names}, manifest)
        if name.endswith("o_proj.weight"):
            for operand in ("q", "k", "v", "prob"):
                scale_name = name.replace("o_proj.weight", f"attn._{operand}_scale")
                yield [TensorSlice(scale_name, _SCALAR_ONE, _SCALAR_ONE.dtype)] * manifest.tp


def _map_vllm_names(manifest: Manifest) -> dict[str, list[str]]:
    """Map each of vLLM's tensor names to the manifest's tensors that it concatenates."""
    source_names = {}
    for name in manifest.tensors:
        *_, module, _ = name.split(".")
        if fused := next(
            (fused for fused in _FUSED_MODULES if module in _FUSED_MODULES[fused]), None
        ):
            source_names[name.replace(module, fused)] = [
                name.replace(module, member) for member in _FUSED_MODULES[fused]
            ]
        else:
            # vLLM looks a tied tensor up by the name that sorts first.
            aliases = [alias for alias, target in manifest.ties.items() if target == name]
            source_names[min([name, *aliases])] = [name]
    return source_names


def _shard_tensor(
    name: str, sources: dict[str, LazyTensor], manifest: Manifest
) -> list[TensorSlice]:
    """Return each rank's slice of the concatenation of `sources`."""
    tp = manifest.tp
    first_name, first_tensor = next(iter(sources.items()))
    record = manifest.tensors[first_name]
    if name in _VOCABULARY_WEIGHTS:
        sources = {first_name: _pad_vocabulary(first_tensor)}
    elif record.split is None:
        return [TensorSlice(name, first_tensor, record.dtype)] * tp
    # Use only the axis of the manifest's split: its ranges can be uneven, and vLLM's cannot.
    axis = record.split.axis if record.split else 0
    kv_head_count = next(iter(manifest.heads.values())).kv
    ranges_by_rank: list[list[tuple[int, int]]] = [[] for _ in range(tp)]
    offset = 0
    for source_name, tensor in sources.items():
        # With fewer KV heads than ranks, adjacent ranks replicate the same head.
        is_kv = source_name.split(".")[-2] in ("k_proj", "v_proj")
        partition_count = min(tp, kv_head_count) if is_kv else tp
        partitions = partition_range(tensor.shape[axis], partition_count)
        for rank in range(tp):
            start, stop = partitions[rank * partition_count // tp]
            ranges_by_rank[rank].append((offset + start, offset + stop))
        offset += tensor.shape[axis]
    concatenated = _concatenate_rows(sources)
    return [
        TensorSlice(name, concatenated, record.dtype, axis, ranges) for ranges in ranges_by_rank
    ]


def _pad_vocabulary(tensor: LazyTensor) -> LazyTensor:
    row_count, width = tensor.shape
    padding_shape = (get_padded_vocabulary_size(row_count) - row_count, width)
    zero = bytes(dtypes.SIZES[tensor.dtype])
    padding = create_constant_tensor(tensor.dtype, padding_shape, zero)
    return _concatenate_rows({"vocabulary": tensor, "padding": padding})


def _concatenate_rows(tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        details = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise ShardkitError(
            f"{details}, but vLLM concatenates them into one tensor. "
            "Cast them with `shardkit convert --dtype`, then export those shards."
        )
    *row_offsets, row_count = accumulate(
        (tensor.shape[0] for tensor in tensors.values()), initial=0
    )
    identities = [Placement.create_identity(name, tensor.shape) for name, tensor in tensors.items()]
    placements = [
        identity._replace(origin=(row_offset, *identity.origin[1:]))
        for identity, row_offset in zip(identities, row_offsets, strict=True)
    ]
    return assemble_tensor(placements, (row_count, *identities[0].shape[1:]), tensors)
