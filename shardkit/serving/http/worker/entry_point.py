"""The function that each rank starts in."""

import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from shardkit.distributed.fork_server.child import get_client_pipe
from shardkit.loader.transfer.prefetch import prefetch_rank_files
from shardkit.serving.generate_worker import redirect_library_output
from shardkit.serving.http.settings import WorkerSettings
from shardkit.serving.model_location import ModelLocation


def run_worker(model: ModelLocation, settings: WorkerSettings, is_torchrun: bool) -> None:
    pipe = get_client_pipe()
    connection = Connection(recv_handle(pipe))
    store_path = f"/proc/self/fd/{recv_handle(pipe)}"
    rank = int(os.environ["RANK"])
    if rank > 0:  # The server detects the exit of rank 0 by the end of this connection.
        connection.close()
    redirect_library_output()
    store_url = (
        "env://" if is_torchrun else f"file://{store_path}?rank={rank}&world_size={model.tp}"
    )
    with prefetch_rank_files(model.location, None) as prefetcher:
        from shardkit.serving.http.worker.rank_loop import load_rank

        rank_loop = load_rank(
            model, settings, store_url, prefetcher, connection if rank == 0 else None
        )
    rank_loop.serve_commands()
