"""How transformers multiplies by stacked experts inside a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers.integrations import moe


def can_capture_grouped_product(weight: torch.Tensor) -> bool:
    """In other cases torch's grouped product reads the token counts on the host, or raises."""
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and all(size * weight.itemsize % 16 == 0 for size in weight.shape[1:])
        and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    )


@contextmanager
def capture_grouped_products() -> Iterator[None]:
    """For few tokens, transformers copies each token's experts to save kernel launches. A graph
    has no launches to save. Threads that are not capturing are unaffected."""
    select_default = moe.get_best_experts_implementation

    def select_implementation(experts: Any, *inputs: torch.Tensor) -> str:
        if (
            can_capture_grouped_product(experts.down_proj)
            and torch.cuda.is_current_stream_capturing()
        ):
            return "grouped_mm"
        return str(select_default(experts, *inputs))

    with mock.patch.object(moe, "get_best_experts_implementation", select_implementation):
        yield
