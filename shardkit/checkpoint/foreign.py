"""Recognizing checkpoints that transformers cannot load, and the command that converts each."""

import shlex
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from shardkit.errors import ShardkitError

VLLM_OPTIONS_FILE = "vllm.yaml"
_NEXT_STEP = "copy the model's config.json and tokenizer files into OUT, and convert OUT."


def check_not_foreign_format(names: Iterable[str], location: Path) -> None:
    """Raise if the files belong to a DeepSpeed or torch DCP checkpoint.

    `names` are relative to `location`, a source that has no transformers weights.
    """
    for name in map(PurePosixPath, sorted(names, key=lambda name: (name.count("/"), name))):
        directory = location / name.parent
        if name.name in ("ds_inference_config.json", "non-tp.pt"):
            raise ShardkitError(
                f"{directory} has DeepSpeed's own pre-sharded files ({name.name}, from "
                "save_mp_checkpoint_path), which transformers cannot load. Run `shardkit convert "
                "ORIGINAL OUT --tp N` on the checkpoint that they were made from."
            )
        if fnmatch(name.name, "*mp_rank_*_model_states.pt"):
            directory = directory.absolute()
            command = ["python", "-m", "deepspeed.utils.zero_to_fp32", str(directory.parent), "OUT"]
            command += ["--tag", directory.name, "--safe_serialization"]
            raise ShardkitError(
                f"{location} has a DeepSpeed ZeRO training checkpoint ({name}). "
                f"Run `{shlex.join(command)}`, {_NEXT_STEP}"
            )
        if name.suffix == ".distcp" and not name.parent.name.startswith("optimizer"):
            command = ["python", "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
            command += [str(directory), "OUT/pytorch_model.bin"]
            raise ShardkitError(
                f"{location} has a torch DCP training checkpoint ({name}). "
                f"Run `mkdir OUT && {shlex.join(command)}`, {_NEXT_STEP}"
            )
