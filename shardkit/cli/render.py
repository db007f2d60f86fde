"""Prints results. Names come from checkpoints, so they are never treated as markup."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from shardkit.utils.logger import escape_control_characters

if TYPE_CHECKING:
    from shardkit.api.estimate import Estimate
    from shardkit.api.inspect import Summary


def _format_origin(name: str, commit: str | None) -> str:
    return f"{name} @ {commit}" if commit else name


def _format_quantization(summary: "Summary") -> str | None:
    if summary.quantized_with:
        return f"{summary.quantization}; --quantize {summary.quantized_with}, uncalibrated"
    return summary.quantization


def print_summary(summary: "Summary", *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    from rich.filesize import decimal

    fields = {
        "source": _format_origin(summary.source, summary.commit),
        "adapter": summary.adapter and _format_origin(summary.adapter, summary.adapter_commit),
        "model": summary.architecture,
        "dtype": summary.dtype,
        "quantization": _format_quantization(summary),
        "TP size": str(summary.tp),
        "weights": f"{decimal(summary.model_bytes)}, "
        f"of which {decimal(summary.shared_bytes)} is replicated on every rank",
    }
    rows = []
    for rank in summary.ranks:
        counts = map(str, (rank.rank, rank.query_heads, rank.kv_heads))
        fraction = rank.bytes / max(summary.model_bytes, 1)
        rows.append([*counts, decimal(rank.bytes), f"{rank.bytes:,}", f"{fraction:.1%}"])
    set_fields = {label: value for label, value in fields.items() if value is not None}
    _print_report(set_fields, ["rank", "heads", "KV heads", "size", "bytes", "fraction"], rows)


def print_estimate(estimate: "Estimate") -> None:
    from rich.filesize import decimal

    gpu_memory = "none found; pass --gpu-memory"
    if estimate.gpu_memory_bytes is not None:
        gpu_memory = f"{decimal(estimate.gpu_memory_bytes)}; activations need room too"
    fields = {
        "model": estimate.architecture,
        "dtype": estimate.dtype,
        "context": f"{estimate.context_length:,} tokens, batch size {estimate.batch_size:,}",
        "GPU": gpu_memory,
    }
    rows = [
        [
            str(size.tp),
            *map(decimal, (size.weight_bytes, size.kv_cache_bytes, size.total_bytes)),
            {True: "yes", False: "no", None: "?"}[size.fits],
        ]
        for size in estimate.sizes
    ]
    _print_report(fields, ["TP size", "weights", "KV cache", "largest rank", "fits"], rows)


def _print_report(fields: dict[str, str], headings: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    label_width = max(map(len, fields))
    for label, value in fields.items():
        print(f"{label:<{label_width}}  {escape_control_characters(value)}")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    print()
    Console().print(table)


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback that draws a bar on stderr.

    The bar appears on the first call, so that an early error is printed without it.
    """
    from tqdm import tqdm

    bar: Any = None
    lock = threading.Lock()

    def update_bar(byte_count: int, total_bytes: int) -> None:
        nonlocal bar
        with lock:
            if bar is None:
                bar = tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True)
            bar.update(byte_count)
            if bar.n >= total_bytes:  # Later steps may show bars of their own.
                bar.close()

    try:
        yield update_bar
    finally:
        if bar is not None:
            bar.close()
