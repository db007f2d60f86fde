"""The command line, run in a subprocess."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

import shardkit
from tests.utils.files import flip_byte, get_part_path
from tests.utils.models import load_reference_model


def run_python(*command, **options):
    command = [sys.executable, *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def run_cli(*arguments):
    return run_python("-m", "shardkit", *arguments)


def assert_single_line_error(result, text):
    assert result.returncode == 1 and result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert text in line


@pytest.fixture(scope="module")
def expected_tokens(checkpoint_with_tokenizer):
    return (
        load_reference_model(checkpoint_with_tokenizer)
        .generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:]
        .tolist()
    )


def test_convert_inspect_and_generate_output(checkpoint_with_tokenizer, expected_tokens, tmp_path):
    converted = run_cli("convert", checkpoint_with_tokenizer, tmp_path / "out", "--tp", 2)
    assert converted.returncode == 0 and "100%" in converted.stderr and "B/s" in converted.stderr
    summary = json.loads(run_cli("inspect", tmp_path / "out", "--json").stdout)
    assert (summary["source"], summary["tp"], summary["dtype"]) == (
        checkpoint_with_tokenizer.name,
        2,
        "float32",
    )
    table = run_cli("inspect", tmp_path / "out").stdout
    assert table == converted.stdout and f"{summary['ranks'][1]['bytes']:,}" in table
    prompts = "--prompt", "w5 w6 w7", "--prompt", "w9"
    result = run_cli("generate", tmp_path / "out", *prompts, "--max-new-tokens", 6, "--json")
    second_expected_tokens = (
        load_reference_model(checkpoint_with_tokenizer)
        .generate(torch.tensor([[9]]), max_new_tokens=6)[0, 1:]
        .tolist()
    )
    assert second_expected_tokens != expected_tokens
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"text": " ".join(f"w{token}" for token in token_ids), "token_ids": token_ids}
        for token_ids in (expected_tokens, second_expected_tokens)
    ]


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"shardkit {version('shardkit')}\n"


@pytest.mark.gpu
def test_generate_uses_fused_kernels_in_float16(
    checkpoint_with_tokenizer, expected_tokens, make_shards
):
    shards = make_shards(checkpoint_with_tokenizer, 2, "float16")
    result = run_cli("generate", shards, "--prompt", "w5 w6 w7", "--max-new-tokens", 6, "--json")
    assert json.loads(result.stdout)["token_ids"] == expected_tokens
    assert "at TP 2 on the fused kernels" in result.stderr


@pytest.mark.gpu
def test_op_build_failure_falls_back_with_one_line_notice(
    checkpoint_with_tokenizer, expected_tokens, make_shards, tmp_path
):
    arguments = [
        "generate",
        make_shards(checkpoint_with_tokenizer, 1, "float16"),
        "--prompt",
        "w5 w6 w7",
        "--json",
    ]
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = run_python("-m", "shardkit", *arguments, "--max-new-tokens", 6, env=environment)
    assert json.loads(result.stdout)["token_ids"] == expected_tokens
    last_line = result.stderr.splitlines()[-1]
    assert "TP layers" in last_line and "did not build" in last_line and "nvcc" in last_line


def test_corrupt_part_prints_single_line_error(checkpoint_with_tokenizer, tmp_path):
    shardkit.convert(checkpoint_with_tokenizer, tmp_path, 2)
    flip_byte(get_part_path(tmp_path, 1), -5)
    assert_single_line_error(run_cli("generate", tmp_path, "--prompt", "w5"), "Rank 1: rank-00001/")


def test_invalid_input_prints_single_line_error(checkpoint_with_tokenizer, tmp_path):
    assert_single_line_error(
        run_cli("convert", checkpoint_with_tokenizer, tmp_path, "--tp", 9),
        "tp=9 exceeds num_attention_heads=4",
    )
    assert_single_line_error(run_cli("inspect", tmp_path / "\x1b[31mred"), r"\x1b[31mred")


def test_verify_merge_and_doctor_output_and_exit_codes(shards, source, tmp_path):
    assert "matches the source" in run_cli("verify", shards, "--against", source).stdout
    assert run_cli("merge", shards, tmp_path / "merged").returncode == 0
    assert (tmp_path / "merged" / "model.safetensors").exists()
    shutil.rmtree(shards / "rank-00000")
    assert "contains only: 1." in run_cli("verify", shards).stdout
    get_part_path(shards, 1).write_bytes(b"")
    assert run_cli("verify", shards).returncode == 1
    doctor = run_cli("doctor", shards)
    assert doctor.returncode == 1 and "fail  shards" in doctor.stdout


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["inspect", "."], ["verify", "."]], ids=str
)
def test_metadata_commands_import_no_ml_library(arguments, shards):
    result = run_python("-X", "importtime", "-m", "shardkit", *arguments, cwd=shards)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "numpy"}


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_stdout_write_error_prints_single_line_error(unbuffered, shards):
    command = [
        "sh",
        "-c",
        '"$0" -m shardkit inspect "$1" --json >/dev/full',
        sys.executable,
        shards,
    ]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode and "No space left" in line


def test_closed_stdout_exits_successfully(shards):
    result = run_python("-m", "shardkit", "verify", shards, preexec_fn=lambda: os.close(1))
    assert result.returncode == 0
