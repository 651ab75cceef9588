"""transformers makes a mask once per forward pass and kind of layer. Ours holds lengths, which those layers share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from prefixattn.ops.checks.assertions import assert_on_device
from prefixattn.ops.checks.limits import MAX_REQUESTS

HOW_TO_PACK = "to pack documents, pass use_cache=False and no attention_mask"


@dataclass(frozen=True)
class Lengths:
    """A mask as the op takes it. Position 0 is a request's first real token, whatever the padding and the cache.

    transformers handles it as it would a tensor of [requests, 1, queries, slots]. It would take a tuple apart.
    """

    cu_seqlens_q: Tensor
    seqused_k: Tensor
    first_slot: Tensor
    is_real: Tensor | None  # [requests, queries], in a causal mask that may have padding
    order: Tensor | None  # of the queries, with the padding last; None if they stay in place
    causal: bool
    window: int | None
    shape: tuple[int, int, int]  # requests, queries and slots of the mask that it stands for
    has_padding: bool  # or may have
    is_packed: bool = False  # `cu_seqlens_q` then cuts the requests into sequences, which see their own keys alone
    lacks_keys: bool = False  # an error only in use: a model with sliding layers alone still makes a full mask

    @property
    def ndim(self) -> int:
        """`generate` hands a finished mask back to the model, which must not take it for a 2-D one."""
        return 4

    def to(self, device: torch.device, non_blocking: bool = False) -> "Lengths":
        """`generate` makes its masks where the inputs are, and a model may lie on several devices."""
        if self.seqused_k.device == torch.device(device):
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: each.to(device, non_blocking=non_blocking) for name, each in tensors.items()}
        return replace(self, **moved)

    def __getitem__(self, index: Any) -> "Lengths":
        """`mask[:, :, -count:, :]`. Layers that share another's keys run only on the queries that get logits."""
        (requests, queries, slots), whole = self.shape, slice(None)
        is_plain = isinstance(index, tuple) and len(index) == 4 and index[0] == index[1] == index[3] == whole
        require(is_plain and index[2].stop is None and index[2].step is None, "a part of a mask but its last queries")
        if (count := len(range(queries)[index[2]])) == queries:
            return self
        require(not self.is_packed, "the last queries alone of packed sequences (leave out logits_to_keep)")
        is_real = None if self.is_real is None else self.is_real[:, index[2]]
        starts, keys, order = _place_queries(count, self.seqused_k, is_real)
        shape = requests, count, slots
        return replace(self, cu_seqlens_q=starts, seqused_k=keys, is_real=is_real, order=order, shape=shape)


def require(
    condition: Tensor | bool,
    problem: str,
    remedy: str = 'use attn_implementation="sdpa" or "eager"',
    may_wait: bool = True,
) -> None:
    """Waits for the device if it may, except in a graph, where it cannot."""
    from transformers.utils.import_utils import is_tracing

    message = f"prefixattn cannot express {problem}; {remedy}"
    if isinstance(condition, Tensor) and (is_tracing(condition) or not (may_wait or condition.is_cpu)):
        assert_on_device(condition, message)
    elif not condition:
        raise NotImplementedError(message)


def refuse_restarts(positions: Tensor | None, mask: Lengths) -> None:
    """Beside a cache or a mask transformers does not look for packed documents, which would then see each other."""
    if positions is None or positions.ndim != 2 or positions.shape[1] != mask.shape[1] or mask.shape[1] < 3:
        return
    restarts = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)  # zeros alone may be padding
    if mask.is_real is not None:
        restarts = restarts.to(mask.is_real.device) & mask.is_real[:, 1:-1] & mask.is_real[:, :-2]
    require(~restarts.any(), "position_ids that start again, beside a cache or a mask", HOW_TO_PACK, may_wait=False)


def _same(a: Any, b: Any) -> bool:
    """Whether two mask functions are the same code over the same values."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (a, b)]
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    return isinstance(a, int) and isinstance(b, int) and a == b


def _check_pattern(mask_function: Callable, causal: bool, window: int | None, **arguments: Any) -> Tensor | None:
    """Returns which tokens start a sequence, if the mask packs some.

    A function that is not the plain one may still give the plain mask: an overlay for images, given text alone.
    """
    from transformers.masking_utils import (
        and_masks,
        bidirectional_mask_function,
        causal_mask_function,
        packed_sequence_mask_function,
        sdpa_mask,
        sliding_window_causal_mask_function,
    )

    unwindowed = causal_mask_function if causal else bidirectional_mask_function
    plain = unwindowed if window is None else sliding_window_causal_mask_function(window)

    def is_same(expected: Callable) -> bool:
        """torch.compile cannot look into a closure. In torch 2.10 it cannot compare two of them either."""
        if torch.compiler.is_compiling():
            return mask_function is unwindowed and expected is unwindowed
        return _same(mask_function, expected)

    if is_same(plain):
        return None
    is_start, is_whole = None, arguments["q_length"] == arguments["kv_length"] and arguments["attention_mask"] is None
    if causal and is_whole and not arguments.get("use_vmap"):
        requests, positions = (
            torch.arange(arguments[name], device=arguments["device"]) for name in ("batch_size", "q_length")
        )
        sees_previous = mask_function(requests[:, None], 0, positions, (positions - 1).clamp(min=0))
        is_start = (~sees_previous | (positions == 0)).expand(len(requests), -1)
        plain = and_masks(plain, packed_sequence_mask_function(is_start.cumsum(1) - 1))
    if not is_same(plain):
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        both: list[Any] = [sdpa_mask(mask_function=function, **arguments) for function in (mask_function, plain)]
        require(torch.eq(*both).all(), "this mask: it has chunks, a two-sided window or an overlay")
    return is_start


def _packed(lengths: Lengths, is_start: Tensor) -> Lengths:
    """A graph cannot know the count of sequences, so there it is the most that the op takes, and the last are empty."""
    flags = torch.nn.functional.pad(is_start.flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling():
        require(flags.sum() <= MAX_REQUESTS + 1, f"more than {MAX_REQUESTS} packed sequences")
        starts = torch.nonzero_static(flags, size=MAX_REQUESTS + 1, fill_value=is_start.numel())
    elif len(starts := flags.nonzero()) == len(is_start) + 1:
        return lengths
    return replace(lengths, cu_seqlens_q=starts[:, 0].int(), is_packed=True)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int,
    kv_offset: int,
    mask_function: Callable,
    attention_mask: Tensor | Lengths | None,
    device: torch.device,
    local_size: int | None = None,
    **kwargs: Any,
) -> Lengths:
    """The offsets give the columns of `attention_mask`, [requests, columns], of the first query and the first slot."""
    if isinstance(attention_mask, Lengths):
        return attention_mask.to(device)
    require(attention_mask is None or attention_mask.ndim == 2, "an attention_mask that is not [batch, tokens]")
    causal = "allow_is_bidirectional_skip" not in kwargs  # only the makers of bidirectional masks pass it
    window = local_size if causal else None
    is_start = _check_pattern(
        *(mask_function, causal, window),
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=attention_mask,
        device=device,
        **kwargs,
    )
    end = q_offset + q_length if causal else kv_length
    lengths = measure((batch_size, q_length, kv_length), end, kv_offset, attention_mask, causal, window, device)
    lacks_keys = kv_offset > 0 and (window is None or kv_offset > q_offset - window + 1)
    return replace(lengths, lacks_keys=bool(lacks_keys)) if is_start is None else _packed(lengths, is_start)


def measure(
    shape: tuple[int, int, int],
    end: Tensor | int,
    dropped: int,
    real: Tensor | None,
    causal: bool,
    window: int | None,
    device: torch.device,
) -> Lengths:
    """`real` tells tokens from padding. Columns before `dropped` have left the cache; those from `end` are unused."""
    requests, queries, _ = shape
    left, is_real = torch.zeros(requests, dtype=torch.int32, device=device), None
    keys = left + end
    if real is not None:
        require(real.shape[1] >= end, "an attention_mask that is shorter than the cached plus the fresh tokens")
        real = real & (torch.arange(real.shape[1], device=device) < end)
        runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
        require((runs <= 1).all(), "an attention_mask with padding between real tokens (to generate, pad on the left)")
        left, keys = real.int().argmax(1), real.sum(1)
        if causal:
            is_real = real[:, torch.arange(-queries, 0, device=device) + end]
    starts, keys, order = _place_queries(queries, keys.int(), is_real)
    return Lengths(starts, keys, (left - dropped).int(), is_real, order, causal, window, shape, real is not None)


def _place_queries(queries: int, keys: Tensor, is_real: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """`cu_seqlens_q`, `seqused_k` and `order`. A request with no real query gets no keys."""
    if is_real is not None:
        keys = keys * is_real.any(1)
    if is_real is None or queries == 1:
        return torch.arange(len(keys) + 1, dtype=torch.int32, device=keys.device) * queries, keys, None
    starts = torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)).int()
    return starts, keys, is_real.flatten().int().argsort(descending=True, stable=True)
