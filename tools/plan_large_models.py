"""Time the planning of very large models from their configs alone.

python -m tools.plan_large_models
"""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

from shardkit import convert
from shardkit.api.inspect import Summary


class LargeModel(NamedTuple):
    model_type: str
    config: dict[str, object]
    tp_sizes: list[int]
    quantize: str | None = None


_LLAMA_CONFIG = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
_BLOOM_CONFIG: dict[str, object] = {
    "hidden_size": 14336,
    "n_layer": 70,
    "n_head": 112,
    "vocab_size": 250880,
}
LARGE_MODELS = {
    "BLOOM-176B": LargeModel("bloom", _BLOOM_CONFIG, [8, 14]),
    "Llama-65B": LargeModel("llama", _LLAMA_CONFIG | {"intermediate_size": 22016}, [2]),
    "Llama-3-70B": LargeModel(
        "llama",
        _LLAMA_CONFIG
        | {"intermediate_size": 28672, "num_key_value_heads": 8, "vocab_size": 128256},
        [16],
    ),
    "T5-11B": LargeModel(
        "t5",
        {"d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128, "num_layers": 24}
        | {"architectures": ["T5ForConditionalGeneration"]},
        [8],
    ),
    "Mixtral-8x22B (141B)": LargeModel(
        "mixtral",
        {"hidden_size": 6144, "intermediate_size": 16384, "num_hidden_layers": 56}
        | {"num_attention_heads": 48, "num_key_value_heads": 8},
        [8],
    ),
    "DeepSeek-V3 (671B)": LargeModel("deepseek_v3", {}, [16]),
}
QUANTIZED_MODELS = {
    "BLOOM-176B, int8": LargeModel("bloom", _BLOOM_CONFIG, [4, 8], quantize="int8"),
    "DeepSeek-V3, fp8": LargeModel("deepseek_v3", {}, [8, 16], quantize="fp8"),
}


def plan_from_config(name: str, tp: int, directory: Path) -> Summary:
    model = (LARGE_MODELS | QUANTIZED_MODELS)[name]
    config = AutoConfig.for_model(model.model_type, dtype="bfloat16", **model.config)
    config.save_pretrained(directory)
    return convert(directory, directory / "out", tp, quantize=model.quantize, dry_run=True)


def main() -> None:
    print(
        "| Model | TP | Planning | Largest rank | Ratio to an even split |\n|---|---|---|---|---|"
    )
    for name, model in (LARGE_MODELS | QUANTIZED_MODELS).items():
        for tp in model.tp_sizes:
            with tempfile.TemporaryDirectory() as directory:
                start_time = time.perf_counter()
                summary = plan_from_config(name, tp, Path(directory))
                seconds = time.perf_counter() - start_time
            max_bytes = max(rank.bytes for rank in summary.ranks)
            ratio = max_bytes * tp / summary.model_bytes
            print(f"| {name} | {tp} | {seconds:.2f} s | {max_bytes / 1e9:.2f} GB | {ratio:.3f} |")


if __name__ == "__main__":
    main()
