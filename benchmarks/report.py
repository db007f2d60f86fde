"""Formats results as Markdown tables, and prints progress."""

import sys
from collections.abc import Sequence
from itertools import product
from statistics import median

from benchmarks.results import ComparisonResult, MetricResult, Unit


def print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def format_table(columns: Sequence[str], cells_by_row: dict[str, list[str]]) -> str:
    lines = [f"| | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
    lines += [f"| {name} | {' | '.join(cells)} |" for name, cells in cells_by_row.items()]
    return "\n".join(lines) + "\n"


def format_result(result: ComparisonResult) -> str:
    """Return a table of the metrics, then a table of shardkit's speedup over each peer."""
    run_count = max(result.run_counts.values())
    method = f"Median of {run_count}, with the range." if run_count > 1 else "One run."
    caption = f"**{result.title}.** {method}"
    if result.max_output_difference is not None:
        caption += f" Outputs differ by at most {result.max_output_difference:.1g}."
    columns = [f"{metric.name}, {metric.unit}" for metric in result.metrics]
    cells_by_row = {
        name: [
            _format_values(metric.values_by_contender[name], metric.unit) if count else "failed"
            for metric in result.metrics
        ]
        for name, count in result.run_counts.items()
    }
    return f"{caption}\n\n{format_table(columns, cells_by_row)}{_format_speedups(result)}"


def _format_values(values: list[float], unit: Unit) -> str:
    if not values:
        return ""
    text = format_number(median(values))
    if unit == "MB" or len(values) == 1:
        return text
    return f"{text} ({format_number(min(values))}-{format_number(max(values))})"


def _format_speedups(result: ComparisonResult) -> str:
    names = [name for name, count in result.run_counts.items() if count]
    shardkit_names = [name for name in names if name.startswith("shardkit")]
    peer_names = [name for name in names if name not in shardkit_names]
    metrics = [metric for metric in result.metrics if metric.unit != "MB"]
    cells_by_row = {
        f"{name} vs. {peer_name}": [_format_speedup(metric, name, peer_name) for metric in metrics]
        for name, peer_name in product(shardkit_names, peer_names)
    }
    if not cells_by_row:
        return ""
    table = format_table([metric.name for metric in metrics], cells_by_row)
    return f"\nSpeedup, as the ratio of medians. Above 1, shardkit is faster.\n\n{table}"


def _format_speedup(metric: MetricResult, name: str, peer_name: str) -> str:
    values = metric.values_by_contender[name]
    peer_values = metric.values_by_contender[peer_name]
    if not values or not peer_values:
        return ""
    ratio = median(peer_values) / median(values)
    return f"{format_number(1 / ratio if metric.unit == 'GB/s' else ratio)}x"
