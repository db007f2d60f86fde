"""The recipes that port a DeepSpeed script and run lm-evaluation-harness, against transformers."""

import json

import pytest
import torch
from transformers import pipeline

from tests.utils.chat import save_chat_checkpoint
from tests.utils.ranks import find_free_port

DOCUMENTS = [
    {"question": question, "choices": ["yes", "no", "é"], "label": index % 3}
    for index, question in enumerate(["a", "a longer question", "日本", "b c", "the last one"])
]
TASK_FIELDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "completion": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["y"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.parametrize("program", ["shardkit", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_deepspeed_port_matches_the_original_pipeline(program, run, checkpoint_with_tokenizer):
    launcher = ["shardkit", "run", "--tp=2"]
    if program == "deepspeed":
        if torch.cuda.device_count() == 1:
            pytest.skip("DeepSpeed's launcher requires one GPU per rank")
        address = ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
        launcher = ["deepspeed", "--num_gpus=2", *address]
    generator = pipeline("text-generation", model=checkpoint_with_tokenizer, device="cpu")
    (expected,) = generator("w5 w6", do_sample=False, max_new_tokens=32)
    script = ["recipes/from_deepspeed.py", checkpoint_with_tokenizer, "--prompt=w5 w6"]
    output = run(*launcher, *script)
    assert output.splitlines().count(expected["generated_text"]) == 1


@pytest.fixture
def task_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    directory = tmp_path / "tasks"
    directory.mkdir()
    (directory / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    for name, fields in TASK_FIELDS.items():
        common_fields = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(directory / "data.jsonl")}},
            "test_split": "test",
            "doc_to_text": "question",
        }
        (directory / f"{name}.yaml").write_text(json.dumps(common_fields | fields))
    return directory


@pytest.mark.slow
def test_lm_eval_on_shards_matches_the_checkpoint(run, make_shards, task_directory, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    source = tmp_path / "source"
    save_chat_checkpoint(source, tie_word_embeddings=True)
    expected = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(source)},
        tasks=list(TASK_FIELDS),
        task_manager=TaskManager(include_path=str(task_directory), include_defaults=False),
        device="cpu",
    )
    script = ["recipes/evaluate_shards.py", make_shards(source, 2), *TASK_FIELDS]
    options = [f"--include-path={task_directory}", f"--output={tmp_path / 'results.json'}"]
    output = run("shardkit", "run", "--tp=2", *script, *options, "--batch-size=2")
    assert output.count("exact_match") == 1
    actual = json.loads((tmp_path / "results.json").read_text())
    assert actual["results"] == expected["results"]
    assert list_responses(actual, "completion") == list_responses(expected, "completion")
    actual_scores, expected_scores = (
        [score for score, _ in list_responses(results, "choice")] for results in (actual, expected)
    )
    assert len(actual_scores) == 15 and actual_scores == pytest.approx(expected_scores, rel=1e-5)


def list_responses(results, task):
    return [each for sample in results["samples"][task] for each in sample["filtered_resps"]]
