"""Trials that call one shardkit function or run one shell script."""

import subprocess
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks.trial import Trial


def time_api_call(function_name: str, *, model_type: str = "llama", **arguments: object) -> Trial:
    import shardkit

    function = getattr(shardkit, function_name)
    if function_name in ("convert", "export") or "against" in arguments:
        import_module("shardkit.conversion.planner")
        import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    yield None
    function(**arguments)
    yield "call"
    return None


def time_shell_script(script: str, arguments: Sequence[Path]) -> Trial:
    yield None
    subprocess.run(["sh", "-c", script, "sh", *arguments], check=True)
    yield "call"
    return None
