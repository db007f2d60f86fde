"""Listing the tensors in a `pytorch_model.bin` file as lazy tensors."""

import io
import json
import shlex
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import Unpickler

from shardkit import dtypes
from shardkit.errors import QuantizedWeightsError, ShardkitError, wrap_errors
from shardkit.limits import READ_BUFFER_BYTES
from shardkit.storage.base import Storage
from shardkit.storage.local import LocalStorage
from shardkit.tensors.lazy_tensor import LazyTensor, StorageChunk

_RESAVE_LOCK = threading.Lock()
_STATE_DICT_KEYS = ("model", "module", "state_dict", "model_state_dict")


class _TemporaryStorage(LocalStorage):
    """A temporary directory that exists as long as a `StorageChunk` refers to it."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="shardkit-")
        super().__init__(Path(self._directory.name))


class _RemoteFile(io.RawIOBase):
    """A file read by range requests, so that torch fetches its metadata but not its weights."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._storage.sizes[self._name])[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._storage.read(self._name, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def list_pickled_tensors(storage: Storage, file_name: str) -> dict[str, LazyTensor]:
    path = storage.get_cached_path(file_name)
    with (
        wrap_errors(f"Cannot read {file_name}", Exception),
        _translate_unpickling_errors(file_name),
        io.BufferedReader(
            io.FileIO(path) if path else _RemoteFile(storage, file_name), READ_BUFFER_BYTES
        ) as file,
    ):
        if storage.read(file_name, 0, 4) != b"PK\x03\x04":
            loaded = _load_legacy_format(file, storage.sizes[file_name])
        elif _is_uncompressed_little_endian(file):
            file.seek(0)
            loaded = _load_weights_only(file, "meta")
        else:
            # Compressed or big-endian data cannot be read by offset, so it is saved again.
            # That loads the full file, so the lock limits memory use to one file.
            path = storage.fetch_file(file_name)
            storage = _TemporaryStorage()
            with _RESAVE_LOCK:
                torch.save(_load_weights_only(path, "cpu"), storage.fetch_file(file_name))
            loaded = _load_weights_only(storage.fetch_file(file_name), "meta")
    items = loaded.items() if isinstance(loaded, dict) else ()
    state_dict: dict[str, Any] = {str(key): value for key, value in items if torch.is_tensor(value)}
    if not state_dict:
        for key, value in items:
            if key in _STATE_DICT_KEYS and isinstance(value, dict):
                load_expression = f'torch.load({json.dumps(file_name)})["{key}"]'
                code = f'import torch; torch.save({load_expression}, "weights.bin")'
                raise ShardkitError(
                    f"{file_name} is not a state dict: it has one under the key {key!r}. Extract "
                    f"that with `python -c {shlex.quote(code)}`, and replace {file_name} with "
                    "weights.bin."
                )
        raise ShardkitError(
            f"{file_name} is not a state dict. Save the model with save_pretrained()."
        )
    tensors = {}
    for key, tensor in state_dict.items():
        dtype = dtypes.get_dtype_name(tensor.dtype)
        shape = tuple(tensor.shape)
        if dtype not in dtypes.SIZES or tensor.layout != torch.strided:
            error_type = QuantizedWeightsError if tensor.itemsize == 1 else ShardkitError
            raise error_type(
                f"{key} in {file_name} is {dtype} ({tensor.layout}), which shardkit does not read."
            )
        # torch sets this attribute on storages that it loads to the meta device.
        start = tensor.untyped_storage()._checkpoint_offset
        offset = start + tensor.storage_offset() * tensor.itemsize
        chunk = StorageChunk(storage, file_name, offset, tensor.stride(), (0,) * len(shape), shape)
        tensors[key] = LazyTensor(dtype, shape, (chunk,))
    return tensors


def _is_uncompressed_little_endian(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        return all(
            member.compress_type == zipfile.ZIP_STORED
            and not (member.filename.endswith("/byteorder") and archive.read(member) != b"little")
            for member in archive.infolist()
        )


@contextmanager
def _translate_unpickling_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except UnpicklingError as error:
        raise ShardkitError(
            f"{file_name} is corrupt, or contains Python objects besides tensors, which shardkit "
            "does not unpickle. Load the model in a trusted environment and save it as safetensors."
        ) from error


def _load_weights_only(file_or_path: BinaryIO | Path, device: str) -> Any:
    return torch.load(file_or_path, map_location=device, weights_only=True)


def _load_legacy_format(file: BinaryIO, size: int) -> Any:
    """Load a file in the format before torch 1.6, and set the offsets that torch omits.

    The file has three pickles of preamble, the pickled object, the pickled order of its storages,
    and then each storage after an 8-byte length.
    """
    storages: dict[str, Any] = {}

    def load_storage(persistent_id: tuple[Any, ...]) -> Any:
        _, storage_type, key, _, element_count, view = persistent_id
        if view is not None:
            raise ValueError("it was saved before torch 0.4")
        meta_storage = torch.UntypedStorage(
            element_count * storage_type.dtype.itemsize, device="meta"
        )
        storages.setdefault(key, meta_storage)
        return torch.TypedStorage(
            wrap_storage=storages[key], dtype=storage_type.dtype, _internal=True
        )

    def unpickle() -> Any:
        unpickler: Any = Unpickler(file, encoding="utf-8")
        unpickler.persistent_load = load_storage
        return unpickler.load()

    if unpickle() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("torch.save did not write it")
    _, _, loaded, storage_keys = (unpickle() for _ in range(4))
    end = file.tell()
    for key in storage_keys:
        storages[key]._checkpoint_offset = end + 8
        end += 8 + storages[key].nbytes()
    if end != size:
        raise ValueError(f"it is {size:,} bytes and its tensors end at {end:,}")
    return loaded
