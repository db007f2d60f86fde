"""Matching the tensors of a checkpoint or of shards to a model's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardkit.checkpoint.quantization import wrap_quantization_errors
from shardkit.checkpoint.quantized_matrices import describe_missing_format
from shardkit.checkpoint.tensor_index import TensorIndex, TensorMapping, build_tensor_index
from shardkit.checkpoint.weight_files import NoWeightsError
from shardkit.conversion.adapters.merging import AdapterMerger
from shardkit.conversion.quantized_index import QuantizedCheckpoint
from shardkit.conversion.source import ModelSource
from shardkit.errors import ShardkitError
from shardkit.model.binding import map_parameter_names
from shardkit.model.computed_weights import compute_omitted_weights
from shardkit.model.key_mapping import check_no_zero3_placeholders
from shardkit.model.meta import MetaModel
from shardkit.shards.reader.lazy_tensors import get_lazy_tensors, get_source_tensors
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.tensors.dequantized import DequantizedTensor
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.logger import logger


def index_source(
    source: ModelSource,
    model: MetaModel,
    merger: AdapterMerger | None,
    *,
    dry_run: bool,
    verify: bool,
    keep_unused: bool,
) -> TensorIndex:
    if source.reader is None:
        stored = _list_checkpoint_tensors(source, model, dry_run=dry_run)
    elif source.dequantize and source.reader.manifest.quantized:
        stored = get_source_tensors(source.reader)
    else:
        return _index_shards(source.reader, model, verify=verify, keep_unused=keep_unused)
    return index_stored_tensors(
        stored,
        model,
        source.quantization_config,
        read_weights=not (dry_run and source.storage.is_remote),
        merger=merger,
        dequantize=source.dequantize,
    )


def _list_checkpoint_tensors(
    source: ModelSource, model: MetaModel, *, dry_run: bool
) -> dict[str, LazyTensor]:
    try:
        return source.stored_tensors
    except NoWeightsError as error:
        if not dry_run:
            raise
        if source.quantization_config and not source.dequantize:
            raise ShardkitError(
                f"{error} A quantized checkpoint cannot be planned from its config alone, because "
                "its tensors decide which weights are quantized."
            ) from error
    logger.info(f"{source.storage.id} has no weights; planning from its config alone.")
    return {
        name: LazyTensor(model.tensor_dtypes[name], shape, ())
        for name, shape in model.spec.shapes.items()
        if name not in model.spec.ties
    }


def index_stored_tensors(
    stored: Mapping[str, LazyTensor],
    model: MetaModel,
    quantization_config: Mapping[str, Any],
    *,
    read_weights: bool,
    merger: AdapterMerger | None = None,
    dequantize: bool = False,
) -> TensorIndex:
    """Return the index of a checkpoint's tensors, which `stored` has by key."""
    shapes = model.spec.shapes
    cause = describe_missing_format(quantization_config)
    with wrap_quantization_errors(quantization_config, cause=cause):
        check_no_zero3_placeholders(model.module, stored, shapes)
        checkpoint = QuantizedCheckpoint(
            stored, model, quantization_config, dequantize=dequantize, read_weights=read_weights
        )
        mappings = checkpoint.create_mappings()
        quantized_names = {each.name for each in mappings if checkpoint.is_quantized(each)}
        if merger and quantized_names:
            raise _create_adapter_error(min(quantized_names))
        mapped_names = {mapping.name for mapping in mappings}
        computed = compute_omitted_weights(model.module, mapped_names)
        mappings += [TensorMapping(name, each.shape, (name,)) for name, each in computed.items()]
        # A quantized head differs from the embedding that config.json ties it to.
        ties = {
            alias: name
            for alias, name in model.spec.ties.items()
            if quantized_names.isdisjoint((alias, name)) or not {alias, name} <= mapped_names
        }
        index = _build_index(
            checkpoint.tensors | computed, mappings, model, ties, merger, read_weights=read_weights
        )
        return checkpoint.complete_index(index)


def merge_into_text_index(index: TensorIndex, merger: AdapterMerger) -> TensorIndex:
    stored = {}
    for name, tensor in index.tensors.items():
        if index.quantized or isinstance(tensor, DequantizedTensor):
            raise _create_adapter_error(min(index.quantized, default=name))
        stored[name] = tensor.stored
    model = merger.model
    mappings = list(index.mappings.values())
    return _build_index(stored, mappings, model, model.spec.ties, merger, read_weights=True)


def _create_adapter_error(quantized_name: str) -> ShardkitError:
    return ShardkitError(
        f"Cannot merge an adapter into a quantized checkpoint: {quantized_name} is quantized. Use "
        "the unquantized base model, or make one with `shardkit convert --dequantize` and "
        "`shardkit merge`."
    )


def _build_index(
    stored: Mapping[str, LazyTensor],
    mappings: Sequence[TensorMapping],
    model: MetaModel,
    ties: Mapping[str, str],
    merger: AdapterMerger | None,
    *,
    read_weights: bool,
) -> TensorIndex:
    if merger:
        stored, mappings = merger.add_placeholders(stored, mappings)
    index = build_tensor_index(
        stored,
        mappings,
        {name: (model.tensor_dtypes[name], shape) for name, shape in model.spec.shapes.items()},
        ties,
        read_weights=read_weights,
    )
    return merger.merge_into(index) if merger else index


def _index_shards(
    reader: ShardReader, model: MetaModel, *, verify: bool, keep_unused: bool
) -> TensorIndex:
    manifest = reader.manifest
    stored = get_lazy_tensors(reader, verify, keep_unused)
    stored_names = map_parameter_names(model.module, model.spec, manifest)
    ties = {
        alias: name
        for alias, name in model.spec.ties.items()
        if stored_names[alias] == stored_names[name]
    }
    tensors: dict[str, TensorSource] = {}
    mappings = {}
    quantized = {}
    for name in model.spec.shapes:
        if name in ties:
            continue
        stored_name = stored_names[name]
        tensor_names = {name: stored_name}
        if weight := manifest.quantized.get(stored_name):
            quantized[name] = weight.replace_split(None)
            tensor_names = {
                tensor.name: stored_tensor.name
                for tensor, stored_tensor in weight.pair_tensors(name, stored_name)
            }
        for tensor_name, stored_name in tensor_names.items():
            record = manifest.tensors[stored_name]
            tensors[tensor_name] = stored[stored_name]
            mappings[tensor_name] = TensorMapping(
                tensor_name, record.shape, record.source_keys, record.placements
            )
    unused: dict[str, TensorSource] = {key: stored[key] for key in manifest.unused if keep_unused}
    return TensorIndex(tensors, mappings, ties, unused, quantized)
