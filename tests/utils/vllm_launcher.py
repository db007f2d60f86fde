"""Runs jobs on ranks of real vLLM, in its own environment and without network access."""

import json
import os
import subprocess
import time
from pathlib import Path

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
TIMEOUT_SECONDS = 900


def get_vllm_environment(directory):
    return os.environ | ENVIRONMENT | {"VLLM_CACHE_ROOT": str(directory / "vllm-cache")}


def run_vllm_jobs(tp, directory, jobs, environment=None):
    """Return each job's list of reports, one per rank. Call it through `run_isolated`.

    `jobs` maps a name to the `vllm serve` arguments of the expected and of the actual model.
    """
    (directory / "jobs.json").write_text(json.dumps(jobs))
    command = [os.environ["PYTHON_WITH_VLLM"], Path(__file__).with_name("vllm_rank.py"), directory]
    environment = get_vllm_environment(directory) | (environment or {})
    ranks = [
        subprocess.Popen([*command, str(rank), str(tp)], env=environment) for rank in range(tp)
    ]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while (codes := {rank.poll() for rank in ranks}) != {0}:
            assert codes <= {0, None} and time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    reports = [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(tp)]
    return {name: [report[name] for report in reports] for name in jobs}
