"""Detecting changes to a layer that the fused kernels would bypass, such as an added adapter."""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from shardkit.model.code_locations import CodeLocation
from shardkit.runtime.parallel import spmd
from shardkit.runtime.parallel.collective import is_collective_hook


def snapshot_layer(
    layer: nn.Module,
    find_code_locations: Callable[[type], list[CodeLocation]],
    *,
    track_buffer_edits: bool = True,
    ignored_attributes: Sequence[str] = (),
) -> Callable[[], bool]:
    """Return a fast function that reports whether the layer's modules, code, attributes, tensors
    and hooks are unchanged since this call."""
    modules = list(layer.modules())
    tables: list[Any] = [
        table
        for module in modules
        for table in (vars(module), module._modules, module._parameters)
        if table
    ]
    tables += [module._buffers for module in modules[1:] if module._buffers]
    table_copies = [dict(table) for table in tables]
    buffers = [buffer for child in layer.children() for buffer in child.buffers()]
    tensors = [*layer.parameters(), *buffers]
    addresses = [tensor.data_ptr() for tensor in tensors]
    # The kernels read the weights directly, but recompute masks and rotary embeddings, so they
    # would miss an in-place edit of a buffer.
    versions = [
        (buffer, buffer._version)
        for buffer in buffers
        if track_buffer_edits and not buffer.is_inference()
    ]
    classes = list(map(type, modules))
    locations = list({location for cls in set(classes) for location in find_code_locations(cls)})
    functions = list(starmap(getattr, locations))
    hooks = _list_hook_tables(layer)
    passive_hooks = [
        {key: hook for key, hook in table.items() if _is_passive(hook)} for table in hooks
    ]

    def is_unchanged() -> bool:
        for name in ignored_attributes:
            table_copies[0][name] = tables[0][name]
        try:
            if tables != table_copies:  # This is fast, because identical objects are not compared.
                return False
        except RuntimeError:  # Comparing two different tensors raises.
            return False
        if list(map(type, modules)) != classes or list(starmap(getattr, locations)) != functions:
            return False
        if versions and any(buffer._version != version for buffer, version in versions):
            return False
        return list(map(Tensor.data_ptr, tensors)) == addresses and (
            hooks == passive_hooks or not has_active_hooks(layer)
        )

    return is_unchanged


def has_active_hooks(layer: nn.Module) -> bool:
    """Return whether a hook would be lost if the layer's submodules were not called."""
    tables = _list_hook_tables(layer)
    return not all(_is_passive(hook) for table in tables for hook in table.values())


def _list_hook_tables(layer: nn.Module) -> list[dict[int, Any]]:
    _, *submodules = layer.modules()
    tables: list[dict[int, Any]] = [_global_forward_hooks, _global_forward_pre_hooks]
    for module in submodules:
        tables += [module._forward_hooks, module._forward_pre_hooks]
    return tables


def _is_passive(hook: object) -> bool:
    """Return whether the kernels may skip `hook`. transformers leaves output recording hooks on
    attention modules, which do nothing unless a call requests attentions. The SPMD hooks do
    nothing inside a forward pass."""
    return is_collective_hook(hook) or getattr(hook, "__module__", "").startswith(
        ("transformers.", spmd.__name__)
    )
