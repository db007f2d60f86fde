"""How a quantized matrix product is divided among thread blocks.

The choice depends on shapes alone. Autotuning would compile many variants at the first token, and
ranks that replicate a layer could sum in different orders.
"""

from math import ceil
from typing import NamedTuple

from shardkit.model.kernel_check import MIN_BLOCK_COUNT
from shardkit.runtime.quantized.kernel_layout import MatrixLayout
from shardkit.runtime.quantized.routing import Routing

_MIN_TILES_PER_SPLIT = 4


class TileConfig(NamedTuple):
    input_count: int
    row_count: int
    column_count: int
    warp_count: int
    stage_count: int


TILE_CONFIGS = (
    TileConfig(input_count=16, row_count=64, column_count=128, warp_count=4, stage_count=4),
    TileConfig(input_count=32, row_count=64, column_count=128, warp_count=4, stage_count=4),
    TileConfig(input_count=128, row_count=128, column_count=64, warp_count=8, stage_count=3),
)


class LaunchConfig(NamedTuple):
    tile: TileConfig
    input_tile_count: int
    split_count: int
    """Few inputs give too few blocks to saturate the memory bus, so the columns are split too."""


def select_launch_config(
    layout: MatrixLayout, input_count: int, routing: Routing | None
) -> LaunchConfig:
    inputs_per_matrix = input_count / routing.expert_count if routing else input_count
    tile = next(
        (each for each in TILE_CONFIGS if inputs_per_matrix <= each.input_count), TILE_CONFIGS[-1]
    )
    if layout.group_index:  # Each stage holds a scale and a zero point for every weight.
        tile = tile._replace(column_count=tile.column_count // 2, stage_count=2)
    if routing:
        input_tile_count = len(routing.get_tile_starts(tile.input_count))
    else:
        input_tile_count = ceil(input_count / tile.input_count)
    block_count = input_tile_count * ceil(layout.row_count / tile.row_count)
    max_split_count = ceil(layout.column_count / (tile.column_count * _MIN_TILES_PER_SPLIT))
    split_count = min(ceil(MIN_BLOCK_COUNT / block_count), max_split_count)
    return LaunchConfig(tile, input_tile_count, split_count)
