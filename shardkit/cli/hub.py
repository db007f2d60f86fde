"""The commands that upload and download shards."""

from typing import Annotated

import typer
from typer import Argument, Option

import shardkit
from shardkit.cli.options import (
    ForceOption,
    OutputArgument,
    RepoIdArgument,
    RevisionOption,
    TpSelectionOption,
)
from shardkit.cli.render import show_progress_bar
from shardkit.utils.logger import escape_control_characters

app = typer.Typer()


@app.command()
def push(
    shards: Annotated[str, Argument(help="A directory or bucket URL that holds shards.")],
    repo_id: RepoIdArgument,
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    update_card: Annotated[bool, Option("--update-card", help="Replace an existing card.")] = False,
    base_model: Annotated[
        str | None, Option(help="The card's base model, for a local source.")
    ] = None,
    drop_other_sizes: Annotated[
        bool, Option("--drop-other-sizes", help="Remove the other TP sizes.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace other shards in a bucket.")] = False,
) -> None:
    """Verify shards and publish them on the Hub or in a bucket, in one commit."""
    with show_progress_bar("Checking") as progress:
        result = shardkit.push(
            shards,
            repo_id,
            public=public,
            update_card=update_card,
            base_model=base_model,
            drop_other_sizes=drop_other_sizes,
            force=force,
            progress=progress,
        )
    suffix = f" at commit {result.commit}" if result.commit else ""
    print(escape_control_characters(f"{result.repo_id} has {result.folder}{suffix}."))


@app.command()
def pull(
    repo_id: RepoIdArgument,
    out: OutputArgument,
    ranks: Annotated[
        str | None, Option(help="The ranks to download, such as 0-3 or 0,2. Default: all.")
    ] = None,
    tp: TpSelectionOption = None,
    revision: RevisionOption = None,
    force: ForceOption = False,
) -> None:
    """Download the shards of some or all ranks to a directory."""
    directory = shardkit.pull(repo_id, out, ranks=ranks, tp=tp, revision=revision, force=force)
    print(escape_control_characters(str(directory)))
