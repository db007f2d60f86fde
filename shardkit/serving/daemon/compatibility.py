"""Decides whether a fork of the daemon would behave as a process that the client starts itself."""

import os
import resource
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shardkit.distributed.fork_server.client import get_search_path

if TYPE_CHECKING:
    from shardkit.distributed.fork_server.preload import PreloadReport

type ProcessSettings = dict[str, Any]

_RESOURCE_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")
# The fork server overwrites the first. The others change with each terminal, and the libraries
# that print tables and progress bars read them again.
_IGNORED_VARIABLES = ("PYTORCH_NVML_BASED_CUDA_CHECK", "COLUMNS", "LINES")
_PACKAGE_SUFFIXES = (".dist-info", ".egg-info", ".pth")


def get_process_settings() -> ProcessSettings:
    """Return what a child of this process would inherit. The keys appear in messages."""
    return {
        "Python interpreter": (sys.prefix, os.path.realpath(sys.executable), sys.version),
        "module search path": get_search_path(),
        "CPU affinity": os.sched_getaffinity(0),
        "nice value": os.getpriority(os.PRIO_PROCESS, 0),
        "set of resource limits": [
            resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _RESOURCE_LIMITS
        ],
        "set of group ids": (os.getegid(), sorted(os.getgroups())),
        "cgroup or namespace": _get_isolation_ids(),
        "environment": dict(os.environ),
    }


class Baseline:
    """The settings and the files with which the daemon did its imports."""

    def __init__(self, settings: ProcessSettings, report: "PreloadReport") -> None:
        self._settings = settings
        self._report = report
        self._packages = _list_packages()
        self._file_versions = {path: _get_file_version(path) for path in report.module_files}

    def find_difference(self, settings: ProcessSettings) -> str | None:
        """Return why a client with `settings` cannot use the daemon, or None if it can."""
        for name, value in self._settings.items():
            if name != "environment" and settings.get(name) != value:
                return f"the {name} differs from the daemon's"
        if variable := self._find_changed_variable(settings["environment"]):
            # Only the name is reported, since the value may be a secret.
            return f"{variable}, which is read at import, differs from the daemon's"
        if packages := self._packages ^ _list_packages():
            return f"{min(packages)} was installed or removed after the daemon started"
        for path, version in self._file_versions.items():
            if _get_file_version(path) != version:
                return f"{path} changed after the daemon started"
        return None

    def _find_changed_variable(self, environment: dict[str, str]) -> str | None:
        """A client that has done the imports itself also has the values that they write."""
        original = self._settings["environment"]
        after_imports = original | self._report.written_variables
        for name in sorted({*original, *environment}.difference(_IGNORED_VARIABLES)):
            is_changed = environment.get(name) not in (original.get(name), after_imports.get(name))
            if is_changed and self._report.is_read_at_import(name):
                return name
        return None


def _get_isolation_ids() -> list[str]:
    """A fork must not escape the client's container or its job's memory and device limits."""
    isolation_ids = []
    with suppress(OSError), open("/proc/self/cgroup") as file:
        # systemd gives each login and terminal its own scope, under the same per-user limits.
        isolation_ids += [line.partition("/user.slice/")[0] for line in file]
    for namespace in ("mnt", "net", "pid", "user"):
        with suppress(OSError):
            isolation_ids.append(os.readlink(f"/proc/self/ns/{namespace}"))
    return isolation_ids


def _list_packages() -> set[str]:
    names: set[str] = set()
    for directory in sys.path:
        with suppress(OSError):
            names.update(name for name in os.listdir(directory) if name.endswith(_PACKAGE_SUFFIXES))
    return names


def _get_file_version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
