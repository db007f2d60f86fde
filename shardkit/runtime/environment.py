"""Checks of the installed packages, their bytecode, the devices and the kernels, for `doctor`.

torch is imported inside the functions, so that a broken installation can be reported.
"""

import shlex
import struct
import sys
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement
from rich.filesize import decimal

from shardkit.errors import format_error
from shardkit.runtime.kernels.toolchain import Check, check_compiler, check_nvcc, load_curand

_REPORTED_PACKAGES = ("torch", "transformers", "deepspeed", "huggingface_hub", "safetensors")
# For each large package, one file that every load imports.
_BYTECODE_SAMPLES = {
    "torch": "nn/modules/module.py",
    "transformers": "modeling_utils.py",
    "deepspeed": "inference/engine.py",
    "sympy": "core/expr.py",
}
_BYTECODE_HEADER = struct.Struct("<4sII")  # PEP 552: magic number, flags, source mtime


def check_package_versions() -> Iterator[Check]:
    try:
        declared = map(Requirement, metadata.requires("shardkit") or ())
        requirements = {requirement.name: requirement for requirement in declared}
    except metadata.PackageNotFoundError:  # shardkit runs from a source checkout.
        requirements = {}
    for name in _REPORTED_PACKAGES:
        requirement = requirements.get(name, Requirement(name))
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Check(name, "fail", "not installed", f"pip install '{requirement}'")
            continue
        if requirement.specifier.contains(version, prereleases=True):
            yield Check(name, "ok", version)
        else:
            detail = f"{version}, but shardkit needs {requirement.specifier}"
            yield Check(name, "fail", detail, f"pip install '{requirement}'")


def check_bytecode() -> Check:
    """Call it before the imports, which may write bytecode that the next container lacks again."""
    uncompiled_directories = {}
    for package, relative_path in _BYTECODE_SAMPLES.items():
        spec = util.find_spec(package)
        if spec and spec.origin:
            directory = Path(spec.origin).parent
            source = directory / relative_path
            if source.exists() and not _has_valid_bytecode(source):
                uncompiled_directories[package] = str(directory.parent)
    if not uncompiled_directories:
        return Check("bytecode", "ok", "cached")
    directories = sorted(set(uncompiled_directories.values()))
    command = shlex.join([sys.executable, "-m", "compileall", "-qq", "-j0", *directories])
    return Check(
        "bytecode",
        "note",
        f"missing for {', '.join(uncompiled_directories)}, so imports are several times slower",
        f"Run `{command}` after installing, or when building the image.",
    )


def _has_valid_bytecode(source: Path) -> bool:
    try:
        with open(util.cache_from_source(source), "rb") as file:
            magic, flags, mtime = _BYTECODE_HEADER.unpack(file.read(_BYTECODE_HEADER.size))
    except (OSError, struct.error):
        return False
    is_hash_based = bool(flags & 1)
    is_current = is_hash_based or mtime == int(source.stat().st_mtime) % 2**32
    return bool(magic == util.MAGIC_NUMBER and is_current)


def check_devices() -> Iterator[Check]:
    import torch

    from shardkit.utils.memory import get_gpu_memory, get_host_memory

    host_memory = get_host_memory()
    yield Check("memory", "ok", f"{host_memory.label} has {decimal(host_memory.free_bytes)} free")
    if not torch.cuda.is_available():
        fix = (
            "For a GPU, check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
            if torch.version.cuda
            else "For a GPU, install a CUDA build of torch."
        )
        yield Check("GPU", "note", "none; models run on the CPU, without the fused kernels", fix)
        return
    for index in range(torch.cuda.device_count()):
        gpu_memory = get_gpu_memory(torch.device("cuda", index))
        yield Check("GPU", "ok", f"{gpu_memory.label}, {decimal(gpu_memory.free_bytes)} free")
    yield from _check_fused_kernels(torch.version.cuda or "")


def _check_fused_kernels(cuda_version: str) -> Iterator[Check]:
    from shardkit.runtime.kernels.op_builder import KernelUnavailableError, load_op

    toolchain_checks = [check_compiler(), check_nvcc(cuda_version), load_curand()]
    try:
        load_op()
    except KernelUnavailableError as error:
        yield from toolchain_checks
        fix = "Fix the failures above. Until then, models run without the fused kernels."
        if all(check.status != "fail" for check in toolchain_checks):
            fix = "Run `ds_report`, and check that your compiler is one that this CUDA supports."
        yield Check("fused kernels", "fail", format_error(error.__cause__ or error), fix)
    else:
        # The toolchain is not needed once the op is built, so its failures are only notes.
        for check in toolchain_checks:
            yield (
                check
                if check.status == "ok"
                else Check(check.name, "note", check.detail, check.fix)
            )
        yield Check("fused kernels", "ok", "built and loaded")
