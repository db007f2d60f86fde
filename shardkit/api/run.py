"""`run`: run a Python script on every rank, on this machine."""

import os
from collections.abc import Sequence

from shardkit.errors import ShardkitError
from shardkit.serving.script_launcher import launch_script


def run(
    script: str | os.PathLike[str], arguments: Sequence[str | os.PathLike[str]] = (), *, tp: int
) -> None:
    """Run `script` with `arguments` in `tp` processes, as `torchrun --nproc-per-node` would.

    torch, transformers and DeepSpeed are imported once, before the ranks fork. If a rank fails,
    the others are stopped, and a `ShardkitError` with that rank's `exit_code` is raised.
    """
    if not isinstance(tp, int) or tp < 1:
        raise ShardkitError(f"tp is {tp!r}, expected an integer of 1 or more.")
    is_list = isinstance(arguments, Sequence) and not isinstance(arguments, str)
    if not is_list or not all(isinstance(each, str | os.PathLike) for each in arguments):
        raise ShardkitError(f"arguments is {arguments!r:.80}. Pass a list of strings.")
    launch_script([os.fspath(argument) for argument in (script, *arguments)], tp)
