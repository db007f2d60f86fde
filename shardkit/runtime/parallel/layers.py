"""The sharded layers whose collectives combine the ranks' partial results."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.module_inject.layers import LinearAllreduce
from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.patch_detection import is_library_function
from shardkit.plan.attention_block import EPSILON_ATTRIBUTES
from shardkit.plan.sharding_spec import Split
from shardkit.runtime.parallel.collective import Collective, Forward
from shardkit.runtime.parallel.guards import disable_copying
from shardkit.runtime.quantized.layers import (
    QuantizedModule,
    QuantizedRowParallelLinear,
    create_quantized_class,
)


def apply_tensor_parallel(
    model: nn.Module, splits: Mapping[str, Split], communicator: Communicator
) -> list[nn.Module]:
    """Attach a collective to each sharded module that needs one.

    Return the embeddings and LM heads that are sharded by vocabulary. `splits` comes from the
    manifest, never from a new plan, so that shards from earlier releases keep working.
    """
    if communicator.size == 1:
        return []
    vocabulary_modules = []
    for name, split in splits.items():
        path, _, attribute = name.rpartition(".")
        if split.role in ("column", "mixer") or attribute == "bias":
            continue
        module = model.get_submodule(path)
        collective: Collective
        if split.role == "row" and attribute != "weight":
            _keep_bias_on_rank_0(module, f"{attribute}_bias", communicator.rank)
            collective = _ExpertsAllReduce(path, communicator)
        elif split.role == "row" and isinstance(module, QuantizedModule):
            _convert_quantized_row_layer(module, path, communicator)
            collective = _RowAllReduce(path, communicator)
        elif split.role == "row":
            RowParallelLinear.convert_in_place(module, path, split.axis, communicator)
            collective = _RowAllReduce(path, communicator)
        elif split.role == "norm":
            collective = _NormAllReduce(path, communicator, split)
        elif isinstance(module, nn.Embedding):
            module.padding_idx = None  # It affects only gradients, and may be on another rank.
            collective = _EmbeddingAllReduce(path, communicator, split)
        else:
            collective = _LogitsAllGather(path, communicator, split)
        collective.attach(module)
        collective.enforce_in_module(model, path)
        # The parent could read the weight without calling the module. An embedding's parent is
        # exempt because it skips the embedding when it is given `inputs_embeds`.
        if not isinstance(module, nn.Embedding):
            collective.enforce_in_module(model, path.rpartition(".")[0])
        if split.role == "vocabulary":
            vocabulary_modules.append(module)
    return vocabulary_modules


def _check_forward_is_replaceable(forward: Forward, path: str, communicator: Communicator) -> None:
    # transformers imports remote code into the package `transformers_modules`.
    if not is_library_function(forward, "transformers_modules"):
        raise ShardkitError(
            f"{path} has a custom forward, but with tp_size={communicator.size} a "
            "row-parallel layer replaces it. Use a hook, or wrap that layer after "
            "loading."
        )


def _convert_quantized_row_layer(module: Any, path: str, communicator: Communicator) -> None:
    _, original_class = module.__class__.__bases__
    forward = vars(module).pop("forward", original_class.forward)
    _check_forward_is_replaceable(forward, path, communicator)
    module.__class__ = create_quantized_class(QuantizedRowParallelLinear, original_class)


class RowParallelLinear(LinearAllreduce):
    """DeepSpeed's row-parallel layer over an already sharded weight, in either orientation.

    It is not an `nn.Linear`, so code that replaces every `nn.Linear` skips it.
    """

    @classmethod
    def convert_in_place(
        cls, module: Any, path: str, input_axis: int, communicator: Communicator
    ) -> None:
        """Change the class of `module`, keeping its parameters, hooks and attributes."""
        _check_forward_is_replaceable(module.forward, path, communicator)
        # With a process group, the constructor would shard the weight again.
        deepspeed_attributes = vars(LinearAllreduce(module, mp_group=None))
        vars(module).update(deepspeed_attributes | vars(module))
        vars(module).pop("forward", None)
        module.replaced_class = type(module)
        module.replaced_forward = type(module).forward
        module.mp_group = communicator.process_group
        module.input_axis = input_axis
        module.__class__ = cls
        disable_copying(module)  # A process group cannot be copied.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return this rank's partial sum, without the bias."""
        if self.replaced_class.forward is not self.replaced_forward:
            raise ShardkitError(
                f"{self.replaced_class.__name__}.forward was patched, but with tp_size > 1 the "
                "row-parallel layers do not call it. Use hooks, or wrap each layer's forward."
            )
        return input @ (self.weight.T if self.input_axis else self.weight)


class _RowAllReduce(Collective):
    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        output = self.communicator.all_reduce(local_forward(*args, **kwargs))
        bias: Any = module.bias
        return output if bias is None else output.add_(bias)


class _ExpertsAllReduce(Collective):
    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return self.communicator.all_reduce(local_forward(*args, **kwargs).contiguous())


def _keep_bias_on_rank_0(experts: nn.Module, name: str, rank: int) -> None:
    """Each expert adds its bias before the all-reduce, so only one rank may hold it."""
    bias = getattr(experts, name, None)
    if bias is not None and rank > 0:
        setattr(experts, name, nn.Parameter(torch.zeros_like(bias), requires_grad=False))


class _NormAllReduce(Collective):
    """An RMS norm over a sharded axis.

    The module normalizes by this rank's mean square, and the result is rescaled to that of the
    whole axis. This is correct however the module's class applies its weight.
    """

    def __init__(self, path: str, communicator: Communicator, split: Split) -> None:
        super().__init__(path, communicator)
        full_width = max(stop for ranges in split.ranges for _, stop in ranges)
        # The ranks that replicate a KV head each contribute an equal fraction of it.
        replica_count = split.ranges.count(split.ranges[communicator.rank])
        self.fraction = split.get_width(communicator.rank) / (full_width * replica_count)

    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        (hidden_states,) = *args, *kwargs.values()
        epsilon = next(filter(None, map(vars(module).get, EPSILON_ATTRIBUTES)))
        # In half precision the result is then rounded only once.
        upcast_states = hidden_states.to(torch.promote_types(hidden_states.dtype, torch.float32))
        local_mean_square = upcast_states.square().mean(-1, keepdim=True)
        mean_square = self.communicator.all_reduce(local_mean_square * self.fraction)
        correction = ((local_mean_square + epsilon) / (mean_square + epsilon)).sqrt()
        return (local_forward(upcast_states) * correction).to(hidden_states.dtype)


class _EmbeddingAllReduce(Collective):
    def __init__(self, path: str, communicator: Communicator, split: Split) -> None:
        super().__init__(path, communicator)
        ((self.start, self.stop),) = split.ranges[communicator.rank]
        self.vocab_size = split.ranges[-1][-1][1]

    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        (token_ids,) = *args, *kwargs.values()  # The parameter's name differs by embedding class.
        # Ids outside the vocabulary stay out of range, so they fail as in an unsharded model.
        is_on_lower_rank = (token_ids < self.start) & (token_ids >= 0)
        is_on_higher_rank = (token_ids >= self.stop) & (token_ids < self.vocab_size)
        is_remote = is_on_lower_rank | is_on_higher_rank
        embeddings = local_forward((token_ids - self.start).masked_fill(is_remote, 0))
        return self.communicator.all_reduce(embeddings.masked_fill_(is_remote[..., None], 0))


class _LogitsAllGather(Collective):
    operation = "all-gather"
    advice = (
        f"{Collective.advice} If the model's own code reads the weight directly, declare its "
        "family with split_vocabulary=False."
    )

    def __init__(self, path: str, communicator: Communicator, split: Split) -> None:
        super().__init__(path, communicator)
        self.widths = [split.get_width(rank) for rank in range(communicator.size)]

    def run(
        self, module: nn.Module, local_forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return self.communicator.all_gather(local_forward(*args, **kwargs), self.widths)
