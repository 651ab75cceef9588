"""The racer of tilings, at its rehearsal's sizes. The kernels really run, and the times are made up."""

import json
import subprocess
import sys

import pytest
import torch
import triton
import tune_tilings
from attention_tools import patched, sms

from prefixattn.bench.harness.timer import GpuTimer, Timer
from prefixattn.kernels.attention.records import ITEM_ROWS
from prefixattn.kernels.layers import matmul
from prefixattn.ops import backends
from prefixattn.ops.dispatch import tilings


class StoppedError(BaseException):
    """The end of the process."""


@pytest.fixture
def timer():
    """Each candidate takes half as long as the one before it."""
    timer = (GpuTimer if torch.cuda.is_available() else Timer)(1, announce=lambda name: None)
    if reason := backends.why_not("triton", timer.device):
        pytest.skip(reason)
    timer.time_rounds = lambda replays, rounds: {name: [0.5**i] for i, name in enumerate(replays)}
    return timer


@pytest.fixture
def race(timer, monkeypatch):
    """Leaves only the matmul's race, with three candidates."""
    ((name, race),) = tune_tilings.matmul_races(timer.device, quick=True)
    race = race._replace(candidates=race.candidates[:3])
    monkeypatch.setattr(tune_tilings, "list_races", lambda *_: {name: race})
    return race


def pasted(text):
    """The row, as `TABLE` would hold it."""
    return eval(f"{{\n{text}}}", vars(tilings))


def tuned_row(folder, timer):
    (row,) = pasted(tune_tilings.tune(folder, timer, quick=True)).values()
    return row


def saved_results(folder):
    (results,) = json.loads((folder / "tilings.json").read_text())["races"].values()
    return list(results.values())


def spoiled(bad_tile, spoil):
    """Calls `spoil(out)` after each launch of the matmul with that tile."""
    prepare = matmul.matmul

    def prepare_spoiled(x, weight, residual, out, tile, arch):
        launch = prepare(x, weight, residual, out, tile, arch)
        return (lambda *args: (launch(*args), spoil(args[-1]))) if tile == bad_tile else launch

    return patched(matmul, "matmul", prepare_spoiled)


def raising(error):
    def spoil(out):
        raise error

    return spoil


def test_the_fastest_win_and_their_row_can_be_pasted_into_the_table(tmp_path, timer):
    capability, table = backends.capability(timer.device), dict(tilings.TABLE)
    wide, narrow, tile = (race.candidates[1] for race in tune_tilings.list_races(timer.device, quick=True).values())
    before, text = tilings.row_for(capability), tune_tilings.tune(tmp_path, timer, quick=True)
    assert table == tilings.TABLE
    with patched(tilings, "TABLE", table | pasted(text)):
        after = tilings.row_for(capability)
    assert after.attention == before.attention | {(64, 16): (wide, narrow)} != before.attention
    assert set(after.matmul) - set(before.matmul) == {tile} and len(after.matmul) == len(before.matmul)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda out: out.view(torch.int16)[0, :1].bitwise_xor_(1), "1 elements have other bits"),
        (raising(triton.OutOfResources(200_000, 101_376, "shared memory")), "needs 200000 of shared memory"),
        (raising(RuntimeError("PassManager::run failed")), "PassManager"),
    ],
    ids=["one other bit", "too large", "does not compile"],
)
def test_a_faulty_candidate_is_discarded_however_fast(spoil, reason, race, tmp_path, timer):
    with spoiled(race.candidates[2], spoil):
        assert race.candidates[1] in tuned_row(tmp_path, timer).matmul
    assert reason in saved_results(tmp_path)[2]


def test_a_lead_within_the_noise_changes_nothing(race, tmp_path, timer):
    timer.time_rounds = lambda replays, rounds: dict(zip(replays, [[100.0], [99.0], [150.0]]))
    assert tuned_row(tmp_path, timer) == tilings.row_for(backends.capability(timer.device))


def test_a_stopped_run_goes_on_and_repeats_no_race_that_ended(race, tmp_path, timer):
    with spoiled(race.candidates[2], raising(StoppedError)), pytest.raises(StoppedError):
        tuned_row(tmp_path, timer)
    row = tuned_row(tmp_path, timer)
    assert race.candidates[2] in row.matmul
    with spoiled(race.candidates[0], raising(StoppedError)):
        assert tuned_row(tmp_path, timer) == row
        with patched(triton, "__version__", "3.99.0"), pytest.raises(StoppedError):
            tuned_row(tmp_path, timer)  # another compiler's times are not reused


def test_a_candidate_that_keeps_ending_the_process_is_discarded(race, tmp_path, timer):
    with spoiled(race.candidates[2], raising(StoppedError)):
        for _ in range(2):
            with pytest.raises(StoppedError):
                tuned_row(tmp_path, timer)
        assert race.candidates[1] in tuned_row(tmp_path, timer).matmul
    assert "ended twice" in saved_results(tmp_path)[2]


@pytest.mark.parametrize("capability", [80, 86, 87, 89, 90, 100, 103, 110, 120, 121])
def test_every_card_has_tilings_and_candidates_that_keep_to_one_instruction(capability):
    """mma.sync may add in other groups than the instruction of a taller tile."""
    with patched(backends, "capability", lambda device: capability), sms(108):
        races = tune_tilings.list_races(torch.device("cpu"), quick=False)
    attention = {name: race for name, race in races.items() if name.startswith("attention")}
    assert len(attention) == (12 if capability >= 89 else 6) and len(races) > len(attention) + 3
    for name, race in races.items():
        fewest = tilings.fewest_rows(capability, 1 if name.endswith(" 8 bits") else 2)
        for each in race.candidates:
            assert each.rows >= fewest and ITEM_ROWS % each.rows == 0 and each.warps in (4, 8), name
            assert eval(tune_tilings.spell(each), vars(tilings)) == each


@pytest.mark.sweep
def test_the_script_runs_from_a_checkout(tmp_path):
    printed = subprocess.check_output([sys.executable, tune_tilings.__file__, "--quick", "--out", tmp_path], text=True)
    text = (tmp_path / "tilings.txt").read_text()
    assert printed.endswith(text) and "A rehearsal" in text and len(pasted(text)) == 1
