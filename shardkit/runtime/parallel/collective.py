"""Attaching a collective to a sharded module, and checking that no call skips it.

A sharded module computes a rank-local result, which only its collective completes. `attach` makes
the module's `forward` run the collective. `require` makes a module raise if a call to it returns
without that collective, and does the same for any module that later replaces it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError

Forward = Callable[..., torch.Tensor]

# The parent module's attribute that maps a child's name to the collective that it must run.
_CHILD_COLLECTIVES = "_child_collectives"


class Collective(ABC):
    """The communication of the sharded module at `path`."""

    operation = "all-reduce"
    advice = "Use a hook, or a wrapper that calls the module and the forward that load() gave it."

    def __init__(self, path: str, communicator: Communicator) -> None:
        self.path = path
        self.communicator = communicator
        self.completed = False
        self.patched_forward: Forward | None = None

    @abstractmethod
    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Return the unsharded module's result. `local_forward` computes this rank's part."""

    def attach(self, module: nn.Module) -> None:
        """Change the class in place, so that `module` keeps its hooks and attributes."""
        self.patched_forward = vars(module).pop("forward", None)
        vars(module)["collective"] = self
        module.__class__ = _make_parallel_class(module.__class__)  # type: ignore[arg-type]

    def enforce_in_module(self, model: nn.Module, path: str) -> None:
        """Make each call to the module at `path` raise unless it runs this collective."""
        self._add_hooks(model.get_submodule(path))
        if path:
            parent_path, _, name = path.rpartition(".")
            vars(model.get_submodule(parent_path)).setdefault(_CHILD_COLLECTIVES, {})[name] = self
            _install_replacement_hook()

    def _add_hooks(self, module: nn.Module) -> None:
        # Hooks still run after the module's `forward` or class is replaced.
        module.register_forward_pre_hook(self._reset)
        module.register_forward_hook(self._check_completed, prepend=True)

    def _reset(self, _module: nn.Module, _inputs: object) -> None:
        self.completed = False

    def _check_completed(self, module: nn.Module, _inputs: object, _output: object) -> None:
        if not self.completed:
            raise ShardkitError(
                f"{type(module).__name__} returned without the {self.operation} of {self.path}, "
                f"which is sharded over {self.communicator.size} ranks. {self.advice}"
            )

    def __deepcopy__(self, _memo: object) -> Self:
        """Return `self`, so that a copy of a sharded module passes the original's checks."""
        return self


def is_collective_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), Collective)


def get_required_collectives(module: nn.Module) -> list[Collective]:
    hooks: list[Any] = list(module._forward_hooks.values())
    return [hook.__self__ for hook in hooks if is_collective_hook(hook)]


def mark_collectives_completed(module: nn.Module) -> None:
    """Record that a CUDA graph has run the collectives that a call to `module` requires."""
    for collective in get_required_collectives(module):
        collective.completed = True


@cache  # A new class for each load would make torch.compile recompile.
def _make_parallel_class(cls: type[nn.Module]) -> type[nn.Module]:
    @wraps(cls.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        collective: Any = module.collective
        local_forward = collective.patched_forward or partial(cls.forward, module)
        output: torch.Tensor = collective.run(module, local_forward, *args, **kwargs)
        collective.completed = True
        return output

    return type(cls.__name__, (cls,), {"forward": forward})


@cache  # The hook is process-wide, so it is registered once.
def _install_replacement_hook() -> None:
    def check_replacement(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or torch.compiler.is_compiling():
            return
        collective = vars(parent).get(_CHILD_COLLECTIVES, {}).get(name)
        if collective and not get_required_collectives(child):
            collective._add_hooks(child)

    register_module_module_registration_hook(check_replacement)
