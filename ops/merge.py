"""`merge_states`: joins the results of attention over two disjoint sets of keys."""

import math

import torch
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.kernels.attention.records import power_of_two

from . import backends
from .checks.tensors import FLOATS, check_last_axis, check_tensor, refuse_gradients
from .dispatch.library import define_op


@define_op(
    "merge_states(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse, "
    "str backend) -> ()"
)
def _merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor, backend: str
) -> None:
    check_tensor("out_a", out_a, ["tokens", "heads", "dim"], FLOATS)
    (tokens, heads, dim), device = out_a.shape, out_a.device
    for suffix, values, logs in ("_a", out_a, lse_a), ("_b", out_b, lse_b), ("", out, lse):
        check_tensor(f"out{suffix}", values, out_a.shape, [out_a.dtype], device)
        check_last_axis(f"out{suffix}", values)
        check_tensor(f"lse{suffix}", logs, [tokens, heads], [torch.float32], device)
    if not (out.is_contiguous() and lse.is_contiguous()):
        raise ValueError("out and lse must be contiguous")

    backend = backends.resolve(backend, device)
    if backend == "cpu":
        from prefixattn.kernels.cpu import merge

        merge.merge_results(out_a, lse_a, out_b, lse_b, out, lse)
    elif backend == "triton" and out.numel():
        from prefixattn.kernels.attention.merge import merge_results

        from .dispatch.kernel_args import rows

        width = power_of_two(dim)
        block = max(2048 // width, 1)
        arguments = rows(out_a), rows(out_b), lse_a, lse_b, *lse_a.stride(), *lse_b.stride(), out, lse, tokens * heads
        with torch.cuda.device_of(out):
            merge_results[(cdiv(tokens * heads, block),)](*arguments, heads, dim, width, block, enable_fp_fusion=False)
    else:
        lse_a, lse_b = (logs.masked_fill(logs == math.inf, -math.inf) for logs in (lse_a, lse_b))
        total = torch.logaddexp(lse_a.double(), lse_b.double())
        # An empty state's output may be anything.
        a, b = (
            torch.where(logs[..., None] == -math.inf, 0, values * (logs - total).exp()[..., None])
            for values, logs in ((out_a, lse_a), (out_b, lse_b))
        )
        out.copy_(a + b)
        lse.copy_(total)


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Outputs are [tokens, heads, dim] and log-sum-exps float32 [tokens, heads]; inf or -inf marks an empty state.

    The outputs are already rounded, so the result is close to one call over all the keys but has other bits.
    """
    refuse_gradients(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    _merge_states(out_a, lse_a, out_b, lse_b, out, lse, backend)
    return out, lse
