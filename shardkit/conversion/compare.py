"""Comparing shards with the source that they were converted from."""

import filecmp
import json
from collections.abc import Mapping
from dataclasses import replace

from shardkit import dtypes
from shardkit.checkpoint.auxiliary import REQUIRED_FILES, list_auxiliary_files
from shardkit.checkpoint.file_patterns import match_files
from shardkit.checkpoint.quantization import (
    get_quantization_config,
    remove_quantization_config,
    wrap_quantization_errors,
)
from shardkit.checkpoint.quantized_matrices import find_quantized_matrices
from shardkit.conversion.adapters.torch_threads import limit_torch_threads
from shardkit.conversion.compare_values import verify_files_against
from shardkit.conversion.planner import ConversionPlan
from shardkit.conversion.source import ModelSource
from shardkit.errors import ShardkitError, format_names
from shardkit.limits import read_bounded, read_config_fields
from shardkit.model.family_lookup import find_family
from shardkit.plan.balanced_heads import balance_query_heads, create_balanced_plan
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.quantization_presets import get_preset
from shardkit.plan.replicated_blocks import find_replicated_block_tensors
from shardkit.shards.manifest import MANIFEST_FILE, Manifest, TensorRecord
from shardkit.shards.reader.integrity import verify_files
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.storage.local import LocalStorage
from shardkit.utils.logger import logger
from shardkit.utils.thread_pool import ProgressCallback

# A cast or a merge changes these config fields, which do not affect the model's output.
_IGNORED_CONFIG_FIELDS = {"dtype", "torch_dtype", "transformers_version", "transformers_weights"}


def compare_with_source(
    reader: ShardReader,
    plan: ConversionPlan,
    progress: ProgressCallback | None = None,
    *,
    strict: bool = False,
) -> list[str]:
    """Return one message for each corrupt file and each difference from the source of `plan`.

    `strict` also requires the optional auxiliary files, and a byte-identical config.json.
    """
    manifest = reader.manifest
    actual_records = manifest.tensors | manifest.unused
    expected_records = plan.manifest.tensors | plan.manifest.unused
    source_names = _map_tensor_names(actual_records, expected_records)
    errors = _compare_names_and_shapes(actual_records, expected_records, source_names)
    source_tensors = (
        None if errors else {name: plan.tensors[source_names[name]] for name in actual_records}
    )
    if source_tensors:
        expected_manifest = _get_expected_manifest(manifest, plan.manifest, plan.model.spec)
        replicated_names = {
            source_names[name] for name, record in actual_records.items() if record.split is None
        }
        expected_manifest = _replicate_blocks(expected_manifest, plan.model.spec, replicated_names)
        errors += _compare_manifests(manifest, expected_manifest, source_names)

    # transformers would read these files whether or not the manifest lists them.
    present_files = set(list_auxiliary_files(LocalStorage(reader.root), manifest.remote_code))
    errors += _compare_file_names(present_files, manifest, plan.source, strict=strict)

    if source_tensors is None:
        file_errors = verify_files(reader, progress)
    else:
        with limit_torch_threads(plan.source):
            file_errors = verify_files_against(reader, source_tensors, progress)
    if file_errors:
        return errors + file_errors
    return errors + _compare_file_contents(present_files, reader, plan, strict=strict)


def apply_conversion_options(source: ModelSource, reader: ShardReader) -> ModelSource:
    """Return `source` with the `dequantize`, `quantize`, `text_only` and `architecture` that the
    shards imply."""
    if not reader.manifest.quantized and _is_quantized(source, reader.manifest):
        logger.info("Comparing with the source as converted with --dequantize.")
        source = replace(source, dequantize=True)
    try:
        reader.check_files(["config.json"])
    except ShardkitError:
        return source  # The comparison reports it, along with every other corrupt file.
    actual = read_config_fields(reader.root / "config.json")
    expected = read_config_fields(source.directory / "config.json")
    # A source that is quantized in the same way, such as a merged checkpoint, is compared as it is.
    if (preset_name := reader.manifest.quantized_with) and not (
        get_quantization_config(actual) == source.quantization_config
        and _is_quantized(source, reader.manifest)
    ):
        logger.info(f"Comparing with the source as converted with --quantize {preset_name}.")
        dequantize = _is_quantized(source, reader.manifest)
        source = replace(source, quantize=get_preset(preset_name), dequantize=dequantize)
    if actual.get("model_type") != expected.get("model_type"):
        return replace(source, text_only=True)
    architecture = reader.manifest.architecture
    if actual.get("architectures") == [architecture] != expected.get("architectures"):
        logger.info(f"Comparing with the source as converted with --architecture {architecture}.")
        return replace(source, architecture=architecture)
    return source


def _is_quantized(source: ModelSource, manifest: Manifest) -> bool:
    if source.reader:
        return bool(source.reader.manifest.quantized)
    loaded = {
        key: each for key, each in source.stored_tensors.items() if key not in manifest.unused
    }
    with wrap_quantization_errors(source.quantization_config):
        return bool(find_quantized_matrices(loaded, source.quantization_config))


def _map_tensor_names(
    actual: Mapping[str, TensorRecord], expected: Mapping[str, TensorRecord]
) -> dict[str, str]:
    """Return the expected name of each stored tensor.

    A tensor that transformers has renamed since the conversion is matched by its source key.
    """
    names_by_key = {key: name for name, record in expected.items() for key in record.source_keys}
    return {
        name: name if name in expected else names_by_key.get(record.source_keys[0], name)
        for name, record in actual.items()
    }


def _compare_names_and_shapes(
    actual: Mapping[str, TensorRecord],
    expected: Mapping[str, TensorRecord],
    source_names: Mapping[str, str],
) -> list[str]:
    mismatches = {
        "The source lacks": [name for name in actual if source_names[name] not in expected],
        "The shards lack": expected.keys() - set(source_names.values()),
        "The source has a different shape for": [
            name
            for name, record in actual.items()
            if expected.get(source_names[name], record).shape != record.shape
        ],
    }
    return [f"{prefix} {format_names(names)}." for prefix, names in mismatches.items() if names]


def _get_expected_manifest(stored: Manifest, planned: Manifest, model_spec: ModelSpec) -> Manifest:
    """Return `planned`, with the balanced head partition if `stored` has that one. Every expected
    value comes from the source, so `stored` can only select one of the two valid plans."""
    stored_heads = set(stored.heads.values())
    planned_heads = set(planned.heads.values())
    if stored_heads == planned_heads or stored_heads != {*map(balance_query_heads, planned_heads)}:
        return planned
    plan = create_balanced_plan(model_spec, find_family(model_spec), planned.tp)
    tensors = {
        name: record.model_copy(update={"split": plan.splits.get(name)})
        for name, record in planned.tensors.items()
    }
    return planned.model_copy(update={"heads": plan.heads, "tensors": tensors})


def _replicate_blocks(
    planned: Manifest, model_spec: ModelSpec, replicated_names: set[str]
) -> Manifest:
    """Return `planned` without the splits of the blocks that are entirely in `replicated_names`."""
    names = find_replicated_block_tensors(
        model_spec, find_family(model_spec), planned.tp, replicated_names
    )
    tensors = {
        name: record.model_copy(update={"split": None}) if name in names else record
        for name, record in planned.tensors.items()
    }
    return planned.model_copy(update={"tensors": tensors})


def _compare_manifests(
    actual: Manifest, expected: Manifest, source_names: Mapping[str, str]
) -> list[str]:
    """Correct values with a wrong split, head assignment or tie still give a wrong model."""
    expected_records = expected.tensors | expected.unused
    pairs = {
        name: (record, expected_records[source_names[name]])
        for name, record in (actual.tensors | actual.unused).items()
    }
    # A source that was saved again can have other keys for the same tensors.
    actual_keys = {key for record, _ in pairs.values() for key in record.source_keys}
    expected_keys = {key for _, record in pairs.values() for key in record.source_keys}
    has_same_keys = actual_keys == expected_keys

    # Each comparison is (name, field, actual value, expected value).
    comparisons: list[tuple[str, str, object, object]] = []
    for name, (record, expected_record) in pairs.items():
        fields = ["split"]
        if not {record.dtype, expected_record.dtype} <= set(dtypes.FLOATS):  # Floats can be cast.
            fields.append("dtype")
        if has_same_keys:
            fields += ["source_keys", "placements"]
        comparisons += [
            (name, field, getattr(record, field), getattr(expected_record, field))
            for field in fields
        ]
        comparisons.append(
            (name, "heads", actual.heads.get(name), expected.heads.get(source_names[name]))
        )
    expected_weight_names = {
        next(weight.iter_tensors(name)).name: name for name, weight in expected.quantized.items()
    }
    for name, weight in actual.quantized.items():
        expected_name = expected_weight_names.get(
            source_names[next(weight.iter_tensors(name)).name], name
        )
        comparisons += [
            (name, "quantized", weight, expected.quantized.get(expected_name)),
            (name, "heads", actual.heads.get(name), expected.heads.get(expected_name)),
        ]
    for alias, name in actual.ties.items():
        target = source_names[name]
        expected_target = None if alias in expected.tensors else expected.ties.get(alias, target)
        comparisons.append((alias, "ties", target, expected_target))
    comparisons.append(
        (actual.architecture, "architecture", actual.architecture, expected.architecture)
    )

    mismatches = [
        (name, field, actual_value, expected_value)
        for name, field, actual_value, expected_value in comparisons
        if actual_value != expected_value
    ]
    if not mismatches:
        return []
    name, field, actual_value, expected_value = mismatches[0]
    message = (
        f"{MANIFEST_FILE} does not match the source: {name} has {field}={actual_value!s:.200}, "
        f"expected {expected_value!s:.200}."
    )
    if other_names := {other_name for other_name, *_ in mismatches} - {name}:
        message += f" It also differs for {format_names(sorted(other_names))}."
    return [message]


def _compare_file_names(
    present_files: set[str], manifest: Manifest, source: ModelSource, *, strict: bool
) -> list[str]:
    """Unless `strict`, shards that have none of the optional files only cause a warning."""
    source_files = set(source.auxiliary_files)
    missing_files = source_files - present_files
    optional_files = source_files - set(match_files(source.auxiliary_files, REQUIRED_FILES))
    has_optional_file = not optional_files.isdisjoint([*present_files, *manifest.auxiliary_files])
    if optional_files and not has_optional_file and not strict:
        logger.warning(
            f"The shards lack {format_names(optional_files)}. To add them, convert with --force."
        )
        missing_files -= optional_files
    extra_files = present_files - source_files
    return [
        *(f"{name} is missing from the source." for name in sorted(extra_files)),
        *(f"{name} is missing from the shards." for name in sorted(missing_files)),
    ]


def _compare_file_contents(
    present_files: set[str], reader: ShardReader, plan: ConversionPlan, *, strict: bool
) -> list[str]:
    source = plan.source
    errors = []
    for name in sorted(present_files & set(source.auxiliary_files)):
        actual_path = reader.root / name
        expected_path = source.storage.fetch_file(name)
        if name == "config.json":
            actual = read_bounded(actual_path)
            expected = plan.config_json or read_bounded(expected_path)
            if changed := _list_changed_config_fields(actual, expected, reader.manifest):
                errors.append(f"config.json differs from the source's in {format_names(changed)}.")
            elif strict and actual != expected:
                errors.append("config.json differs from the source's.")
        elif not filecmp.cmp(actual_path, expected_path, shallow=False):
            errors.append(f"{name} differs from the source's.")
    return errors


def _list_changed_config_fields(
    actual_json: bytes, expected_json: bytes, manifest: Manifest
) -> list[str]:
    actual = json.loads(actual_json)
    expected = json.loads(expected_json)
    if not manifest.quantized:
        actual = remove_quantization_config(actual)
        expected = remove_quantization_config(expected)
    fields = (actual.keys() | expected.keys()) - _IGNORED_CONFIG_FIELDS
    return [field for field in fields if actual.get(field) != expected.get(field)]
