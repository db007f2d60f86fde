"""A lock for GPU memory that several threads and CUDA streams use in turn."""

import threading

import torch


class StreamLock:
    """A reentrant lock that also selects its device, and orders the holders' work on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._device_index = device.index
        self._previous_device_indices: list[int] = []
        self._stream = torch.cuda.current_stream(device)

    def __enter__(self) -> None:
        """Acquire the lock, select the device and wait for the previous holder's stream.

        This uses torch's private functions: the public ones would add a tenth to each token's time.
        """
        self._lock.acquire()
        # Kernels launch on the calling thread's current device, not on their tensors'.
        self._previous_device_indices.append(torch.cuda._exchange_device(self._device_index))
        if torch._C._cuda_getCurrentRawStream(self._device_index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._stream)
            self._stream = stream

    def __exit__(self, *_: object) -> None:
        torch.cuda._maybe_exchange_device(self._previous_device_indices.pop())
        self._lock.release()
