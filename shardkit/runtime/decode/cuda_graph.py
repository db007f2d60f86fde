"""Capturing a function as a CUDA graph while other threads use the GPU.

This calls the driver. `torch.cuda.CUDAGraph` puts the default random generator into a capture
state, in which sampling raises in every other thread, and leaves it there if the capture fails.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from shardkit.distributed.communicator import Communicator, get_backends
from shardkit.errors import format_error
from shardkit.model.experts import capture_grouped_products
from shardkit.runtime.stream_lock import StreamLock
from shardkit.utils.cuda_driver import CAPTURE_LOCK, check_status
from shardkit.utils.garbage_collection import disable_gc

Step = Callable[[], torch.Tensor]

_RECORDERS: "weakref.WeakSet[GraphRecorder]" = weakref.WeakSet()


def create_recorder(communicator: Communicator) -> "GraphRecorder | None":
    """Return None unless the device and the collectives can be captured."""
    if communicator.device.type != "cuda" or not torch.version.cuda:
        return None
    if communicator.size > 1:
        if "nccl" not in get_backends(communicator.process_group).get("cuda", ""):
            return None
        _install_shutdown_hooks()
    return GraphRecorder(communicator)


class GraphRecorder:
    """Captures one model's graphs. They share a memory pool, so they replay one at a time."""

    def __init__(self, communicator: Communicator) -> None:
        self.process_group = communicator.process_group if communicator.size > 1 else None
        self.device = communicator.device
        self.total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        self.graphs: weakref.WeakSet[CudaGraph] = weakref.WeakSet()
        self.lock = StreamLock(self.device)
        self.workspace: AbstractContextManager[None] = nullcontext()
        """The fused kernels' workspace, if the model uses them."""
        # Nothing else runs on this stream, so torch allocates its cuBLAS workspace in the pool,
        # where the address stays valid even if torch frees it. Programs seldom use this priority.
        self._stream = torch.cuda.Stream(self.device, priority=-1)
        self._pool = torch.cuda.graph_pool_handle()
        _RECORDERS.add(self)

    def get_workspace_id(self) -> object:
        return getattr(self.workspace, "allocation_id", None)

    def get_available_bytes(self) -> int:
        device = self.device
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def capture(self, step: Step) -> "CudaGraph":
        """Record `step` without running its kernels. Raise if it reads a tensor on the host."""
        index = self.device.index
        with CAPTURE_LOCK, self.lock, torch.cuda.stream(self._stream), self.workspace:
            torch._C._cuda_beginAllocateCurrentThreadToPool(index, self._pool)
            weakref.finalize(self, torch._C._cuda_releasePool, index, self._pool).atexit = False
            try:
                # The collector could free GPU memory, which is not allowed in a capture.
                with disable_gc(), capture_grouped_products():
                    handle, output = _capture_stream(self._stream.cuda_stream, step)
            finally:
                torch._C._cuda_endAllocateToPool(index, self._pool)
            graph = CudaGraph(self, handle, output)
        self.graphs.add(graph)
        return graph


class CudaGraph:
    def __init__(self, recorder: GraphRecorder, handle: Any, output: torch.Tensor) -> None:
        self._recorder = recorder
        self._handle = handle
        self._output = output
        self._workspace_id = recorder.get_workspace_id()
        self.destroy = weakref.finalize(self, _import_driver().cuGraphExecDestroy, handle)

    def is_valid(self) -> bool:
        """Return False once the graph is destroyed or the fused kernels' workspace has moved."""
        return self.destroy.alive and self._workspace_id is self._recorder.get_workspace_id()

    def replay(self) -> torch.Tensor | None:
        """Return a copy of the step's result, or None if the graph is not valid."""
        recorder = self._recorder
        with recorder.lock, recorder.workspace:
            if not self.is_valid():
                return None
            stream = torch._C._cuda_getCurrentRawStream(recorder.device.index)
            check_status(_import_driver().cuGraphLaunch(self._handle, stream))
            return self._output.clone()


def capture_on_all_ranks(
    recorder: GraphRecorder, communicator: Communicator, step: Step, failure: str | None
) -> tuple[CudaGraph | None, str | None]:
    """Return a graph if every rank has captured one, and this rank's reason for a failure.

    `step` has just succeeded eagerly. No rank captures it if any rank passes a `failure`.
    """
    graph = None
    if communicator.find_minimum(not failure):
        try:
            graph = recorder.capture(step)
        except Exception as error:  # The eager step has succeeded, so no error is the caller's.
            failure = f"a step that cannot be captured ({format_error(error)})"
    return graph if communicator.find_minimum(graph is not None) else None, failure


def _capture_stream(stream: int, step: Step) -> tuple[Any, torch.Tensor]:
    """Return an executable graph of `step`, and the tensor that it writes its result to."""
    driver = _import_driver()
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    check_status(driver.cuStreamBeginCapture(stream, mode))
    try:
        output = step()
    except BaseException:
        status, graph = driver.cuStreamEndCapture(stream)
        if not status:
            driver.cuGraphDestroy(graph)
        raise
    graph = check_status(driver.cuStreamEndCapture(stream))
    try:
        return check_status(driver.cuGraphInstantiate(graph, 0)), output
    finally:
        driver.cuGraphDestroy(graph)


@cache
def _import_driver() -> Any:
    """Import on first use, because only CUDA builds of torch install the bindings."""
    return import_module("cuda.bindings.driver")


@cache  # The hooks are process-wide, so they are installed once.
def _install_shutdown_hooks() -> None:
    """Destroying or aborting an NCCL group blocks until the graphs of its collectives are gone."""
    for name in ("shutdown", "abort"):
        setattr(dist.ProcessGroup, name, _destroy_graphs_before(getattr(dist.ProcessGroup, name)))


def _destroy_graphs_before(
    close: Callable[[dist.ProcessGroup], None],
) -> Callable[[dist.ProcessGroup], None]:
    @wraps(close)
    def destroy_graphs_and_close(process_group: dist.ProcessGroup) -> None:
        for recorder in list(_RECORDERS):
            for graph in list(recorder.graphs) if recorder.process_group is process_group else ():
                graph.destroy()
        close(process_group)

    return destroy_graphs_and_close
