"""Argument checks, and the packing of token ids into bytes, which compare and hash at memory speed."""

from array import array
from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np

TOKEN_BYTES = 4
TokenIds: TypeAlias = Sequence[int] | np.ndarray


def pack_tokens(tokens: TokenIds) -> bytes:
    wanted = "tokens must be a flat sequence of integers from 0 to 2**32 - 1"
    if isinstance(tokens, np.ndarray):
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ValueError(f"{wanted}, got an array of {tokens.dtype} with shape {tokens.shape}")
        packed = tokens.astype(np.uint32)
        if tokens.size and (tokens.min() < 0 or tokens.max() >= 2**32):
            raise ValueError(f"{wanted}, got {tokens[packed != tokens][0]}")
        return packed.tobytes()
    if isinstance(tokens, str | bytes | bytearray):
        raise ValueError(f"{wanted}, got {type(tokens).__name__}")
    try:
        return array("I", tokens).tobytes()  # three times as fast as numpy on a list
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{wanted}: {error}") from None


def check_ttl(ttl: object) -> None:
    if ttl is not None and not (isinstance(ttl, Real) and float(ttl) > 0):
        raise ValueError(f"ttl must be a positive number of seconds, or None for no limit, got {ttl!r}")


def check_tenant(tenant: object) -> None:
    # Other types could alias: 1, 1.0 and True are one dictionary key.
    if tenant is not None and not isinstance(tenant, str):
        raise ValueError(f"tenant must be a string or None, got {tenant!r}")
