"""Limiting torch's own threads while tensors are computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardkit.conversion.source import ModelSource


@contextmanager
def limit_torch_threads(source: ModelSource) -> Iterator[None]:
    """If `source` is merged, quantized or dequantized, make the threads that start in this
    block run torch serially.

    Tensors are read on several threads already. If each also had an OpenMP pool for its small
    tiles, that would take nearly twice the CPU time.
    """
    if not (source.adapter or source.quantize or source.dequantize):
        yield
        return
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
