"""Validating, planning and writing an export for vLLM."""

import shlex
from pathlib import Path

from shardkit import dtypes
from shardkit.checkpoint.foreign import VLLM_OPTIONS_FILE
from shardkit.conversion.exporters.vllm.layout import (
    get_config_overrides,
    plan_vllm_files,
    render_serve_options,
)
from shardkit.conversion.exporters.vllm.validation import check_config, check_family
from shardkit.conversion.planner import ConversionPlan, plan_conversion
from shardkit.conversion.source import ModelSource
from shardkit.errors import ShardkitError, format_names
from shardkit.limits import read_config_fields
from shardkit.model.config import read_config
from shardkit.shards.writer.directory import (
    CONFIG_FILE,
    build_export_config,
    commit_directory,
    stage_directory,
)
from shardkit.shards.writer.staging import Staging
from shardkit.storage.digests import check_cached_files
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.utils.logger import logger
from shardkit.utils.thread_pool import ProgressCallback


def export_to_vllm(
    source: ModelSource,
    output_directory: Path,
    tp: int,
    *,
    target_dtype: str | None,
    progress: ProgressCallback | None,
) -> None:
    if source.adapter:
        raise ShardkitError(
            f"{source.adapter.storage.uri} is a PEFT adapter. Merge it with `shardkit convert`, "
            "then export those shards."
        )
    check_family(read_config_fields(source.directory / CONFIG_FILE))
    config = read_config(source.directory, trust_remote_code=False)
    check_config(config.to_dict(), tp)
    plan = plan_conversion(source, tp, target_dtype=target_dtype, keep_unused=False)
    if plan.manifest.quantized:
        raise ShardkitError(
            f"Cannot export the quantized weights {format_names(plan.manifest.quantized, 1)}. "
            "Serve their shards with `vllm serve SHARDS --load-format shardkit`."
        )
    job_id = f"vllm {plan.compute_job_id()}"
    if not target_dtype and config.dtype:
        _log_dtype_change(dtypes.get_dtype_name(config.dtype), plan.manifest.dtype)

    auxiliary_files = _collect_auxiliary_files(plan, tp)
    digests = plan.get_input_digests()
    with (
        Staging(output_directory) as staging,
        DownloadBuffer(staging.root / "window", digests) as download_buffer,
    ):
        tensors = {name: tensor.stored for name, tensor in plan.tensors.items()}
        parts = plan_vllm_files(plan.manifest, download_buffer.wrap_stored_tensors(tensors))
        check_cached_files(source.storage, digests)
        staged_names = stage_directory(
            staging, job_id, parts, auxiliary_files, progress, download_buffer
        )
        plan.check_inputs_unchanged()
        commit_directory(staging, staged_names)

    options_path = output_directory / VLLM_OPTIONS_FILE
    command = ["vllm", "serve", str(output_directory), "--config", str(options_path)]
    logger.info(f"Serve it with: {shlex.join(command)}")


def _log_dtype_change(config_dtype: str, weights_dtype: str) -> None:
    if config_dtype != weights_dtype:
        logger.info(
            f"The weights are {weights_dtype}, so the exported config.json has "
            f"dtype={weights_dtype} instead of {config_dtype}."
        )


def _collect_auxiliary_files(plan: ConversionPlan, tp: int) -> dict[str, Path | bytes]:
    """Return the path or the content of every output file other than the weights."""
    source = plan.source
    files: dict[str, Path | bytes] = {
        name: source.storage.fetch_file(name) for name in source.auxiliary_files
    }
    overrides = get_config_overrides(plan.manifest)
    files[CONFIG_FILE] = build_export_config(
        source.directory / CONFIG_FILE, plan.manifest.dtype, overrides
    )
    files[VLLM_OPTIONS_FILE] = render_serve_options(tp)
    return files
