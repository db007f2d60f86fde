"""Convert a Hugging Face checkpoint once into per-rank shards, then load it on DeepSpeed.

The functions are imported on first use, so `import shardkit` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardkit.errors import LostContact, ShardkitError
from shardkit.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from shardkit.api.chat import chat
    from shardkit.api.convert import convert
    from shardkit.api.daemon import daemon
    from shardkit.api.doctor import doctor
    from shardkit.api.estimate import estimate
    from shardkit.api.export import export
    from shardkit.api.generate import generate
    from shardkit.api.inspect import inspect
    from shardkit.api.load import load
    from shardkit.api.load_zero3 import load_zero3
    from shardkit.api.merge import merge
    from shardkit.api.open_shard import open_shard
    from shardkit.api.pull import pull
    from shardkit.api.push import push
    from shardkit.api.register_family import register_family
    from shardkit.api.run import run
    from shardkit.api.serve import serve
    from shardkit.api.verify import verify

__all__ = [
    "LostContact",
    "ShardkitError",
    "chat",
    "convert",
    "daemon",
    "doctor",
    "estimate",
    "export",
    "generate",
    "inspect",
    "load",
    "load_zero3",
    "merge",
    "open_shard",
    "pull",
    "push",
    "register_family",
    "run",
    "serve",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    with disable_gc():
        return getattr(import_module(f"shardkit.api.{name}"), name)


def __dir__() -> list[str]:
    return __all__
