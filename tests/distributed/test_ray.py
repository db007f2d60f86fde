"""recipes/ray_replicas.py. All tests share one Ray cluster, because actors start slowly."""

import json

import pytest
from transformers import AutoTokenizer

from tests.utils.files import read_directory
from tests.utils.models import build_model, load_reference_model

pytest.importorskip("ray")
from tests.utils.ray_cluster import recipe, run_scenarios

PROMPTS = ["w5 w6 w7", "w90", "w8 w200", "w3 w4 w5 w6 w7 w8 w9", "w11 w12", "w70 w2 w9 w33", "w44"]


@pytest.fixture(scope="module")
def sources(checkpoint_with_tokenizer, make_session_directory):
    """Like most decoders', GPT-Neo's tokenizer pads on the right and has no padding token."""
    directories = {name: make_session_directory(name) for name in ("gpt_neo", "flan-t5")}
    for name, directory in directories.items():
        build_model(name).save_pretrained(directory)
        AutoTokenizer.from_pretrained(checkpoint_with_tokenizer, eos_token="w210").save_pretrained(
            directory
        )
    return directories


@pytest.fixture(scope="module")
def results(sources, make_shards):
    decoder, t5 = (make_shards(source, 2) for source in sources.values())
    return run_scenarios(str(decoder), read_directory(t5), PROMPTS)


def generate_reference_answers(source):
    """Generate for one prompt at a time, so that there is no padding."""
    model = load_reference_model(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=32)[0, -32:]
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True))
    assert len(set(answers)) > 3
    return answers


@pytest.mark.slow
def test_script_matches_reference_for_hub_id(results, sources):
    assert results["script"].returncode == 0, results["script"].stderr
    rows = [json.loads(line) for line in results["script"].stdout.splitlines()]
    assert [row["prompt"] for row in rows] == PROMPTS
    assert [row["answer"] for row in rows] == generate_reference_answers(sources["flan-t5"])


@pytest.mark.slow
def test_replicas_run_concurrently_and_preserve_prompt_order(results, sources):
    assert results["answers"] == generate_reference_answers(sources["gpt_neo"])
    assert sorted(map(results["completion order"].count, (0, 1))) == [1, 3]


@pytest.mark.slow
def test_script_fails_without_running_cluster(results):
    result = results["no cluster"]
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "running Ray instance" in result.stderr


@pytest.mark.slow
def test_script_fails_if_cluster_has_too_few_gpus(results):
    result = results["too few GPUs"]
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr
    assert "replica 0 in 1 s: it needs 2 GPUs and 2 CPUs, with 0 and" in result.stderr


@pytest.mark.slow
def test_load_fails_if_actor_has_too_few_gpus(results):
    assert "actor 0" in results["no GPU"] and "sees 0 GPUs" in results["no GPU"]
    assert "needs 1" in results["no GPU"]


@pytest.mark.slow
def test_actor_failure_stops_only_its_replica(results):
    assert results["failed"].startswith("Replica 0, actor 1: MemoryError")
    assert results["other replica"] == results["answers"][1:2]


@pytest.mark.slow
def test_killed_actor_is_reported(results):
    assert results["killed"].startswith("Replica 1, actor 1 is lost")
    assert "\n" not in results["killed"]


def test_visible_devices_are_the_replicas_gpus_on_the_node():
    node_gpus = [("a", ["5"]), ("b", ["0"]), ("a", ["2"])]
    environments = [recipe["get_launcher_variables"](rank, node_gpus) for rank in range(3)]
    names = ["CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
    actual = [[environment[name] for name in names] for environment in environments]
    assert actual == [["5,2", "0", "2"], ["0", "0", "1"], ["5,2", "1", "2"]]
