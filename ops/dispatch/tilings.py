"""Block sizes of the Triton kernel."""

from typing import NamedTuple

from prefixattn.kernels.attention.records import ITEM_ROWS, NARROW_ROWS, KernelShape

WARPGROUP_ROWS = 64  # from here on Triton takes wgmma on sm_90, and tcgen05 on sm_100


class Tiling(NamedTuple):
    rows: int
    warps: int
    stages: int
    registers: int | None = None  # left to itself, ptxas gives float32 64 and spills the rest


def fewest_rows(capability: int) -> int:
    """In a tile that must match a taller one's bits. mma.sync is known to agree with wgmma, but not with tcgen05."""
    return WARPGROUP_ROWS if 100 <= capability < 120 else NARROW_ROWS


def triton_tilings(shape: KernelShape, q_bytes: int, cache_bytes: int, capability: int) -> tuple[Tiling, Tiling]:
    """For wide and for narrow items. Both must add a dot's products in the same groups, or bits would move."""
    row_bytes = shape.width * q_bytes
    if q_bytes == 4:  # no tensor cores, so both operands of a dot pass through registers
        rows = 32 if row_bytes <= 512 else NARROW_ROWS
        return Tiling(rows, 8, 1, 255), Tiling(NARROW_ROWS, 4 if row_bytes <= 256 else 8, 1, 255)
    # A block may have 163 KB of shared memory on sm_80, 227 KB on sm_90 to sm_110, and 99 KB on the others.
    roomy = capability == 80 or 90 <= capability < 120
    stages = 2 if roomy or shape.tile * shape.width * cache_bytes <= 16 << 10 else 1
    rows = ITEM_ROWS if row_bytes <= 256 else WARPGROUP_ROWS
    # Widening FP8 in registers makes mma.sync interleave keys between instructions, which wgmma does not.
    narrow_rows = WARPGROUP_ROWS if capability == 90 and cache_bytes == 1 else fewest_rows(capability)
    return Tiling(rows, rows // 16, stages), Tiling(narrow_rows, 4, stages)
