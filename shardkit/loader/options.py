"""The keyword arguments of `shardkit.load`, which documents them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    model: "PreTrainedModel | None" = None
    group: "torch.distributed.ProcessGroup | None" = None
    device: "str | int | torch.device | None" = None
    dtype: object = None
    kernel_inject: bool | None = None
    max_tokens: int | None = None
    verify: bool = True
    trust_remote_code: bool = False
    revision: str | None = None
