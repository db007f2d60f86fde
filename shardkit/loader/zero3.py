"""The ZeRO-3 load: a meta model, ZeRO parameters, and this rank's flat partition of each."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.loader.checkpoint_check import check_ranks_agree, identify_weights
from shardkit.loader.load_plan import LoadPlan, create_load_plan
from shardkit.loader.memory_check import MemoryRequirement, check_memory
from shardkit.loader.options import LoadOptions
from shardkit.loader.startup import create_meta_model, init_distributed, open_storage_on_all_ranks
from shardkit.loader.transfer.flat_partitions import read_flat_partitions
from shardkit.loader.weight_source import fetch_full_weights, fetch_model_source
from shardkit.model.binding import bind_tensors, compute_buffers
from shardkit.model.meta import apply_checkpoint_settings
from shardkit.model.zero3_integration import get_trainer_config
from shardkit.runtime.wrappers import install_zero3_wrappers
from shardkit.runtime.zero3 import Zero3Partitioner, get_zero3_device
from shardkit.runtime.zero3_config import DeepSpeedConfigSource, get_partition_settings
from shardkit.shards.summary import summarize_manifest
from shardkit.storage.registry import Location
from shardkit.utils.garbage_collection import disable_gc
from shardkit.utils.memory import get_gpu_memory, get_host_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MEMORY_ADVICE = "Use more machines, or offload_param in the DeepSpeed config."


@disable_gc()
def load_zero3_model(
    location: Location, ds_config: DeepSpeedConfigSource, options: LoadOptions
) -> "PreTrainedModel":
    """Call on every rank."""
    communicator = init_distributed(None, get_zero3_device())
    device = communicator.device
    with communicator.propagate_errors():
        settings = get_partition_settings(ds_config, get_trainer_config())
    storage = open_storage_on_all_ranks(location, options.revision, communicator)

    # Plan.
    with communicator.propagate_errors():
        partitioner = Zero3Partitioner(settings, communicator)
        source = fetch_model_source(
            storage,
            rank=communicator.rank,
            tp=None,
            verify=options.verify,
            trust_remote_code=options.trust_remote_code,
        )
        model = create_meta_model(source, options.model, partitioner.dtype, device)
        weights = fetch_full_weights(
            source, model, tp=None, target_dtype=model.dtype, verify=options.verify
        )
        if quantization := summarize_manifest(weights.manifest).quantization:
            raise ShardkitError(
                f"ZeRO-3 partitions plain parameters, but these weights are quantized "
                f"({quantization}). Convert them with --dequantize, or use shardkit.load()."
            )
        identity = identify_weights(weights)
        apply_checkpoint_settings(model, source.directory)
        plan = create_load_plan(model, weights.manifest)
        compute_buffers(model.module, device)
        parameters, buffers = _bind_placeholders(model.module, plan, device)
        partitioner.convert_parameters(model.module)
        is_on_host = partitioner.is_offloaded or device.type == "cpu"
        memory = get_host_memory() if is_on_host else get_gpu_memory(device)
        requirement = MemoryRequirement(memory, partitioner.count_bytes_in_memory(model.module))

    # Check.
    check_ranks_agree(communicator, identity, plan.dtype)
    check_memory(communicator, [requirement], lambda _: _MEMORY_ADVICE)

    # Read.
    with (
        communicator.propagate_errors() as raise_if_cancelled,
        wrap_errors(f"This rank's weights do not fit on {device}", torch.OutOfMemoryError),
    ):
        read = partial(read_flat_partitions, weights.tensors, raise_if_cancelled=raise_if_cancelled)
        partitioner.load_partitions(parameters, read)
        read({name: (0, buffer.view(-1)) for name, buffer in buffers.items()})
    install_zero3_wrappers(model.module, settings)
    return model.module


def _bind_placeholders(
    model: nn.Module, plan: LoadPlan, device: torch.device
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return the parameters and the stored buffers, by the manifest's names.

    A parameter is one element expanded to its full shape. ZeRO does not partition buffers.
    """
    meta_tensors = model.state_dict(keep_vars=True)
    placeholders = {}
    for name, stored_name in plan.stored_names.items():
        meta_tensor = meta_tensors[name]
        is_parameter = isinstance(meta_tensor, nn.Parameter)
        is_float_parameter = is_parameter and meta_tensor.is_floating_point()
        dtype = getattr(torch, plan.dtype if is_float_parameter else plan.tensor_dtypes[name])
        memory = torch.empty(() if is_parameter else meta_tensor.shape, dtype=dtype, device=device)
        placeholders[stored_name] = memory.expand(meta_tensor.shape)
    bind_tensors(model, plan.stored_names, placeholders)

    bound_tensors = model.state_dict(keep_vars=True)
    parameters = {}
    buffers = {}
    for name, stored_name in plan.stored_names.items():
        tensor = bound_tensors[name]
        if isinstance(tensor, nn.Parameter):
            parameters[stored_name] = tensor.requires_grad_(meta_tensors[name].requires_grad)
        else:
            buffers[stored_name] = tensor
    return parameters, buffers
