"""Selecting where the Triton kernels are used."""

from contextlib import contextmanager
from unittest import mock

from shardkit.model import kernel_check


@contextmanager
def enable_kernels(device_type, *dtypes):
    """Yield a dictionary that says, for each variant of a kernel that ran, whether it passed."""
    with mock.patch.multiple(
        kernel_check,
        KERNEL_DEVICE_TYPES=(device_type,),
        KERNEL_DTYPES=dtypes,
        _is_variant_correct={},
    ):
        yield kernel_check._is_variant_correct
