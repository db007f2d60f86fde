"""`load`: load one rank of a tensor-parallel model."""

import os
from typing import TYPE_CHECKING

from shardkit.loader.options import LoadOptions
from shardkit.loader.transfer.prefetch import prefetch_rank_files
from shardkit.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from shardkit.runtime.engine import ShardEngine


@disable_gc()
def load(
    shards: str | os.PathLike[str],
    *,
    model: "PreTrainedModel | None" = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    device: "str | int | torch.device | None" = None,
    dtype: object = None,
    kernel_inject: bool | None = None,
    max_tokens: int | None = None,
    verify: bool = True,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> "ShardEngine":
    """Load this rank's shard of a model. Call it on every rank, with the same arguments.

    `shards` is a directory, a Hub id or a bucket URL, and `revision` is a Hub branch, tag or
    commit. Shards for another TP size and unconverted checkpoints load too, but more slowly.

    `model` is a transformers model on the meta device, to use instead of building one. `dtype`
    casts the weights. `kernel_inject` is None to use the fused kernels where they are supported,
    True to require them and False to disable them. `max_tokens` sizes their workspace, in tokens
    per forward pass. `verify` checks every byte against its checksum.
    """
    options = LoadOptions(
        model=model,
        group=group,
        device=device,
        dtype=dtype,
        kernel_inject=kernel_inject,
        max_tokens=max_tokens,
        verify=verify,
        trust_remote_code=trust_remote_code,
        revision=revision,
    )
    # Importing torch and transformers takes seconds, so the disk and the GPU start first.
    with prefetch_rank_files(shards, group, revision=revision) as prefetcher:
        from shardkit.utils.gpu_warm_up import start_gpu_warm_up

        start_gpu_warm_up(device)
        from shardkit.loader.tensor_parallel import load_model

        return load_model(shards, options, prefetcher)
