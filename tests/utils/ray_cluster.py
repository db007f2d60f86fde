"""Runs the Ray recipe on a real local cluster. Start one only through `run_scenarios`.

Even with usage statistics and the dashboard off, Ray probes cloud metadata addresses. The settings
here disable the probes, and the network namespace blocks any that a later Ray version adds.
"""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import ray

from tests.utils.fake_hub import FakeHub
from tests.utils.loopback import run_isolated
from tests.utils.reference import get_error_message

RECIPE = Path(__file__).parents[2] / "recipes/ray_replicas.py"
recipe = runpy.run_path(str(RECIPE))


def run_scenarios(*args):
    # Not under pytest's temporary directory: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": directory,
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        return run_isolated(environment, _run_in_cluster, *args)


def _run_in_cluster(shards, hub_files, prompts):
    hub = FakeHub()
    hub.add("you/shards", hub_files)
    os.environ.update(hub.get_environment(Path.home() / "cache"))
    Path.home().joinpath("prompts").write_text("\n".join(prompts) + "\n\n")
    no_cluster_result = _run_script("--tp", "1")
    with ray.init("local", num_cpus=4, num_gpus=0, resources={"TPU": 0}, include_dashboard=False):
        return {
            "no cluster": no_cluster_result,
            "script": _run_script("--tp", "2", "--device", "cpu", "--batch-size", "3"),
            "too few GPUs": _run_script("--tp", "2", "--wait", "1"),
            "no GPU": get_error_message(_create_replica(0, 1).load, shards, "cuda"),
            **_run_two_replicas(shards, prompts),
        }


def _run_script(*options):
    command = [sys.executable, RECIPE, "you/shards", Path.home() / "prompts", *options]
    return subprocess.run(command, capture_output=True, text=True)


def _create_replica(index, tp):
    return recipe["Replica"](index, tp, cpus=1, gpus=0, wait=60)


def _run_two_replicas(shards, prompts):
    replicas = [_create_replica(index, 2) for index in range(2)]
    completion_order = []
    overlap_barrier = threading.Barrier(2)
    last_batch_done = threading.Event()

    def instrument_replica(replica):
        answer = replica.generate

        def answer_in_test_order(batch, settings):
            """Force the first two batches to overlap, and the first to finish last."""
            if batch[0] in (prompts[0], prompts[2]):
                overlap_barrier.wait(60)
            if batch[0] == prompts[0]:
                assert last_batch_done.wait(60)
            answers = answer(batch, settings)
            completion_order.append(replica.number)
            if batch[-1] == prompts[-1]:
                last_batch_done.set()
            return answers

        replica.generate = answer_in_test_order

    def generate_answers(replicas, prompts):
        return list(
            recipe["generate_all"](replicas, prompts, 2, max_new_tokens=32, do_sample=False)
        )

    def inject_failure(replica, action):
        def install_hook(rank):
            rank.engine.module.register_forward_pre_hook(lambda *_: action())
            generate = rank.engine.generate

            def generate_with_delay(**inputs):
                try:
                    return generate(**inputs)
                finally:
                    time.sleep(1)  # Lets the other rank's LostContact arrive first.

            rank.engine = SimpleNamespace(module=rank.engine.module, generate=generate_with_delay)

        ray.get(replica.ranks[1].__ray_call__.remote(install_hook))
        return get_error_message(generate_answers, [replica], prompts[1:2] * 5)

    for replica in replicas:
        replica.load(shards, "cpu")
        instrument_replica(replica)
    return {
        "answers": generate_answers(replicas, prompts),
        "completion order": list(completion_order),
        "failed": inject_failure(replicas[0], lambda: bytearray(2**62)),
        "other replica": generate_answers(replicas[1:], prompts[1:2]),
        "killed": inject_failure(replicas[1], lambda: os.kill(os.getpid(), signal.SIGKILL)),
    }
