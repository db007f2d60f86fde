"""Creates random-weight checkpoints and their shards, and controls the page cache."""

from __future__ import annotations

import json
import math
import os
import random
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import shardkit
from benchmarks.report import print_progress

if TYPE_CHECKING:
    import torch

MAX_FILE_BYTES = 5_000_000_000
BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class ModelShape:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 32000
    model_type: str = "llama"
    extra_config: dict[str, int] = field(default_factory=dict)


_EXPERTS = {"num_experts": 256, "moe_intermediate_size": 64}
_WIDE_EXPERTS = {"num_experts": 64, "moe_intermediate_size": 768, "head_dim": 128}
SHAPES = {
    "tiny": ModelShape(256, 512, 2, 16, 16, vocab_size=1024),
    "70M": ModelShape(512, 2048, 9, 8, 8),
    "3GB": ModelShape(2048, 8192, 22, 32, 8),
    "14GB": ModelShape(4096, 14336, 32, 32, 8),
    "14GB-eighth": ModelShape(
        4096, 1792, 32, 4, 1, vocab_size=4000, extra_config={"head_dim": 128}
    ),
    "16GB-experts": ModelShape(
        2048, 6144, 24, 32, 4, model_type="qwen3_moe", extra_config=_WIDE_EXPERTS
    ),
    "30GB": ModelShape(4096, 14336, 68, 32, 8),
    "20000-tensors": ModelShape(512, 2048, 26, 8, 8, model_type="qwen3_moe", extra_config=_EXPERTS),
    "4GB-tensor": ModelShape(
        2048, 8192, 2, 32, 8, vocab_size=1_000_000, extra_config={"tie_word_embeddings": True}
    ),
}


def create_checkpoint(shape_name: str, work_directory: Path, *, pickled: bool = False) -> Path:
    """Return a bfloat16 checkpoint under `work_directory`, writing it unless it exists."""
    directory = work_directory / (f"{shape_name}-bin" if pickled else shape_name)
    if (directory / "config.json").exists():
        return directory
    print_progress(f"Creating the checkpoint {directory}")
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    settings = asdict(SHAPES[shape_name])
    extra_config = settings.pop("extra_config")
    config = AutoConfig.for_model(**settings, **extra_config, eos_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    directory.mkdir(parents=True, exist_ok=True)
    _write_weights(_assign_files(model), directory, pickled=pickled)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(9)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)
    return directory


def _iter_checkpoint_shapes(model: torch.nn.Module) -> Iterator[tuple[str, torch.Size]]:
    """Yield each checkpoint key and its shape. Experts are separate tensors, as on the Hub."""
    for name, parameter in model.named_parameters():
        if parameter.ndim < 3:
            yield name, parameter.shape
            continue
        module_name, _, parameter_name = name.rpartition(".")
        is_fused = parameter_name == "gate_up_proj"
        projections = ["gate_proj", "up_proj"] if is_fused else [parameter_name]
        shape = parameter[0].chunk(len(projections))[0].shape
        for expert_index in range(len(parameter)):
            for projection in projections:
                yield f"{module_name}.{expert_index}.{projection}.weight", shape


def _assign_files(model: torch.nn.Module) -> list[dict[str, torch.Size]]:
    """Return the keys and shapes of each weight file."""
    files: list[dict[str, torch.Size]] = []
    free_bytes = 0
    for key, shape in _iter_checkpoint_shapes(model):
        byte_count = BFLOAT16_BYTES * shape.numel()
        if byte_count > free_bytes:
            files.append({})
            free_bytes = MAX_FILE_BYTES
        files[-1][key] = shape
        free_bytes -= byte_count
    return files


def _write_weights(files: list[dict[str, torch.Size]], directory: Path, *, pickled: bool) -> None:
    """Write the weight files and their index, with one file in memory at a time."""
    import torch
    from safetensors.torch import save_file

    # Sampling billions of values would take minutes, so each tensor repeats a slice of one pool.
    pool = (0.02 * torch.randn(2**24 + 43, generator=torch.manual_seed(0))).bfloat16()
    rng = random.Random(0)

    def create_tensor(shape: torch.Size) -> torch.Tensor:
        values = pool[rng.randrange(len(pool) // 2) :][: shape.numel()]
        if len(shape) == 1:
            return 1 + 10 * values
        return values.repeat(math.ceil(shape.numel() / len(values)))[: shape.numel()].view(shape)

    stem = "pytorch_model" if pickled else "model"
    suffix = "bin" if pickled else "safetensors"
    weight_map: dict[str, str] = {}
    for file_number, shapes in enumerate(files, start=1):
        name = f"{stem}-{file_number:05}-of-{len(files):05}.{suffix}"
        tensors = {key: create_tensor(shape).clone() for key, shape in shapes.items()}
        if pickled:
            torch.save(tensors, directory / name)
        else:
            save_file(tensors, directory / name)
        weight_map |= dict.fromkeys(shapes, name)
        del tensors
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))


def create_shards(source: Path, work_directory: Path, tp: int, *, dtype: str | None = None) -> Path:
    """Convert `source` into `work_directory / "shards"` and return that path."""
    print_progress(f"Converting {source} at TP {tp}")
    shardkit.convert(source, work_directory / "shards", tp, dtype=dtype)
    return work_directory / "shards"


def list_files(*directories: Path) -> list[Path]:
    paths = (path for directory in directories for path in directory.rglob("*"))
    return sorted(path for path in paths if path.is_file())


def set_page_cache(paths: Iterable[Path], *, warm: bool) -> None:
    """Read `paths` into the page cache if `warm` is set; otherwise evict them."""
    os.sync()
    for path in paths:
        with open(path, "rb") as file, open(os.devnull, "wb") as null_device:
            if warm:
                # On a virtual machine, the first access to a cached page can be as slow as a read.
                shutil.copyfileobj(file, null_device, 1 << 20)
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
