"""`serve`: an OpenAI-compatible HTTP server for a model on tensor-parallel ranks."""

import os
from importlib.util import find_spec

from shardkit import dtypes
from shardkit.errors import ShardkitError
from shardkit.serving.http.settings import API_KEY_VARIABLE, ServerSettings, WorkerSettings


def serve(
    shards: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    no_auth: bool = False,
    enable_reload: bool = False,
    model_name: str | None = None,
    context_length: int | None = None,
    cache_tokens: int | None = None,
    max_queue_length: int = 1024,
    drain_timeout: float = 20,
    dtype: object = None,
    trust_remote_code: bool = False,
    tp: int | None = None,
    revision: str | None = None,
) -> None:
    """Start the ranks and serve requests. Return once SIGTERM or SIGINT has drained them.

    `api_key` defaults to `SHARDKIT_API_KEY`. A `host` that other machines can reach needs a key or
    `no_auth`, and `enable_reload` needs a key. `model_name` is the name that requests use, by
    default `shards`. `context_length` limits the tokens of a prompt and its reply, `cache_tokens`
    sizes the KV cache, and `max_queue_length` limits the choices of all open requests.
    """
    settings = ServerSettings(
        host=host,
        port=port,
        model_name=model_name or os.fspath(shards),
        api_key=os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key,
        no_auth=no_auth,
        enable_reload=enable_reload,
        max_queue_length=max_queue_length,
        drain_timeout=drain_timeout,
    )
    worker_settings = WorkerSettings(
        dtype=dtypes.parse_target_dtype(dtype),
        trust_remote_code=trust_remote_code,
        context_length=context_length,
        cache_tokens=cache_tokens,
    )
    for package in ("fastapi", "prometheus_client", "uvicorn"):
        if find_spec(package) is None:
            raise ShardkitError(f"serve needs {package}. Run `pip install 'shardkit[serve]'`.")
    from shardkit.serving.http.server import run_server

    run_server(os.fspath(shards), settings, worker_settings, tp=tp, revision=revision)
