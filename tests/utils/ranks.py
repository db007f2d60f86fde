"""Rank processes that persist between tests, so that torch is imported once per rank."""

import atexit
import multiprocessing
import os
import socket
import traceback

TIMEOUT_SECONDS = 240
SPAWN_CONTEXT = multiprocessing.get_context("spawn")
# Forked ranks skip the imports, but share a hash seed, which could hide a mismatch between ranks.
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    ["shardkit.api.convert", "transformers.models.llama.modeling_llama"]
)


def _run_worker(connection, environment):
    os.environ.update(environment)
    import torch  # torch reads the environment on import, which a forked process has done already.

    torch.set_num_threads(1)
    while (task := connection.recv()) is not None:
        function, args, kwargs = task
        try:
            connection.send((function(*args, **kwargs), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


def find_free_port():
    """Return a port that the kernel assigns to no other socket until this process exits.

    A server that sets `SO_REUSEADDR`, as torch's store does, can still listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


def get_rank_environment(rank, world_size, port, backend):
    """Return a launcher's variables, under which shardkit selects `backend` even on one GPU."""
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "RANK": rank,
        "LOCAL_RANK": rank,
        "OMP_NUM_THREADS": 1,
        "HF_HUB_DISABLE_PROGRESS_BARS": 1,
    }
    if backend == "nccl":
        # NCCL allows ranks to share a GPU if their host ids differ.
        environment |= {
            "NCCL_HOSTID": f"host-{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": 1,
            "LOCAL_RANK": 0,
        }
    return {name: str(value) for name, value in environment.items()}


class RankPool:
    """Processes with a launcher's environment. `shardkit.load` initializes their process group."""

    def __init__(self, size, context=SPAWN_CONTEXT, backend="gloo"):
        import torch

        self.size = size
        self.workers = []
        self.backend = backend
        # CUDA does not survive a fork.
        self.context = SPAWN_CONTEXT if torch.cuda.is_available() else context

    def _start(self):
        context = self.context
        port = find_free_port()
        for rank in range(self.size):
            environment = get_rank_environment(rank, self.size, port, self.backend)
            parent_connection, child_connection = context.Pipe()
            process = context.Process(target=_run_worker, args=(child_connection, environment))
            process.start()
            child_connection.close()
            self.workers.append((process, parent_connection))

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank and return the results in rank order."""
        if not self.workers:
            self._start()
        try:
            for _, connection in self.workers:
                connection.send((function, args, kwargs))
            replies = []
            for rank, (_, connection) in enumerate(self.workers):
                failed = any(error for _, error in replies)
                if not connection.poll(5 if failed else TIMEOUT_SECONDS):
                    raise TimeoutError(f"rank {rank} timed out; earlier replies: {replies}")
                replies.append(connection.recv())
        except BaseException:
            self.stop()
            raise
        for rank, (_, error) in enumerate(replies):
            assert error is None, f"rank {rank} failed:\n{error}"
        return [result for result, _ in replies]

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
