"""`make gpu-report`, with quick commands in place of its parts."""

import json
import subprocess
import sys

import gpu_report
import pytest
from gpu_report import Card


def test_the_parts_come_in_the_order_that_matters():
    names = list(gpu_report.list_parts("folder", None, Card("H100", 80 << 30)))
    assert names[:2] == ["verify", "tests_attention"] and names[5:8] == [
        "bench_workloads",
        "bench_first_token",
        "tuning",
    ]


def test_the_tests_of_all_workers_fit_the_card_at_once(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    assert [gpu_report.count_workers(Card("", gigabytes * 10**9)) for gigabytes in (8, 24, 85)] == [1, 3, 8]


@pytest.mark.slow
def test_with_no_card_every_kind_of_part_is_rehearsed(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "find_card", lambda: None)
    status = gpu_report.main(["--out", str(tmp_path)])
    assert status == 0, [log.read_text()[-2000:] for log in tmp_path.glob("logs/*")]
    assert "hopper: 1 trials matched" in (tmp_path / "logs/verify.txt").read_text()
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert all(row["status"] == "ok" and row["hit_equals_miss"] for row in case["rows"] if row["kind"] == "ours")


def test_a_second_run_takes_up_only_what_was_stopped(tmp_path, monkeypatch):
    slow = f"import os, time; time.sleep(0 if os.path.exists({str(tmp_path / 'quick')!r}) else 60)"
    code = {"good": "import prefixattn; print(prefixattn.__path__)", "slow": slow, "bad": "import json; json.loads('')"}
    monkeypatch.setattr(gpu_report, "list_parts", lambda *_: {name: ["-c", each] for name, each in code.items()})
    monkeypatch.setattr(gpu_report, "find_card", lambda: None)
    monkeypatch.setattr(gpu_report, "PART_SECONDS", 2)

    def run():
        assert gpu_report.main(["--out", str(tmp_path)]) == 1
        return json.loads((tmp_path / "parts.json").read_text())

    assert run() == {"good": "passed", "slow": "stopped", "bad": "failed"}
    (tmp_path / "quick").touch()
    assert run() == {"good": "passed", "slow": "passed", "bad": "failed"}
    good, bad = ((tmp_path / "logs" / f"{name}.txt").read_text() for name in ("good", "bad"))
    assert good.count("checkout/prefixattn") == bad.count("Traceback") == 1
    assert '"/' not in bad and "'/" not in good


def test_the_package_imports_from_a_checkout():
    environment = {"PYTHONPATH": gpu_report.link_package()}
    command = [sys.executable, "-S", "-m", "prefixattn", "--version"]  # -S leaves out what is installed
    assert subprocess.check_output(command, env=environment, text=True).startswith("prefixattn 0.")
