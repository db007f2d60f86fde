"""The `vllm serve` command loads shards from a bucket on its own worker processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import shardkit
from tests.utils.loopback import run_isolated
from tests.utils.seaweedfs import BUCKET, run_with_server
from tests.utils.vllm_launcher import TIMEOUT_SECONDS, get_vllm_environment
from tests.utils.vllm_models import write_checkpoint

TP = 2
URL = f"s3://{BUCKET}/qwen3"


def test_serve_command_loads_from_bucket(checkpoint_with_tokenizer, tmp_path):
    write_checkpoint(tmp_path / "source", "qwen3_moe")
    for path in checkpoint_with_tokenizer.glob("tokenizer*"):
        shutil.copy(path, tmp_path / "source")
    assert run_with_server([sys.executable, "-m", __name__, tmp_path], timeout=None) == 0
    for rank in range(TP):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert report.pop("equal") >= 20
        assert report == {"different": [], "served_model_name": URL, "imported_deepspeed": False}


def test_registration_imports_no_reader_or_storage(tmp_path):
    code = (
        "import sys; from vllm.plugins import load_general_plugins; load_general_plugins();"
        "modules = {name.split('.')[1] for name in sys.modules if name.startswith('shardkit.')};"
        "assert modules == {'errors', 'integrations', 'utils'}, modules"
    )
    command = [os.environ["PYTHON_WITH_VLLM"], "-c", code]
    environment = get_vllm_environment(tmp_path)
    assert run_isolated(environment, subprocess.call, command) == 0


def serve_from_bucket(directory):
    """Run `vllm serve` until each rank has written its report."""
    shardkit.convert(directory / "source", URL, TP)
    command = [Path(os.environ["PYTHON_WITH_VLLM"]).with_name("vllm"), "serve", URL]
    command += ["--load-format", "shardkit", "--tensor-parallel-size", str(TP)]
    command += ["--host", "127.0.0.1", "--enforce-eager"]
    command += ["--worker-cls", "tests.utils.vllm_worker.ReportingWorker"]
    environment = get_vllm_environment(directory) | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "REPORT_DIRECTORY": str(directory),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    server = subprocess.Popen(command, env=environment, process_group=0)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while len(list(directory.glob("rank-*.json"))) < TP:
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


if __name__ == "__main__":
    serve_from_bucket(Path(sys.argv[1]))
