"""`prefixattn verify`."""

import itertools
import shlex
from types import SimpleNamespace

import pytest
import torch

from prefixattn.cli import verify
from prefixattn.cli.main import main
from prefixattn.cli.trials import BATCHES_PER_FORMAT, FEATURES, draw_trial, trial_features
from prefixattn.ops.dispatch import torch_attention

TORCH = ["verify", "--backend", "torch", "--device", "cpu"]


def test_a_sound_machine_passes_on_every_back_end(device, capsys, monkeypatch):
    monkeypatch.setitem(verify.LONGEST, device.type, 600)
    assert main(["verify", "--trials", "1", "--model", "smollm2-135m", "--device", str(device)]) == 0
    printed = capsys.readouterr().out
    assert "9/3 heads of 64" in printed and "triton: 1 trials" in printed and "torch: 1 trials" in printed
    assert torch.cuda.is_available() or "cpu: 1 trials" in printed


def test_the_time_limit_ends_it(capsys):
    assert main([*TORCH, "--seconds", "0"]) == 0
    assert "torch: 1 trials" in capsys.readouterr().out


def test_compiling_does_not_count_and_it_says_what_it_covered(capsys, monkeypatch):
    """Each trial takes a second, and the first of a format would take minutes on a card."""
    seconds = itertools.count(step=1)
    monkeypatch.setattr(verify, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setitem(verify.LONGEST, "cpu", 100)
    assert main([*TORCH, "--seconds", str(BATCHES_PER_FORMAT)]) == 0
    total, covered, missed = capsys.readouterr().out.splitlines()[-3:]
    assert total.startswith(f"torch: {BATCHES_PER_FORMAT + 2} trials")
    assert covered == "  covered: dim 64, dim 128, bfloat16, float16, pages"
    assert missed.startswith("  not covered: dim 256, other dims, float32, FP8, dense, causal=False, window")


def test_the_default_trials_cover_every_feature():
    trials = (draw_trial(seed, torch.device("cpu"), 100) for seed in range(0, 200, BATCHES_PER_FORMAT))
    assert set().union(*map(trial_features, trials)) == set(FEATURES)


@pytest.mark.parametrize(("factor", "cause"), [(1.1, "too far from the reference"), (1.001, "hit against miss")])
def test_a_difference_fails_with_a_command_that_reproduces_it(factor, cause, monkeypatch, capsys):
    attend = torch_attention.attend

    def faulty(call, batch):
        """Wrong everywhere, or just a little in a request that runs alone."""
        scale = factor if factor > 1.01 or len(batch.keys) == 1 else 1
        attend(call._replace(v_cache=call.v_cache * scale, q=call.q.float() * scale), batch)

    monkeypatch.setattr(torch_attention, "attend", faulty)
    assert main([*TORCH, "--seed", "3"]) == 1
    failure, command = capsys.readouterr().out.splitlines()[-2:]
    assert cause in failure
    assert main(shlex.split(command.removeprefix("Reproduce with: prefixattn"))) == 1
    assert failure in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--device", "tpu"], ["--trials", "0"], ["--model", "./nowhere"]])
def test_bad_arguments_get_one_line(arguments, capsys):
    assert main(["verify", *arguments]) == 2
    assert arguments[0].lstrip("-") in capsys.readouterr().err
