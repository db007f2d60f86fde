"""Comparisons of the time per generated token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from benchmarks import inputs, loaders, model_trials
from benchmarks.harness import Comparison, Contender
from benchmarks.loaders import LoadSettings
from benchmarks.model_trials import DecodeCase
from benchmarks.results import Measurement, Metric
from benchmarks.trial import build_trial_command
from benchmarks.workload import LOGIT_TOLERANCE, Workload

FIRST_CASE = DecodeCase(batch_size=1)


def _get_first_token_milliseconds(run: Measurement) -> float:
    return 1e3 * run.phase_seconds[f"prefill {FIRST_CASE.name}"]


def _compute_token_milliseconds(case: DecodeCase, run: Measurement) -> float:
    seconds = run.phase_seconds[f"generate {case.name}"] - run.phase_seconds[f"prefill {case.name}"]
    return 1e3 * seconds / model_trials.NEW_TOKEN_COUNT


def _compute_setup_seconds(run: Measurement) -> float:
    """Return the first call's extra time, which is spent capturing or compiling."""
    seconds = run.phase_seconds
    return seconds[f"warm-up {FIRST_CASE.name}"] - seconds[f"generate {FIRST_CASE.name}"]


def build_decode_comparison(
    title: str,
    settings_by_name: Mapping[str, LoadSettings],
    *,
    tp: int,
    cases: Sequence[DecodeCase],
) -> Comparison:
    """`cases` must start with FIRST_CASE."""
    return Comparison(
        title=f"{title}, TP {tp}, per token",
        contenders=[
            Contender(
                name, build_trial_command(model_trials.time_decode, settings, cases), world_size=tp
            )
            for name, settings in settings_by_name.items()
        ],
        metrics=[
            *(
                Metric(case.name, "ms", partial(_compute_token_milliseconds, case))
                for case in cases
            ),
            Metric("first token", "ms", _get_first_token_milliseconds),
            Metric("first call's setup", "s", _compute_setup_seconds),
        ],
        tolerance=LOGIT_TOLERANCE,
    )


def compare_decode(workload: Workload) -> Iterator[Comparison]:
    source = workload.source
    shards = replace(workload, tp=1).create_shards()
    create_settings = partial(LoadSettings, model_type=inputs.SHAPES[source.name].model_type)
    settings_by_name = {
        "shardkit": create_settings(loaders.prepare_shardkit, shards),
        "transformers": create_settings(loaders.prepare_transformers_decode, source),
        "static cache and torch.compile": create_settings(
            partial(loaders.prepare_transformers_decode, compiled=True), source
        ),
    }
    cases = [FIRST_CASE, DecodeCase(8), DecodeCase(32), DecodeCase(1, prompt_token_count=4000)]
    yield build_decode_comparison(f"Decode {source.name}", settings_by_name, tp=1, cases=cases)


def compare_tp_decode(workload: Workload) -> Iterator[Comparison]:
    shardkit_loader = partial(loaders.prepare_shardkit, kernel_inject=False)
    autotp_loader = partial(loaders.prepare_autotp, copy_weights=True)
    settings_by_name = {
        "shardkit": LoadSettings(shardkit_loader, workload.create_shards()),
        "DeepSpeed AutoTP": LoadSettings(autotp_loader, workload.source),
    }
    title = f"Decode {workload.source.name} on the TP layers"
    yield build_decode_comparison(title, settings_by_name, tp=workload.tp, cases=[FIRST_CASE])
