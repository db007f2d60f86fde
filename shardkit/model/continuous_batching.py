"""transformers' continuous batching on packed attention.

Every use of its internals is here or in `decode_inputs`.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, prod
from typing import Any
from unittest import mock

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.cache import (
    group_layers_by_attn_type,
    hook_cached_tensor_meta,
)

from shardkit.errors import ShardkitError
from shardkit.model.logits_processors import create_logits_processors, create_sampling_warpers
from shardkit.model.packed_attention import ATTENTION_NAME, create_layout
from shardkit.model.patching import Method

_MAX_BATCH_TOKENS = 2048
_PAGE_SIZE = 64
# A layer gathers its keys and values from the cache, and torch's attention may copy them again.
_TRANSIENT_COPY_COUNT = 2


@dataclass(frozen=True)
class CacheHooks:
    """The decisions about the cache in which all ranks must take part."""

    select_token_count: Callable[[int], int]
    """Takes this rank's bytes per token, and returns the number of tokens to cache."""
    check_geometry: Callable[[object], None]
    """Raises unless the argument is equal on all ranks, whose schedulers would otherwise differ."""


def find_unsupported_feature(model: PreTrainedModel) -> str | None:
    """Return what prevents continuous batching, as far as the class and the config show."""
    if model.config.is_encoder_decoder:
        return "an encoder"
    try:
        group_layers_by_attn_type(model.config.get_text_config())
    except ValueError:
        return "layers other than full or sliding attention"
    if not (model._supports_attention_backend and model._can_set_attn_implementation()):
        return "its own attention code"
    return None


def needs_default_manager(model: PreTrainedModel, config: ContinuousBatchingConfig | None) -> bool:
    """Return whether the user chose an attention function or a way to run the forward pass."""
    if model.config._attn_implementation not in ("sdpa", "eager", ATTENTION_NAME):
        return True
    return config is not None and any(
        (
            *config.cuda_graph_booleans,
            config.use_async_batching,
            config.default_compile_level,
            config.varlen_compile_config,
            config.decode_compile_config,
        )
    )


class PackedManager(ContinuousBatchingManager):
    """A manager that downloads no kernels, and sizes its cache together with the other ranks.

    Given `process_group`, rank 0 takes the requests and transformers passes them on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        config: ContinuousBatchingConfig | None,
        hooks: CacheHooks,
        *,
        process_group: torch.distributed.ProcessGroup | None = None,
        workload_hints: Any = None,
    ) -> None:
        self._hooks = hooks
        self._tensor_shapes = hook_cached_tensor_meta(model, num_tokens=2)
        config = copy.copy(config) or ContinuousBatchingConfig(
            page_size=_PAGE_SIZE, disable_nccl_graph_mixing=False
        )
        config.use_cuda_graph = False
        config.max_batch_tokens = config.max_batch_tokens or _MAX_BATCH_TOKENS
        # transformers would drop or break the processors that read a request's earlier tokens,
        # such as a repetition penalty. It gets only the warpers, and a hook applies the rest.
        warpers = create_sampling_warpers(model, generation_config)
        self._has_processors = bool(create_logits_processors(model, [0], 1, generation_config))
        self._processors_by_request: dict[str, Any] = {}
        with (
            _use_device_mesh(model, process_group),
            mock.patch.object(model, "_get_logits_processor", return_value=warpers),
        ):
            super().__init__(model, generation_config, config, workload_hints)
        # transformers adds this to the seed, and assumes that a group's ranks are consecutive.
        self.distributed_helper.dp_rank = self.distributed_helper.tp_root_global_rank

    def switch_to_cb_friendly_attn(self, model: PreTrainedModel, *_: object) -> None:
        if model.config._attn_implementation != ATTENTION_NAME:
            self._original_attn_impl = model.config._attn_implementation
            model.set_attn_implementation(ATTENTION_NAME)

    def restore_attention(self) -> None:
        if self._original_attn_impl is not None:
            self.model.set_attn_implementation(self._original_attn_impl)
            self._original_attn_impl = None

    def destroy(self) -> None:
        super().destroy()
        self.restore_attention()  # `stop` does this only for a manager that was started.

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        config = self.continuous_batching_config
        try:
            if config.num_sectors is None and config.num_blocks is None:
                token_count = self._hooks.select_token_count(
                    sum(self._list_layer_bytes_per_token()) + self.count_transient_bytes_per_token()
                )
                config.num_blocks = ceil(token_count / config.page_size)
            processor = self._build_cache_and_batch_processor(self._tensor_shapes, config)
            allocators = processor.cache.cache_allocators.values()
            geometry = [(each.num_blocks, each.blocks_per_sector) for each in allocators]
            self._hooks.check_geometry(geometry)
        except BaseException:
            self.restore_attention()
            raise
        return processor

    def count_transient_bytes_per_token(self) -> int:
        """Return the memory that attention takes for each cached token while one layer runs."""
        config = self.model.config.get_text_config()
        attended_bytes = max(self._list_layer_bytes_per_token())
        if getattr(config, "kv_lora_rank", None):  # The cache holds latents, which are expanded.
            width = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
            attended_bytes = config.num_attention_heads * width * self.model.dtype.itemsize
        return _TRANSIENT_COPY_COUNT * attended_bytes

    def _list_layer_bytes_per_token(self) -> list[int]:
        return [
            sum(prod(shape) // shape[-2] * dtype.itemsize for shape, dtype, _ in tensors)
            for tensors in self._tensor_shapes.values()
        ]

    def _generation_step(self) -> None:
        def add_layouts(_module: object, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"packed_layouts": self._create_layouts(kwargs)}

        with (
            self.model.register_forward_pre_hook(add_layouts, with_kwargs=True),
            self.model.register_forward_hook(self._process_logits, with_kwargs=True),
        ):
            super()._generation_step()

    def _process_logits(
        self, _module: object, _args: object, inputs: dict[str, Any], output: Any
    ) -> None:
        if not self._has_processors:
            return
        output.logits = output.logits.float()
        requests = self.batch_processor.inputs_and_outputs.requests_in_batch
        states = [request.state for request in requests if request.has_new_token]
        self._processors_by_request = {
            state.request_id: self._processors_by_request.get(state.request_id)
            or self._create_processors(state)
            for state in states
        }
        for index, state in enumerate(states):
            row = index if "logits_to_keep" in inputs else inputs["logits_indices"][index]
            history = state.initial_tokens + state.generated_tokens
            output.logits[:, row] = self._processors_by_request[state.request_id](
                torch.tensor([history], device=output.logits.device), output.logits[:, row]
            )

    def _create_processors(self, state: Any) -> Any:
        """A preempted request has its generated tokens in `initial_tokens`."""
        prompt_ids = state.to_generation_output().prompt_ids
        max_new_tokens = len(state.initial_tokens) + state._new_tokens_limit - len(prompt_ids)
        return create_logits_processors(
            self.model, prompt_ids, max_new_tokens, self.generation_config
        )

    def _create_layouts(self, inputs: dict[str, Any]) -> dict[int, Any]:
        requests = self.batch_processor.inputs_and_outputs.requests_in_batch
        layouts: dict[int, Any] = {}
        for layer_type, allocator in self.batch_processor.cache.cache_allocators.items():
            lengths = []
            for request in requests:
                cache_length = request.state.position_offset - request.query_length
                key_length = allocator.get_seqlen_k(cache_length, request.query_length)
                lengths.append((request.query_length, key_length))
            layout = create_layout(
                inputs["cu_seq_lens_q"],
                inputs["cu_seq_lens_k"][layer_type],
                lengths,
                window=getattr(allocator, "sliding_window", None),
            )
            layouts |= dict.fromkeys(allocator.layer_indices, layout)
        return layouts


@contextmanager
def _use_device_mesh(
    model: PreTrainedModel, process_group: torch.distributed.ProcessGroup | None
) -> Iterator[None]:
    """The rest of transformers would take a model with a mesh for one that it has sharded."""
    if process_group is None:
        yield
        return
    vars(model)["_device_mesh"] = torch.distributed.DeviceMesh.from_group(
        process_group, model.device.type, mesh_dim_names=("tp",)
    )
    try:
        yield
    finally:
        del vars(model)["_device_mesh"]


class StepScheduler(PackedManager):
    """Runs transformers' scheduler one step at a time, in the caller's thread.

    The caller selects the tokens, and ends each request. Every rank makes the same calls, so the
    schedulers agree without communicating. The manager's own thread would poll while it is idle.
    """

    def __init__(self, model: PreTrainedModel, hooks: CacheHooks, *, max_batch_size: int) -> None:
        config = ContinuousBatchingConfig(
            page_size=_PAGE_SIZE,
            max_requests_per_batch=max_batch_size,
            disable_nccl_graph_mixing=False,
        )
        super().__init__(model, GenerationConfig(do_sample=False), config, hooks)
        self.batch_processor: Any = None
        self.batch_processor = self._get_batch_processor()

    def get_max_sequence_length(self, limit: int) -> int:
        """Return `limit`, or the length of the longest sequence that fits if that is lower."""
        cache = self.batch_processor.cache
        return limit if cache.can_hold_request(limit) else int(cache.max_single_request_tokens)

    def get_cache_usage(self) -> float:
        """Return the fraction of the cache that requests hold. Reusable prefixes count as free."""
        cache = self.batch_processor.cache
        used_bytes = sum(
            allocator.bytes_per_block * len(set().union(*allocator.block_table.values()))
            for allocator in cache.cache_allocators.values()
        )
        return float(used_bytes / (cache.num_sectors * cache.bytes_per_sector))

    def remove_request(self, request_id: str) -> None:
        """Drop a running or waiting request, and free its cache."""
        self.batch_processor._update_tp_group_state()  # It may still be in the input queue.
        scheduler = self.batch_processor.scheduler
        # A set of several ids would be cleared in hash order, which differs between ranks.
        scheduler.set_request_cancellation(request_id)
        scheduler.clear_cancelled_requests()
        # After a preemption, transformers admits no request until one has finished by itself.
        scheduler.block_new_requests = False

    def clear_prefix_cache(self) -> None:
        """Call it while there are no requests."""
        self.batch_processor.cache.reset()

    def run_step(
        self,
        select_tokens: Callable[[list[str], torch.Tensor], list[int]],
        step_runner: Method | None = None,
    ) -> None:
        """Run one forward pass. `select_tokens` gets the ids and the logits of the requests whose
        prompt is complete, and returns their next tokens. `step_runner` goes to the model."""
        processor = self.batch_processor
        if not processor.prepare_next_batch():
            raise ShardkitError("transformers' scheduler admitted none of the waiting requests.")
        buffers = processor.inputs_and_outputs
        request_ids = [
            request.state.request_id
            for request in buffers.requests_in_batch
            if request.has_new_token
        ]
        inputs = buffers.get_model_kwargs()
        inputs["packed_layouts"] = self._create_layouts(inputs)
        if step_runner:
            inputs["step_runner"] = step_runner
        if processor.model_runner.supports_logits_to_keep(self.model):  # It caches the result.
            logits = self.model(**inputs, logits_to_keep=inputs["logits_indices"]).logits[0]
        else:
            logits = self.model(**inputs).logits[0, inputs["logits_indices"]]
        if request_ids:
            token_ids = select_tokens(request_ids, logits[: len(request_ids)].float())
            buffers.output_ids[0, : len(token_ids)] = torch.tensor(token_ids)
        processor.update_batch()
