"""The first steps of every load: the process group, the storage and the meta model."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from shardkit.conversion.source import ModelSource
from shardkit.distributed.communicator import Communicator
from shardkit.distributed.process_group import create_communicator
from shardkit.errors import ShardkitError
from shardkit.model.meta import MetaModel, check_torch_is_unpatched
from shardkit.model.user_model import prepare_user_model
from shardkit.storage.base import Storage
from shardkit.storage.registry import Location, is_hub_id, open_storage
from shardkit.utils.device import check_dtype, select_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def init_distributed(
    process_group: dist.ProcessGroup | None, requested_device: str | int | torch.device | None
) -> Communicator:
    """A rank whose device does not exist still joins the group, so that all ranks can raise."""
    device_error = None
    try:
        device = select_device(requested_device)
    except ShardkitError as error:
        device_error = error
        device = select_device(None)
    communicator = create_communicator(process_group, device)
    with communicator.propagate_errors():
        if device_error:
            raise device_error
        check_torch_is_unpatched()
    return communicator


def open_storage_on_all_ranks(
    location: Location, revision: str | None, communicator: Communicator
) -> Storage:
    """A branch can move while ranks start, so all of them use the commit that rank 0 resolves."""
    with communicator.propagate_errors():
        storage = open_storage(location, revision) if communicator.rank == 0 else None
    commit = storage.commit if storage and is_hub_id(location) else None
    commit = communicator.all_gather_object(commit)[0]
    with communicator.propagate_errors():
        return storage or open_storage(location, revision, commit=commit)


def create_meta_model(
    source: ModelSource,
    user_model: "PreTrainedModel | None",
    dtype: str,
    device: torch.device,
    source_model: MetaModel | None = None,
) -> MetaModel:
    """Return the model that the weights are bound to: `user_model`, or else the source's own.

    `source_model` is the latter, if it has been built already.
    """
    check_dtype(device, dtype)
    if user_model is not None:
        return prepare_user_model(user_model, dtype)
    if source_model and source_model.dtype == dtype:
        return source_model
    return source.fetch_definition().build(dtype)
