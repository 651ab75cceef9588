"""A bad call raises an error that names its cause, and changes nothing."""

import math

import pytest
import torch
from attention_tools import assert_same_bits, patched

from prefixattn import ops
from prefixattn.bench.batches import Format, int32, make_inputs, own
from prefixattn.kernels import launch
from prefixattn.ops import backends

NAMES = "q", "k_cache", "v_cache", "cu_seqlens_q", "seqused_k", "block_table"


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def caches(*shape, dtype=torch.bfloat16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


FP8_CACHES = caches(3, 16, 2, 64, dtype=torch.float8_e4m3fn)


@pytest.fixture
def inputs():
    """On the host, where values can be checked too: 3 tokens of 4 heads, on 3 pages of 2 heads."""
    return make_inputs([own(20, 2), own(5, 1)], Format(4, 2, 64), "cpu")


@pytest.fixture(params=backends.BACKENDS)
def host_backend(request):
    if backends.why_not(request.param, torch.device("cpu")):
        pytest.skip("the kernels take host tensors only through kernels_on_cpu")
    return request.param


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(3, 256)}, "q must have shape"),
        ({"q": zeros(3, 4, 64, dtype=torch.float64)}, "q must have dtype"),
        ({"q": zeros(3, 4, 128)[..., ::2]}, "q must be contiguous in its last axis"),
        ({"q": zeros(3, 6, 64), **caches(3, 16, 4, 64)}, "heads of q must be a multiple of those of k_cache.*6 and 4"),
        ({"q": zeros(3, 130, 64)}, "from 1 to 64 times"),
        ({"q": zeros(3, 4, 60), **caches(3, 16, 2, 60)}, "q: the head dim must be a multiple of 8"),
        ({"q": zeros(3, 4, 264), **caches(3, 16, 2, 264)}, "up to 256"),
        ({"k_cache": zeros(3, 16, 2, 32)}, "k_cache must have shape"),
        (dict.fromkeys(NAMES[1:3], zeros(1, 16, 2, 64).expand(2**31, -1, -1, -1)), "k_cache: 2147483648 pages"),
        ({"v_cache": zeros(4, 16, 2, 64)}, "v_cache must have shape"),
        ({"k_cache": zeros(3, 16, 2, 64, dtype=torch.float16)}, "k_cache must have dtype"),
        ({"v_cache": zeros(3, 16, 2, 64).to("meta")}, "v_cache must be on cpu"),
        ({"cu_seqlens_q": torch.tensor([0, 2, 3])}, "cu_seqlens_q must have dtype"),
        ({"cu_seqlens_q": int32([0, 3])}, "cu_seqlens_q must be one longer than seqused_k"),
        ({"cu_seqlens_q": int32([1, 2, 3])}, "cu_seqlens_q must start at 0"),
        ({"cu_seqlens_q": int32([0, 3, 2])}, "never decrease"),
        ({"cu_seqlens_q": int32([0, 2, 4])}, "cu_seqlens_q ends at 4, and q has 3"),
        ({"seqused_k": int32([1, 6])}, r"seqused_k\[0\] counts cached plus fresh"),
        ({"seqused_k": int32([22, -1])}, r"seqused_k\[1\]: -1 keys"),
        ({"seqused_k": int32([22, 2**20 + 1])}, "limit of 0 to 1048576"),
        ({"seqused_k": int32([33, 6])}, r"seqused_k\[0\] needs 33 slots.*holds 32"),
        ({"seqused_k": int32([0] * 4097)}, "4097 requests"),
        ({"block_table": int32([[0, 1]])}, "block_table must have shape"),
        ({"block_table": int32([[0, 3], [1, 0]])}, "block_table uses page 3, and k_cache has 3"),
        ({"block_table": int32([[0, 1], [-1, 0]])}, r"block_table\[1\] has page -1"),
        ({"block_table": None}, "one page per request"),
        ({"block_table": None, **caches(2, 16, 2, 64)}, "a dense k_cache holds 16"),
        ({"first_slot": int32([0, -1]), "block_table": None, **caches(2, 32, 2, 64)}, r"first_slot\[1\] is -1"),
        ({"first_slot": int32([0])}, "first_slot must have shape"),
        ({"out": zeros(2, 4, 64)}, "out must have shape"),
        ({"out": zeros(1, 4, 64).expand(3, 4, 64)}, "out must not overlap"),
        ({"sinks": zeros(4)}, "sinks must have dtype"),
        ({"alibi_slopes": torch.zeros(2)}, "alibi_slopes must have shape"),
        ({"softmax_scale": 0.0}, "softmax_scale must be positive"),
        ({"softcap": math.nan}, "softcap must be positive"),
        ({"window": 0}, "window .* at least 1"),
        ({"window": 4, "causal": False}, "window needs causal=True"),
        ({"k_scale": 2.0}, "k_scale is for a torch.float8_e4m3fn cache"),
        ({"v_scale": torch.ones(3), **FP8_CACHES}, "v_scale must have shape"),
        ({"v_scale": -1.0, **FP8_CACHES}, "v_scale must be positive"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_attention_arguments_are_named(change, message, inputs, host_backend):
    call = {**dict(zip(NAMES, inputs.args)), "backend": host_backend, **change}
    call.setdefault("out", torch.zeros(call["q"].shape, dtype=call["q"].dtype))
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(**call)
    assert not call["out"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": zeros(2, 3, 64)}, "k must have shape"),
        ({"v": zeros(2, 2, 64, dtype=torch.float16)}, "v must have dtype"),
        ({"slot_mapping": int32([0])}, "slot_mapping must have shape"),
        ({"slot_mapping": torch.zeros(2)}, "slot_mapping must have dtype"),
        ({"slot_mapping": int32([0, 48])}, "slot_mapping holds 48"),
        ({"slot_mapping": int32([0, -2])}, "slot_mapping holds -2"),
        ({"k_scale": torch.zeros(2), **FP8_CACHES}, "k_scale must be positive"),
    ],
)
def test_bad_write_arguments_are_named(change, message, host_backend):
    rows = zeros(2, 2, 64) + 1
    call = {"k": rows, "v": rows, **caches(3, 16, 2, 64), "slot_mapping": int32([0, 1]), **change}
    with pytest.raises(ValueError, match=message):
        ops.write_kv(**call, backend=host_backend)
    assert not call["k_cache"].float().any()


def test_bad_merge_arguments_are_named():
    out, lse = zeros(2, 3, 8), torch.zeros(2, 3)
    with pytest.raises(ValueError, match="lse_b must have shape"):
        ops.merge_states(out, lse, out, lse.T)


@pytest.mark.parametrize(
    "change",
    [{"num_q_heads": 8}, {"num_kv_heads": 1}, {"head_dim": 128}, {"page_size": 32}, {"causal": False}, {"window": 9}],
    ids=str,
)
def test_a_plan_for_another_shape_is_refused(change, inputs, host_backend):
    plan = ops.plan_attention(*inputs.args[3:], **{**inputs.plan_options, **change})
    with pytest.raises(ValueError, match=f"plan was made for {next(iter(change))}="):
        inputs.attend(host_backend, plan=plan)


def test_a_plan_for_another_batch_is_refused(inputs, host_backend):
    with pytest.raises(ValueError, match="plan was made for 2 tokens in 1 requests"):
        inputs.attend(host_backend, plan=inputs.part(0, 0, 2)[0].plan())
    plan = inputs.plan()
    inputs.seqused_k[1] += 1
    with pytest.raises(ValueError, match=r"call plan\.update"):
        inputs.attend(host_backend, plan=plan)


def test_a_refused_update_leaves_the_plan_as_it_was(inputs):
    plan = inputs.plan(max_tokens=3, max_requests=2)
    with pytest.raises(ValueError, match="max_tokens=3"):
        plan.update(int32([0, 2, 4]), *inputs.args[4:])
    with pytest.raises(ValueError, match="needs 40 slots"):
        plan.update(inputs.cu_seqlens_q, int32([40, 6]), inputs.block_table)
    assert_same_bits(inputs.attend(plan=plan), inputs.attend())


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        (Format(2, 1, 80), "head dim"),
        (Format(2, 1, 64, page=12), "multiple of 8"),
        (Format(2, 1, 64, dtype=torch.float32), "float32"),
        (Format(2, 1, 64, fp8=True), "float8"),
    ],
)
def test_a_back_end_that_cannot_serve_says_why(format, reason):
    with patched(backends, "capability", lambda device: 90), pytest.raises(ValueError, match=f"'hopper'.*{reason}"):
        make_inputs([own(5, 1)], format, "cpu").attend("hopper")


@pytest.mark.parametrize(
    ("capability", "tested", "expected"),
    [(90, True, "hopper"), (90, False, "triton"), (80, True, "triton"), (75, True, "torch")],
)
def test_auto_takes_the_fastest_back_end_that_is_known_to_work(capability, tested, expected, monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: capability)
    monkeypatch.setattr(launch, "TESTED", tested)
    assert ops.choose_backend("cuda", torch.bfloat16, 128, 16) == expected
    assert ops.choose_backend("cpu", torch.bfloat16, 128, 16) == "cpu"


def test_fp8_on_an_older_gpu_is_refused():
    with patched(backends, "capability", lambda device: 80), pytest.raises(ValueError, match="sm_89 or later"):
        make_inputs([own(5, 1)], Format(2, 1, 64, fp8=True), "cpu").attend()


def test_asking_for_a_gradient_is_an_error(inputs):
    expected, lse = inputs.attend(return_lse=True)
    inputs.q.requires_grad_()
    k = inputs.q[:, :2]
    for call in (
        inputs.attend,
        lambda: ops.write_kv(k, k, inputs.k_cache, inputs.v_cache, int32([0, 1, 2])),
        lambda: ops.merge_states(inputs.q, lse, expected, lse),
    ):
        with pytest.raises(RuntimeError, match="no backward pass"):
            call()
    with torch.no_grad():
        assert_same_bits(inputs.attend(), expected)


def test_tensors_that_are_written_must_not_overlap(inputs, host_backend):
    memory, k = zeros(5, 4, 64), zeros(1, 2, 64)
    for change, message in (
        ({"out": memory.as_strided((3, 4, 64), (64, 64, 1))}, "out must not overlap itself"),
        ({"q": memory[:3], "out": memory[1:4]}, "out and q must not share"),
        ({"out": inputs.v_cache.view(-1, 4, 64)[:3]}, "out and v_cache must not share"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.paged_attention(**dict(zip(NAMES, inputs.args)) | change, backend=host_backend)
    pool = zeros(4, 16, 2, 64)
    for k_cache, v_cache in (pool, pool), (pool[:3], pool[1:]), (pool[:1].expand(2, -1, -1, -1), pool[2:]):
        with pytest.raises(ValueError, match=r"k_cache (and v_cache must not share|must not overlap)"):
            ops.write_kv(k + 1, k + 1, k_cache, v_cache, int32([0]), backend=host_backend)
    assert not pool.any()
