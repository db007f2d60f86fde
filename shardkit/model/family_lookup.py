"""Finding a model's family, including those declared in the files of `SHARDKIT_FAMILIES`."""

import os
import runpy
from functools import cache

from shardkit.errors import wrap_errors
from shardkit.plan.families import get_declarations, get_family
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec


def find_family(model_spec: ModelSpec) -> Family:
    _run_family_files()
    return get_family(model_spec)


def has_declared_family(model_type: str, *, remote_code: bool) -> bool:
    _run_family_files()
    return model_type in get_declarations(remote_code=remote_code)


def _run_family_files() -> None:
    """`SHARDKIT_FAMILIES` passes a user's families to the `shardkit` command and its ranks."""
    for path in filter(None, os.environ.get("SHARDKIT_FAMILIES", "").split(os.pathsep)):
        _run_family_file(path)


@cache
def _run_family_file(path: str) -> None:
    with wrap_errors(f"Cannot run {path} from SHARDKIT_FAMILIES", Exception):
        runpy.run_path(path)
