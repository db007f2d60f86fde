"""The compiler, nvcc and cuRAND checks."""

import ctypes
import shutil
import sys
from pathlib import Path

import pytest

from shardkit.runtime.kernels import toolchain


def test_missing_compiler_fails(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    check = toolchain.check_compiler()
    assert check.status == "fail" and "g++" in check.fix


@pytest.mark.parametrize(
    ("release", "status", "detail"),
    [
        (None, "fail", "nvcc was not found"),
        ("12.4", "fail", "is CUDA 12.4, but"),
        ("13.1", "ok", "13.1"),
    ],
)
def test_nvcc_major_version_must_match_torch(release, status, detail, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if release:
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}'")
        nvcc.chmod(0o755)
    check = toolchain.check_nvcc("13.0")
    assert check.status == status and detail in check.detail


def test_curand_is_loaded_from_pip_directory(tmp_path, monkeypatch):
    """A copy of libm substitutes for cuRAND, under a name that is not in the loader's cache."""
    monkeypatch.setattr(toolchain, "_CURAND_LIBRARY", "libcurand.so.99")
    assert toolchain.load_curand().status == "fail"
    directory = tmp_path / "nvidia" / "cu13" / "lib"
    directory.mkdir(parents=True)
    ctypes.CDLL("libm.so.6")
    maps = Path("/proc/self/maps").read_text().split()
    shutil.copy(
        next(path for path in maps if "/libm.so" in path or "/libm-" in path),
        directory / "libcurand.so.99",
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    check = toolchain.load_curand()
    assert "ImportError: libcurand" in check.detail and f"LD_LIBRARY_PATH={directory}" in check.fix
    assert str(directory) in Path("/proc/self/maps").read_text()
