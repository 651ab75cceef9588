import subprocess
import sys

import pretend_cuda
import pytest
import torch
from attention_tools import assert_rounded_once, assert_same_bits, patched

from prefixattn.kernels.layers import matmul as matmul_kernel
from prefixattn.ops import backends, layers
from prefixattn.reference import layers as reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
OPS = ["matmul", "rms_norm", "rope", "gated_silu", "log_softmax"]


@pytest.fixture(params=["triton", "cpu", "torch"])
def backend(request, device):
    """One kernel serves "hopper" and "triton"."""
    if reason := backends.why_not(request.param, device):
        pytest.skip(reason)
    return request.param


def inputs(op, rows, width, dtype, device):
    """The arguments that have a row for each row of x, and the others."""

    def random(*shape, dtype=dtype):
        return torch.randn(*shape, device=device).to(dtype)

    x = random(rows, width)
    if op == "matmul":
        return {"x": x, "residual": random(rows, 72)}, {"weight": random(72, width) / width**0.5}
    if op == "rms_norm":
        return {"x": x}, {"weight": random(width), "eps": 1e-5}
    if op == "rope":
        return {"x": random(rows, 3, width), "cos_sin": random(rows, width, dtype=torch.float32)}, {}
    return {"x": x}, {}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 2), (37, 200), (5, 256), (2, 8200)])
def test_matches_the_reference(op, dtype, rows, width, backend, device):
    per_row, shared = inputs(op, rows, width, dtype, device)
    out = getattr(layers, op)(**per_row, **shared, backend=backend)
    assert out.dtype == (torch.float32 if op == "log_softmax" else dtype)
    assert_rounded_once(out, getattr(reference, op)(**per_row, **shared), terms=width if op == "matmul" else 1)


@pytest.mark.parametrize("op", OPS)
def test_rows_keep_their_bits_whatever_the_row_count(op, backend, device):
    per_row, shared = inputs(op, 4096, 96, torch.bfloat16, device)

    def run(rows):
        return getattr(layers, op)(**{name: x[rows] for name, x in per_row.items()}, **shared, backend=backend)

    whole = run(slice(None))
    for size in (1, 17, 255, 256):
        starts = range(0, 4096, size)
        if (backend == "triton" and device.type == "cpu") or pretend_cuda.capability():  # a launch takes milliseconds
            starts = [starts[0], starts[len(starts) // 2], starts[-1]]
        for start in starts:
            assert_same_bits(run(slice(start, start + size)), whole[start : start + size])


def test_every_matmul_tile_gives_the_same_bits(device):
    x, weight = torch.randn(150, 328, device=device).half(), torch.randn(270, 328, device=device).half()
    outs = []
    for tile in matmul_kernel.TILES:
        with patched(matmul_kernel, "choose_tile", lambda *_, tile=tile: tile):
            outs.append(layers.matmul(x, weight, backend="triton"))
            assert_same_bits(outs[-1], outs[0])
            gated = layers.gated_matmul(x, weight, backend="triton")
            assert_same_bits(gated, layers.gated_silu(outs[0], backend="triton"))
    assert_rounded_once(outs[0], reference.matmul(x, weight), terms=328)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(0, 2), (1, 2), (37, 74)])
def test_the_gated_matmul_has_the_bytes_of_its_parts(rows, columns, dtype, backend, device):
    x, weight = (torch.randn(count, 100, device=device).to(dtype) for count in (rows, columns))
    parts = layers.gated_silu(layers.matmul(x, weight, backend=backend), backend=backend)
    assert_same_bits(layers.gated_matmul(x, weight, backend=backend), parts)
    torch.testing.assert_close(parts.double(), reference.gated_matmul(x, weight), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_chosen_log_probability_has_the_bits_of_its_row(dtype, backend, device):
    x, index = torch.randn(4, 5000, device=device).to(dtype), torch.tensor([4999, 0, 17, 4096], device=device)
    chosen = layers.log_softmax(x, index=index, backend=backend)
    assert_same_bits(chosen, layers.log_softmax(x, backend=backend)[range(4), index])
    assert_rounded_once(chosen, reference.log_softmax(x, index=index))


def test_torch_matmul_widens_a_large_weight_in_blocks(device):
    x, weight, residual = (torch.randn(*shape, device=device) for shape in [(3, 1024), (2100, 1024), (3, 2100)])
    out = layers.matmul(x, weight, residual=residual, backend="torch")
    assert_rounded_once(out, reference.matmul(x, weight, residual=residual))


@pytest.mark.parametrize("op", OPS)
def test_strided_and_unaligned_inputs_give_the_same_bits(op, backend, device):
    def inside_nan(x):
        return torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2] if torch.is_tensor(x) else x

    per_row, shared = inputs(op, 9, 200, torch.bfloat16, device)
    strided = {name: inside_nan(x) for name, x in (per_row | shared).items()}
    function = getattr(layers, op)
    assert torch.equal(function(**strided, backend=backend), function(**per_row, **shared, backend=backend))


@pytest.mark.parametrize("op", OPS)
def test_rows_past_2_to_the_31_elements_are_read(op, backend, device):
    per_row, shared = inputs(op, 3, 64, torch.bfloat16, device)
    x = per_row["x"]
    far = x.new_empty(2**31 + x[0].numel()).as_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)
    out = getattr(layers, op)(**per_row | {"x": far}, **shared, backend=backend)
    assert_rounded_once(out, getattr(reference, op)(**per_row, **shared))


@pytest.mark.parametrize("op", OPS)
def test_no_rows_give_an_empty_tensor(op, backend, device):
    per_row, shared = inputs(op, 0, 16, torch.bfloat16, device)
    out = getattr(layers, op)(**per_row, **shared, backend=backend)
    assert out.shape == getattr(reference, op)(**per_row, **shared).shape


def test_log_softmax_takes_huge_and_masked_logits(backend, device):
    x = torch.tensor([[3e4, 3e4, -torch.inf], [-3e4, -3e4, -3e4]], device=device)
    expected = torch.tensor([[1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]], dtype=torch.float64, device=device).log()
    assert_rounded_once(layers.log_softmax(x, backend=backend), expected)


@pytest.mark.parametrize("op", OPS)
def test_passes_opcheck(op, backend, device):
    per_row, shared = inputs(op, 3, 16, torch.bfloat16, device)
    arguments = per_row | shared | {"backend": backend} | ({"index": None} if op == "log_softmax" else {})
    assert set(torch.library.opcheck(getattr(torch.ops.prefixattn, op).default, (), arguments).values()) == {"SUCCESS"}


def test_compiles_once_into_one_graph_with_the_same_bits(backend, device):
    def block(x, weight, gain, cos_sin):
        x = layers.matmul(layers.rms_norm(x, gain, 1e-5, backend=backend), weight, residual=x, backend=backend)
        x = layers.rope(x.unflatten(1, (2, 16)), cos_sin, backend=backend).flatten(1)
        return layers.log_softmax(layers.gated_silu(x, backend=backend), backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for rows, stance in [(3, "default"), (17, "fail_on_recompile")]:
        arguments = [torch.randn(*shape, device=device) for shape in [(rows, 32), (32, 32), (32,), (rows, 16)]]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*arguments), block(*arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layers.matmul(x, x[:, :4]), r"weight must have shape \[out, 8\]"),
        (lambda x: layers.matmul(x, x.half()), "weight must have dtype torch.float32"),
        (lambda x: layers.matmul(x, x.T), "weight must be contiguous in its last axis"),
        (lambda x: layers.matmul(x, x, residual=x[:2]), r"residual must have shape \[8, 8\]"),
        (lambda x: layers.matmul(x, x, backend="cublas"), "backend must be"),
        (lambda x: layers.rms_norm(x, x[0], -1.0), "eps must be at least 0"),
        (lambda x: layers.rope(x[:, None], x.half()), "cos_sin must have dtype torch.float32"),
        (lambda x: layers.gated_silu(x[:, :7]), "x must have a last axis of even"),
        (lambda x: layers.gated_matmul(x, x[:7]), "weight must have an even"),
        (lambda x: layers.log_softmax(x, index=torch.full((8,), 8)), "index holds 8"),
        (lambda x: layers.log_softmax(x.double()), "x must have dtype"),
    ],
)
def test_bad_input_names_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(8, 8))


def test_rms_norm_takes_heads_where_they_lie(backend, device):
    qkv, weight = torch.randn(5, 7, 24, device=device).bfloat16(), torch.randn(24, device=device).bfloat16()
    flat = layers.rms_norm(qkv[:, 2:5].reshape(15, 24), weight, 1e-5, backend=backend)
    assert_same_bits(layers.rms_norm(qkv[:, 2:5], weight, 1e-5, backend=backend), flat.view(5, 3, 24))


def test_the_torch_back_end_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from prefixattn.ops.layers import gated_silu, matmul
print(gated_silu(matmul(torch.ones(1, 50), torch.ones(2, 50))).item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2500.0"
