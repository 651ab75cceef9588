"""The stand-in for CUDA refuses what a card refuses, and waits where a card waits."""

import gc

import pretend_cuda
import pytest
import torch
import triton
import triton.language as tl
from cards import captured, count_waits, never_waits

pytestmark = pytest.mark.pretend
FP8 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.float32, device="cuda"):
    return torch.ones(shape, dtype=dtype, device=device)


def indices():
    return torch.arange(2, device="cuda")


def mask():
    return ones(2, dtype=torch.bool)


def host_number():
    return torch.tensor(1.0)


def cases(table):
    return [pytest.param(case, id=name) for name, case in table.items()]


@triton.jit
def _increment(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


# Each call, with the words of its error.
REFUSED = {
    "two cards": (lambda: ones(2, device="cuda:0") + ones(2, device="cuda:1"), "same device"),
    "card and host": (lambda: ones(2) + torch.ones(2), "same device"),
    "writing a host number": (lambda: host_number().add_(ones()), "same device"),
    "host number in logaddexp": (lambda: ones(2).logaddexp(host_number()), "same device"),
    "host number as a mask": (lambda: ones(2).masked_fill_(torch.tensor(True), 0), "same device"),
    "host index in index_select": (lambda: ones(2).index_select(0, torch.arange(2)), "same device"),
    "a third card": (lambda: ones(2, device="cuda:2"), "invalid device ordinal"),
    "FP8 arithmetic": (lambda: ones(2, dtype=FP8).abs(), "CUDA's abs is not implemented"),
    "integer matmul": (lambda: ones(2, 2, dtype=torch.int64) @ ones(2, 2, dtype=torch.int64), "CUDA's mm is not"),
    "indexing uint64": (lambda: ones(2, dtype=torch.uint64)[indices()], "CUDA's index is not implemented"),
    "host generator": (lambda: ones(2).normal_(generator=torch.Generator()), "generator"),
    "pinning on a card": (lambda: torch.empty(2, device="cuda", pin_memory=True), "can be pinned"),
    "long assertion": (lambda: torch._assert_async(ones(), "é" * 127 + "."), "smaller than 255"),
    "long sort": (lambda: ones(1).expand(1 << 31).sort(), "INT_MAX"),
    "nonzero_static of nothing": (lambda: ones(0).nonzero_static(size=1), "divides by zero"),
}
WAITING = {
    "item": lambda: ones().item(),
    "equal": lambda: ones(2).equal(ones(2)),
    "nonzero": lambda: ones(2).nonzero(),
    "masked_select": lambda: ones(2).masked_select(mask()),
    "unique": lambda: ones(2).unique(),
    "repeat_interleave by a tensor": lambda: ones(2).repeat_interleave(indices()),
    "mask as index": lambda: ones(2)[mask()],
    "list as index": lambda: ones(2)[[1, 0]],
    "number assigned at indices": lambda: ones(2).__setitem__(indices(), 0),
    "tensor assigned under a mask": lambda: ones(2).__setitem__(mask(), ones(2)),
    "where with a host tensor": lambda: torch.where(mask(), ones(2), host_number()),
    "index_fill with a device value": lambda: ones(2).index_fill_(0, indices(), ones()),
    "masked_fill with a device value": lambda: ones(2).masked_fill_(mask(), ones()),
    "copy to the host": lambda: ones(2).cpu(),
    "copy to the device": lambda: torch.ones(2).to("cuda"),
}
NOT_WAITING = {
    "host number in arithmetic": lambda: host_number() * ones(2) < host_number(),
    "number assigned to a slice": lambda: ones(2).__setitem__(slice(None), 0),
    "number assigned under a mask": lambda: ones(2).__setitem__(mask(), 0),
    "accumulating at indices": lambda: ones(2).index_put_((indices(),), ones(2), accumulate=True),
    "where with a number": lambda: torch.where(mask(), ones(2), 0),
    "equal of other shapes": lambda: ones(2).equal(ones(3)),
    "nonzero_static": lambda: ones(2).nonzero_static(size=3),
    "repeat_interleave of a known size": lambda: ones(2).repeat_interleave(indices(), output_size=1),
    "moving FP8": lambda: torch.cat([ones(2, dtype=FP8)] * 2).index_select(0, indices()),
    "device generator": lambda: ones(2).normal_(generator=torch.Generator("cuda")),
    "longest assertion": lambda: torch._assert_async(ones(), "." * 254),
    "non-blocking copy": lambda: torch.ones(2).to("cuda", non_blocking=True),
}


@pytest.mark.parametrize("case", cases(REFUSED))
def test_it_refuses_what_cuda_does(case):
    call, words = case
    with pytest.raises(RuntimeError, match=words):
        call()


@pytest.mark.parametrize("call", cases(WAITING))
def test_it_reports_a_wait(call):
    with count_waits() as waits:
        call()
    assert len(waits) == 1


@pytest.mark.parametrize("call", cases(NOT_WAITING))
def test_it_takes_the_forms_that_do_not_wait(call):
    with never_waits():
        call()


def test_only_the_package_is_held_to_the_operators_that_were_read():
    code, names = "torch.nn.functional.gelu(x)", {"torch": torch, "x": ones(2)}
    exec(code, names | {"__name__": "another_library"})
    with pytest.raises(RuntimeError, match=r"prefixattn\.ops calls aten\.gelu.*Read the operator's CUDA source"):
        exec(code, names | {"__name__": "prefixattn.ops"})


def test_the_caller_is_found_behind_torchs_own_python():
    with pytest.raises(RuntimeError, match=r"prefixattn\.model calls aten\.gelu"):
        exec("layer(x)", {"__name__": "prefixattn.model", "layer": torch.nn.GELU(), "x": ones(2)})


def test_every_name_that_was_read_is_an_operator():
    from pretend_cuda import read

    assert [name for name in read.OPERATORS if not any(hasattr(torch.ops.aten, name + end) for end in ("", "_"))] == []


def test_a_launch_runs_and_is_counted():
    x, before = ones(1), pretend_cuda.launches["_increment"]
    _increment[(1,)](x)
    assert (x.item(), pretend_cuda.launches["_increment"]) == (2, before + 1)


def test_a_launch_needs_tensors_on_the_current_device():
    with pytest.raises(ValueError, match="cpu tensor"):
        _increment[(1,)](torch.ones(1))
    with torch.cuda.device(0), pytest.raises(RuntimeError, match="launched on cuda:0, with a tensor on cuda:1"):
        _increment[(1,)](ones(1, device="cuda:1"))


def test_a_capture_runs_nothing_until_its_replay():
    x = ones(1)
    with captured(x.device) as graph:
        _increment[(1,)](x)
        doubled = 2 * x
    assert x.item() == 1
    graph.replay()
    graph.replay()
    assert (x.item(), doubled.item()) == (3, 6)


def test_a_capture_refuses_waits_pageable_copies_and_other_devices():
    x, elsewhere = ones(1, device="cuda:0"), ones(1, device="cuda:1")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"), captured(x.device):
        x.item()
    with pytest.raises(RuntimeError, match="unless pinned"), captured(x.device):
        x.copy_(torch.ones(1), non_blocking=True)
    with pytest.raises(RuntimeError, match="would leave out this work on cuda:1"), captured(x.device):
        elsewhere.add_(1)


def test_a_replay_over_freed_memory_raises():
    x = ones(1)
    with captured(x.device) as graph:
        x.add_(1)
    del x
    gc.collect()
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_pinned_memory_may_change_only_after_a_wait():
    pinned, x = torch.ones(2).pin_memory(), ones(2)
    x.copy_(pinned, non_blocking=True)
    torch.cuda.synchronize()
    pinned += 1
    x.copy_(pinned, non_blocking=True)
    pinned += 1
    with pytest.raises(RuntimeError, match="pinned memory was written"):
        torch.cuda.synchronize()


def test_new_memory_holds_nan():
    assert torch.empty(2, device="cuda").isnan().all()


def test_a_copy_to_the_host_holds_nan_until_a_wait():
    on_host = ones(2).to("cpu", non_blocking=True)
    assert on_host.isnan().all()
    torch.cuda.synchronize()
    assert on_host.tolist() == [1, 1]


def test_more_memory_than_the_card_has_is_refused(monkeypatch):
    gc.collect()
    monkeypatch.setattr("pretend_cuda.memory.CAPACITY", torch.cuda.memory_allocated() + (3 << 20))
    held = ones(2 << 20, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()


def test_parameters_get_their_gradients_on_their_device():
    layer = torch.nn.Linear(2, 1).to("cuda:1")
    layer(ones(3, 2, device="cuda:1")).sum().backward()
    assert layer.weight.grad.device == torch.device("cuda:1")
    assert layer.weight.grad.tolist() == [[3, 3]]
