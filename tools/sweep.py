"""Check every model type that shardkit may support against transformers, and write a table.

    python -m tools.sweep docs/model-types.md [TYPE...] [--results FILE]

Each type is built tiny with random weights, saved, converted, loaded on real ranks and compared
with plain transformers. The exit status is non-zero if any type mismatches or its check fails.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

import shardkit
from shardkit.model.introspection import find_language_model
from shardkit.plan.families import BUILT_IN_FAMILIES
from shardkit.shards.reader.shard_reader import ShardReader
from tests.utils.models import MODELS, build_model, make_prompts
from tests.utils.multimodal_inputs import get_modality, make_multimodal_inputs
from tests.utils.ranks import RankPool
from tests.utils.reference import TOLERANCE, compare_outputs, run_model
from tests.utils.tiny_configs import CONFIG_OVERRIDES, FULL_SIZE_OVERRIDES, build_tiny_model
from tests.utils.tiny_multimodal import build_multimodal_model, find_auto_class
from tools.sweep_report import SweepResult, format_cells, format_page

TP_SIZES = (2, 3)
NEW_TOKENS = 4
# Its default config ties the LM head to an embedding of another size.
FULL_SIZE_MULTIMODAL_OVERRIDES = {"ovis2": {"vocab_size": 151936}}


def get_text_config_class(model_type: str) -> type[transformers.PreTrainedConfig]:
    config_class = transformers.CONFIG_MAPPING[model_type]
    if config_class.sub_configs:
        with suppress(Exception):  # Some composite types have no valid default config.
            return type(config_class().get_text_config(decoder=True))
    return config_class


def has_family(model_type: str) -> bool:
    config_class = get_text_config_class(model_type)
    return config_class.model_type in BUILT_IN_FAMILIES or bool(config_class.base_model_tp_plan)


def list_model_types() -> list[str]:
    """Return every image-text type, and the other language models that have a family."""
    auto_names = transformers.models.auto.modeling_auto
    candidates = {
        *auto_names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto_names.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        *auto_names.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        *(model_type for model_type, _ in MODELS.values()),
    }
    image_types = auto_names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted({*image_types, *filter(has_family, candidates - {*image_types})})


def compute_sharded_fraction(shards: Path, prefix: str) -> float:
    """Return the sharded fraction of the parameters under `prefix`, without the vocabulary's."""
    with ShardReader(shards) as reader:
        manifest = reader.manifest
    replicated_count = 0
    sharded_count = 0
    row_parallel_names = set()
    for name, tensor in manifest.tensors.items():
        if not name.startswith(prefix):
            continue
        if not tensor.split:
            replicated_count += prod(tensor.shape)
        elif tensor.split.role != "vocabulary":
            sharded_count += prod(tensor.shape)
            if tensor.split.role == "row":
                row_parallel_names.add(name)
    assert manifest.heads, "Attention is not sharded."
    assert row_parallel_names - set(manifest.heads), "The MLP is not sharded."
    return sharded_count / (sharded_count + replicated_count)


def find_planning_error(model_type: str, directory: Path) -> str | None:
    """Return the error that rejects the full-size config, unless a tiny config could avoid it."""
    if get_text_config_class(model_type).model_type in CONFIG_OVERRIDES:
        return None
    settings = (FULL_SIZE_OVERRIDES | FULL_SIZE_MULTIMODAL_OVERRIDES).get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.save_pretrained(directory / "config")
    architecture = None
    if auto_class := find_auto_class(model_type):
        architecture = auto_class._model_mapping[type(config)].__name__
    try:
        shardkit.convert(
            directory / "config", directory / "unused", 2, architecture=architecture, dry_run=True
        )
    except shardkit.ShardkitError as error:
        # Some default configs leave a size unset, which the tiny config sets.
        if not str(error).startswith(("Cannot build", "config.json is not valid")):
            return str(error)
    return None


def save_reference(model_type: str, directory: Path) -> tuple[PreTrainedModel, str]:
    """Save a tiny checkpoint, its inputs and its outputs in `directory`, using only transformers.
    Return the model and the modality of its inputs."""
    is_multimodal = find_auto_class(model_type)
    names = [name for name, (each_type, _) in MODELS.items() if each_type == model_type]
    if is_multimodal:
        model = build_multimodal_model(model_type)
    else:
        model = build_model(names[0]) if names else build_tiny_model(model_type)
    model.save_pretrained(directory / "source")
    model, report = type(model).from_pretrained(
        directory / "source", use_kernels=False, output_loading_info=True
    )
    if is_multimodal:
        assert not report["missing_keys"], "transformers does not load the checkpoint that it saved"
        inputs = make_multimodal_inputs(model)
    else:
        inputs = make_prompts([11, 7, 1], vocab_size=model.config.vocab_size)
    torch.save((inputs, run_model(model, inputs, NEW_TOKENS)), directory / "reference.pt")
    return model, get_modality(model) if is_multimodal else "text"


def compare_on_rank(shards: Path, reference_path: Path) -> dict[str, object]:
    logging.getLogger("shardkit").setLevel("ERROR")
    inputs, expected = torch.load(reference_path)
    engine = shardkit.load(shards, device="cpu")
    return compare_outputs(run_model(engine, inputs, NEW_TOKENS), expected)


def check(
    model_type: str, get_rank_pool: Callable[[int], RankPool], directory: Path
) -> SweepResult:
    """Compare a tiny model of `model_type` with plain transformers at each of TP_SIZES."""
    try:
        if reason := find_planning_error(model_type, directory):
            return SweepResult("rejected", reason)
    except ValueError as error:  # transformers has no default config for the type.
        return SweepResult("unchecked", summarize_error(error))
    try:
        model, modality = save_reference(model_type, directory)
    except Exception as error:
        if find_auto_class(model_type):
            return SweepResult("unchecked", summarize_error(error))
        raise
    logit_errors = []
    for tp in TP_SIZES:
        shards = directory / f"tp{tp}"
        try:
            shardkit.convert(directory / "source", shards, tp)
        except shardkit.ShardkitError as error:
            return SweepResult("rejected", str(error))
        for result in get_rank_pool(tp).run(compare_on_rank, shards, directory / "reference.pt"):
            if not result["error"] < TOLERANCE or result["tokens"] != result["reference_tokens"]:
                return SweepResult("failed", f"logit error {result['error']:.1e} at TP {tp}")
            logit_errors.append(result["error"])
    text_type = model.config.get_text_config(decoder=True).model_type
    language_model_path = find_language_model(model) or ""
    return SweepResult(
        "passed",
        logit_error=max(logit_errors),
        sharded_fraction=compute_sharded_fraction(directory / "tp2", language_model_path),
        family_source="built in" if text_type in BUILT_IN_FAMILIES else "TP plan",
        modality=modality,
    )


def summarize_error(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()


def read_results(path: Path | None) -> dict[str, SweepResult]:
    if path is None or not path.exists():
        return {}
    return {name: SweepResult(**fields) for name, fields in json.loads(path.read_text()).items()}


def write_results(path: Path, results: dict[str, SweepResult]) -> None:
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps({name: each._asdict() for name, each in results.items()}))
    partial_path.replace(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_path", type=Path, help="the Markdown file to write")
    parser.add_argument("model_types", nargs="*", help="default: every type")
    parser.add_argument(
        "--results",
        type=Path,
        help="a JSON file that keeps each result for the table; a later run skips the types that "
        "passed, unless it names them",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("shardkit").setLevel("ERROR")
    torch.set_num_threads(1)

    results = read_results(options.results)
    finished_types = {name for name, result in results.items() if result.status == "passed"}
    model_types = options.model_types or sorted({*list_model_types()} - finished_types)
    rank_pools = {tp: RankPool(tp) for tp in TP_SIZES}
    with ExitStack() as cleanup:
        for rank_pool in rank_pools.values():
            cleanup.callback(rank_pool.stop)
        for model_type in model_types:
            with tempfile.TemporaryDirectory() as directory:
                try:
                    result = check(model_type, rank_pools.__getitem__, Path(directory))
                except Exception as error:
                    result = SweepResult("failed", f"error: {summarize_error(error)}")
            results[model_type] = result
            if options.results:
                write_results(options.results, results)
            print(f"{model_type}: {result.status} | {format_cells(model_type, result)}", flush=True)
    options.output_path.write_text(format_page(results))
    if any(result.status == "failed" for result in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
