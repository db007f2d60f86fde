"""Running a user's script in one process per rank."""

import ast
import socket
from pathlib import Path

from shardkit.distributed.launcher import join_ranks, start_ranks
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.serving.main_program import run_script
from shardkit.serving.preloading import open_fork_server
from shardkit.serving.script_scanner import find_import_settings


def launch_script(argv: list[str], tp: int) -> None:
    """Run the file `argv[0]` on `tp` ranks, with the variables that torchrun would set."""
    path = Path(argv[0])
    if path.is_fifo() or path.is_char_device():
        raise ShardkitError(
            f"Cannot run {path}: every rank reads it, so it must be a regular file."
        )
    with wrap_errors(f"Cannot run {argv[0]}", OSError, SyntaxError, ValueError):
        syntax_tree = ast.parse(path.read_bytes(), argv[0])
    import_settings = find_import_settings(syntax_tree, path.resolve().parent)
    with open_fork_server() as client:
        client.wait_until_ready()  # A port may not stay free for the duration of the imports.
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(find_free_port()),
            "GROUP_RANK": "0",
            # Under an outer torchrun, this would be "True", and no rank would host the store.
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        start_ranks(
            client,
            run_script,
            [argv],
            tp,
            environment=environment,
            import_settings=import_settings,
        )
        join_ranks(client)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
