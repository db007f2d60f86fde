"""Running the transfer to a GPU on a CPU, with host memory in place of the device's."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import torch

from shardkit.loader.transfer import cuda
from shardkit.loader.transfer.arena import allocate_arena


class FakeStream:
    """Runs its copies only when it is synchronized, so a buffer that is reused early is noticed."""

    def __init__(self):
        self.cuda_stream = self
        self.copies = []

    def synchronize(self):
        while self.copies:
            ctypes.memmove(*self.copies.pop(0))
        return (0,)


class FakeDriver:
    def CUstream(self, stream):
        return stream

    def cuStreamSynchronize(self, stream):
        return stream.synchronize()

    def cuMemcpyHtoDAsync(self, target, source, length, stream):
        stream.copies.append((target, source, length))
        return (0,)


@contextmanager
def load_through_fake_driver(*, bypass_page_cache=False):
    """In the block, a load on the CPU gets its weights from `transfer_to_gpu`."""
    device = torch.device("cpu")

    def transfer_weights(parts, specs, verify, raise_if_cancelled):
        tensors = allocate_arena(specs, [], device)
        with mock.patch.object(torch, "cuda", mock.MagicMock(Stream=FakeStream)):
            cuda.transfer_to_gpu(
                parts,
                tensors,
                device,
                verify,
                raise_if_cancelled,
                bypass_page_cache=bypass_page_cache,
            )
        return tensors

    with (
        mock.patch.multiple(cuda, driver=FakeDriver(), get_checksum_kernel=lambda _: None),
        mock.patch("shardkit.loader.tensor_parallel.read_to_host", transfer_weights),
    ):
        yield
