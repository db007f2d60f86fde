"""The `serve` command."""

from typing import Annotated

import typer
from typer import Option

import shardkit
from shardkit.cli.options import (
    DtypeOption,
    ModelArgument,
    RankCountOption,
    RevisionOption,
    TrustRemoteCodeOption,
)

app = typer.Typer()


@app.command()
def serve(
    shards: ModelArgument,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on. 0 selects a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="The key that clients must send. Default: $SHARDKIT_API_KEY.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Serve other machines without a key.")
    ] = False,
    enable_reload: Annotated[
        bool, Option("--enable-reload", help="Let POST /reload replace the weights. Needs a key.")
    ] = False,
    model_name: Annotated[
        str | None, Option(help="The name that requests use. Default: SHARDS.")
    ] = None,
    context_length: Annotated[
        int | None, Option(help="The most tokens in a prompt and its reply. Default: the model's.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(help="The size of the KV cache. Default: chosen from the free memory.")
    ] = None,
    max_queue_length: Annotated[
        int, Option(help="The most choices in all open requests. Further requests get a 429.")
    ] = 1024,
    drain_timeout: Annotated[
        float, Option(help="The seconds that open requests get to finish after SIGTERM.")
    ] = 20,
    dtype: DtypeOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    tp: RankCountOption = None,
    revision: RevisionOption = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    shardkit.serve(
        shards,
        host=host,
        port=port,
        api_key=api_key,
        no_auth=no_auth,
        enable_reload=enable_reload,
        model_name=model_name,
        context_length=context_length,
        cache_tokens=cache_tokens,
        max_queue_length=max_queue_length,
        drain_timeout=drain_timeout,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        tp=tp,
        revision=revision,
    )
