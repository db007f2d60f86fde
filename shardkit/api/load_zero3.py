"""`load_zero3`: load one rank's ZeRO-3 partition of a model."""

import os
from typing import TYPE_CHECKING

from shardkit.loader.options import LoadOptions
from shardkit.loader.zero3 import load_zero3_model
from shardkit.runtime.zero3_config import DeepSpeedConfigSource

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_zero3(
    source: str | os.PathLike[str],
    ds_config: DeepSpeedConfigSource,
    *,
    model: "PreTrainedModel | None" = None,
    verify: bool = True,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> "PreTrainedModel":
    """Return a transformers model partitioned by ZeRO-3, for `deepspeed.initialize` or `Trainer`.

    Call it on every rank. `source` is a checkpoint or shards, in a directory, a bucket or on
    the Hub.
    `ds_config` is the DeepSpeed config, or its file, that the model will run under; it sets the
    dtype and the offloading. The other arguments are those of `load`.
    """
    options = LoadOptions(
        model=model, verify=verify, trust_remote_code=trust_remote_code, revision=revision
    )
    return load_zero3_model(source, ds_config, options)
