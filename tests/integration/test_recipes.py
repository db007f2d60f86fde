"""Runs each recipe on a tiny model."""

import json
import os
import sys

import pytest
import torch
from transformers import AutoTokenizer

import shardkit
from tests.utils.files import read_directory
from tests.utils.models import build_model, load_reference_model
from tests.utils.ranks import find_free_port
from tests.utils.reference import DEVICES

REPO_ID = "you/shards"
PROMPT = "w5 w6 w7"
# Runs its command once for each of two nodes, each with its own temporary directory.
FAKE_SRUN = """#!/usr/bin/env bash
for node in 0 1; do
    SLURM_NODEID=$node TMPDIR=$NODES/$node HF_HUB_CACHE=$NODES/$node/cache "$@" & jobs+=($!)
done
wait "${jobs[0]}" && wait "${jobs[1]}"
"""


@pytest.fixture
def expected_text(checkpoint_with_tokenizer):
    model = load_reference_model(checkpoint_with_tokenizer)
    tokens = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=32)[0]
    return " ".join(f"w{token}" for token in tokens.tolist())


@pytest.mark.slow
def test_publish_known_pushes_every_tp_size(hub, run, checkpoint_with_tokenizer):
    hub.add("EleutherAI/gpt-neo-2.7B", read_directory(checkpoint_with_tokenizer))
    run("recipes/publish-known.sh", "gpt-neo-2.7b", REPO_ID, UPDATE_CARD="1")
    summaries = [shardkit.inspect(REPO_ID, tp=tp) for tp in (1, 2, 4)]
    assert {(s.source, s.dtype) for s in summaries} == {("EleutherAI/gpt-neo-2.7B", "float16")}
    assert b"| `tp4` |" in hub.repos[REPO_ID].files["README.md"]
    assert hub.repos[REPO_ID].private


@pytest.mark.slow
def test_publish_known_quantizes_bloom(hub, run, checkpoint):
    source = checkpoint("bloom", num_attention_heads=8)
    hub.add("bigscience/bloom", read_directory(source))
    run("recipes/publish-known.sh", "bloom-176b-int8", REPO_ID)
    summaries = [shardkit.inspect(REPO_ID, tp=tp) for tp in (4, 8)]
    assert {(each.quantized_with, each.dtype) for each in summaries} == {("int8", "bfloat16")}
    assert b"`--quantize int8`" in hub.repos[REPO_ID].files["README.md"]


def add_master_address(*launcher):
    return [*launcher, "--master_addr", "127.0.0.1", "--master_port", find_free_port()]


@pytest.fixture
def run_generate(run, tmp_path):
    """Return a function that runs generate.py without a compiler and returns its output lines."""
    extensions_directory = tmp_path / "extensions"
    environment = {
        "CXX": "false",
        "PATH": os.path.dirname(sys.executable),
        "TORCH_EXTENSIONS_DIR": extensions_directory,
    }

    def run_recipe(shards, *launcher):
        output = run(*launcher, "recipes/generate.py", shards, "--prompt", PROMPT, **environment)
        assert not extensions_directory.exists()
        return output.splitlines()

    return run_recipe


def test_generate_without_launcher(
    run_generate, checkpoint_with_tokenizer, make_shards, expected_text
):
    assert expected_text in run_generate(make_shards(checkpoint_with_tokenizer, 1), sys.executable)


@pytest.mark.slow
def test_generate_with_deepspeed_launcher(
    run_generate, checkpoint_with_tokenizer, make_shards, expected_text
):
    if torch.cuda.device_count() == 1:
        pytest.skip("DeepSpeed's launcher requires one GPU per rank")
    shardkit.push(make_shards(checkpoint_with_tokenizer, 2), REPO_ID)
    assert expected_text in run_generate(REPO_ID, *add_master_address("deepspeed", "--num_gpus", 2))


def test_generate_command_accepts_repo_id(
    run, checkpoint_with_tokenizer, make_shards, expected_text
):
    for tp in (2, 3):
        shardkit.push(make_shards(checkpoint_with_tokenizer, tp), REPO_ID)
    output = run("shardkit", "generate", REPO_ID, "--prompt", PROMPT, "--json")
    assert f"{PROMPT} {json.loads(output)['text']}" == expected_text


@pytest.mark.slow
def test_two_nodes_match_single_node(
    run, run_generate, checkpoint_with_tokenizer, make_shards, expected_text, tmp_path
):
    """The Slurm job runs torchrun on each node, which has only its local ranks' files."""
    shardkit.push(make_shards(checkpoint_with_tokenizer, 4), REPO_ID)
    assert expected_text in run_generate(
        REPO_ID, *add_master_address("torchrun", "--nproc-per-node", 4)
    )
    for name, script in {"srun": FAKE_SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    for node in "01":
        (tmp_path / node).mkdir()
    environment = {
        "SLURM_GPUS_PER_NODE": "h100:2",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "n",
    }
    environment |= {"NODES": str(tmp_path), "MASTER_PORT": str(find_free_port()), "USER": "user"}
    output = run("bash", "recipes/two-nodes.sbatch", REPO_ID, "--prompt", PROMPT, **environment)
    assert expected_text in output.splitlines()
    ranks_by_node = [
        shardkit.verify(tmp_path / node / "shardkit-user/you--shards").ranks for node in "01"
    ]
    assert ranks_by_node == [[0, 1], [2, 3]]


@pytest.fixture(params=DEVICES)
def run_torchrun(request, run):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("DeepSpeed selects the GPU if there is one")
    return lambda world_size, *script: run(
        *add_master_address("torchrun", "--nproc-per-node", world_size), *script
    )


@pytest.mark.slow
def test_zero_inference_matches_reference(run_torchrun, checkpoint_with_tokenizer, expected_text):
    prompts = ["--prompt", "w9", "--prompt", PROMPT, "--prompt", PROMPT]
    script = [
        "recipes/zero_inference.py",
        checkpoint_with_tokenizer,
        *prompts,
        "--dtype=fp32",
        "--offload",
    ]
    output = run_torchrun(1 if torch.cuda.device_count() == 1 else 2, *script)
    texts = dict(line.split(": ", 1) for line in output.splitlines() if line[1:4] == ": w")
    assert texts.pop("0").startswith("w9 w")
    assert texts == {"1": expected_text, "2": expected_text}


@pytest.mark.slow
def test_finetune_t5_reduces_loss(run_torchrun, checkpoint_with_tokenizer, tmp_path):
    source = tmp_path / "t5"
    pairs = tmp_path / "pairs.jsonl"
    output_directory = tmp_path / "tuned"
    build_model("t5", dropout_rate=0.0).save_pretrained(source)
    AutoTokenizer.from_pretrained(checkpoint_with_tokenizer, pad_token="w0").save_pretrained(source)
    pairs.write_text(4 * '{"input": "w5 w6", "target": "w7 w8"}\n{"input": "w9", "target": "w3"}\n')
    source_files = read_directory(source)
    options = ["--epochs=20", "--learning-rate=0.02"]
    if not torch.cuda.is_available():  # Trainer supports bfloat16 only on a GPU.
        options.append("--fp32")
    run_torchrun(1, "recipes/finetune_t5.py", source, pairs, output_directory, *options)
    batch = {"input_ids": torch.tensor([[5, 6]]), "labels": torch.tensor([[7, 8]])}
    initial_loss = load_reference_model(source)(**batch).loss.item()
    final_loss = load_reference_model(output_directory)(**batch).loss.item()
    assert final_loss < initial_loss / 2
    assert read_directory(source) == source_files
