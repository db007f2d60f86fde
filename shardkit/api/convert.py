"""`convert`: write a checkpoint as per-rank shards with a manifest."""

import os

from shardkit import dtypes
from shardkit.conversion.planner import plan_conversion
from shardkit.conversion.source import open_model_source
from shardkit.conversion.source_checks import check_source
from shardkit.conversion.writer import write_shards
from shardkit.shards.summary import Summary, summarize_manifest
from shardkit.shards.writer.overwrite import (
    check_before_locking,
)
from shardkit.storage.registry import parse_location
from shardkit.utils.logger import logger
from shardkit.utils.thread_pool import ProgressCallback


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    tp: int,
    *,
    adapter: str | os.PathLike[str] | None = None,
    dtype: object = None,
    quantize: str | None = None,
    dequantize: bool = False,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    architecture: str | None = None,
    text_only: bool = False,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Summary:
    """Write shards for `tp` ranks to `out`, a directory or a bucket URL.

    `source` is a checkpoint or other shards, as a directory, a Hub id or a bucket URL. An
    interrupted conversion resumes, and a finished one is not repeated.

    `adapter` is a PEFT LoRA adapter to merge into the checkpoint. If `source` is itself an adapter,
    it is merged into the base model that it names.

    `architecture` names the model's class, in place of the one in config.json. `text_only` keeps
    only the language model of a multimodal model, as a causal LM.

    `quantize` is "int8", "fp8" or "int4". It rounds the projections and experts to that format,
    without calibration, and stores them as compressed-tensors. `dequantize` writes plain shards of
    a quantized source.

    `dtype` casts the weights. `dry_run` plans the conversion and writes nothing. `force` replaces
    other shards in `out`. `progress` is called from several threads with (new bytes, total bytes).
    The other arguments are those of `from_pretrained`.
    """
    target_dtype = dtypes.parse_target_dtype(dtype)
    output = parse_location(out)
    model_source = open_model_source(
        source,
        revision=revision,
        subfolder=subfolder,
        variant=variant,
        trust_remote_code=trust_remote_code,
        architecture=architecture,
        text_only=text_only,
        adapter=adapter,
        dequantize=dequantize,
        quantize=quantize,
    )
    if not dry_run:
        check_before_locking(output, allow_shards=True)
    plan = plan_conversion(model_source, tp, target_dtype=target_dtype, dry_run=dry_run)
    check_source(plan, target_dtype=target_dtype, dry_run=dry_run)
    if quantize == "int4":
        logger.warning(
            "int4 is uncalibrated, and changes the outputs far more than int8 or fp8. A published "
            "GPTQ or AWQ checkpoint of the same model is usually more accurate."
        )
    if dry_run:
        return summarize_manifest(plan.manifest)
    manifest = write_shards(plan, output, force=force, progress=progress)
    return summarize_manifest(manifest)
