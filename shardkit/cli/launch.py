"""The commands that start processes: `run` and `daemon`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

import shardkit
from shardkit.cli.command_group import CommandGroup
from shardkit.utils.logger import escape_control_characters

_NOT_RUNNING = "The daemon is not running."

app = typer.Typer()
daemon_app = typer.Typer(
    cls=CommandGroup,
    help="Keep the imports loaded, so that later commands start faster.",
    no_args_is_help=True,
)
app.add_typer(daemon_app, name="daemon")


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(help="A Python file.")],
    tp: Annotated[int, Option(help="The number of ranks. It must precede the script.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed to the script.")] = None,
) -> None:
    """Run a script on every rank, as torchrun does, but with the imports done once."""
    from shardkit.distributed.launcher import RankFailedError

    try:
        shardkit.run(script, arguments or (), tp=tp)
    except RankFailedError as error:
        print(f"shardkit: {escape_control_characters(str(error))}", file=sys.stderr)
        raise typer.Exit(error.exit_code) from error


@daemon_app.command("start")
def start_daemon(
    idle_timeout: Annotated[
        float, Option(help="Exit after this many seconds without a command.")
    ] = 1800,
) -> None:
    """Start the daemon, or replace one that commands from this shell cannot use."""
    shardkit.daemon("start", idle_timeout=idle_timeout)
    print_daemon_status()


@daemon_app.command("status")
def print_daemon_status() -> None:
    """Show whether the daemon is running. Exit with status 1 if it is not."""
    status = shardkit.daemon("status")
    if status is None:
        print(_NOT_RUNNING)
        raise typer.Exit(1)
    print(
        f"The daemon is running as process {status.pid}, with {status.job_count} active jobs. "
        f"It exits after {status.idle_timeout:g} s without one."
    )
    if status.mismatch:
        print(escape_control_characters(f"Commands from here do not use it: {status.mismatch}."))


@daemon_app.command("stop")
def stop_daemon() -> None:
    """Stop the daemon. Commands that are running finish first."""
    status = shardkit.daemon("stop")
    if status is None:
        print(_NOT_RUNNING)
    elif status.job_count:
        print("The daemon accepts no more commands, and exits when the running ones finish.")
    else:
        print("The daemon has stopped.")
