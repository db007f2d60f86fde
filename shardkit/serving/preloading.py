"""The modules that a fork server imports, and the choice between the daemon and a new server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shardkit.distributed.fork_server.client import ForkClient, start_private_server
from shardkit.serving.daemon.client import connect_to_daemon

RANK_MODULES = (
    "shardkit.api.load",
    "shardkit.serving.generate_worker",
    "shardkit.serving.generate_handler",
    "shardkit.serving.http.worker.rank_loop",
    # transformers imports this lazily. Most of what it imports is common to all models.
    "transformers.models.llama.modeling_llama",
)
DAEMON_MODULES = (
    *RANK_MODULES,
    "shardkit.cli.app",
    "shardkit.api.convert",
    "shardkit.api.estimate",
    "shardkit.api.generate",
    "shardkit.api.run",
    "shardkit.serving.daemon.forwarding",
)


@contextmanager
def open_fork_server() -> Iterator[ForkClient]:
    """Connect to the daemon if it can serve this process, or else start a server for the block."""
    daemon_client = connect_to_daemon()
    server = closing(daemon_client) if daemon_client else start_private_server(RANK_MODULES)
    with server as client, client.propagate_suspension():
        yield client
