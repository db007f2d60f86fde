"""Checks of the compiler, nvcc and cuRAND, which DeepSpeed's CUDA op needs to build and load."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_CURAND_LIBRARY = "libcurand.so.10"


@dataclass(frozen=True)
class Check:
    """The result of one environment check, with the fix if there is one."""

    name: str
    status: Literal["ok", "note", "fail"]
    detail: str
    fix: str | None = None


def check_compiler() -> Check:
    compiler = os.environ.get("CXX", "c++")
    if compiler_path := shutil.which(compiler):
        return Check("compiler", "ok", compiler_path)
    fix = "Install g++ (apt-get install g++), or set CXX to a C++ compiler."
    return Check("compiler", "fail", f"{compiler} was not found", fix)


def check_nvcc(torch_cuda_version: str) -> Check:
    """Check that the nvcc that torch's builder would use has torch's CUDA major version."""
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        f"{cuda_home}/bin/nvcc" if cuda_home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    )
    install_advice = f"Install the CUDA {torch_cuda_version} toolkit and set CUDA_HOME to it"
    try:
        version_output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return Check("nvcc", "fail", f"{nvcc} was not found", f"{install_advice}.")
    release = re.search(r"release (\d+\.\d+)", version_output)
    if release is None or release[1].split(".")[0] != torch_cuda_version.split(".")[0]:
        version = release[1] if release else "of an unknown version"
        detail = f"{nvcc} is CUDA {version}, but torch was built for CUDA {torch_cuda_version}"
        return Check(
            "nvcc", "fail", detail, f"{install_advice}, or install a torch built for this one."
        )
    return Check("nvcc", "ok", f"{nvcc}, CUDA {release[1]}")


def _find_pip_curand() -> Path | None:
    paths = (
        path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{_CURAND_LIBRARY}")
    )
    return next(paths, None)


def load_curand() -> Check:
    """Load cuRAND, which the op links to. pip installs it outside the dynamic loader's path."""
    try:
        ctypes.CDLL(_CURAND_LIBRARY)
        return Check("cuRAND", "ok", f"{_CURAND_LIBRARY} loads")
    except OSError:
        library = _find_pip_curand()
    if library is None:
        fix = (
            "Install cuRAND, from the CUDA toolkit or pip, and add its directory to "
            "LD_LIBRARY_PATH."
        )
        return Check("cuRAND", "fail", f"ImportError: {_CURAND_LIBRARY} was not found", fix)
    fix = f"export LD_LIBRARY_PATH={library.parent}:$LD_LIBRARY_PATH"
    detail = (
        f"{_CURAND_LIBRARY} is in pip's nvidia directory but not on the loader's path, which gives "
        f"`ImportError: {_CURAND_LIBRARY}` in DeepSpeed"
    )
    try:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError as error:
        return Check("cuRAND", "fail", f"{detail}, and it does not load: {error}", fix)
    return Check("cuRAND", "note", f"{detail}. shardkit loads it from there itself", fix)
