"""Using the engine as a transformers model, and the settings of a model passed as `model=`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import GenerationConfig

import shardkit
from tests.utils.models import build_model, load_reference_model, make_prompts

GREEDY = {"max_new_tokens": 8, "do_sample": False}


def use_engine_as_model(source, shards):
    engine = shardkit.load(shards, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(shards)
    assert (engine.device.type, engine.config) == ("cpu", engine.module.config)
    outputs = []
    for model in (engine, load_reference_model(source)):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        target = build_model("gpt_neo", hidden_size=48)
        assisted = target.generate(**make_prompts([5]), assistant_model=model, **GREEDY)
        model.generation_config = GenerationConfig(max_new_tokens=2)
        short_output = model.generate(**make_prompts([5]))
        outputs.append((pipeline("w5 w6", **GREEDY), assisted.tolist(), short_output.tolist()))
    return outputs


def test_engine_works_in_pipelines_and_as_an_assistant(
    checkpoint_with_tokenizer, make_shards, ranks
):
    for actual, expected in ranks(2).run(
        use_engine_as_model, checkpoint_with_tokenizer, make_shards(checkpoint_with_tokenizer, 2)
    ):
        assert actual == expected


@pytest.mark.parametrize(
    "overrides",
    [{}, {"max_new_tokens": 3, "eos_token_id": 9}, {"do_sample": False}, {"pad_token_id": None}],
    ids=str,
)
def test_generation_config_edits_override_the_stored_settings(overrides, source, tmp_path):
    stored = {"eos_token_id": [2, 7], "do_sample": True, "top_k": 5, "pad_token_id": 4}
    GenerationConfig(**stored).save_pretrained(source)
    shardkit.convert(source, tmp_path / "shards", 1)
    with torch.device("meta"):
        model = build_model("llama")
    for name, value in overrides.items():
        setattr(model.generation_config, name, value)
    engine = shardkit.load(tmp_path / "shards", model=model, device="cpu")
    expected = stored | overrides
    assert {name: getattr(engine.generation_config, name) for name in expected} == expected


def test_documented_on_device_example_runs_in_a_new_process(checkpoint, make_shards, tmp_path):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    blocks = re.findall(r"```python\n(.*?)```", "".join(map(Path.read_text, pages)), re.DOTALL)
    (example,) = [block for block in blocks if "OnDevice" in block]
    (tmp_path / "shards").symlink_to(make_shards(checkpoint("llama"), 1))
    program = f"{example}\nassert engine.module is model"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
