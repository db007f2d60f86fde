"""Kill conversions and corrupt shards at random. The tests run a small sample of these trials.

python -m tools.stress --kills 100 --changes 1000
"""

import argparse
import itertools
import logging
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import shardkit
from shardkit.shards import shard_layout
from tests.utils.files import make_writable, read_directory
from tests.utils.models import build_model
from tests.utils.ranks import FORKSERVER_CONTEXT

MAX_FILE_BYTES = 3_000_000

type DirectoryContents = dict[str, bytes]


class ProcessResult(NamedTuple):
    was_killed: bool
    seconds: float


class KillInputs(NamedTuple):
    source: Path
    expected_files: DirectoryContents
    """The output of an uninterrupted conversion of `source`."""
    previous_shards: Path
    """Shards of another model, for a conversion to replace."""


def convert_to_small_files(source: Path, output_directory: Path) -> None:
    with mock.patch.object(shard_layout, "MAX_FILE_BYTES", MAX_FILE_BYTES):
        shardkit.convert(source, output_directory, tp=3, force=True)


def _install_kill_hook(call_index: int) -> None:
    """Make this process kill itself before its rename or deletion with index `call_index`."""
    call_counter = itertools.count()

    def wrap_function(function: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: Any, **kwargs: Any) -> None:
            if next(call_counter) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)
            function(*args, **kwargs)

        return wrapper

    for name in ("replace", "unlink", "rmdir"):
        setattr(os, name, wrap_function(getattr(os, name)))


def _run_child(
    source: Path, output_directory: Path, connection: Connection, die_at: int | None
) -> None:
    if die_at is not None:
        _install_kill_hook(die_at)
    connection.send(None)
    convert_to_small_files(source, output_directory)


def run_and_kill(
    source: Path, output_directory: Path, *, timeout: float | None = None, die_at: int | None = None
) -> ProcessResult:
    """Convert in a child process. Kill it after `timeout` seconds or at file operation `die_at`."""
    parent_connection, child_connection = FORKSERVER_CONTEXT.Pipe()
    # The child is forked, so that the kill interrupts the conversion and not the imports.
    process = FORKSERVER_CONTEXT.Process(
        target=_run_child, args=(source, output_directory, child_connection, die_at)
    )
    process.start()
    parent_connection.recv()
    start_time = time.perf_counter()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return ProcessResult(process.exitcode != 0, time.perf_counter() - start_time)


def read_committed_files(directory: Path) -> DirectoryContents:
    """Return the contents of `directory`, without its hidden top-level entries."""
    files = read_directory(directory)
    return {name: data for name, data in files.items() if not name.startswith(".")}


def check_after_kill(
    source: Path,
    output_directory: Path,
    expected_files: DirectoryContents,
    previous_files: DirectoryContents | None,
) -> str:
    """Assert that the output is complete or has no manifest, and that a rerun completes it.

    Return the state after the kill: "unfinished", "earlier" or "new".
    """
    try:
        shardkit.verify(output_directory)
    except shardkit.ShardkitError as error:
        assert previous_files is None, f"The previous shards were corrupted: {error}"
        assert not (output_directory / "shardkit.json").exists(), error
        state = "unfinished"
    else:
        actual_items = read_committed_files(output_directory).items()
        if expected_files.items() <= actual_items:
            state = "new"
        else:
            assert previous_files is not None and previous_files.items() <= actual_items
            state = "earlier"
    convert_to_small_files(source, output_directory)
    assert read_directory(output_directory) == expected_files
    actual_directories = {path for path in output_directory.rglob("*") if path.is_dir()}
    expected_directories = {(output_directory / name).parent for name in expected_files}
    assert actual_directories == expected_directories - {output_directory}
    return state


def prepare_kill_inputs(directory: Path, **config: int) -> KillInputs:
    """Create the inputs of a kill trial. `config` overrides the source model's config."""
    source = directory / "source"
    build_model("llama", **config).save_pretrained(source)
    convert_to_small_files(source, directory / "expected")
    other_source = directory / "other"
    build_model("gpt2").save_pretrained(other_source)
    (other_source / "LICENSE").write_text("License of the other model")
    shardkit.convert(other_source, directory / "previous", 4)
    return KillInputs(source, read_directory(directory / "expected"), directory / "previous")


def run_kill_trials(trial_count: int, directory: Path) -> Counter[str]:
    """Kill conversions at random times and count the resulting states.

    Half of the conversions write a new directory, and half replace existing shards.
    """
    source, expected_files, previous_shards = prepare_kill_inputs(
        directory, hidden_size=512, intermediate_size=2048, num_hidden_layers=6
    )
    duration = min(run_and_kill(source, directory / f"timing-{run}").seconds for run in range(2))
    output_directory = directory / "out"
    rng = random.Random(0)
    states: Counter[str] = Counter()
    while states.total() < trial_count:
        shutil.rmtree(output_directory, ignore_errors=True)
        previous_files = None
        if states.total() % 2:
            previous_files = read_directory(shutil.copytree(previous_shards, output_directory))
        if run_and_kill(source, output_directory, timeout=rng.uniform(0, duration)).was_killed:
            is_resumable = any(output_directory.rglob("*.done"))
            state = check_after_kill(source, output_directory, expected_files, previous_files)
            states[f"{state}, resumable" if is_resumable and state != "new" else state] += 1
    return states


def run_corruption_trials(trial_count: int, directory: Path) -> Counter[str]:
    """Change one byte of a shard file or the manifest, or truncate it, and count load outcomes."""
    build_model("llama").save_pretrained(directory / "source")
    shards = directory / "shards"
    shardkit.convert(directory / "source", shards, 1)
    state_dict = shardkit.load(shards, device="cpu").module.state_dict()
    expected_weights = {name: tensor.clone() for name, tensor in state_dict.items()}
    paths = [shards / "shardkit.json", *sorted(shards.glob("*/*.safetensors"))]
    rng = random.Random(0)
    outcomes: Counter[str] = Counter()
    for _ in range(trial_count):
        path = make_writable(rng.choice(paths))
        original = path.read_bytes()
        # The header is a small fraction of a file, so half of the offsets are near the start.
        offset = rng.randrange(min(len(original), rng.choice([2000, len(original)])))
        suffix = bytes([original[offset] ^ rng.randrange(1, 256)]) + original[offset + 1 :]
        path.write_bytes(original[:offset] + (suffix if rng.random() < 0.75 else b""))
        try:
            state_dict = shardkit.load(shards, device="cpu").module.state_dict()
        except shardkit.ShardkitError:
            outcomes["refused"] += 1
        else:
            for name, expected in expected_weights.items():
                assert torch.equal(state_dict[name], expected), (path, offset, name)
            outcomes["same weights"] += 1
        path.write_bytes(original)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="number of killed conversions")
    parser.add_argument("--changes", type=int, default=1000, help="number of corrupted loads")
    options = parser.parse_args()
    logging.getLogger("shardkit").setLevel("WARNING")
    with tempfile.TemporaryDirectory() as directory:
        print(
            "Killed conversions:", dict(run_kill_trials(options.kills, Path(directory))), flush=True
        )
    with tempfile.TemporaryDirectory() as directory:
        print("Corrupted loads:", dict(run_corruption_trials(options.changes, Path(directory))))


if __name__ == "__main__":
    main()
