import functools
import inspect
import math
from itertools import accumulate, pairwise

import pytest
import torch
from cards import never_waits

from prefixattn import ops
from prefixattn.bench.batches import Format, RequestSpec, int32, make_inputs, own
from prefixattn.integrations import flash_attn
from prefixattn.integrations.flash_attn import (
    attend,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    kvcache,
    sglang,
    v2,
    v3,
)

FORMAT = Format(q_heads=4, kv_heads=2, dim=64)
FP8 = torch.float8_e4m3fn
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs sm_89"
)


def use_backend(adapter, backend, monkeypatch):
    for module in (attend, kvcache) if adapter is flash_attn else (adapter,):
        for name in {"paged_attention", "write_kv"} & set(vars(module)):
            monkeypatch.setattr(module, name, functools.partial(getattr(ops, name), backend=backend))
    if adapter is flash_attn:
        monkeypatch.setattr(attend, "host_sees", functools.partial(ops.backends.host_sees, backend=backend))


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(*shape, FORMAT.dim, dtype=FORMAT.dtype, device=device)


def documented(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=None, **per_head):
    """One request by FlashAttention's conventions, in float64: the output, and lse as [heads, tokens]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("thd,khd->htk", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    if "alibi_slopes" in per_head:
        logits -= per_head["alibi_slopes"].reshape(-1, q.shape[1])[0, :, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    logits.masked_fill_((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    lse = logits.logsumexp(2)
    if "s_aux" in per_head:
        lse = torch.logaddexp(lse, per_head["s_aux"].double()[:, None])
    return torch.einsum("htk,khd->thd", (logits - lse[..., None]).exp(), v), lse


def assert_documented(out, lse, requests, **options):
    """Weights and outputs are each rounded once; lse is float32, over sums of some hundred terms."""
    outs, lses = zip(*(documented(*request, **options) for request in requests))
    expected = torch.cat(outs)
    assert (out - expected).norm() < torch.finfo(out.dtype).eps * expected.norm()
    assert lse.is_contiguous() and lse.dtype == torch.float32
    assert (lse - torch.cat(lses, 1)).abs().max() < 128 * torch.finfo(torch.float32).eps


def requests_of(inputs):
    dense = inputs.repaged(None)
    return [
        (q, k[:keys], v[:keys])
        for q, k, v, keys in zip(inputs.q.split(inputs.fresh), dense.k_cache, dense.v_cache, inputs.keys)
    ]


def varlen(inputs, **options):
    q, k, v, cu_seqlens_q, seqused_k, table = inputs.args
    arguments = {"seqused_k": seqused_k, "block_table": table, **options}
    return flash_attn_varlen_func(q, k, v, max(inputs.fresh), cu_seqlens_q, max(inputs.keys), **arguments)


@pytest.fixture
def inputs(device):
    return make_inputs([own(140, 5), own(0, 19), own(33, 1)], FORMAT, device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.2, "softcap": 2.0},
        {"causal": True, "window_size": [7, 3]},
        {"window_size": (0, 0)},
        {"window_size": (-1, 0), "s_aux": torch.tensor([0.0, 1, 4, -2], dtype=torch.bfloat16)},
        {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.01])},
        {"causal": True, "alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.01]).expand(3, 4)},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_varlen_keeps_flash_attentions_conventions(inputs, options, device):
    options = {name: x.to(device) if name == "s_aux" else x for name, x in options.items()}
    if (slopes := options.get("alibi_slopes")) is not None:
        options["alibi_slopes"] = slopes.reshape(-1, 4)[0].to(device).expand(slopes.shape)
    assert_documented(*varlen(inputs, return_softmax_lse=True, **options), requests_of(inputs), **options)


def test_varlen_fills_out_and_no_hint_moves_a_bit(inputs):
    out = torch.empty_like(inputs.q)
    hints = {"num_splits": 7, "fa_version": 3, "deterministic": True, "scheduler_metadata": torch.zeros(4)}
    assert varlen(inputs, causal=True, out=out, **hints) is out
    assert torch.equal(out, inputs.attend())


@pytest.mark.parametrize("causal", [False, True])
def test_packed_keys_give_the_bits_of_paged_ones_whatever_their_neighbours_hold(inputs, causal, device, monkeypatch):
    use_backend(flash_attn, "triton", monkeypatch)
    _, k, v = map(torch.cat, zip(*requests_of(inputs)))
    starts = int32(accumulate(inputs.keys, initial=0), device)
    k[starts[2] :] = v[starts[2] :] = math.nan
    packed = flash_attn_varlen_func(inputs.q, k, v, 19, inputs.cu_seqlens_q, 145, starts, causal=causal)
    assert torch.equal(packed[:-1], varlen(inputs, causal=causal)[:-1])


@needs_fp8
def test_descales_apply_per_head_to_fp8_alone(inputs, device):
    fp8 = make_inputs([own(20, 3), own(0, 2)], FORMAT._replace(fp8=True), device)
    k_descale, v_descale = torch.tensor([0.5, 2.0], device=device), torch.tensor(3.0, device=device)
    result = varlen(fp8, k_descale=k_descale.expand(2, 2), v_descale=v_descale.repeat(2, 2), return_softmax_lse=True)
    assert_documented(*result, [(q, k.float() * k_descale[:, None], v.float() * 3) for q, k, v in requests_of(fp8)])
    with pytest.raises(NotImplementedError, match="v_descale cannot differ between requests"):
        varlen(fp8, v_descale=torch.rand(2, 2))
    ignored = torch.rand(3, 2, device=device)
    assert torch.equal(varlen(inputs, q_descale=ignored, k_descale=ignored, v_descale=ignored), varlen(inputs))


@pytest.mark.parametrize(
    ("function", "honoured", "hints"),
    [
        (
            flash_attn_varlen_func,
            "cu_seqlens_k seqused_k softmax_scale causal window_size softcap alibi_slopes block_table out s_aux",
            "deterministic scheduler_metadata num_splits fa_version return_attn_probs",
        ),
        (
            flash_attn_with_kvcache,
            "k v cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new softmax_scale "
            "causal window_size softcap",
            "max_seqlen_q rotary_seqlens rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin",
        ),
    ],
    ids=["varlen", "kvcache"],
)
def test_every_other_argument_is_refused_by_name(function, honoured, hints):
    parameters = {name: each for name, each in inspect.signature(function).parameters.items() if name != "others"}
    required = [None for parameter in parameters.values() if parameter.default is parameter.empty]
    accepted = f"{honoured} {hints} q_descale k_descale v_descale return_softmax_lse".split()
    refused = [name for name in list(parameters)[len(required) :] if name not in accepted]
    assert refused
    for name in refused:
        with pytest.raises(NotImplementedError, match=f"honour {name}:"):
            function(*required, **{name: 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_size": (4, 4)}, "window_size"),
        ({"window_size": (4, -1)}, "window_size"),
        ({"alibi_slopes": torch.rand(3, 4)}, "alibi_slopes cannot differ"),
        ({"seqused_k": None}, "pass seqused_k or cu_seqlens_k"),
        ({"cu_seqlens_k": int32([0, 1, 2, 3]), "block_table": None}, r"k must have shape \[keys"),
    ],
)
def test_varlen_refuses_what_it_cannot_express(inputs, options, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        varlen(inputs, **options)


@pytest.mark.parametrize("cache_seqlens", [None, 9])
def test_a_dense_cache_is_read_whole_or_to_one_length(randn, cache_seqlens):
    q, k, v = randn(2, 3, 4), randn(2, 20, 2), randn(2, 20, 2)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens, return_softmax_lse=True)
    assert (out.shape, lse.shape, lse.is_contiguous()) == (q.shape, (2, 4, 3), True)
    assert_documented(out.flatten(0, 1), torch.cat(list(lse), 1), zip(q, k[:, :cache_seqlens], v[:, :cache_seqlens]))
    assert torch.equal(flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens), out)


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("leftpad", [None, [3, 0, 17]], ids=["", "leftpad"])
@pytest.mark.parametrize("picks", [None, [4, 0, 2]], ids=["", "batch_idx"])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_appending_writes_its_own_slots_and_attends_to_them(randn, device, paged, picks, leftpad, packed):
    rows, cached, fresh, new = 5 if picks else 3, [15, 0, 28], [2, 2, 2], [4, 4, 4]
    if packed:
        fresh, new = [3, 1, 2], [3, 2, 0]
    q, k, v = randn(sum(fresh), 4), randn(sum(new) + packed, 2), randn(sum(new) + packed, 2)
    expected = [randn(rows, 32, 2) for _ in "kv"]
    order = torch.randperm(rows * 4, device=device)
    stored = (lambda x: x.view(-1, 8, 2, 64)[order]) if paged else torch.clone
    caches, requests = [stored(x) for x in expected], []
    for r, row in enumerate(picks or range(3)):
        for cache, appended in zip(expected, (k, v)):
            cache[row, cached[r] : cached[r] + new[r]] = appended[: sum(new)].split(new)[r]
        visible = slice(leftpad[r] if leftpad else 0, cached[r] + new[r])
        requests.append((q.split(fresh)[r], *(cache[row, visible] for cache in expected)))

    lists = {"cache_seqlens": cached, "cache_batch_idx": picks, "cache_leftpad": leftpad}
    if packed:
        lists |= {"cu_seqlens_q": accumulate(fresh, initial=0), "cu_seqlens_k_new": accumulate(new, initial=0)}
    else:
        q, k, v = (x.unflatten(0, (3, -1)) for x in (q, k, v))
    arguments = {name: int32(values, device) for name, values in lists.items() if values}
    table = order.argsort().int().view(rows, 4) if paged else None
    options = {"causal": True, "window_size": (12, 0)}
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, page_table=table, return_softmax_lse=True, **arguments, **options
    )
    assert all(torch.equal(cache, stored(x)) for cache, x in zip(caches, expected))
    assert_documented(out.flatten(0, -3), lse if packed else torch.cat(list(lse), 1), requests, **options)


@needs_fp8
def test_appending_to_an_fp8_cache_quantizes_by_the_descales(randn, device):
    k_cache, v_cache = (torch.zeros(1, 4, 2, 64, device=device).to(FP8) for _ in "kv")
    v, descale = torch.full_like(randn(1, 1, 2), 1024), torch.full((1, 2), 4.0, device=device)
    out = flash_attn_with_kvcache(randn(1, 1, 4), k_cache, v_cache, v, v, cache_seqlens=0, v_descale=descale)
    assert (v_cache[0, 0].float() == 256).all() and (out == 1024).all()


def test_appending_in_steps_gives_the_bits_of_one_call(randn, backend, monkeypatch):
    use_backend(flash_attn, backend, monkeypatch)
    q, k, v = randn(1, 140, 4), randn(1, 140, 2), randn(1, 140, 2)

    def in_steps(*edges):
        caches = [torch.full_like(randn(1, 150, 2), math.nan) for _ in "kv"]
        steps = [(q[:, a:b], *caches, k[:, a:b], v[:, a:b], None, None, None, a) for a, b in pairwise(edges)]
        return torch.cat([flash_attn_with_kvcache(*step, causal=True) for step in steps], 1)

    assert torch.equal(in_steps(0, 127, 139, 140), in_steps(0, 140))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k and v go together"),
        ({"cache_seqlens": None}, "needs cache_seqlens"),
        ({"cache_seqlens": int32([3, 15])}, "cache_seqlens must leave room for k"),
        ({"cache_seqlens": -1}, "cache_seqlens must lie within"),
        ({"cache_seqlens": torch.tensor([3, 3])}, "cache_seqlens must have dtype"),
        ({"cache_leftpad": int32([0, 10])}, "cache_leftpad must lie between"),
        ({"cache_batch_idx": int32([0, -1])}, "cache_batch_idx must pick"),
        ({"page_table": int32([[0, 1], [4, 3]])}, "page 4"),
        ({"page_table": int32([[0, 1], [2, -1]])}, "page -1"),
        ({"page_table": None, "cache_seqlens": 2}, "one page per request"),
        ({"softmax_scale": -1.0}, "softmax_scale"),
        ({"q": torch.zeros(2, 2, 3, 8)}, "heads of q"),
        ({"out": torch.zeros(2, 2, 2, 4)}, "out must have shape"),
        ({"q": torch.zeros(2, 2, 2, 8, requires_grad=True)}, "no backward pass"),
        ({"q": torch.zeros(4, 2, 8), "cu_seqlens_q": int32([0, 2, 5])}, "cu_seqlens_q must never decrease, and end"),
        ({"v": torch.ones(2, 2, 2, 8).half()}, "v must have dtype"),
        ({"k": torch.ones(1, 4, 2, 8), "v": torch.ones(1, 4, 2, 8)}, "k must have shape"),
    ],
)
def test_a_refused_call_appends_nothing(change, message):
    cache, ones = torch.zeros(2, 4, 8, 2, 8), torch.ones(2, 2, 2, 8)
    good = {"q": ones, "k": ones, "v": ones, "cache_seqlens": 9, "page_table": int32([[0, 1], [2, 3]]), "causal": True}
    with pytest.raises((ValueError, RuntimeError), match=message):
        flash_attn_with_kvcache(k_cache=cache[0], v_cache=cache[1], **good | change)
    assert not cache.any()


def test_a_token_with_no_room_goes_nowhere_when_the_host_cannot_check():
    starts, cached = int32([0, 3, 5]), int32([6, -1])
    assert kvcache._slot_mapping(starts, 6, cached, None, 8).tolist() == [6, 7, -1, -1, 8, -1]
    assert kvcache._slot_mapping(starts, 6, cached, int32([[3, 1], [0, 2]]), 4).tolist() == [6, 7, -1, -1, 0, -1]


@pytest.mark.pretend
def test_a_token_with_no_room_fails_an_assertion_on_a_gpu(randn, device):
    q, cache = randn(1, 2, 2), randn(1, 8, 2)
    with pytest.raises(RuntimeError, match="cache_seqlens must leave room for k"):
        flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=int32([7], device))
        torch.cuda.synchronize(device)


@pytest.mark.gpu
def test_neither_call_waits_for_the_device(randn, device):
    q, cache, slopes = randn(6, 2), randn(4, 8, 2), torch.ones(3, 2, device=device)
    starts, each = int32([0, 2, 4, 6], device), int32([0, 1, 2], device)
    table = int32([[0, 1], [1, 2], [2, 3], [3, 0]], device)
    lengths = {"cache_seqlens": each, "cache_batch_idx": each, "cache_leftpad": each, "page_table": table}
    with never_waits():
        packed = flash_attn_varlen_func(q, q, q, 2, starts, 2, starts, causal=True, alibi_slopes=slopes)
        appended = flash_attn_with_kvcache(
            q, cache, cache.clone(), q, q, cu_seqlens_q=starts, cu_seqlens_k_new=starts, causal=True, **lengths
        )
    assert torch.equal(packed[::2], q[::2]) and torch.equal(appended[::2], q[::2])  # a first row sees only itself


def starts_of(counts, device):
    return int32(accumulate(counts, initial=0), device)


@pytest.mark.parametrize("module", [flash_attn, v2], ids=["any", "v2"])
def test_nano_vllms_calls(module, inputs, device):
    q, k_cache, v_cache, starts, lengths, table = inputs.args
    options, requests = {"softmax_scale": 0.2, "causal": True}, requests_of(inputs)
    expected = inputs.attend(**options)
    prefill = {"max_seqlen_q": 19, "cu_seqlens_q": starts, "max_seqlen_k": 145, **options}
    prefill["cu_seqlens_k"] = starts_of(inputs.keys, device)
    assert torch.equal(module.flash_attn_varlen_func(q, k_cache, v_cache, block_table=table, **prefill), expected)
    _, k, v = map(torch.cat, zip(*requests))
    assert torch.equal(module.flash_attn_varlen_func(q, k, v, block_table=None, **prefill), expected)
    last = starts[1:] - 1
    decoded = module.flash_attn_with_kvcache(
        q[last, None], k_cache, v_cache, cache_seqlens=lengths, block_table=table, **options
    )
    assert torch.equal(decoded[:, 0], expected[last])


@pytest.mark.parametrize("module", [flash_attn, sglang], ids=["any", "sglang"])
def test_the_calls_of_sglang_and_mini_sglang(module, inputs, device):
    """Both pass the starts of all keys as `cu_seqlens_k_new`, with no new keys."""
    q, k_cache, v_cache, starts, lengths, table = inputs.args
    options, sinks = {"causal": True, "window_size": (30, 0), "softcap": 0.0}, torch.randn(4, device=device).bfloat16()
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": table, "cache_seqlens": lengths, **options}
    call |= {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts_of(inputs.keys, device), "max_seqlen_q": 19}
    mini = module.flash_attn_with_kvcache(**call, sm_margin=0, num_splits=0, pack_gqa=None, ver=3)
    assert torch.equal(mini, inputs.attend(window=31))
    out, extras = torch.empty_like(q), {"sinks": sinks, "max_seqlen_k": 145, "k_descale": None, "num_splits": 1}
    result, lse, *_ = module.flash_attn_with_kvcache(**call, **extras, out=out, return_softmax_lse=True, ver=3)
    assert result.data_ptr() == out.data_ptr()
    assert_documented(out, lse, requests_of(inputs), **options, s_aux=sinks)


def test_each_release_has_its_own_order_of_arguments(inputs, device):
    q, k_cache, v_cache, starts, lengths, table = inputs.args
    _, k, v = map(torch.cat, zip(*requests_of(inputs)))
    first, expected = (starts, starts_of(inputs.keys, device), 19, 145), inputs.attend(softmax_scale=0.2, window=8)
    mask = torch.tensor([7, 0])
    assert torch.equal(v2.flash_attn_varlen_func(q, k, v, *first, 0.0, 0.2, True, mask), expected)
    assert torch.equal(v3.flash_attn_varlen_func(q, k, v, *first, None, lengths, 0.2, True, window_size=mask), expected)
    paged = sglang.flash_attn_varlen_func(
        q, k_cache, v_cache, *first, None, lengths, table, 0.2, True, window_size=mask
    )
    assert torch.equal(paged, expected)
    decode = q[starts[1:] - 1, None], k_cache, v_cache, None, None, None, None, lengths, None, None, table, 0.2
    assert torch.equal(v2.flash_attn_with_kvcache(*decode, True, (7, None))[:, 0], expected[starts[1:] - 1])
    assert len(v2.flash_attn_varlen_func(q, k, v, *first, return_attn_probs=True)) == 3
    with pytest.raises(TypeError, match=r"import from prefixattn\.integrations\.flash_attn\.v2"):
        flash_attn_varlen_func(q, k, v, *first)
    with pytest.raises(TypeError, match="'causl'"):
        v3.flash_attn_varlen_func(q, k, v, *first, causl=True)


@pytest.mark.parametrize("leftpad", [None, [0, 2]], ids=str)
def test_queries_before_the_first_key_give_zero(leftpad, randn, backend, device, monkeypatch):
    use_backend(flash_attn, "triton" if backend == "hopper" else backend, monkeypatch)
    q, k, v, lengths = randn(2, 6, 4), randn(2, 9, 2), randn(2, 9, 2), int32([9, 4], device)
    options = {"cache_leftpad": leftpad and int32(leftpad, device), "causal": True, "window_size": (None, None)}
    out, lse = v2.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, return_softmax_lse=True, **options)
    blind = 2 + (leftpad or [0, 0])[1]
    assert not out[1, :blind].any() and (lse[1, :, :blind] == math.inf).all()
    assert_documented(
        out[1, blind:],
        lse[1, :, blind:].contiguous(),
        [(q[1, blind:], k[1, blind - 2 : 4], v[1, blind - 2 : 4])],
        causal=True,
    )


@needs_fp8
def test_fp8_queries_are_widened_and_fp8_rows_are_appended_as_they_are(randn, device):
    q, k, v = randn(1, 3, 4).to(FP8), randn(1, 3, 2).to(FP8), randn(1, 3, 2).to(FP8)
    caches = [torch.zeros(1, 8, 2, 64, device=device).to(FP8) for _ in "kv"]
    descales = {f"{name}_descale": torch.rand(1, 2, device=device) + 0.5 for name in "qkv"}
    out, lse = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True, **descales)
    assert out.dtype == torch.bfloat16 and torch.equal(caches[0][:, :3].float(), k.float())
    scaled = [
        x[0].float() * each[0].repeat_interleave(x.shape[2] // 2)[:, None]
        for x, each in zip((q, k, v), descales.values())
    ]
    assert_documented(out[0], lse[0], [scaled])


def test_a_plan_brings_sharing_and_moves_no_bit(device):
    inputs = make_inputs([RequestSpec([("doc", 1024)], 1)] * 3, FORMAT, device)
    q, k_cache, v_cache, _, lengths, table = inputs.args
    call = functools.partial(flash_attn_with_kvcache, q[:, None], k_cache, v_cache, block_table=table, causal=True)
    plan = inputs.plan("auto")
    assert plan.keys_read < plan.keys_read_unshared
    assert torch.equal(call(cache_seqlens=lengths, plan=plan), call(cache_seqlens=lengths))
    assert torch.equal(varlen(inputs, causal=True, plan=plan), inputs.attend())
    if device.type == "cpu":
        with pytest.raises(ValueError, match="plan was made for other"):
            call(cache_seqlens=lengths - 1, plan=plan)
