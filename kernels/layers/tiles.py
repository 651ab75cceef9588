"""The shapes of the matmul's output tiles. It imports no Triton, so that the table of tilings can name them."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    dots: int = 1  # per loop step, sharing its barriers; above 16 rows a Hopper would wait between them
    depth: int = 64  # of one dot: 128 bytes, a whole cache line and the widest swizzle


# Each fits the 99 KB of shared memory of sm_86 and sm_89. None spills if the inner size is a multiple of 16.
TILES = (
    Tile(16, 32, warps=4, stages=5, dots=4),
    Tile(16, 64, warps=4, stages=5, dots=2),
    Tile(64, 32, warps=4, stages=8),
    Tile(64, 64, warps=4, stages=6),
    Tile(64, 128, warps=4, stages=4),
    Tile(128, 128, warps=8, stages=4),
    Tile(128, 256, warps=8, stages=3),
)
# IEEE dots are unrolled into scalar arithmetic, which only a small tile keeps in registers.
FLOAT32_TILE = Tile(64, 64, warps=8, stages=3, depth=32)
