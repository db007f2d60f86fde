"""Finding the functions that a module runs, and the attributes where a patch would replace them."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from inspect import isclass, isfunction
from typing import Any

from torch import nn

MODELS_PACKAGE_PREFIX = "transformers.models."
CodeLocation = tuple[Any, str]
"""A class or a Python module, and the name of a method or function in it."""


def get_defining_module(function: Any) -> str:
    """Return the name of the Python module that defines `function`. `__module__` is unreliable,
    because `functools.wraps` copies it."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def find_code_locations(cls: type) -> list[CodeLocation]:
    """Return the location of `cls.forward`. For a class in `transformers.models`, also return those
    of its other methods and of the functions that they call, recursively."""
    method_names = {"forward"}
    if cls.__module__.startswith(MODELS_PACKAGE_PREFIX):
        method_names |= {
            name
            for name, member in vars(cls).items()
            if isfunction(member) and not name.startswith("__")
        }
    locations: list[CodeLocation] = [(cls, name) for name in method_names]
    for owner, name in locations:  # The list grows during iteration.
        for function in list_wrapped_functions(getattr(owner, name)):
            locations += [
                location
                for location in _iter_called_functions(function)
                if location not in locations
            ]
    return locations


def list_wrapped_functions(target: Any) -> list[Any]:
    """Return `target` and the functions that its decorators wrap."""
    # The kernels package turns some functions into modules.
    functions = [type(target).forward if isinstance(target, nn.Module) else target]
    for function in functions:  # The list grows during iteration.
        inner_functions = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # An empty cell.
                inner_functions += filter(isfunction, [cell.cell_contents])
        functions += [wrapped for wrapped in inner_functions if wrapped not in functions]
    return functions


def _iter_called_functions(function: Any) -> Iterator[CodeLocation]:
    if (module_name := get_defining_module(function)).startswith(MODELS_PACKAGE_PREFIX):
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if callable(value) and not isclass(value):
                yield sys.modules[module_name], name
