"""Running the server's decode steps as CUDA graphs, one for each padded shape.

The server is the only user of its model, so unlike `ModelRunner`, this watches for no changes.
"""

from collections.abc import Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shardkit.distributed.communicator import Communicator
from shardkit.errors import format_names
from shardkit.model.decode_inputs import DecodeInputs, DecodeShape, get_decode_shape
from shardkit.model.logit_comparison import are_logits_close
from shardkit.model.patching import Method
from shardkit.runtime.decode.cuda_graph import CudaGraph, GraphRecorder, capture_on_all_ranks
from shardkit.runtime.decode.eligibility import count_expert_copy_bytes, record_user_modules
from shardkit.runtime.parallel.collective import mark_collectives_completed
from shardkit.utils.logger import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A graph keeps its temporary memory. A step that needs more is limited by bandwidth, not launches.
_MAX_MEMORY_FRACTION = 0.01
_MAX_CONSECUTIVE_FAILURES = 3


def wrap_forward_with_step_runner(forward: Method) -> Method:
    """Let a caller pass `StepGraphs.run_step` as `step_runner`, to run beneath the SPMD checks."""

    @wraps(forward)
    def forward_with_step_runner(
        *args: Any, step_runner: Method | None = None, **kwargs: Any
    ) -> Any:
        return step_runner(forward, kwargs) if step_runner else forward(*args, **kwargs)

    return forward_with_step_runner


class _StepGraph(NamedTuple):
    graph: CudaGraph
    inputs: DecodeInputs
    output_class: type


class StepGraphs:
    """All ranks run the same steps, and agree on each graph when it is captured."""

    def __init__(
        self,
        model: "PreTrainedModel",
        communicator: Communicator,
        recorder: GraphRecorder,
        *,
        bytes_per_key: int,
    ) -> None:
        """`bytes_per_key` is the temporary memory that attention takes for one cached token."""
        self._model = model
        self._communicator = communicator
        self._recorder = recorder
        self._bytes_per_key = bytes_per_key
        self._bytes_per_request = count_expert_copy_bytes(model)
        self._graphs: dict[DecodeShape, _StepGraph | None] = {}
        self._failure_count = 0

    def run_step(self, forward: Method, inputs: Mapping[str, Any]) -> Any:
        """Return the model's output. Its logits may have extra rows at the end."""
        shape = get_decode_shape(inputs)
        if shape is None:
            return forward(**inputs)
        if step_graph := self._graphs.get(shape):
            step_graph.inputs.copy_from(inputs)
            mark_collectives_completed(self._model)
            return step_graph.output_class(logits=step_graph.graph.replay())
        if shape not in self._graphs and self._failure_count < _MAX_CONSECUTIVE_FAILURES:
            self._graphs[shape] = None
            if self._communicator.find_minimum(self._fits_in_memory(shape)):
                return self._capture(shape, forward, inputs)
        return forward(**inputs)

    def _fits_in_memory(self, shape: DecodeShape) -> bool:
        byte_count = max(shape.key_counts) * self._bytes_per_key
        byte_count += shape.request_count * self._bytes_per_request
        return byte_count <= _MAX_MEMORY_FRACTION * self._recorder.total_bytes

    def _capture(self, shape: DecodeShape, forward: Method, inputs: Mapping[str, Any]) -> Any:
        """Return the eager step's output, and keep a graph if one reproduces it.

        Each pass writes the same cache slots, and the eager step writes them last.
        """
        padded_inputs = DecodeInputs(shape, inputs)
        padded_inputs.copy_from(inputs)
        compute_logits = partial(_compute_logits, forward, padded_inputs)
        compute_logits()  # Kernels are compiled and checked outside a capture.
        with record_user_modules() as user_modules:
            compute_logits()
        failure = f"code from {format_names(user_modules)}" if user_modules else None
        graph, failure = capture_on_all_ranks(
            self._recorder, self._communicator, compute_logits, failure
        )
        logits = graph.replay() if graph else None
        output = forward(**inputs)
        if graph and logits is not None:
            actual = logits[:, : output.logits.shape[1]]
            if not are_logits_close(actual, output.logits, self._model.dtype):
                failure = "a graph whose logits differ from the eager step's"
            if self._communicator.find_minimum(not failure):
                self._graphs[shape] = _StepGraph(graph, padded_inputs, type(output))
                self._failure_count = 0
                return output
        self._failure_count += 1
        if failure and self._failure_count == 1:
            logger.info(f"Decoding without a CUDA graph, because of {failure}.")
        return output


def _compute_logits(forward: Method, inputs: DecodeInputs) -> torch.Tensor:
    logits: torch.Tensor = forward(**inputs.arguments).logits
    return logits
