"""Checking a faster path against the model's own forward pass."""

import torch


def are_logits_close(
    actual: torch.Tensor | None, expected: torch.Tensor, dtype: torch.dtype
) -> bool:
    """Return whether the logits agree to half of the digits of `dtype`. The two paths use different
    attention kernels, so they are not bitwise equal."""
    if actual is None:
        return False
    tolerance = torch.finfo(dtype).eps ** 0.5
    actual, expected = (
        logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected)
    )
    return bool((actual - expected).norm() <= tolerance * expected.norm())
