"""The entry point of a rank of `generate` or `chat`. The client imports it, without torch."""

import logging
import os
from multiprocessing.reduction import recv_handle

from shardkit.distributed.fork_server.child import get_client_pipe
from shardkit.loader.transfer.prefetch import prefetch_rank_files
from shardkit.serving.generate_protocol import GenerateRequest, SessionOptions
from shardkit.serving.model_location import ModelLocation


def serve_requests(model: ModelLocation, options: SessionOptions) -> None:
    """Reply to each request. An idle rank waits on its pipe, where no timeout applies."""
    pipe = get_client_pipe()
    store_path = f"/proc/self/fd/{recv_handle(pipe)}"
    redirect_library_output()
    with prefetch_rank_files(model.location, None, revision=model.revision) as prefetcher:
        from shardkit.serving.generate_handler import RequestHandler

        handler = RequestHandler(model, options, store_path, prefetcher)
        while (message := pipe.recv()) is not None:
            if isinstance(message, GenerateRequest):
                handler.handle_request(message)


def redirect_library_output() -> None:
    os.dup2(2, 1)  # DeepSpeed logs to stdout, which is reserved for the generated text.
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        logging.getLogger("transformers").setLevel(logging.ERROR)  # If it is imported already.
