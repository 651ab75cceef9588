"""`varlen_attention`, and the gradients of the layers."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from attention_tools import assert_same_bits, gradients, packed
from torch.utils.checkpoint import checkpoint

from prefixattn import ops, reference
from prefixattn.ops import layers
from prefixattn.reference import layers as reference_layers


def errors(actual, expected):
    return [((a.double() - e).norm() / e.norm()).item() for a, e in zip(actual, expected, strict=True)]


def assert_gradients_match(ours, exact, inputs, roundings=4):
    expected = gradients(exact, [each.double() for each in inputs])
    assert max(errors(gradients(ours, inputs), expected)) < roundings * max(torch.finfo(inputs[0].dtype).eps, 1e-6)


@pytest.mark.parametrize("window", [None, 40])
def test_rows_have_the_bits_of_paged_prefills_and_decodes(window, backend, device):
    (q, k, v), starts = packed([9, 135], device, heads=(2, 1))
    whole = ops.varlen_attention(q, k, v, starts, window=window, return_lse=True, backend=backend)
    caches, table = q.new_zeros(2, 9, 16, 1, 64), torch.randperm(9, device=device).int()[None]
    slots = (table[0, :, None] * 16 + torch.arange(16, device=device)).flatten()[:135]
    ops.write_kv(k[9:], v[9:], *caches, slots.long(), backend=backend)
    for first, last in (0, 70), (70, 134), (134, 135):
        rows, lengths = slice(9 + first, 9 + last), starts.new_tensor([0, last - first, last])
        options = {"window": window, "return_lse": True, "backend": backend}
        for part, all_rows in zip(
            ops.paged_attention(q[rows], *caches, lengths[:2], lengths[2:], table, **options), whole
        ):
            assert_same_bits(part, all_rows[rows])


@pytest.mark.parametrize("seed", range(24))
def test_gradients_match_float64(seed, device):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 17, 17, 130, 300]) for _ in range(rng.randint(0, 3))] + [rng.choice([5, 270])]
    dtype = rng.choice([torch.bfloat16, torch.float16] + [torch.float32] * (device.type == "cpu"))
    qkv, starts = packed(lengths, device, dtype, rng.choice([(1, 1), (6, 2)]), rng.choice([24, 64]), rng.choice([0, 3]))
    options = rng.choice([{}, {"causal": False}, {"window": 3}, {"window": 100}, {"window": 999}])
    options |= {"cu_seqlens": starts, "softmax_scale": rng.choice([None, 0.05]), "return_lse": rng.random() < 0.3}
    assert_gradients_match(
        partial(ops.varlen_attention, **options), partial(reference.varlen_attention, **options), qkv
    )


def test_gradients_are_about_as_accurate_as_sdpas(device):
    qkv, starts = packed([400], device)

    def sdpa(*qkv):
        by_head = (each.transpose(0, 1)[None] for each in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(
            0, 1
        )

    exact = gradients(partial(reference.varlen_attention, cu_seqlens=starts), [each.double() for each in qkv])
    ours = errors(gradients(partial(ops.varlen_attention, cu_seqlens=starts), qkv), exact)
    assert all(a < 1.5 * b for a, b in zip(ours, errors(gradients(sdpa, qkv), exact)))


def test_a_window_never_makes_a_mask_of_the_whole_length():
    qkv, starts = packed([1500], "cpu", heads=(1, 1), dim=16)
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(partial(ops.varlen_attention, cu_seqlens=starts, window=50), qkv)
    masks = [event.input_shapes[8] for event in profile.events() if event.name.endswith("for_cpu_backward")]
    assert masks and max(rows * keys for rows, keys in masks) <= 256 * (256 + 50)


def test_gradients_of_rows_at_any_address_match_float64(device):
    """CUDA's operator reads 16 bytes at a time."""
    qkv, starts = packed([20, 7], device, padding=1)

    def shifted(attend):
        return lambda *qkv: attend(*(torch.nn.functional.pad(each, (1, 0))[..., 1:] for each in qkv), starts)

    assert_gradients_match(shifted(ops.varlen_attention), shifted(reference.varlen_attention), qkv)


@pytest.mark.gpu
def test_empty_sequences_cost_the_backward_pass_no_memory(device):
    qkv, starts = packed([150, 0, 60], device, padding=3)

    def run(starts):
        torch.cuda.reset_peak_memory_stats(device)
        before, results = torch.cuda.memory_allocated(device), gradients(partial(attend, cu_seqlens=starts), qkv)
        return results, torch.cuda.max_memory_allocated(device) - before

    attend = partial(ops.varlen_attention, backend="torch")
    expected, needed = run(starts)
    padded, taken = run(torch.cat([starts, starts[-1:].expand(4093)]))
    assert taken < 2 * needed and max(errors(padded, [each.double() for each in expected])) < 1e-3


def test_gradients_that_the_card_cannot_compute_are_refused_before_the_forward_pass(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU")
    is_old = torch.cuda.get_device_capability(device)[0] < 8
    qkv, starts = packed([5], device, torch.float16 if is_old else torch.float32)
    with pytest.raises(ValueError, match="sm_80 or later" if is_old else "bfloat16 or float16"):
        ops.varlen_attention(*(each.detach().requires_grad_() for each in qkv), starts)


def layer_calls(device, dtype):
    """Each op's name, its tensors that take gradients, and a way to call it on them."""

    def random(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    index, cos_sin = torch.tensor([3, 0, 3, 23, 1], device=device), torch.randn(5, 24, device=device)
    return {
        "matmul": ([random(5, 24), random(8, 24), random(5, 8)], lambda op, x, w, r: op(x, w, residual=r)),
        "matmul bias": (
            [random(5, 24), random(8, 24), random(8)],
            lambda op, x, w, b: op(x, w, residual=b.expand(5, -1)),
        ),
        "gated_matmul": ([random(5, 24), random(8, 24) / 5], lambda op, *args: op(*args)),
        "rms_norm": ([random(5, 24), random(24)], lambda op, *args: op(*args, 1e-2)),
        "rms_norm heads": ([random(5, 3, 24), random(24)], lambda op, *args: op(*args, 1e-2)),
        "rope": ([random(5, 3, 24), cos_sin], lambda op, *args: op(*args)),
        "gated_silu": ([random(5, 24)], lambda op, x: op(x)),
        "log_softmax": ([random(5, 24)], lambda op, x: op(x)),
        "log_softmax index": ([random(5, 24)], lambda op, x: op(x, index=index)),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", layer_calls("cpu", torch.float32))
def test_layer_gradients_match_float64(name, dtype, device):
    inputs, call = layer_calls(device, dtype)[name]
    ours, exact = (partial(call, getattr(module, name.split()[0])) for module in (layers, reference_layers))
    assert_gradients_match(ours, exact, inputs)


def test_every_op_with_gradients_passes_opcheck(device):
    calls, library = layer_calls(device, torch.bfloat16), torch.ops.prefixattn
    qkv, starts = packed([5, 3], device)
    for op, tensors, others in [
        (library.matmul, calls["matmul"][0], ()),
        (library.rms_norm, calls["rms_norm heads"][0], (1e-5,)),
        (library.rope, calls["rope"][0], ()),
        (library.gated_silu, calls["gated_silu"][0], ()),
        (library.log_softmax, calls["log_softmax"][0], (torch.arange(5, device=device),)),
        (library.varlen_attention, qkv, (starts, None, True, 4, None)),
    ]:
        report = torch.library.opcheck(
            op.default, (*(each.clone().requires_grad_() for each in tensors), *others, "auto")
        )
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, fullgraph=True, backend="aot_eager"),
        lambda block: partial(checkpoint, block, use_reentrant=False),
        lambda block: block,
    ],
    ids=["compiled", "checkpointed", "again"],
)
def test_a_block_keeps_its_gradients(wrap, device):
    starts, cos_sin = torch.tensor([0, 300, 320], dtype=torch.int32, device=device), torch.randn(320, 32, device=device)

    def block(x, norm, weight, gate):
        q, k, v = layers.matmul(layers.rms_norm(x, norm, 1e-5), weight).view(-1, 4, 32).split([2, 1, 1], 1)
        attended = ops.varlen_attention(layers.rope(q, cos_sin), layers.rope(k, cos_sin), v, starts)
        return layers.log_softmax(layers.gated_matmul(attended.flatten(1), gate))

    inputs = [torch.randn(shape, device=device).bfloat16() / 4 for shape in [(320, 48), (48,), (128, 48), (20, 64)]]
    torch.use_deterministic_algorithms(True)
    try:
        for actual, expected in zip(gradients(wrap(block), inputs), gradients(block, inputs)):
            assert_same_bits(actual, expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("starts", "options", "message"),
    [
        ([1, 8], {}, "cu_seqlens must start at 0"),
        ([0, 5, 3, 8], {}, "never decrease"),
        ([0, 9], {}, "within 8 tokens"),
        ([], {}, "length of cu_seqlens"),
        ([0, 8], {"max_seqlen": 7}, "longest sequence, 8"),
        ([0, 8], {"window": 2, "causal": False}, "window"),
    ],
)
def test_bad_sequences_are_refused(starts, options, message):
    with pytest.raises(ValueError, match=message):
        ops.varlen_attention(*packed([8], "cpu")[0], torch.tensor(starts, dtype=torch.int32), **options)


def test_a_sequence_gets_no_gradient_from_another(device):
    qkv, starts = packed([6, 6, 4], device, padding=2)
    for first, last in pairwise(starts.tolist()):
        for each in gradients(lambda *qkv, rows=slice(first, last): ops.varlen_attention(*qkv, starts)[rows], qkv):
            assert each[first:last].any() and not each[:first].any() and not each[last:].any()


def test_gradients_are_not_summed_in_16_bits(device):
    qkv, starts = packed([512], device, heads=(64, 1), dim=16)
    q, k, v = (torch.zeros_like(each).requires_grad_() for each in qkv)
    ops.varlen_attention(q, k, v, starts, causal=False, backend="torch").sum().backward()
    assert (v.grad == 64).all()


@pytest.mark.parametrize("name", [*layer_calls("cpu", torch.float32), "varlen_attention", "paged_attention"])
def test_a_tangent_is_refused_and_never_taken_for_zero(name):
    qkv, starts = packed([4], "cpu", torch.float32)
    attention = {
        "varlen_attention": (qkv, lambda op, *qkv: op(*qkv, starts)),
        "paged_attention": (qkv, lambda op, q, k, v: op(q, k[None], v[None], starts, starts[1:], None)),
    }
    inputs, call = (layer_calls("cpu", torch.float32) | attention)[name]
    op = getattr(ops if name in attention else layers, name.split()[0])
    for place, tensor in enumerate(inputs):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(lambda x, at=place: call(op, *inputs[:at], x, *inputs[at + 1 :]), (tensor,), (tensor + 1,))


@pytest.mark.parametrize("written", ["out", "k_cache", "v_cache"])
def test_autograd_notices_a_saved_tensor_that_an_op_has_overwritten(written, device):
    (q, k, v), starts = packed([4], device)
    tensors = {"out": q.clone(), "k_cache": k[None].clone(), "v_cache": v[None].clone()}
    loss = (tensors[written] * torch.ones(1, device=device, requires_grad=True)).sum()
    ops.write_kv(k, v, tensors["k_cache"], tensors["v_cache"], torch.arange(4, device=device))
    ops.paged_attention(q, cu_seqlens_q=starts, seqused_k=starts[1:], **tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
