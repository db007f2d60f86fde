"""`doctor`: checks of the environment and of shards."""

import os
import py_compile
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

import shardkit
from shardkit.runtime.environment import check_bytecode
from shardkit.utils.memory import MemoryInfo
from tests.utils.files import get_part_path


def index_checks_by_name(checks):
    assert all(check.fix for check in checks if check.status == "fail")
    return {check.name: check for check in checks}


def test_valid_environment_and_shards_pass(shards):
    checks = index_checks_by_name(shardkit.doctor(shards))
    assert {"torch", "transformers", "deepspeed", "GPU", "memory", "shards"} <= checks.keys()
    assert [check for check in checks.values() if check.status == "fail"] == []


@pytest.mark.gpu
def test_fused_kernel_checks_pass_on_gpu(shards):
    checks = index_checks_by_name(shardkit.doctor(shards))
    print(*checks.values(), sep="\n")
    names = ["GPU", "compiler", "nvcc", "fused kernels", "shards"]
    assert {checks[name].status for name in names} == {"ok"}


def test_unsupported_dependency_version_fails():
    with mock.patch("importlib.metadata.requires", return_value=["transformers>=99"]):
        check = index_checks_by_name(shardkit.doctor())["transformers"]
    assert check.status == "fail" and "pip install 'transformers" in check.fix


def test_missing_or_stale_bytecode_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    assert "missing for torch, transformers, deepspeed, sympy," in check_bytecode().detail
    torch_directory = Path(find_spec("torch").origin).parent
    assert str(torch_directory.parent) in check_bytecode().fix
    py_compile.compile(torch_directory / "nn/modules/module.py")
    assert "missing for transformers, deepspeed, sympy," in check_bytecode().detail

    source = tmp_path / "sample_package" / "__init__.py"
    source.parent.mkdir()
    source.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "shardkit.runtime.environment._BYTECODE_SAMPLES", {"sample_package": "__init__.py"}
    )
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    assert check_bytecode().status == "ok"
    os.utime(source, (0, 0))
    assert index_checks_by_name(shardkit.doctor())["bytecode"].status == "note"
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    assert check_bytecode().status == "ok"


def test_oversized_or_incomplete_shards_suggest_a_fix(shards):
    low_memory = MemoryInfo("a", "the host", 600_000)
    with (
        mock.patch("shardkit.loader.preflight.get_host_memory", return_value=low_memory),
        mock.patch("shardkit.loader.preflight.get_gpu_memory", return_value=low_memory),
    ):
        assert "TP 2 would fit" in index_checks_by_name(shardkit.doctor(shards))["shards"].fix
    get_part_path(shards, 0).write_bytes(b"")
    assert "rank-00000/" in index_checks_by_name(shardkit.doctor(shards))["shards"].fix
