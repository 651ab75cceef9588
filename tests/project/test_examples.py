import re
import runpy
from itertools import pairwise
from pathlib import Path

import pytest
from tiny_llama import chat_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr("sys.argv", [name, chat_checkpoint()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def hits(out):
    return [(int(cached), int(prompt)) for cached, prompt in re.findall(r"(\d+) of (\d+) tokens cached", out)]


def test_each_turn_of_the_agent_reuses_the_turn_before(run):
    turns = hits(run("agent_loop.py"))
    assert len(turns) == 4 and turns[0][0] == 0
    assert all(cached >= before for (_, before), (cached, _) in pairwise(turns))


def test_every_question_reuses_the_whole_document(run):
    out = run("long_document.py")
    pinned = int(re.search(r"Pinned (\d+) tokens", out)[1])
    assert pinned >= 2000 and [cached >= pinned for cached, _ in hits(out)] == [True] * 3


def test_the_alert_finds_the_timestamp_and_the_fix_restores_the_hits(run):
    out = run("polluted_prefix.py")
    (alert,) = re.findall("Alert.*", out)
    assert "polluted" in alert and "Time: 09:43" in alert
    polluted, fixed = map(int, re.findall(r"Recent hit rate, \w+: (\d+)%", out))
    assert polluted < 50 < fixed
