"""The commands that run a model."""

import json
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Option

import shardkit
from shardkit.cli.options import (
    DtypeOption,
    KernelInjectOption,
    ModelArgument,
    RankCountOption,
    RevisionOption,
    TrustRemoteCodeOption,
)

MaxNewTokensOption = Annotated[int, Option(help="Stop after this many tokens.")]
TemperatureOption = Annotated[
    float | None, Option(help="Sample at this temperature. Default: greedy decoding.")
]
TopPOption = Annotated[float | None, Option(help="Sample with this top-p (nucleus) threshold.")]
SeedOption = Annotated[int | None, Option(help="The random seed for sampling.")]

app = typer.Typer()


@app.command()
def generate(
    shards: ModelArgument,
    prompt: Annotated[
        list[str] | None, Option(help="The text to continue. Repeat for more prompts.")
    ] = None,
    prompt_file: Annotated[
        str | None,
        Option(metavar="FILE", help="One prompt per line, or - for stdin. Implies --json."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Apply the model's chat template to each prompt.")
    ] = False,
    image: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="An image that every prompt refers to. Repeat for more."),
    ] = None,
    max_new_tokens: MaxNewTokensOption = 32,
    batch_size: Annotated[
        int | None, Option(help="Prompts per batch. Default: 16 for --prompt-file, otherwise 1.")
    ] = None,
    kernel_inject: KernelInjectOption = None,
    dtype: DtypeOption = None,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    tp: RankCountOption = None,
    revision: RevisionOption = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per prompt.")] = False,
) -> None:
    """Start the ranks and continue each prompt."""
    if (prompt is None) == (prompt_file is None):
        raise typer.BadParameter("pass exactly one.", param_hint=["--prompt", "--prompt-file"])
    options: dict[str, Any] = {
        "chat": chat,
        "image": image,
        "max_new_tokens": max_new_tokens,
        "batch_size": batch_size,
        "kernel_inject": kernel_inject,
        "dtype": dtype,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "trust_remote_code": trust_remote_code,
        "tp": tp,
        "revision": revision,
    }
    if prompt_file is not None:
        with closing(shardkit.generate(shards, prompt_file=prompt_file, **options)) as results:
            _print_json_lines(results)
    elif as_json:
        _print_json_lines(shardkit.generate(shards, prompt or [], **options))
    else:
        shardkit.generate(shards, prompt or [], stream=sys.stdout, **options)


def _print_json_lines(results: Iterable[Any]) -> None:
    for result in results:
        print(json.dumps(asdict(result)), flush=True)


@app.command()
def chat(
    shards: ModelArgument,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    max_new_tokens: MaxNewTokensOption = 2048,
    kernel_inject: KernelInjectOption = None,
    dtype: DtypeOption = None,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    tp: RankCountOption = None,
    revision: RevisionOption = None,
) -> None:
    """Chat with a model in the terminal.

    Each line is one message. Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D
    exits.
    """
    shardkit.chat(
        shards,
        system=system,
        max_new_tokens=max_new_tokens,
        kernel_inject=kernel_inject,
        dtype=dtype,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        trust_remote_code=trust_remote_code,
        tp=tp,
        revision=revision,
    )
