"""Python 3.12 evaluates annotations on import. Later versions do not, which hides invalid ones."""

import importlib
import inspect
import pkgutil
from types import FunctionType

import shardkit

# Importing these runs a program or requires vLLM.
EXCLUDED_NAMES = ("__main__", "preload_hook", "integrations.vllm.")


def iter_definitions(owner, module_name):
    yield owner
    for value in list(vars(owner).values()):
        if type(value) in (classmethod, staticmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        if issubclass(type(value), (type, FunctionType)) and value.__module__ == module_name:
            yield from iter_definitions(value, module_name) if isinstance(value, type) else [value]


def test_every_annotation_can_be_evaluated():
    annotation_count = 0
    for _, name, _ in pkgutil.walk_packages(shardkit.__path__, "shardkit."):
        if not any(excluded in name for excluded in EXCLUDED_NAMES):
            for definition in iter_definitions(importlib.import_module(name), name):
                annotation_count += len(inspect.get_annotations(definition))
    assert annotation_count > 1000
