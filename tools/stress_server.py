"""Send a server many requests, with disconnects and bad ones among them, then kill its ranks.

python -m tools.stress_server --requests 2000 --kills 10
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil

import shardkit
from tests.utils.chat_models import Reference, create_messages, save_chat_checkpoint
from tests.utils.daemon import use_private_socket, wait_until
from tests.utils.models import build_model
from tests.utils.server import (
    Server,
    get_reply,
    kill_rank,
    open_long_stream,
    run_server,
    send_chat,
    wait_until_idle,
)

CLIENT_COUNT = 32
PROMPT_COUNT = 64
ROUND_COUNT = 8
CONTEXT_LENGTH = 8192
OUTCOME_WEIGHTS = {"right answer": 85, "disconnect": 10, "bad request": 5}
BAD_OPTIONS: list[dict[str, Any]] = [
    {"max_tokens": CONTEXT_LENGTH},
    {"frequency_penalty": 1},
    {"temperature": -1},
    {"messages": [{"role": "user", "content": "w5"}, {"role": "system", "content": "w6"}]},
]
# After the first quarter of the requests, which warms up the allocators.
MAX_GROWTH_FRACTION = 0.02


class Case(NamedTuple):
    messages: list[dict[str, str]]
    token_count: int
    expected_text: str


def create_cases(reference: Reference) -> list[Case]:
    rng = random.Random(0)
    cases = []
    for _ in range(PROMPT_COUNT):
        words = [f"w{rng.randrange(211)}" for _ in range(rng.randint(1, 200))]
        messages = create_messages(" ".join(words))
        token_count = rng.randint(1, 24)
        cases.append(Case(messages, token_count, reference.generate_reply(messages, token_count)))
    return cases


def send_random_request(server: Server, cases: list[Case], seed: int) -> str:
    """Return the outcome. Raise if it is not the intended one."""
    rng = random.Random(seed)
    (outcome,) = rng.choices(list(OUTCOME_WEIGHTS), list(OUTCOME_WEIGHTS.values()))
    case = rng.choice(cases)
    if outcome == "right answer":
        check_reply(server, case, stream=rng.random() < 0.5)
    elif outcome == "bad request":
        try:
            send_chat(server, **rng.choice(BAD_OPTIONS))
        except openai.BadRequestError:
            return outcome
        raise AssertionError(f"The bad request with seed {seed} was accepted.")
    elif rng.random() < 0.5:
        # Distinct prompts keep filling the prefix cache.
        text = " ".join(f"w{rng.randrange(211)}" for _ in range(150))
        open_long_stream(server, messages=create_messages(text), temperature=1).close()
    else:
        try:
            send_chat(server, case.messages, max_tokens=None, timeout=rng.uniform(0.01, 0.3))
        except openai.APITimeoutError:
            return outcome
        raise AssertionError(f"The request with seed {seed} ended before its timeout.")
    return outcome


def check_reply(server: Server, case: Case, *, stream: bool = False) -> None:
    text = get_reply(server, case.messages, max_tokens=case.token_count, stream=stream)
    assert text == case.expected_text, f"{text!r}, expected {case.expected_text!r}"


def send_requests(server: Server, cases: list[Case], request_count: int) -> None:
    processes = {"server": server.process.pid}
    processes |= {f"rank {rank}": server.find_rank_process(rank).pid for rank in range(2)}
    megabytes: dict[str, list[float]] = {name: [] for name in processes}
    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        for seeds in batched(range(request_count), -(-request_count // ROUND_COUNT)):
            outcomes.update(clients.map(partial(send_random_request, server, cases), seeds))
            wait_until_idle(server)
            for name, pid in processes.items():
                megabytes[name].append(psutil.Process(pid).memory_info().rss / 1e6)
    print(f"{request_count} requests: {dict(outcomes)}")
    for name, sizes in megabytes.items():
        print(f"Resident MB of {name} after each round:", *(f"{size:.1f}" for size in sizes))
    for name, sizes in megabytes.items():
        assert sizes[-1] <= sizes[len(sizes) // 4] * (1 + MAX_GROWTH_FRACTION), f"{name} grows."
    assert server.get_metric("rank_restarts_total") == 0


def kill_ranks(server: Server, cases: list[Case], kill_count: int) -> None:
    durations = []
    for index in range(kill_count):
        kill_time = kill_rank(server, index % 2)
        check_reply(server, cases[index % len(cases)])
        durations.append(time.monotonic() - kill_time)
    print(
        f"{kill_count} rank kills. Seconds to the next right answer: median "
        f"{statistics.median(durations):.2f}, maximum {max(durations):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=10)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ranks are found by the files that they map.
    with tempfile.TemporaryDirectory() as directory, use_private_socket():
        model = build_model("llama", max_position_embeddings=CONTEXT_LENGTH)
        source = save_chat_checkpoint(model, Path(directory, "source"))
        shardkit.convert(source, Path(directory, "shards"), 2)
        cases = create_cases(Reference(source))
        with run_server(Path(directory, "shards")) as server:
            if options.requests:
                send_requests(server, cases, options.requests)
            if options.kills:
                kill_ranks(server, cases, options.kills)
            server.process.terminate()
            assert server.process.wait(120) == 0
            wait_until(lambda: not server.list_processes(), 10)


if __name__ == "__main__":
    main()
