"""What a checksum adds up. Every back end compiles or runs this one function, so it uses operators alone."""

from typing import Any

CHECKSUM_WORDS = 1 << 15  # of 32 bits, in a block that has a sum of its own


def weigh_word(word: "Any", place: "Any") -> "Any":
    """A word times an odd number of 32 bits that follows from its place in the block. Both are int64."""
    mixed = ((place + 1) * 0x9E3779B1) & 0xFFFFFFFF
    return (word & 0xFFFFFFFF) * ((mixed ^ (mixed >> 15)) | 1)
