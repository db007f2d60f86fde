"""Measure how far `--quantize` moves a real model's next-token distribution.

Plain transformers runs the source and the merged result in float32, on the start of the Python
language reference that comes with the interpreter.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, CompressedTensorsConfig

import shardkit
from benchmarks.loaders import load_pretrained
from benchmarks.report import format_table
from shardkit.plan.quantization_presets import PRESETS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPIC_NAMES = ("objects", "execmodel", "naming", "types")
TOKENS_PER_TOPIC = 512


@torch.no_grad()
def compute_log_probabilities(checkpoint: str | Path, **options: object) -> torch.Tensor:
    """Return one row for each token of the evaluation text."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = load_pretrained(checkpoint, dtype=torch.float32, **options)
    rows = []
    for name in TOPIC_NAMES:
        text = " ".join(topics[name].split())
        input_ids = tokenizer(text, truncation=True, max_length=TOKENS_PER_TOPIC).input_ids
        rows.append(model(torch.tensor([input_ids])).logits[0].log_softmax(-1))
    return torch.cat(rows)


def format_accuracy(actual: torch.Tensor, expected: torch.Tensor) -> list[str]:
    """Return the mean KL divergence from `expected`, and the fraction of equal top tokens."""
    divergence = torch.nn.functional.kl_div(
        actual, expected, reduction="batchmean", log_target=True
    )
    agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    return [f"{divergence:.4f}", f"{agreement:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_MODEL, help="a causal LM")
    source = parser.parse_args().source
    expected = compute_log_probabilities(source)
    cells_by_row = {}
    for name, preset in PRESETS.items():
        with tempfile.TemporaryDirectory() as directory:
            shardkit.convert(source, Path(directory, "shards"), 1, quantize=name)
            merged = shardkit.merge(Path(directory, "shards"), Path(directory, "merged"))
            cells_by_row[name] = format_accuracy(compute_log_probabilities(merged), expected)
            if preset.is_float:
                config = CompressedTensorsConfig(dequantize=False)
                actual = compute_log_probabilities(merged, quantization_config=config)
                cells_by_row[f"{name}, activations too"] = format_accuracy(actual, expected)
    print(f"**{source}**, {len(expected):,} tokens.\n")
    print(format_table(["KL divergence", "same top token"], cells_by_row))


if __name__ == "__main__":
    main()
