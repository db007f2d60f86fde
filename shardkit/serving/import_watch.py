"""Warns when a forked script changes a variable too late for the preloaded imports.

The launcher avoids a fork if it finds such a change in the script's source. This covers the others:
computed names, and changes that an installed package makes.
"""

import builtins
import os
from typing import Any

from shardkit.distributed.fork_server import preload
from shardkit.errors import format_names
from shardkit.utils.logger import logger

_WATCHED_PACKAGES = frozenset({"torch", "transformers", "huggingface_hub", "deepspeed"})
# scikit-learn and lm_eval set these at import, for native libraries that are loaded later.
_IGNORED_VARIABLES = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "HF_XET_HIGH_PERFORMANCE")


def watch_preloaded_imports() -> None:
    """Compare the environment at the script's first import of each of the watched packages."""
    pending_packages = set(_WATCHED_PACKAGES & preload.report.module_names)
    if not pending_packages:  # This process was spawned.
        return
    original_import = builtins.__import__
    initial_environment = dict(os.environ)
    reported_names = set(_IGNORED_VARIABLES)

    def check_environment(package: str) -> None:
        changed_names = {name for name, _ in os.environ.items() ^ initial_environment.items()}
        if names := set(filter(preload.report.is_read_at_import, changed_names - reported_names)):
            reported_names.update(names)
            logger.warning(
                f"The script changed {format_names(names)} before it imported {package}, but "
                f"`shardkit run` had imported {package} earlier, so the change may have no effect. "
                "Export the value in the shell, or launch the script with torchrun."
            )

    def import_with_check(name: str, *args: Any, **kwargs: Any) -> Any:
        # `shardkit.load` imports all of the packages, through the loader.
        is_loader = name.startswith("shardkit.loader.")
        package = "transformers" if is_loader else name.partition(".")[0]
        if package in pending_packages:
            pending_packages.remove(package)
            check_environment(package)
            if is_loader or pending_packages.isdisjoint({"torch", "transformers"}):
                pending_packages.clear()
                if builtins.__import__ is import_with_check:
                    builtins.__import__ = original_import
        return original_import(name, *args, **kwargs)

    builtins.__import__ = import_with_check
