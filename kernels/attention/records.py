"""What the planners write and the kernels read. It imports no Triton, so that planning works anywhere.

The functions use operators alone: the host planner calls them on arrays, and the kernels compile them. Their
annotations are quoted because Triton evaluates them.
"""

from typing import Any, NamedTuple

MAX_CONTEXT = 1 << 20
ITEM_ROWS = 128  # two warpgroups of 64
NARROW_ROWS = 16  # the smallest tile of an MMA; the Triton kernel has a variant this tall
WORTHWHILE = 0.8  # share pages when that leaves this fraction of the tiles of rows, or less
SECOND_PASS_TILES = 4  # what a second pass must save each SM


class Item(NamedTuple):
    """Up to 128 rows of one KV head, over a run of key tiles. A record stands for each head of a head group."""

    first_entry: Any  # where its tokens start in the list of entries
    rows: Any  # tokens times the query heads of a group
    head: Any
    request: Any  # whose row of the block table to read
    start: Any  # first tile
    end: Any
    mask_until: Any  # tiles before this one cross the edge of a row's window
    mask_from: Any  # tiles from this one on hold keys that a row may not see yet
    first_key: Any  # slots before this one may hold garbage,
    keys: Any  # and so may those from here on
    segment: Any  # the one that holds `start`
    folds: Any  # starts at its rows' first keys, so it folds its segments where others store them
    resumes: Any  # an earlier pass left its first segment half done
    whole: Any  # covers all of its rows' keys, so it writes the output


class TileSpan(NamedTuple):
    """The fields of an item that follow from its rows' positions."""

    start: Any
    end: Any
    mask_until: Any
    mask_from: Any


class Entry(NamedTuple):
    """One fresh token."""

    token: Any
    position: Any
    partial_base: Any  # its partial state for segment s has the number `partial_base + s`


class Merge(NamedTuple):
    """A token that no item covers whole."""

    token: Any
    first_partial: Any
    partials: Any


class KernelShape(NamedTuple):
    """What a kernel is compiled for."""

    kv_heads: int
    group: int  # query heads per KV head
    head_group: int  # neighbouring KV heads that one item record stands for
    dim: int
    width: int  # dim, padded to a power of two
    tile: int
    page: int | None  # None for a dense cache, whose length may grow
    causal: bool
    partial_size: int  # floats in one token's partial state: [heads, dim] values, then [heads, 2] of max and sum


class Tiling(NamedTuple):
    """How the Triton kernel lays a tile out over a program. It changes speed only."""

    rows: int
    warps: int
    stages: int
    strip: int  # dims in one dot; see strips.py
    chained: bool = True  # gives a warp whole rows if `rows` >= `strip`; two or more strips do so anyway
    registers: int | None = None  # left to itself, ptxas gives float32 64 and spills the rest


def power_of_two(size: int) -> int:
    """The least that holds `size`, as a block's sides must be."""
    return 1 << (size - 1).bit_length()


def tile_size(dim: int, element_bytes: int) -> int:
    """Keys per tile. It is part of the arithmetic, so no GPU, kernel or batch has a say in it."""
    return 128 if dim <= 128 and element_bytes <= 2 else 64


def segment_start(segment: "Any") -> "Any":
    """A segment's first tile: 0, 4, 8, 12, 16, then every 8 up to 64, then eight segments to each doubling."""
    octave = (segment >= 10) * (segment - 10) // 8
    return (segment < 4) * segment * 4 + (segment >= 4) * ((segment - 2 - 8 * octave) << (3 + octave))


def tile_span(low: "Any", high: "Any", keys: "Any", window: "Any", causal: "bool", tile: "int") -> "TileSpan":
    """For rows at positions `low` to `high`. Rows with no keys still get one tile, fully masked."""
    oldest = low - (window - 1)
    newest_of_low, newest = (low, high) if causal else (keys - 1, keys - 1)
    return TileSpan(
        start=(oldest > 0) * oldest // tile,
        end=(newest > 0) * newest // tile + 1,
        mask_until=(high - (window - tile)) // tile,
        mask_from=(newest_of_low + 1) // tile,
    )


def tile_cost(rows: "Any") -> "Any":
    """The planners' cost model, in tenths of the time of a full tile. Up to 64 rows leave one warpgroup idle."""
    return 7 + 3 * (rows > 64)


def item_cost(tiles: "Any", cost_per_tile: "Any") -> "Any":
    """Starting and finishing an item takes as long as two full tiles."""
    return tiles * cost_per_tile + 20
