"""A [rows, width] block as a tuple of strips, each some of its dims. The width of a strip moves no bit.

Triton gives each warp whole rows of a product only if the product is no wider than it is tall, which a strip can be.
Strips also give a thread fewer rows to load, and so fewer addresses to work out.
"""

import triton
import triton.language as tl

from .addressing import within_dim


@triton.jit
def load_strips(starts: tl.tensor, live: tl.tensor, STRIP: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """The rows that begin at `starts`, with zeros for those that are not live."""
    strips: tl.tuple = ()
    for i in tl.static_range(SHAPE.width // STRIP):
        dims = i * STRIP + tl.arange(0, STRIP)
        strips += (tl.load(starts[:, None] + dims[None, :], within_dim(live, dims, SHAPE), 0.0),)
    return strips


@triton.jit
def cut(block: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    if block.shape[1] == STRIP:
        return (block,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(block, [block.shape[0], 2, block.shape[1] // 2]), [0, 2, 1]))
        return cut(left, STRIP) + cut(right, STRIP)


@triton.jit
def join(strips: tl.tuple) -> tl.tensor:
    if len(strips) == 1:
        return strips[0]
    else:
        halves = tl.join(join(strips[: len(strips) // 2]), join(strips[len(strips) // 2 :]))
        return tl.reshape(tl.permute(halves, [0, 2, 1]), [halves.shape[0], 2 * halves.shape[1]])


@triton.jit
def _widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact. FP8 goes by way of float16, since Triton 3.6's direct way to bfloat16 does not assemble for sm_89."""
    if x.dtype == dtype:
        return x
    elif dtype == tl.bfloat16:  # nothing rounds, but naming a rounding keeps two values to an instruction on sm_120
        return x.to(tl.float16).to(tl.float32).to(dtype, fp_downcast_rounding="rtz")
    else:
        return x.to(tl.float16).to(dtype)


@triton.jit
def score(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    """Each query times each key. The strips add to one sum in turn, as the steps of a single dot would."""
    scores = tl.zeros([q[0].shape[0], k[0].shape[0]], tl.float32)
    for i in tl.static_range(len(q)):
        scores = tl.dot(q[i], tl.trans(_widen(k[i], q[i].dtype)), scores, input_precision="ieee")
    return scores


@triton.jit
def add_values(acc: tl.tuple, rescale: tl.tensor, weights: tl.tensor, v: tl.tuple) -> tl.tuple:
    """`acc` rescaled, plus the weights times the values."""
    result: tl.tuple = ()
    for i in tl.static_range(len(v)):
        result += (tl.dot(weights, _widen(v[i], weights.dtype), acc[i] * rescale[:, None], input_precision="ieee"),)
    return result
