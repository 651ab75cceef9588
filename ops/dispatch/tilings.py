"""How the plain attention kernel and the matmul are tiled on each kind of card.

No choice here may move a bit. `tests/support/tune_tilings.py` races others on a card, and prints its row of `TABLE`.
"""

from typing import NamedTuple

from prefixattn.kernels.attention.records import NARROW_ROWS, KernelShape, Tiling
from prefixattn.kernels.layers.tiles import TILES, Tile

WARPGROUP_ROWS = 64  # from here on Triton takes wgmma on sm_90, and tcgen05 on sm_100
LEAST_WIDTH = 64  # in the table; smaller dims share its tilings


class Row(NamedTuple):
    """A card's tilings for 16-bit queries."""

    attention: dict[tuple[int, int], tuple[Tiling, Tiling]]  # (width, bits in the cache): for wide and narrow items
    matmul: tuple[Tile, ...] = TILES


# A block may have 163 KB of shared memory on sm_80, 227 KB on sm_90 to sm_110, and 99 KB on the others.
TABLE = {
    "sm_80": Row(
        attention={
            (64, 16): (Tiling(128, 8, 3, 64), Tiling(16, 4, 2, 64)),
            (128, 16): (Tiling(128, 8, 3, 64), Tiling(16, 4, 2, 64)),
            (256, 16): (Tiling(64, 4, 3, 32), Tiling(16, 4, 2, 64)),
        },
    ),
    "sm_86": Row(
        attention={
            (64, 16): (Tiling(128, 8, 3, 64), Tiling(16, 4, 2, 64)),
            (128, 16): (Tiling(128, 8, 2, 64), Tiling(16, 8, 2, 64)),
            (256, 16): (Tiling(64, 4, 2, 32), Tiling(16, 4, 2, 64)),
            (64, 8): (Tiling(128, 8, 2, 64), Tiling(16, 4, 2, 64)),
            (128, 8): (Tiling(128, 8, 2, 64), Tiling(16, 4, 2, 64)),
            (256, 8): (Tiling(64, 4, 2, 64), Tiling(16, 4, 2, 64)),
        },
    ),
    "sm_90": Row(
        attention={
            (64, 16): (Tiling(128, 8, 2, 64), Tiling(16, 4, 2, 64)),
            (128, 16): (Tiling(128, 8, 2, 128), Tiling(16, 4, 2, 64)),
            (256, 16): (Tiling(64, 4, 2, 64), Tiling(16, 4, 2, 64)),
            (64, 8): (Tiling(128, 8, 2, 64), Tiling(64, 4, 2, 64)),
            (128, 8): (Tiling(128, 8, 2, 128), Tiling(64, 4, 2, 128)),
            (256, 8): (Tiling(64, 4, 2, 256), Tiling(64, 4, 2, 256)),
        },
    ),
    "sm_100": Row(
        attention={
            (64, 16): (Tiling(128, 8, 2, 64, chained=False), Tiling(64, 4, 2, 64, chained=False)),
            (128, 16): (Tiling(128, 8, 2, 128, chained=False), Tiling(64, 4, 2, 128, chained=False)),
            (256, 16): (Tiling(64, 4, 2, 256, chained=False), Tiling(64, 4, 2, 256, chained=False)),
            (64, 8): (Tiling(128, 8, 2, 64, chained=False), Tiling(64, 4, 2, 64, chained=False)),
            (128, 8): (Tiling(128, 8, 2, 128, chained=False), Tiling(64, 4, 2, 128, chained=False)),
            (256, 8): (Tiling(64, 4, 2, 256, chained=False), Tiling(64, 4, 2, 256, chained=False)),
        },
    ),
    "sm_120": Row(
        attention={
            (64, 16): (Tiling(128, 8, 3, 64), Tiling(16, 4, 2, 64)),
            (128, 16): (Tiling(128, 8, 2, 32), Tiling(16, 8, 2, 64)),
            (256, 16): (Tiling(64, 4, 2, 32), Tiling(16, 4, 2, 64)),
            (64, 8): (Tiling(128, 8, 2, 64), Tiling(16, 4, 2, 64)),
            (128, 8): (Tiling(128, 8, 2, 64), Tiling(16, 4, 2, 64)),
            (256, 8): (Tiling(64, 4, 2, 64), Tiling(16, 4, 2, 64)),
        },
    ),
}


def compile_as(capability: int) -> str | None:
    """The older architecture whose instructions our dots must keep to on this card, if there is one.

    Before 3.8, Triton leaves a barrier out of its tcgen05 code, and a dot in a loop can give other bits on each call
    (its issues 9871 and 10590). Told "sm89", it takes mma.sync, and still assembles for the card. That is an option of
    one kernel and part of its cache key, where `DISABLE_MMA_V5` would reach whatever else the process is compiling.
    """
    from prefixattn.kernels.launch import RELEASE

    return "sm89" if 100 <= capability < 120 and RELEASE < (3, 8) else None


def _takes_tcgen05(capability: int) -> bool:
    return 100 <= capability < 120 and not compile_as(capability)


def row_name(capability: int) -> str:
    """Where in `TABLE` a row that was tuned on this card belongs."""
    return f"sm_{capability}" + (" with mma.sync" if compile_as(capability) else "")


def row_for(capability: int) -> Row:
    """A card with no row of its own borrows one for the same instructions, which fits its shared memory."""
    like = "sm_100" if _takes_tcgen05(capability) else "sm_120" if capability >= 100 else "sm_86"
    return TABLE.get(row_name(capability), TABLE[like])


def fewest_rows(capability: int, cache_bytes: int = 2) -> int:
    """In a tile that must add a dot's products in the same groups as a taller one.

    mma.sync is not known to agree with tcgen05. It does with wgmma, except that widening FP8 in registers makes it
    interleave keys between instructions.
    """
    return WARPGROUP_ROWS if _takes_tcgen05(capability) or (capability == 90 and cache_bytes == 1) else NARROW_ROWS


def triton_tilings(shape: KernelShape, q_bytes: int, cache_bytes: int, capability: int) -> tuple[Tiling, Tiling]:
    """For wide and for narrow items."""
    width = shape.width
    if q_bytes == 4:  # no tensor cores, so both operands of a dot pass through registers
        wide = Tiling(32 if width <= 128 else NARROW_ROWS, 8, 1, width, chained=False, registers=255)
        return wide, wide._replace(rows=NARROW_ROWS, warps=4 if width <= 64 else 8)
    wide, narrow = row_for(capability).attention[max(width, LEAST_WIDTH), 8 * cache_bytes]
    return wide._replace(strip=min(wide.strip, width)), narrow._replace(strip=min(narrow.strip, width))


def matmul_tiles(capability: int) -> tuple[Tile, ...]:
    """Those that a 16-bit matmul chooses from."""
    return tuple(tile for tile in row_for(capability).matmul if tile.rows >= fewest_rows(capability))
