"""What `convert` checks and reports about a checkpoint besides its weights."""

import tempfile
from pathlib import Path

from shardkit import dtypes, limits
from shardkit.checkpoint.auxiliary import list_omitted_files
from shardkit.checkpoint.file_patterns import VOCABULARY_FILES, match_files
from shardkit.checkpoint.source import check_not_lfs_pointer
from shardkit.conversion.planner import ConversionPlan
from shardkit.errors import format_names
from shardkit.model.config import read_generation_config
from shardkit.model.generation import check_tokenizer
from shardkit.storage.base import Storage
from shardkit.utils.logger import logger

_MAX_LISTED_FILES = 12


def check_source(plan: ConversionPlan, *, target_dtype: str | None, dry_run: bool) -> None:
    """Raise for an auxiliary file that `load` or `generate` could not read, and log how the shards
    will differ from the source."""
    if plan.source.reader:
        return
    storage = plan.source.storage
    if not (dry_run and storage.is_remote):
        _check_auxiliary_files(plan)
    if target_dtype is None:
        _warn_if_wider_than_config(storage, plan.manifest.dtype)
    index_files = match_files(storage.sizes, ("*.index*.json",))
    if omitted := list_omitted_files(
        storage, [*plan.source.auxiliary_files, *plan.weight_files, *index_files]
    ):
        logger.info(f"Not copied from the source: {format_names(omitted, _MAX_LISTED_FILES)}.")


def _warn_if_wider_than_config(storage: Storage, weights_dtype: str) -> None:
    fields = limits.read_config_fields(storage.fetch_file("config.json"))
    config_dtype = str(fields.get("dtype") or fields.get("torch_dtype"))
    if config_dtype in dtypes.FLOATS and dtypes.SIZES[weights_dtype] > dtypes.SIZES[config_dtype]:
        logger.warning(
            f"The weights are {weights_dtype}, but config.json has dtype={config_dtype}, to which "
            f"from_pretrained casts them. The shards keep {weights_dtype}; for smaller shards, "
            f"pass --dtype {config_dtype}."
        )


def _check_auxiliary_files(plan: ConversionPlan) -> None:
    source = plan.source
    # The directory has exactly the files that the shards will have.
    with tempfile.TemporaryDirectory(prefix="shardkit-") as temporary_directory:
        directory = Path(temporary_directory)
        for name in source.auxiliary_files:
            check_not_lfs_pointer(source.storage, name)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(source.storage.fetch_file(name).absolute())
        if plan.model.module.can_generate():
            read_generation_config(directory)
        tokenizer = check_tokenizer(
            directory, source.auxiliary_files, trust_remote_code=source.trust_remote_code
        )
    if tokenizer and source.adapter and match_files(source.adapter.storage.sizes, VOCABULARY_FILES):
        _warn_if_embedding_is_too_small(plan, len(tokenizer))


def _warn_if_embedding_is_too_small(plan: ConversionPlan, token_count: int) -> None:
    """This is not an error, because some base models, such as Gemma 3, have surplus tokens."""
    vocab_size = plan.model.spec.config.get("vocab_size", token_count)
    if token_count > vocab_size:
        logger.warning(
            f"The adapter's tokenizer has {token_count:,} tokens, but vocab_size={vocab_size:,}, "
            "so the last tokens are invalid inputs. If training resized the embedding, save the "
            "adapter again with save_embedding_layers=True."
        )
