"""Generate from a file of prompts on a Ray cluster, with several replicas of one model.

A replica is a placement group with one actor per rank. See docs/deployment.md.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import shardkit
from shardkit import LostContact, ShardkitError

Assignment = tuple[str, list[str]]  # An actor's node ID and the GPU IDs that Ray assigned.

FAILURE_TIMEOUT_SECONDS = 3


class RankWorker:
    """The actor for one rank. Its methods import torch, so that the driver does not."""

    def get_assignment(self) -> Assignment:
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]

    def start_store(self) -> dict[str, str]:
        from torch.distributed import TCPStore

        # Binding port 0 avoids a race for a free port. `shardkit.load` reuses this server.
        address = ray.util.get_node_ip_address()
        self.store = TCPStore(address, 0, is_master=True, multi_tenant=True)
        return {"MASTER_ADDR": address, "MASTER_PORT": str(self.store.port)}

    def load(self, shards: str, environment: dict[str, str], device: str, **options: Any) -> None:
        os.environ.update(environment)
        import torch

        local_world_size = int(environment["LOCAL_WORLD_SIZE"])
        gpu_count = torch.cuda.device_count()
        if device == "cuda" and gpu_count < local_world_size:
            raise ShardkitError(
                f"torch sees {gpu_count} GPUs on {os.uname().nodename}, but this replica needs "
                f"{local_world_size} on that node. Check its driver, its torch build and Ray's "
                "--num-gpus."
            )
        from transformers import AutoTokenizer

        self.engine = shardkit.load(shards, device=device, **options)
        self.tokenizer = AutoTokenizer.from_pretrained(self.engine.module.name_or_path)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def generate(self, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        model = self.engine.module
        is_decoder_only = not model.config.is_encoder_decoder
        inputs = self.tokenizer(
            prompts,
            padding=True,
            padding_side="left" if is_decoder_only else "right",
            return_token_type_ids=False,
            return_tensors="pt",
        ).to(model.device)
        tokens = self.engine.generate(**inputs, **settings)
        prefix_length = inputs["input_ids"].shape[1] if is_decoder_only else 1
        return self.tokenizer.batch_decode(tokens[:, prefix_length:], skip_special_tokens=True)


def get_launcher_variables(rank: int, assignments: list[Assignment]) -> dict[str, str]:
    """Return the environment variables that torchrun would set for `rank`.

    Ray exposes only an actor's own GPU, but NCCL also requires those of the node's other ranks.
    """
    node_id, _ = assignments[rank]
    node_ranks = [index for index, (node, _) in enumerate(assignments) if node == node_id]
    gpu_ids = [gpu for node, gpus in assignments if node == node_id for gpu in gpus]
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(assignments)),
        "LOCAL_RANK": str(node_ranks.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(node_ranks)),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
    }


class Replica:
    def __init__(self, number: int, tp: int, *, cpus: int, gpus: int, wait: float) -> None:
        self.number = number
        bundle = {"CPU": float(cpus), "GPU": float(gpus)}
        self.placement_group = ray.util.placement_group([bundle] * tp, strategy="PACK")
        if not self.placement_group.wait(wait):
            self.stop()
            available = ray.available_resources()
            raise ShardkitError(
                f"Ray could not schedule replica {number} in {wait:g} s: it needs {tp * gpus} GPUs "
                f"and {tp * cpus} CPUs, with {available.get('GPU', 0):g} and "
                f"{available.get('CPU', 0):g} available. Add nodes, reduce --replicas, --tp or "
                "--cpus, or increase --wait."
            )
        actor_class = ray.remote(num_cpus=cpus, num_gpus=gpus)(RankWorker)
        strategies = [
            PlacementGroupSchedulingStrategy(self.placement_group, rank) for rank in range(tp)
        ]
        self.ranks = [
            actor_class.options(scheduling_strategy=strategy).remote() for strategy in strategies
        ]

    def load(self, shards: str, device: str, **options: Any) -> None:
        assignments = self.collect_results([actor.get_assignment.remote() for actor in self.ranks])
        (master_variables,) = self.collect_results([self.ranks[0].start_store.remote()])
        load_calls = [
            actor.load.remote(
                shards,
                master_variables | get_launcher_variables(rank, assignments),
                device,
                **options,
            )
            for rank, actor in enumerate(self.ranks)
        ]
        self.collect_results(load_calls)

    def generate(self, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        return self.collect_results(
            [actor.generate.remote(prompts, settings) for actor in self.ranks]
        )[0]

    def collect_results(self, calls: list[ray.ObjectRef]) -> list[Any]:
        """Return each rank's result. A failure stops the replica, since other ranks would hang."""
        pending = calls
        # A rank's crash or error makes its peers raise LostContact, which Ray may report first.
        crashes: list[str] = []
        errors: list[str] = []
        peer_errors: list[str] = []
        while pending:
            timeout = FAILURE_TIMEOUT_SECONDS if crashes + errors + peer_errors else None
            done, pending = ray.wait(pending, timeout=timeout)
            if not done:
                break
            actor_name = f"Replica {self.number}, actor {calls.index(done[0])}"
            try:
                ray.get(done)
            except RayTaskError as error:
                messages = peer_errors if isinstance(error.cause, LostContact) else errors
                messages.append(f"{actor_name}: {type(error.cause).__name__}: {error.cause}")
            except RayError as error:
                crashes.append(f"{actor_name} is lost: {' '.join(str(error).split())}")
        if failures := crashes + errors + peer_errors:
            self.stop()
            raise ShardkitError(failures[0])
        return ray.get(calls)

    def stop(self) -> None:
        """Remove the placement group, which kills its actors."""
        ray.util.remove_placement_group(self.placement_group)


def generate_all(
    replicas: list[Replica], prompts: list[str], batch_size: int, **settings: Any
) -> Iterator[str]:
    """Yield the generated texts in prompt order. Each batch runs on the next idle replica."""
    idle_replicas: SimpleQueue[Replica] = SimpleQueue()
    for replica in replicas:
        idle_replicas.put(replica)

    def generate_batch(start_index: int) -> list[str]:
        replica = idle_replicas.get()
        try:
            return replica.generate(prompts[start_index : start_index + batch_size], settings)
        finally:
            idle_replicas.put(replica)

    with ThreadPoolExecutor(len(replicas)) as pool:
        for texts in pool.map(generate_batch, range(0, len(prompts), batch_size)):
            yield from texts


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="a Hub ID, or a directory that exists on every node")
    parser.add_argument("prompts", type=Path, help="a file with one prompt per line")
    parser.add_argument("--tp", type=parse_positive_int, required=True, help="ranks per replica")
    parser.add_argument("--replicas", type=parse_positive_int, default=1)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cpus", type=parse_positive_int, default=1, help="cores per rank")
    parser.add_argument("--batch-size", type=parse_positive_int, default=8)
    parser.add_argument("--max-new-tokens", type=parse_positive_int, default=32)
    parser.add_argument("--revision", help="revision of a Hub repository")
    parser.add_argument(
        "--wait",
        type=parse_positive_int,
        default=60,
        help="timeout in seconds for scheduling a replica",
    )
    args = parser.parse_args()

    prompts = [line for line in args.prompts.read_text().split("\n") if line.strip()]
    # Actors have a different working directory.
    shards = os.path.abspath(args.shards) if os.path.exists(args.shards) else args.shards
    output_stream = sys.stdout
    with redirect_stdout(sys.stderr), ray.init(address="auto"):  # Ray logs to stdout.
        gpus = int(args.device == "cuda")
        replicas = [
            Replica(number, args.tp, cpus=args.cpus, gpus=gpus, wait=args.wait)
            for number in range(args.replicas)
        ]
        with ThreadPoolExecutor(len(replicas)) as pool:
            load_replica = partial(
                Replica.load, shards=shards, device=args.device, revision=args.revision
            )
            list(pool.map(load_replica, replicas))
        settings = {"max_new_tokens": args.max_new_tokens, "do_sample": False}
        answers = generate_all(replicas, prompts, args.batch_size, **settings)
        for prompt, answer in zip(prompts, answers, strict=True):
            print(json.dumps({"prompt": prompt, "answer": answer}), file=output_stream, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ShardkitError, OSError) as error:
        sys.exit(str(error))
