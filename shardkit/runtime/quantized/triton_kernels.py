"""A matrix product that decodes a quantized weight tile by tile, without writing it to memory.

It computes what the reference path does: the weight is decoded in float32 and rounded to the
inputs' dtype, and the products are summed in float32. No atomic operation is used, so ranks that
replicate a layer get the same bits.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["input_count", "split_count"])
def multiply_tiles(
    inputs: tl.tensor,
    output: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    global_scale: tl.tensor,
    group_index: tl.tensor,
    routes: tl.tensor,
    sorted_experts: tl.tensor,
    tile_starts: tl.tensor,
    input_count: tl.tensor,
    split_count: tl.tensor,
    layout: tl.constexpr,
    output_width: tl.constexpr,
    tile_inputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """The grid is (input tiles, row tiles, column splits), and `output` is [splits, inputs,
    `output_width`]. `routes`, `sorted_experts` and `tile_starts` are those of a `Routing`."""
    if routes is None:
        expert = 0
        input_indices = tl.program_id(0) * tile_inputs + tl.arange(0, tile_inputs)
        input_mask = input_indices < input_count
    else:
        tile_start = tl.load(tile_starts + tl.program_id(0))
        if tile_start >= input_count:
            return
        expert = tl.load(sorted_experts + tile_start)
        positions = tile_start + tl.arange(0, tile_inputs)
        input_mask = tl.load(sorted_experts + positions, positions < input_count, -1) == expert
        input_indices = tl.load(routes + positions, input_mask, 0)
    input_indices = input_indices.to(tl.int64)
    first_row = tl.program_id(1) * tile_rows
    rows = first_row + tl.arange(0, tile_rows)
    row_mask = _get_mask(rows, layout.row_count, tile_rows)
    split_index = tl.program_id(2)
    tile_count: tl.constexpr = (layout.column_count + tile_columns - 1) // tile_columns

    # Triton 3.6 passes a field to a function only through a `constexpr` variable.
    scale_layout: tl.constexpr = layout.scale
    zero_point_layout: tl.constexpr = layout.zero_point
    group_size: tl.constexpr = min(layout.group_alignment, tile_columns)
    scale_factor = 1 / layout.scale_divisor
    if global_scale is not None:
        divisor = tl.load(global_scale + expert * layout.global_scale.expert_stride)
        scale_factor /= divisor.to(tl.float32)

    sums = tl.full((tile_rows, tile_inputs), 0, tl.float32)
    for tile_index in range(
        split_index * tile_count // split_count, (split_index + 1) * tile_count // split_count
    ):
        first_column = tile_index * tile_columns
        columns = first_column + tl.arange(0, tile_columns)
        column_mask = _get_mask(columns, layout.column_count, tile_columns)
        states = tl.load(
            inputs + input_indices[None, :] * layout.column_count + columns[:, None],
            input_mask[None, :] & column_mask[:, None],
            0,
        )
        weight = _load_codes(
            codes, expert, first_row, first_column, layout, tile_rows, tile_columns
        )

        if group_index is None:
            group_columns = first_column + tl.arange(0, tile_columns // group_size) * group_size
            group_mask = _get_mask(group_columns, layout.column_count, tile_columns)
        else:
            group_indices = group_index + expert * layout.group_index.expert_stride + columns
            group_columns = tl.load(group_indices, column_mask, 0) * layout.scale.columns.group_size
            group_mask = column_mask
        mask = row_mask[:, None] & group_mask[None, :]
        if zero_point is not None:
            zeros = _load_values(
                zero_point, expert, rows, group_columns, mask, zero_point_layout, layout.zero_offset
            )
            weight -= _repeat_columns(zeros, tile_columns)
        scales = _load_values(scale, expert, rows, group_columns, mask, scale_layout, 0)
        weight *= _repeat_columns(scales * scale_factor, tile_columns)
        # The weight is the left operand, which tensor cores take from registers.
        sums = tl.dot(weight.to(states.dtype), states, sums, input_precision="ieee")

    if bias is not None and split_index == 0:
        sums += tl.load(bias + expert * output_width + rows, row_mask, 0).to(tl.float32)[:, None]
    output_indices = split_index * input_count + input_indices
    tl.store(
        output + output_indices[None, :] * output_width + rows[:, None],
        sums,
        input_mask[None, :] & row_mask[:, None],
    )


@triton.jit(do_not_specialize=["element_count", "split_count"])
def sum_splits(
    partial_sums: tl.tensor,
    output: tl.tensor,
    element_count: tl.tensor,
    split_count: tl.tensor,
    tile_size: tl.constexpr,
) -> None:
    indices = tl.program_id(0) * tile_size + tl.arange(0, tile_size)
    mask = indices < element_count
    sums = tl.full((tile_size,), 0, tl.float32)
    for split_index in range(split_count):
        sums += tl.load(partial_sums + split_index * element_count + indices, mask, 0)
    tl.store(output + indices, sums, mask)


@triton.jit
def _get_mask(indices: tl.tensor, count: tl.constexpr, tile_size: tl.constexpr) -> tl.tensor:
    """If no tile is partial, the mask is a constant, which the compiler removes."""
    if count % tile_size == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < count


@triton.jit
def _load_codes(
    codes: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    matrix: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    """Return a tile of codes, minus the zero offset if there are no zero points."""
    encoding: tl.constexpr = matrix.codes.encoding
    row_packing: tl.constexpr = matrix.codes.rows.packing
    column_packing: tl.constexpr = matrix.codes.columns.packing
    rows = first_row // row_packing + tl.arange(0, tile_rows // row_packing)
    columns = first_column // column_packing + tl.arange(0, tile_columns // column_packing)
    row_mask = _get_mask(rows * row_packing, matrix.row_count, tile_rows)
    column_mask = _get_mask(columns * column_packing, matrix.column_count, tile_columns)
    words = tl.load(
        codes
        + expert * matrix.codes.expert_stride
        + (rows + matrix.codes.rows.offset // row_packing)[:, None] * matrix.codes.rows.stride
        + (columns + matrix.codes.columns.offset // column_packing)[None, :]
        * matrix.codes.columns.stride,
        row_mask[:, None] & column_mask[None, :],
        0,
    )
    offset: tl.constexpr = matrix.zero_offset if matrix.zero_point is None else 0
    values = _unpack(words, encoding, offset, 0, 1, row_packing * column_packing)
    if row_packing > 1:
        values = tl.reshape(values, (tile_rows // row_packing, tile_columns, row_packing))
        values = tl.permute(values, (0, 2, 1))
    return tl.reshape(values, (tile_rows, tile_columns))


@triton.jit
def _load_values(
    tensor: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    layout: tl.constexpr,
    addend: tl.constexpr,
) -> tl.tensor:
    """Return the scale or the zero point of each row and column, plus `addend`."""
    rows = ((rows + layout.rows.offset) // layout.rows.group_size)[:, None]
    columns = ((columns + layout.columns.offset) // layout.columns.group_size)[None, :]
    words = tl.load(
        tensor
        + expert * layout.expert_stride
        + rows // layout.rows.packing * layout.rows.stride
        + columns * layout.columns.stride,
        mask,
        0,
    )
    encoding: tl.constexpr = layout.encoding
    if layout.rows.packing > 1:
        bit_count: tl.constexpr = 8 if encoding == "uint8" else 4
        positions = rows % layout.rows.packing
        if encoding == "interleaved_uint4":
            positions = positions // 2 + positions % 2 * 4
        words >>= positions * bit_count
        return ((words + addend) & (2**bit_count - 1)).to(tl.float32)
    else:
        return _decode(words, encoding, -addend, 0)


@triton.jit
def _repeat_columns(values: tl.tensor, column_count: tl.constexpr) -> tl.tensor:
    row_count: tl.constexpr = values.shape[0]
    group_count: tl.constexpr = values.shape[1]
    groups = tl.broadcast_to(
        values[:, :, None], (row_count, group_count, column_count // group_count)
    )
    return tl.reshape(groups, (row_count, column_count))


@triton.jit
def _unpack(
    words: tl.tensor,
    encoding: tl.constexpr,
    offset: tl.constexpr,
    start: tl.constexpr,
    step: tl.constexpr,
    stop: tl.constexpr,
) -> tl.tensor:
    """Decode the values `start:stop:step` of each word along new axes of size 2.

    `join` keeps a word's values in one thread. With a broadcast, each would be loaded again.
    """
    if step == stop:
        return _decode(words, encoding, offset, start)
    else:
        return tl.join(
            _unpack(words, encoding, offset, start, 2 * step, stop),
            _unpack(words, encoding, offset, start + step, 2 * step, stop),
        )


@triton.jit
def _decode(
    words: tl.tensor, encoding: tl.constexpr, offset: tl.constexpr, index: tl.constexpr
) -> tl.tensor:
    """Return the value at `index` of each word, minus `offset`, in float32."""
    if encoding == "plain":
        return words.to(tl.float32) - offset
    elif encoding == "e8m0":
        return (words.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif encoding == "e2m1":
        return _decode_float(words.to(tl.int32) << (28 - 4 * index), 2, 1)
    elif encoding == "e4m3":
        if tl.target_info.cuda_capability_geq(8, 9):
            return words.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        else:
            return _decode_float(words.to(tl.int32) << 24, 4, 3)
    elif encoding == "interleaved_uint4":
        return _decode_integer(words.to(tl.int32), index // 2 + index % 2 * 4, 4, offset)
    else:
        return _decode_integer(words.to(tl.int32), index, 8 if encoding == "uint8" else 4, offset)


@triton.jit
def _decode_integer(
    words: tl.tensor, position: tl.constexpr, bit_count: tl.constexpr, offset: tl.constexpr
) -> tl.tensor:
    """Make the bits the significand of a float in which the lowest of them counts 1. That takes
    fewer integer instructions than a shift, a mask and a conversion."""
    first_bit: tl.constexpr = position * bit_count
    shift: tl.constexpr = first_bit % 16
    exponent: tl.constexpr = 23 - shift
    significand = (words >> (first_bit - shift)) & ((2**bit_count - 1) << shift)
    bits = significand | ((127 + exponent) << 23)
    return bits.to(tl.float32, bitcast=True) - (2.0**exponent + offset)


@triton.jit
def _decode_float(
    bits: tl.tensor, exponent_bits: tl.constexpr, significand_bits: tl.constexpr
) -> tl.tensor:
    """Decode the float in the highest bits. With its exponent in the lowest exponent bits of a
    float32, only the exponent's bias differs, also for subnormal values."""
    sign_mask: tl.constexpr = -(2**31)
    value_mask: tl.constexpr = 2 ** (23 + exponent_bits) - 2 ** (23 - significand_bits)
    bits = (bits >> (8 - exponent_bits)) & (sign_mask | value_mask)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (exponent_bits - 1))
