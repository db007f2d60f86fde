"""Running each decode step of `generate` as one CUDA graph.

Launching a step's kernels takes longer than running them. The first step of each signature runs
eagerly, is captured, and is compared with its replay. Later steps only replay. transformers still
runs the prompt, samples and stops, and any step can run eagerly on the same cache.

Capturing issues extra collectives, so the ranks agree on each decision that depends on local state.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import format_names
from shardkit.model.logit_comparison import are_logits_close
from shardkit.model.patching import Method, wrap_method
from shardkit.plan.family import Family
from shardkit.runtime.decode import eligibility
from shardkit.runtime.decode.cuda_graph import (
    CudaGraph,
    GraphRecorder,
    capture_on_all_ranks,
    create_recorder,
)
from shardkit.runtime.decode.step import DecodeStep, StepBuffers, StepSignature, parse_step
from shardkit.runtime.kernels.injection import KernelInjection
from shardkit.runtime.parallel.collective import mark_collectives_completed
from shardkit.utils.logger import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAX_IDLE_GRAPHS = 32
_MAX_IDLE_MEMORY_FRACTION = 0.05
_MAX_CONSECUTIVE_FAILURES = 3
# While a graph is checked, the cache slots that the model must mask hold this value. It is large
# enough to change the logits if one is not masked, and small enough for float16 scores.
_MASKED_SLOT_VALUE = 16


class _Action(IntEnum):
    """The ranks take the lowest action that any of them proposes."""

    RUN_EAGERLY = 0
    CAPTURE = 1
    REPLAY = 2


@dataclass(eq=False)
class _ModelState:
    """What is known about the model until it is next modified."""

    is_unchanged: Callable[[], bool]
    unsupported_feature: str | None
    fused_layer_states: list[bool]
    expert_copy_bytes: int
    failure_counts: Counter[tuple[int, range]] = field(default_factory=Counter)
    """Consecutive failed captures, by the step's shape. A large shape may fail alone."""


@dataclass(eq=False)
class _DecodeGraph:
    graph: CudaGraph
    buffers: StepBuffers
    model_state: _ModelState
    output_class: type
    uses_fused_kernels: bool


@dataclass
class _Generation:
    """One call of `generate`. It has exclusive use of `graph`."""

    cache: "weakref.ref[Any] | None" = None
    graph: _DecodeGraph | None = None
    is_eager: bool = False


def install_model_runner(
    model: "PreTrainedModel", family: Family, communicator: Communicator
) -> "ModelRunner | None":
    """Wrap `generate` and `forward`, if the model's class, device and backend support graphs."""
    has_supported_layers = eligibility.supports_static_cache(model) or family.kernels is not None
    if not (has_supported_layers and eligibility.is_text_decoder(model)):
        return None
    recorder = create_recorder(communicator)
    if recorder is None:
        return None
    runner = ModelRunner(model, communicator, recorder)
    wrap_method(model, "forward", runner.wrap_forward)
    wrap_method(model, "generate", runner.wrap_generate)
    return runner


class ModelRunner:
    """Holds one model's graphs, and selects a graph or the eager path for each forward pass."""

    def __init__(
        self, model: "PreTrainedModel", communicator: Communicator, recorder: GraphRecorder
    ) -> None:
        self._model = model
        self._communicator = communicator
        self._injection: KernelInjection | None = None
        self._recorder = recorder
        self._thread_state = threading.local()
        self._logged_reasons: set[str] = set()
        self._lock = threading.Lock()  # Guards the two attributes below.
        self._model_state: _ModelState | None = None
        self._idle_graphs: list[_DecodeGraph] = []  # The least recently used is first.

    def set_injection(self, injection: KernelInjection) -> None:
        """Declare that the model's layers run on the fused kernels."""
        self._injection = injection
        self._recorder.workspace = injection.workspace

    def wrap_generate(self, generate: Method) -> Method:
        @wraps(generate)
        def generate_with_graphs(*args: Any, **kwargs: Any) -> Any:
            outer_generation = getattr(self._thread_state, "generation", None)
            can_capture = self._injection or eligibility.supports_static_cache(self._model)
            generation = _Generation(is_eager=not can_capture)
            self._thread_state.generation = generation
            try:
                return generate(*args, **kwargs)
            finally:
                self._thread_state.generation = outer_generation
                self._release_graph(generation)

        return generate_with_graphs

    def wrap_forward(self, forward: Method) -> Method:
        @wraps(forward)
        def forward_with_graphs(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            generation = getattr(self._thread_state, "generation", None)
            cache = kwargs.get("cache")
            if generation is None or generation.is_eager or args or not hasattr(cache, "layers"):
                return forward(*args, **kwargs)
            # A logits processor may call the model with a second cache.
            generation.cache = generation.cache or weakref.ref(cache)
            step = None
            if generation.cache() is cache and kwargs.get("return_dict"):
                step = parse_step(kwargs, generation.graph.buffers if generation.graph else None)
            if step is None:
                return forward(**kwargs)
            return self._run_step(generation, step, forward, kwargs)

        return forward_with_graphs

    def _run_step(
        self, generation: _Generation, step: DecodeStep, forward: Method, arguments: dict[str, Any]
    ) -> Any:
        if generation.graph is None or generation.graph.buffers.signature != step.signature:
            self._release_graph(generation)
            model_state = self._get_model_state()
            generation.graph = self._acquire_graph(step.signature)
            action = self._communicator.find_minimum(
                self._propose_action(generation, step.signature, model_state)
            )
            if action != _Action.REPLAY:
                generation.graph = None
            if action == _Action.CAPTURE:
                output, generation.graph = self._capture(step, forward, arguments, model_state)
                generation.is_eager = generation.graph is None
                return output
        output = self._replay(generation.graph, step, forward) if generation.graph else None
        if output is not None:
            return output
        self._release_graph(generation)
        generation.is_eager = True
        return forward(**arguments)

    def _propose_action(
        self, generation: _Generation, signature: StepSignature, model_state: _ModelState
    ) -> _Action:
        reason = model_state.unsupported_feature
        if not eligibility.has_default_modes():
            reason = "autocast, gradients or a torch mode"
        elif self._injection and self._injection.shares_workspace_across_groups():
            reason = "fused kernels on several process groups"
        elif not reason and generation.graph:
            return _Action.REPLAY
        elif model_state.failure_counts[signature.shape] >= _MAX_CONSECUTIVE_FAILURES:
            return _Action.RUN_EAGERLY
        reason = reason or self._find_fallback_reason(signature, model_state)
        if reason:
            self._log_fallback(reason)
        return _Action.RUN_EAGERLY if reason else _Action.CAPTURE

    def _find_fallback_reason(
        self, signature: StepSignature, model_state: _ModelState
    ) -> str | None:
        if sys.getprofile():
            return "an active profiler"
        # The eager path must still be able to copy the cache, next to the graph's storage.
        if 3 * signature.count_cache_bytes() > self._recorder.get_available_bytes():
            return "too little free GPU memory for a second KV cache"
        max_bytes = _MAX_IDLE_MEMORY_FRACTION * self._recorder.total_bytes
        if signature.batch_size * model_state.expert_copy_bytes > max_bytes:
            return "the memory that copies of the experts would take at this batch size"
        return None

    def _replay(self, graph: _DecodeGraph, step: DecodeStep, forward: Method) -> Any:
        """Return the step's output, or None, with the cache unchanged, if the graph is stale."""
        self._communicator.call_lock.check_no_waiters()
        graph.buffers.copy_from(step)
        logits = graph.graph.replay()
        # These checks run while the GPU is busy.
        is_valid = graph.model_state.is_unchanged() and eligibility.has_default_modes()
        if logits is None and self._communicator.size > 1:
            graph.buffers.compute_logits(forward)  # Other ranks are in the graph's collectives.
        if not self._communicator.find_minimum(is_valid and logits is not None):
            return None
        graph.buffers.storage.attach(step.cache, step.cache_length + 1)
        mark_collectives_completed(self._model)
        if self._injection:
            self._injection.used_fused_kernels = graph.uses_fused_kernels
        return graph.output_class(logits=logits, cache=step.cache)

    def _capture(
        self, step: DecodeStep, forward: Method, arguments: dict[str, Any], model_state: _ModelState
    ) -> tuple[Any, _DecodeGraph | None]:
        """Run the step eagerly. Return its output, and a graph if one reproduces that output."""
        buffers = StepBuffers(step.signature, self._communicator.device)
        buffers.copy_from(step, fill_value=_MASKED_SLOT_VALUE)
        with eligibility.record_user_modules() as user_modules:
            output = forward(**arguments)
        uses_fused_kernels = bool(self._injection and self._injection.used_fused_kernels)
        failure = None
        if user_modules:
            failure = f"code from {format_names(user_modules)}"
        elif not (uses_fused_kernels or eligibility.supports_static_cache(self._model)):
            failure = "layers that do not support a static cache"
        elif output.keys() != {"logits", "cache"} or output.cache is not step.cache:
            failure = f"the outputs {format_names(output.keys())}"
        elif not model_state.is_unchanged():
            failure = "a forward pass that modifies the model"
        compute_logits = partial(buffers.compute_logits, forward)
        graph, failure = capture_on_all_ranks(
            self._recorder, self._communicator, compute_logits, failure
        )
        if graph:
            if not are_logits_close(graph.replay(), output.logits, step.signature.layouts[0].dtype):
                failure = "a graph whose logits differ from the eager step's"
            if self._communicator.find_minimum(not failure):
                del model_state.failure_counts[step.signature.shape]
                return output, _DecodeGraph(
                    graph, buffers, model_state, type(output), uses_fused_kernels
                )
        failure = failure or "a step that another rank cannot capture"
        self._log_fallback(failure)
        model_state.failure_counts[step.signature.shape] += 1
        return output, None

    def _get_model_state(self) -> _ModelState:
        """Return the current state. If the model has been modified, discard its graphs."""
        layer_states = self._injection.get_layer_states() if self._injection else []
        with self._lock:
            state = self._model_state
            if not (state and state.fused_layer_states == layer_states and state.is_unchanged()):
                self._idle_graphs.clear()
                state = _ModelState(
                    eligibility.snapshot_model(self._model),
                    eligibility.find_unsupported_feature(self._model),
                    layer_states,
                    eligibility.count_expert_copy_bytes(self._model),
                )
                # A snapshot does not notice the removal of a hook, so that state is not kept.
                self._model_state = None if state.unsupported_feature else state
            return state

    def _acquire_graph(self, signature: StepSignature) -> _DecodeGraph | None:
        with self._lock:
            self._idle_graphs = [graph for graph in self._idle_graphs if graph.graph.is_valid()]
            for graph in self._idle_graphs:
                if graph.buffers.signature == signature:
                    self._idle_graphs.remove(graph)
                    return graph
        return None

    def _release_graph(self, generation: _Generation) -> None:
        """Detach the generation's cache from its graph, and keep the graph for later calls."""
        graph = generation.graph
        if graph is None or generation.cache is None:
            return
        generation.graph = None
        graph.buffers.storage.detach(generation.cache())
        self._recorder.synchronize()  # The next user may be on another stream.
        max_bytes = _MAX_IDLE_MEMORY_FRACTION * self._recorder.total_bytes
        with self._lock:
            graphs = self._idle_graphs
            if graph.model_state is self._model_state:
                graphs.append(graph)
            while len(graphs) > _MAX_IDLE_GRAPHS or max_bytes < sum(
                idle.buffers.signature.count_cache_bytes() for idle in graphs
            ):
                del graphs[0]

    def _log_fallback(self, reason: str) -> None:
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            logger.info(f"Decoding without a CUDA graph, because of {reason}.")
