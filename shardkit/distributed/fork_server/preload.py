"""Does the imports in the fork server, and records the state that they depend on."""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from shardkit.errors import format_error
from shardkit.utils.garbage_collection import disable_gc

MODULES_VARIABLE = "SHARDKIT_PRELOAD_MODULES"
# Reads by the interpreter and by native libraries cannot be recorded. tqdm scans for its prefix.
_UNRECORDED_PREFIXES = (
    *("PYTHON", "LANG", "LC_", "TZ", "LD_", "MALLOC_", "GLIBC_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "C10_", "ATEN_", "GLOG_", "CUDA_", "TQDM_"),
)


@dataclass
class PreloadReport:
    read_variables: set[str] = field(default_factory=set)
    written_variables: dict[str, str] = field(default_factory=dict)
    module_files: list[str] = field(default_factory=list)
    module_names: set[str] = field(default_factory=set)
    gpu_count: int = 0
    fork_hazard: str | None = None
    """Why a fork of this process would not work."""

    def is_read_at_import(self, name: str) -> bool:
        return name in self.read_variables or name.startswith(_UNRECORDED_PREFIXES)


# Children inherit these two. They are empty in a process that was not forked from the fork server.
report = PreloadReport()
exit_handlers: list[Callable[[], object]] = []


def preload_modules(names: Sequence[str]) -> None:
    """Import torch and the modules in `names` without initializing CUDA, and fill in `report`."""
    original_environment = dict(os.environ)
    # With this variable, torch counts GPUs through NVML instead of initializing the CUDA driver.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with disable_gc(), _record_variable_reads(report.read_variables), _record_exit_handlers():
        try:
            import torch

            report.gpu_count = torch.cuda.device_count()
            # Otherwise DeepSpeed probes every accelerator, and warns if there is none.
            os.environ.setdefault("DS_ACCELERATOR", "cuda" if report.gpu_count else "cpu")
            for name in names:
                import_module(name)
        except Exception as error:
            report.fork_hazard = f"an import failed ({format_error(error)})"
        # A collection in a child would copy every page that holds one of these objects.
        gc.freeze()
    report.fork_hazard = report.fork_hazard or find_fork_hazard()
    report.written_variables = dict(os.environ.items() - original_environment.items())
    report.module_names = set(sys.modules)
    # `__dict__` bypasses the `__getattr__` of lazy modules.
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    report.module_files = [path for path in paths if isinstance(path, str) and os.path.isabs(path)]


def find_fork_hazard() -> str | None:
    """Return why a fork of this process would not work, or None.

    Native thread pools, such as OpenBLAS's, stop in their own fork handlers.
    """
    if _is_cuda_initialized():
        return "an import initialized CUDA"
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            return f"an import started the thread {thread.name!r}, which may hold a lock"
    return None


def _is_cuda_initialized() -> bool:
    """Ask the driver, since `torch.cuda.is_initialized` does not reflect a bare `cuInit`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


class _IteratedName(str):
    """A variable name that came from iterating over `os.environ`."""


@contextmanager
def _record_variable_reads(names: set[str]) -> Iterator[None]:
    """Add each variable that is looked up by name to `names`. Copying them all does not count."""
    original_class: Any = type(os.environ)

    class RecordingEnviron(original_class):
        def __getitem__(self, name: str) -> str:
            if type(name) is str:
                names.add(name)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            return map(_IteratedName, super().__iter__())

    os.environ.__class__ = RecordingEnviron
    try:
        yield
    finally:
        os.environ.__class__ = original_class


@contextmanager
def _record_exit_handlers() -> Iterator[None]:
    """Collect `atexit` handlers in `exit_handlers`, because the fork server clears its children's.

    They are not registered here: the fork server itself has nothing to clean up.
    """
    original_register = atexit.register

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if atexit.register is original_register:  # The caller kept a reference to this function.
            return original_register(function, *args, **kwargs)
        exit_handlers.append(partial(function, *args, **kwargs))
        return function

    atexit.register = register
    try:
        yield
    finally:
        atexit.register = original_register
