"""The command that checks the machine."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer
from typer import Argument

import shardkit
from shardkit.cli.options import TrustRemoteCodeOption
from shardkit.utils.logger import escape_control_characters

app = typer.Typer()


@app.command()
def doctor(
    shards: Annotated[
        str | None, Argument(help="Also check that these shards fit in memory.")
    ] = None,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Check versions, GPUs and the fused kernels, with a fix for each failure."""
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout.
        checks = shardkit.doctor(shards, trust_remote_code=trust_remote_code)
    for check in checks:
        print(escape_control_characters(f"{check.status:<5} {check.name:<16} {check.detail}"))
        if check.fix:
            print(escape_control_characters(f"{'':<22} -> {check.fix}"))
    if any(check.status == "fail" for check in checks):
        raise typer.Exit(1)
