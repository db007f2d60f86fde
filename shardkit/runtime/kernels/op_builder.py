"""Building and loading DeepSpeed's CUDA op.

DeepSpeed's builder runs nvcc, the compiler and ninja on every start, even with nothing to rebuild,
and blocks forever on the lock of a killed build. The op is therefore built once, in a separate
directory, and later starts only load the library.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import deepspeed
import torch
from filelock import FileLock

from shardkit.errors import format_error
from shardkit.runtime.kernels.toolchain import load_curand
from shardkit.utils.logger import logger
from shardkit.utils.paths import get_build_cache_directory

_OP_NAME = "transformer_inference"


class KernelUnavailableError(Exception):
    """The fused kernels cannot run this model. The message gives the reason."""


def _get_library_path() -> Path:
    """Return the cache path of the op for these library versions and this GPU architecture."""
    versions = (
        f"deepspeed{deepspeed.__version__}",
        f"torch{torch.__version__}",
        f"cuda{torch.version.cuda}",
        f"{sys.implementation.cache_tag}-{os.uname().machine}",
        "sm{}{}".format(*torch.cuda.get_device_capability()),
    )
    return get_build_cache_directory() / "-".join(versions) / f"{_OP_NAME}.so"


@cache
def load_op() -> Any:
    """Return the op's extension module, building it first if it is not cached."""
    try:
        from deepspeed.git_version_info import installed_ops
        from deepspeed.ops.op_builder import InferenceBuilder

        load_curand()
        if installed_ops.get(_OP_NAME):
            return InferenceBuilder().load()
        library_path = _get_library_path()
        if not library_path.exists():
            library_path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library_path.with_suffix(".lock")):
                if not library_path.exists():
                    return _build_op(InferenceBuilder(), library_path)
        spec: Any = spec_from_file_location(_OP_NAME, library_path)
        op = module_from_spec(spec)
        spec.loader.exec_module(op)
        return op
    except Exception as error:
        reason = f"DeepSpeed's CUDA op did not build or load: {format_error(error)}"
        raise KernelUnavailableError(f"{reason}; run `shardkit doctor` for the fix") from error


def _build_op(builder: Any, library_path: Path) -> Any:
    import ninja

    logger.info("Building DeepSpeed's fused kernels. This takes about a minute, once per machine.")
    with tempfile.TemporaryDirectory(dir=library_path.parent) as build_directory:
        # pip puts ninja beside the interpreter, which is on PATH only in an activated venv.
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR])
        with _override_environment(TORCH_EXTENSIONS_DIR=build_directory, PATH=path):
            op = builder.load(verbose=False)
        Path(shutil.copy(op.__file__, build_directory)).replace(library_path)
    return op


@contextmanager
def _override_environment(**values: str) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
