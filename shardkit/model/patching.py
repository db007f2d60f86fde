"""Wrapping a module's methods without hiding later changes to its class."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

Method = Callable[..., Any]


def wrap_method(module: nn.Module, name: str, make_wrapper: Callable[[Method], Method]) -> None:
    """Replace the method `name`, on this instance only, with `make_wrapper(current_method)`.

    A later wrapper runs outside an earlier one. `runtime/wrappers.py` fixes the order.
    """
    vars(module)[name] = make_wrapper(_get_late_bound_method(module, name))


def _get_late_bound_method(module: nn.Module, name: str) -> Method:
    """Return the instance's own method, or else a function that looks up the class's method on each
    call, because the class can be patched or replaced."""
    method: Method = getattr(module, name)
    if name in vars(module):
        return method

    @wraps(method)
    def call_class_method(*args: Any, **kwargs: Any) -> Any:
        return getattr(type(module), name)(module, *args, **kwargs)

    return call_class_method
