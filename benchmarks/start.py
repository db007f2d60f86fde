"""Time shardkit from process start to the first token, against transformers' TP.

Each contender is a whole command, so its time includes its launcher and the exit of its ranks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import shardkit
from benchmarks import harness, inputs, loaders
from benchmarks.harness import Comparison, Contender, parse_positive_int
from benchmarks.loaders import LoadSettings
from benchmarks.model_trials import _prepare_rank
from benchmarks.report import format_result
from benchmarks.results import PROCESS_TIME
from benchmarks.trial import Output

PROMPT = "w5"
RANK_PROGRAM = "import sys, benchmarks.start as start; getattr(start, sys.argv[1])(*sys.argv[2:])"
# The harness describes one rank to each command, but these commands launch their own ranks.
HARNESS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")
# Rounding can change a random model's greedy token, so the peer's logit for each contender's token
# is compared with the peer's maximum. An arbitrary token's logit differs from it by about 1.
LOGIT_TOLERANCE = 0.15


def run_peer_rank(source: str, logits_path: str) -> None:
    model = _prepare_rank(LoadSettings(loaders.prepare_transformers, Path(source)))()
    _write_logits_and_exit(model, source, logits_path)


def run_script_rank(shards: str, logits_path: str) -> None:
    """One rank of a script that calls `load` before it imports anything else."""
    _write_logits_and_exit(shardkit.load(shards), shards, logits_path)


def _write_logits_and_exit(model: Callable, tokenizer_directory: str, logits_path: str) -> None:
    """Like the ranks of `generate`, this skips the interpreter's teardown."""
    import torch
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(tokenizer_directory)(PROMPT, return_tensors="pt")
    with torch.no_grad():
        logits = model(prompt.input_ids.to(loaders.get_device())).logits[0, -1].tolist()
    if torch.distributed.get_rank() == 0:
        Path(logits_path).write_text(json.dumps(logits))
    torch.distributed.barrier()
    os._exit(0)


def build_command(*arguments: str | Path, **variables: str | Path) -> list[str | Path]:
    """Return a command that runs with `variables` and without the harness's rank variables."""
    removals = [f"--unset={name}" for name in HARNESS_VARIABLES]
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return ["env", *removals, "HF_HUB_OFFLINE=1", *assignments, *arguments]


def build_torchrun_command(tp: int, function: Callable, *arguments: Path) -> list[str | Path]:
    return build_command(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={tp}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--monitor-interval=0.01", "--no-python"),
        *(sys.executable, "-c", RANK_PROGRAM, function.__name__, *arguments),
        OMP_NUM_THREADS=str(max(1, harness.CORE_COUNT // tp)),
    )


def build_comparison(source: Path, directory: Path, socket_directory: Path, tp: int) -> Comparison:
    shards = inputs.create_shards(source, directory, tp)
    logits_path = directory / "logits.json"
    script_logits_path = directory / "script-logits.json"
    token_path = directory / "token.json"
    log_path = directory / "generate.log"

    def read_maximum_logit() -> Output:
        return [max(json.loads(logits_path.read_text()))]

    def read_script_logit() -> Output:
        script_logits = json.loads(script_logits_path.read_text())
        return [json.loads(logits_path.read_text())[script_logits.index(max(script_logits))]]

    def read_token_logit() -> Output:
        log = log_path.read_text()
        if "without the daemon" in log or "own imports" in log:
            raise harness.BenchmarkError(f"The ranks were not forked as intended:\n{log}")
        (token_id,) = json.loads(token_path.read_text())["token_ids"]
        return [json.loads(logits_path.read_text())[token_id]]

    def build_generate_contender(name: str, runtime_directory: Path) -> Contender:
        script = 'out=$1 log=$2; shift 2; "$@" >"$out" 2>"$log" || { cat "$log"; exit 1; }'
        command = build_command(
            *(sys.executable, "-m", "shardkit", "generate", shards, f"--prompt={PROMPT}"),
            *("--max-new-tokens=1", "--json"),
            XDG_RUNTIME_DIR=runtime_directory,
        )
        redirected_command = ["sh", "-c", script, "sh", token_path, log_path, *command]
        return Contender(name, redirected_command, read_output=read_token_logit)

    peer_command = build_torchrun_command(tp, run_peer_rank, source, logits_path)
    script_command = build_torchrun_command(tp, run_script_rank, shards, script_logits_path)
    return Comparison(
        title=f"Process start to first token, {source.name}, TP {tp}, warm cache",
        contenders=[
            Contender(
                "transformers TP under torchrun", peer_command, read_output=read_maximum_logit
            ),
            Contender(
                "shardkit.load under torchrun", script_command, read_output=read_script_logit
            ),
            build_generate_contender("shardkit generate, first start", directory),
            build_generate_contender("shardkit generate, with the daemon", socket_directory),
        ],
        metrics=[PROCESS_TIME],
        input_files=inputs.list_files(source, shards),
        tolerance=LOGIT_TOLERANCE,
    )


def run_daemon_command(action: str, socket_directory: Path) -> None:
    arguments = (sys.executable, "-m", "shardkit", "daemon", action)
    command = build_command(*arguments, XDG_RUNTIME_DIR=socket_directory)
    subprocess.run(command, check=True, stdout=sys.stderr)


def main() -> None:
    # Imported here, because the peer's ranks import this module, and are timed.
    import torch

    from benchmarks.run import BUILD_KERNELS, describe_machine

    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=inputs.SHAPES, default="14GB" if has_gpu else "3GB")
    parser.add_argument("--tp", type=parse_positive_int, default=4)
    parser.add_argument("--runs", type=parse_positive_int, default=5, help="runs per contender")
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    options = parser.parse_args()
    if has_gpu:
        subprocess.run([sys.executable, "-c", BUILD_KERNELS], check=True)
    source = inputs.create_checkpoint(options.shape, options.work.absolute())
    with (
        tempfile.TemporaryDirectory(dir=source.parent) as directory,
        tempfile.TemporaryDirectory() as socket_directory,
    ):
        comparison = build_comparison(source, Path(directory), Path(socket_directory), options.tp)
        run_daemon_command("start", Path(socket_directory))
        try:
            result = harness.run_comparison(comparison, run_count=options.runs)
        finally:
            run_daemon_command("stop", Path(socket_directory))
    print(f"{describe_machine()}\n\n{format_result(result)}")


if __name__ == "__main__":
    main()
