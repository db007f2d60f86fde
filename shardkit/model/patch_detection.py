"""Detecting layers that differ from what transformers builds, and so cannot be replaced safely."""

import re
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache, partial
from inspect import isfunction
from types import MethodType
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from shardkit.errors import ShardkitError
from shardkit.model.code_locations import (
    MODELS_PACKAGE_PREFIX,
    find_code_locations,
    get_defining_module,
    list_wrapped_functions,
)
from shardkit.model.meta import MetaModel, build_meta_model

# transformers decorates its classes with the `kernels` package.
_LIBRARY_PACKAGES = ("torch", "transformers", "kernels")
_ADDRESS_PATTERN = re.compile(r" at 0x\w+")


def is_library_function(target: Any, *extra_packages: str) -> bool:
    """Return whether `target` and every function that it wraps are defined in torch, transformers,
    kernels or `extra_packages`."""
    packages = {
        get_defining_module(function).partition(".")[0]
        for function in list_wrapped_functions(target)
    }
    return packages <= {*_LIBRARY_PACKAGES, *extra_packages}


def find_patched_modules(model: PreTrainedModel, layer_paths: Iterable[str]) -> Iterator[str]:
    """Yield the paths of modules in `layer_paths` that have a patched class, method or function."""
    module_names = {cls.__module__ for cls in type(model.base_model).__mro__}
    is_library_class = cache(partial(_is_library_class, model_module_names=module_names))
    for layer_path in layer_paths:
        for path, module in model.get_submodule(layer_path).named_modules(prefix=layer_path):
            if not is_library_class(module.__class__) or _has_instance_override(module):
                yield path


def _is_library_class(cls: type[nn.Module], model_module_names: set[str]) -> bool:
    functions = [getattr(*location) for location in find_code_locations(cls)]
    if cls.__module__.partition(".")[0] not in _LIBRARY_PACKAGES or not all(
        map(is_library_function, functions)
    ):
        return False
    # A patch can also be library code: another model's, or another class's `forward`.
    module_names = {
        cls.__module__,
        *(
            get_defining_module(inner)
            for function in functions
            for inner in list_wrapped_functions(function)
        ),
    }
    forward_names = {f"{base.__qualname__}.forward" for base in cls.__mro__}
    return cls.forward.__qualname__ in forward_names and not any(
        module_name.startswith(MODELS_PACKAGE_PREFIX)
        for module_name in module_names - model_module_names
    )


def _has_instance_override(module: nn.Module) -> bool:
    instance_callables = {name: value for name, value in vars(module).items() if callable(value)}
    methods = {name: getattr(type(module), name, None) for name in instance_callables}
    return any(
        isfunction(method) and instance_callables[name] != MethodType(method, module)
        for name, method in methods.items()
    )


def find_modified_modules(meta_model: MetaModel, layer_paths: Sequence[str]) -> Iterator[str]:
    """Yield the paths of modules in `layer_paths` whose class or settings differ from those of a
    newly built model."""
    model = meta_model.module
    prefix = meta_model.spec.prefix
    try:
        library_model = _get_library_base_model(meta_model)
    except (KeyError, ShardkitError):
        yield from layer_paths
        return
    actual_modules = dict(model.named_modules(remove_duplicate=False))
    expected_modules = dict(
        library_model.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False)
    )
    layer_prefixes = tuple(f"{layer_path}." for layer_path in layer_paths)
    for path, expected in expected_modules.items():
        if f"{path}.".startswith(layer_prefixes) and not _is_equivalent(
            actual_modules.get(path), expected
        ):
            yield path


def _get_library_base_model(model: MetaModel) -> nn.Module:
    """Return an unmodified base model. The reference has one, unless its class is the user's."""
    config = model.module.config
    base_class = getattr(transformers, str(MODEL_MAPPING_NAMES[config.model_type]))
    reference_base = getattr(model.reference, "base_model", None)
    is_library_reference = type(model.reference).__module__.startswith(MODELS_PACKAGE_PREFIX)
    if reference_base is not None and is_library_reference and type(reference_base) is base_class:
        return reference_base
    return build_meta_model(deepcopy(config), base_class, "float32")


def _is_equivalent(module: nn.Module | None, expected: nn.Module) -> bool:
    def format_setting(owner: nn.Module, name: str) -> str:
        # Methods bound to two equivalent modules are unequal, but have the same repr apart from the
        # address.
        return _ADDRESS_PATTERN.sub("", repr(getattr(owner, name, None)))

    settings = {name for name in vars(expected) if not name.startswith("_")} - {
        "config",
        "training",
    }
    return type(module) is type(expected) and all(
        format_setting(module, name) == format_setting(expected, name) for name in settings
    )
