"""`make gpu-report`: checks and times the package on a card, offline and from a checkout with nothing installed.

It runs in parts, the most telling first, and each is stopped after nine minutes. A second run skips the parts that
ended and takes up the others. With no card it is a rehearsal: under pretend_cuda, and at sizes that suit that.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pretend_cuda
from checkout import ROOT, link_package

PART_SECONDS = 540
TEST_BYTES = 6 << 30  # the most that one test takes on a card; conftest.py holds them to it under pretend_cuda
PROCESS_BYTES = 1 << 30  # beside that, for CUDA's own needs and the kernels' code
LAST_SUITES = "host", "training", "hits", "tiny", "matmul", "pages", "steps", "heads", "options"
TESTS = {  # those that use the card
    "attention": ["tests/ops/test_attention.py"],
    "ops": ["tests/ops", "--ignore=tests/ops/test_attention.py"],
    "model": ["tests/model"],
    "integrations": ["tests/integrations", "tests/cli"],
}


class Card(NamedTuple):
    name: str
    memory: int


def find_card():
    """None if there is no real one. Another process asks, so that this one holds none of its memory."""
    code = "from torch import cuda; print(cuda.is_available() and f'{cuda.mem_get_info()[0]} {cuda.get_device_name()}')"
    memory, _, name = subprocess.check_output([sys.executable, "-c", code], text=True).strip().partition(" ")
    return Card(name, int(memory)) if name and not pretend_cuda.capability() else None


def count_workers(card):
    """For the tests, most of whose time is compiling."""
    return max(min(os.cpu_count(), 8, card.memory // (TEST_BYTES + PROCESS_BYTES)), 1)


def list_parts(folder, commit, card):
    """Each part's arguments for Python."""
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short"]
    bench = ["-m", "prefixattn", "bench", "--resume", "--out", str(folder), *(["--commit", commit] if commit else [])]
    verify, tuning = ["-m", "prefixattn", "verify"], ["tests/support/tune_tilings.py", "--out", str(folder)]
    if card is None:
        parts = {
            "verify": [*verify, "--trials=1", "--model=smollm2-135m", "--device=cuda:1"],
            "tests_ops": [*pytest, "tests/ops/test_waits.py"],
            "bench_shape": [*bench, "--cached=200", "--fresh=3", "--q-heads=2", "--kv-heads=1", "--rounds=3"],
            "tuning": [*tuning, "--quick"],
        }
        pretend = ["tests/support/pretend_cuda", str(pretend_cuda.capability() or 90), sys.executable]
        return {name: pretend + arguments for name, arguments in parts.items()}
    pytest += ["-n", str(count_workers(card))] if find_spec("xdist") else []
    return {
        "verify": [*verify, "--seconds", "120"],
        **{f"tests_{name}": [*pytest, *paths] for name, paths in TESTS.items()},
        **{f"bench_{suite}": [*bench, "--suite", suite] for suite in ("workloads", "first_token")},
        "tuning": tuning,
        **{f"bench_{suite}": [*bench, "--suite", suite] for suite in LAST_SUITES},
    }


def run_part(arguments, seconds):
    """Its exit status, or None if it was stopped; and what it printed."""
    path = filter(None, [link_package(), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return status, log.read()


def without_machine(text):
    """The folder is published, so it names no path and no host."""
    for folder in ROOT, sysconfig.get_path("purelib"), sys.prefix:
        text = text.replace(f"{folder}/", "")
    text = re.sub(r"(?<![\w/.])(/[^\s/'\"]+)+/", "", text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", text)


def default_folder(card):
    return ROOT / "bench/results" / re.sub(r"\W+", "-", card.name.lower()) if card else ROOT / "build/gpu-rehearsal"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="default: a folder in bench/results, named for the card")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="parts by name, such as verify or 'bench_*'")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--again", action="store_true", help="also repeat the parts that failed")
    parser.add_argument("--commit", help="to record, where the checkout has no .git")
    args, card = parser.parse_args(argv), find_card()
    deadline, folder = time.monotonic() + 60 * args.minutes, (args.out or default_folder(card)).resolve()
    all_parts = list_parts(folder, args.commit, card)
    parts = {name: part for name, part in all_parts.items() if fnmatch(name, args.only)}
    if not parts:
        parser.error(f"--only {args.only} matches none of {', '.join(all_parts)}")
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    summary = folder / "parts.json"
    outcomes = json.loads(summary.read_text()) if summary.exists() else {}
    for name, arguments in parts.items():
        seconds = min(PART_SECONDS, deadline - time.monotonic())
        if seconds > 0 and outcomes.get(name) not in ("passed", *["failed"] * (not args.again)):
            status, text = run_part(arguments, seconds)
            with (folder / "logs" / f"{name}.txt").open("a") as log:
                log.write(without_machine(text))
            if name == "tuning":  # it ends with the row for the tables
                print(text.rstrip().rpartition("\n\n")[2])
            outcomes[name] = "stopped" if status is None else "failed" if status else "passed"
            summary.write_text(json.dumps(outcomes, indent=1) + "\n")
        print(f"{name}: {outcomes.get(name, 'not started')}", flush=True)
    ended = all(outcomes.get(name) in ("passed", "failed") for name in parts)
    print(f"The report is in {folder}." + ("" if ended else " Run this again to go on."))
    return int(any(outcomes.get(name) != "passed" for name in parts))


if __name__ == "__main__":
    sys.exit(main())
