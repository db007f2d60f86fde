"""Reads and validates safetensors headers, for both source checkpoints and shard files."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from shardkit import dtypes, limits
from shardkit.errors import QuantizedWeightsError, ShardkitError

_DTYPE_OF_CODE = {code: name for name, code in dtypes.CODES.items()}


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """The byte offset of the tensor's data from the start of the file."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]


def read_header(name: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, TensorInfo]:
    """Return the tensors of the file `name`, which has `size` bytes, in file order.

    `read(offset, length)` must return that byte range of the file.
    """

    def create_corruption_error(reason: str) -> ShardkitError:
        return ShardkitError(f"{name} is corrupt: {reason}. Copy or download it again.")

    data_offset = 8 + int.from_bytes(read(0, 8), "little")
    if data_offset > min(size, limits.MAX_JSON_BYTES):
        raise create_corruption_error("it does not start with a complete safetensors header")
    tensors = {}
    try:
        for key, fields in json.loads(read(8, data_offset - 8)).items():
            if key == "__metadata__":
                continue
            if fields["dtype"] not in _DTYPE_OF_CODE:
                is_quantized = re.match(r"F[468]|U(16|32)", fields["dtype"])
                error_type = QuantizedWeightsError if is_quantized else ShardkitError
                raise error_type(
                    f"{key} in {name} is {fields['dtype']}, a dtype that shardkit does not read."
                )
            begin, end = fields["data_offsets"]
            numbers = [*fields["shape"], begin]
            if len(numbers) > limits.MAX_AXES + 1 or not all(
                type(number) is int and 0 <= number <= limits.MAX_AXIS_LENGTH for number in numbers
            ):
                raise create_corruption_error(f"{key} has an invalid shape or offset")
            info = TensorInfo(
                _DTYPE_OF_CODE[fields["dtype"]], tuple(fields["shape"]), data_offset + begin
            )
            if info.nbytes != end - begin:
                raise create_corruption_error(f"the shape of {key} does not match its data_offsets")
            tensors[key] = info
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise create_corruption_error("its header is not valid") from error
    tensors = dict(sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
    for key, info in tensors.items():
        if info.offset != data_offset:
            raise create_corruption_error(f"there is a gap or an overlap before {key}")
        data_offset += info.nbytes
    if data_offset != size:
        raise create_corruption_error(
            f"its size is {size:,} bytes, but its header specifies {data_offset:,}"
        )
    return tensors
