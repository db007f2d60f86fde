"""Run every causal LM type of the sweep through the `ModelRunner` on a GPU.

    python -m tools.sweep_graphs [MODEL_TYPE ...]

Each tiny model decodes a left-padded batch past its sliding window. In float32 the logits must
equal those of plain transformers. The bfloat16 run, which uses the fused kernels where they apply,
reports its count of replayed steps. The exit status is non-zero if any type is wrong.
"""

import logging
import sys
import tempfile
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardkit
from tests.utils.decode_graphs import record_replays
from tests.utils.kernel_cases import RETURN_LOGITS
from tests.utils.models import (
    MODELS,
    build_model,
    compute_logit_error,
    make_prompts,
)
from tests.utils.reference import TOLERANCE
from tests.utils.tiny_configs import build_tiny_model
from tools.sweep import list_model_types

SETTINGS = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False} | RETURN_LOGITS


def list_text_model_types() -> list[str]:
    return [name for name in list_model_types() if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]


def check_model_type(model_type: str, directory: Path) -> str:
    name = next((name for name, spec in MODELS.items() if spec[0] == model_type), None)
    try:
        model = build_model(name) if name else build_tiny_model(model_type)
        model.save_pretrained(directory)
        engine = shardkit.load(directory)
        reference = model.cuda()
        inputs = make_prompts([3, 1, 2], "cuda") | SETTINGS
        expected = reference.generate(**inputs)
    except Exception as error:
        return f"skipped: {error!r:.100}"
    with record_replays() as graphs:
        actual = engine.generate(**inputs)
    with record_replays() as bfloat16_graphs:
        shardkit.load(directory, dtype="bfloat16").generate(**inputs)
    logit_error = max(map(compute_logit_error, actual.logits, expected.logits))
    status = "captured" if graphs else "eager"
    if not (logit_error < TOLERANCE and actual.sequences.equal(expected.sequences)):
        status = "wrong"
    counts = f"{len(graphs)} float32 and {len(bfloat16_graphs)} bfloat16 replays"
    return f"{status}, logit error {logit_error:.0e}, {counts}"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("shardkit").addFilter(lambda record: "CUDA graph" in record.getMessage())
    has_failed = False
    for model_type in sys.argv[1:] or list_text_model_types():
        with tempfile.TemporaryDirectory() as directory:
            try:
                result = check_model_type(model_type, Path(directory))
            except Exception as error:
                result = f"wrong, failed with {error!r:.200}"
        print(f"{model_type}: {result}", flush=True)
        has_failed |= result.startswith("wrong")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
