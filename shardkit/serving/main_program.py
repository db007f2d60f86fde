"""Runs code in a forked process as the interpreter runs its main program."""

import builtins
import ctypes
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from shardkit.distributed.launcher import wait_for_root_cause
from shardkit.serving.import_watch import watch_preloaded_imports


def call_as_main(function: Callable[[], object]) -> int:
    """Call `function`, report how it ended as the interpreter would, and return the exit code."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        function()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        vars(sys)["last_exc"] = error
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        wait_for_root_cause(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def run_script(argv: list[str]) -> None:
    """Run the file `argv[0]` as `__main__`, then exit the process."""
    path = os.path.abspath(argv[0])
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # A rank is terminated when another fails, and its output must not be left in a buffer.
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True)  # Logging handlers keep this stream.
    unbuffered_file = io.FileIO(1, "w", closefd=False)
    sys.stdout = io.TextIOWrapper(
        unbuffered_file, stdout.encoding, stdout.errors, write_through=True
    )
    watch_preloaded_imports()
    exit_code = call_as_main(lambda: _execute_main_module(path))
    gc.unfreeze()  # Otherwise Triton reports the frozen objects as leaks.
    # multiprocessing would call os._exit. A script relies on the interpreter's own shutdown, which
    # joins its threads, calls its exit handlers and flushes the files that it left open.
    ctypes.pythonapi.Py_Exit(exit_code)


def _execute_main_module(path: str) -> None:
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    module = ModuleType("__main__")
    module.__file__ = path
    module.__loader__ = SourceFileLoader("__main__", path)
    vars(module)["__builtins__"] = builtins
    sys.modules.update(__main__=module, __mp_main__=module)
    exec(code, vars(module))
