"""The `shardkit` command. Results go to stdout; progress, logs and errors to stderr."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer
from typer import Option

import shardkit
from shardkit.cli import conversion, doctor, hub, inference, launch, serve
from shardkit.cli.command_group import CommandGroup
from shardkit.utils.logger import escape_control_characters

app = typer.Typer(
    cls=CommandGroup,
    help="Convert a Hugging Face checkpoint once into per-rank shards, and run it on DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_group in (conversion, inference, serve, hub, doctor, launch):
    app.add_typer(command_group.app)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"shardkit {version('shardkit')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Triton reports the objects frozen below as leaks, after all exit handlers have run. This
    # handler runs last and silences stderr.
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    try:
        try:
            app(prog_name="shardkit")
        finally:
            # Flush while a write error can still be reported. sys.stdout may be None.
            print(end="", flush=True)
    except (shardkit.ShardkitError, OSError) as error:
        sys.exit(f"shardkit: {escape_control_characters(str(error))}")
    finally:
        # Otherwise garbage collection at interpreter exit takes most of a second.
        gc.freeze()
