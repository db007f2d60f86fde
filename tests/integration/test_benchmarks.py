"""Tests of the benchmark harness and report. Nothing here asserts on a measured time."""

import pytest
import torch

from benchmarks import model_trials
from benchmarks.harness import BenchmarkError, Comparison, Contender, run_comparison
from benchmarks.report import format_result
from benchmarks.results import CALL_TIME, PROCESS_TIME, ComparisonResult, MetricResult
from benchmarks.tool_trials import time_shell_script
from benchmarks.trial import build_trial_command
from tests.utils.models import load_reference_model


def run_shell_comparison(log_path, outputs, *, script='echo "$0" >> "$1"'):
    contenders = [
        Contender(name, ["sh", "-c", script, name, log_path], read_output=output.copy)
        for name, output in outputs.items()
    ]
    comparison = Comparison(title="Title", contenders=contenders, metrics=[PROCESS_TIME])
    return run_comparison(comparison, run_count=3)


def test_contenders_run_round_robin_and_print_progress(tmp_path, capsys):
    result = run_shell_comparison(tmp_path / "log", {"a": [1.0, 2.0], "b": [1.0, 2.0]})
    assert (tmp_path / "log").read_text().split() == list("ababab")
    assert "Median of 3" in format_result(result)
    assert "b: finished run 2 of 3" in capsys.readouterr().err


@pytest.mark.parametrize("value", [2.001, float("nan")])
def test_output_mismatch_raises(value, tmp_path):
    with pytest.raises(BenchmarkError, match="output of b differs"):
        run_shell_comparison(tmp_path / "log", {"a": [1.0, 2.0], "b": [1.0, value]})


def test_failed_contender_raises(tmp_path):
    with pytest.raises(BenchmarkError, match=r"a failed with exit codes \[1\]"):
        run_shell_comparison(tmp_path / "log", {"a": [1.0]}, script="false")


def test_trial_runs_after_optional_contender_fails(tmp_path):
    command = build_trial_command(time_shell_script, 'echo run >> "$1"', [tmp_path / "log"])
    contenders = [Contender("peer", ["false"], optional=True), Contender("shardkit", command)]
    comparison = Comparison(title="Title", contenders=contenders, metrics=[CALL_TIME])
    result = run_comparison(comparison, run_count=2)
    assert (tmp_path / "log").read_text().split() == ["run", "run"]
    assert len(result.metrics[0].values_by_contender["shardkit"]) == 2
    assert "| peer | failed |" in format_result(result)


def test_report_has_speedup_over_each_peer():
    metrics = [
        MetricResult("load", "s", {"shardkit": [1, 2, 9], "slow": [8, 8, 8], "fast": [1, 1, 1]}),
        MetricResult("read", "GB/s", {"shardkit": [6, 6, 6], "slow": [2, 2, 2], "fast": [8, 8, 8]}),
    ]
    run_counts = {"shardkit": 3, "slow": 3, "fast": 3}
    report = format_result(ComparisonResult("Title", run_counts, metrics, None))
    assert "| shardkit vs. slow | 4.00x | 3.00x |" in report
    assert "| shardkit vs. fast | 0.500x | 0.750x |" in report


def test_check_greedy_tokens_rejects_non_greedy_token(source):
    model = load_reference_model(source)
    input_ids = torch.arange(model_trials.PROMPT_TOKEN_COUNT)[None]
    count = 1 + model_trials.NEW_TOKEN_COUNT
    tokens = model.generate(input_ids, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    model_trials.check_greedy_tokens(model, tokens)
    tokens[0, -1] = model(tokens[:, :-1]).logits[0, -1].argmin()
    with pytest.raises(AssertionError, match="standard deviations below the maximum"):
        model_trials.check_greedy_tokens(model, tokens)
