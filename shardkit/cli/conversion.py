"""The commands that plan, write and check shards."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

import shardkit
from shardkit.cli.options import (
    AdapterOption,
    DtypeOption,
    ForceOption,
    JsonOption,
    OutputArgument,
    RevisionOption,
    ShardsArgument,
    SourceArgument,
    SubfolderOption,
    TpOption,
    TpSelectionOption,
    TrustRemoteCodeOption,
    VariantOption,
)
from shardkit.cli.render import print_estimate, print_summary, show_progress_bar
from shardkit.plan.quantization_presets import PRESETS
from shardkit.utils.logger import escape_control_characters

app = typer.Typer()


@app.command()
def convert(
    source: SourceArgument,
    out: OutputArgument,
    tp: TpOption,
    adapter: AdapterOption = None,
    dtype: DtypeOption = None,
    quantize: Annotated[
        str | None,
        Option(
            metavar="|".join(PRESETS),
            help="Quantize the weights. int4 is uncalibrated, and loses the most accuracy.",
        ),
    ] = None,
    dequantize: Annotated[
        bool, Option("--dequantize", help="Write plain shards of a quantized source.")
    ] = False,
    revision: RevisionOption = None,
    variant: VariantOption = None,
    subfolder: SubfolderOption = None,
    architecture: Annotated[
        str | None, Option(metavar="CLASS", help="The model's class, in place of the config's.")
    ] = None,
    text_only: Annotated[
        bool, Option("--text-only", help="Keep only the language model of a multimodal model.")
    ] = False,
    trust_remote_code: TrustRemoteCodeOption = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan; write nothing.")] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into one shard per rank."""
    # A model's code may print.
    with redirect_stdout(sys.stderr), show_progress_bar("Writing shards") as progress:
        summary = shardkit.convert(
            source,
            out,
            tp,
            adapter=adapter,
            dtype=dtype,
            quantize=quantize,
            dequantize=dequantize,
            revision=revision,
            variant=variant,
            subfolder=subfolder,
            architecture=architecture,
            text_only=text_only,
            trust_remote_code=trust_remote_code,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    print_summary(summary, as_json=as_json)


@app.command()
def estimate(
    source: SourceArgument,
    gpu_memory: Annotated[
        str | None, Option(help="One GPU's memory, such as 80GB. Default: this machine's.")
    ] = None,
    context_length: Annotated[int, Option(help="The tokens in each sequence.")] = 4096,
    batch_size: Annotated[int, Option(help="The number of sequences.")] = 1,
    dtype: DtypeOption = None,
    revision: RevisionOption = None,
    variant: VariantOption = None,
    subfolder: SubfolderOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show the weights and KV cache of the largest rank at each TP size."""
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout.
        result = shardkit.estimate(
            source,
            gpu_memory=gpu_memory,
            context_length=context_length,
            batch_size=batch_size,
            dtype=dtype,
            revision=revision,
            variant=variant,
            subfolder=subfolder,
            trust_remote_code=trust_remote_code,
        )
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print_estimate(result)


@app.command()
def inspect(
    shards: ShardsArgument,
    tp: TpSelectionOption = None,
    revision: RevisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the source, TP size, dtype, quantization and bytes per rank."""
    print_summary(shardkit.inspect(shards, tp=tp, revision=revision), as_json=as_json)


@app.command()
def verify(
    shards: ShardsArgument,
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="Compare the values with a checkpoint's.")
    ] = None,
    adapter: AdapterOption = None,
    revision: RevisionOption = None,
    variant: VariantOption = None,
    subfolder: SubfolderOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Check sizes, headers and checksums, and list every invalid file."""
    with show_progress_bar("Checking") as progress:
        result = shardkit.verify(
            shards,
            against=against,
            adapter=adapter,
            revision=revision,
            variant=variant,
            subfolder=subfolder,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    rank_status = f"All {result.tp} ranks are present"
    if len(result.ranks) < result.tp:
        rank_list = ", ".join(map(str, result.ranks))
        rank_status = f"Of {result.tp} ranks, the directory contains only: {rank_list}"
    print(f"{rank_status}. Every file is valid{' and matches the source' if against else ''}.")


@app.command()
def merge(shards: ShardsArgument, out: OutputArgument) -> None:
    """Write the shards back as an ordinary Hugging Face checkpoint."""
    with show_progress_bar("Writing the checkpoint") as progress:
        print(escape_control_characters(str(shardkit.merge(shards, out, progress=progress))))


@app.command()
def export(
    source: SourceArgument,
    out: OutputArgument,
    tp: TpOption,
    engine: Annotated[str, Option(help="The target engine: vllm.")],
    dtype: DtypeOption = None,
    revision: RevisionOption = None,
    variant: VariantOption = None,
    subfolder: SubfolderOption = None,
) -> None:
    """Write one shard per rank in another engine's own format."""
    with show_progress_bar("Exporting") as progress:
        directory = shardkit.export(
            source,
            out,
            tp,
            engine=engine,
            dtype=dtype,
            revision=revision,
            variant=variant,
            subfolder=subfolder,
            progress=progress,
        )
    print(escape_control_characters(str(directory)))
