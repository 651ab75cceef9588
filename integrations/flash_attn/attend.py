"""What both calls end in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.ops import paged_attention
from prefixattn.ops.backends import host_sees
from prefixattn.ops.checks.batch import check_batch_tensors


class Keys(NamedTuple):
    """As `paged_attention` takes them."""

    k_cache: Tensor
    v_cache: Tensor
    seqused_k: Tensor
    block_table: Tensor | None
    first_slot: Tensor | None = None


def attend(q: Tensor, starts: Tensor, keys: Keys, **options: Any) -> Any:
    """Like `paged_attention`, but a causal request may have more queries than keys. Its first rows then give 0.

    The GPU's kernels do that by themselves. Where the host sees lengths the op would refuse, so those rows become
    another request.
    """
    if options["causal"] and not torch.compiler.is_compiling() and host_sees(starts.device):
        check_batch_tensors(starts, keys.seqused_k, keys.block_table, None)
        blind = (starts.diff() - keys.seqused_k.clamp(min=0)).clamp(min=0) * (keys.seqused_k > 0)
        if blind.any():
            starts = torch.cat([_interleave(starts[:-1], starts[:-1] + blind), starts[-1:]])
            pages = torch.arange(len(keys.k_cache), dtype=torch.int32, device=starts.device)[:, None]
            keys = keys._replace(
                seqused_k=_interleave(torch.zeros_like(blind), keys.seqused_k),
                block_table=(pages if keys.block_table is None else keys.block_table).repeat_interleave(2, 0),
                first_slot=None if keys.first_slot is None else keys.first_slot.repeat_interleave(2),
            )
    return paged_attention(q, cu_seqlens_q=starts, **keys._asdict(), **options)


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 1).flatten()
