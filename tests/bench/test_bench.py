"""The benchmark's own logic, and its cases on a CPU."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from bench_tools import OPTIONS, SHARED, fail, measure, small, spoiled, timed
from tiny_llama import chat_checkpoint

from prefixattn.bench.batches import Format, RequestSpec, make_table, own
from prefixattn.bench.cases import engines, host, llama
from prefixattn.bench.cases.steps import TYPICAL_STEPS, draw_steps
from prefixattn.bench.cases.suites import all_cases
from prefixattn.bench.cases.training import training_case
from prefixattn.bench.cases.workloads import CPU_WORKLOADS, WORKLOADS, count_keys, count_scores
from prefixattn.bench.harness import session, worker
from prefixattn.bench.harness.records import Case, CaseResult, Row
from prefixattn.bench.peers import engines as engine_peers
from prefixattn.bench.peers import implementations, sdpa
from prefixattn.bench.report import tables
from prefixattn.cli.main import main
from prefixattn.model import LlamaConfig

TINY_SHAPE = ["--cpu", "--cached", "20", "--fresh", "3", "--q-heads", "2", "--kv-heads", "1", "--rounds", "3"]


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "")
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow in a process that has imported every test


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_runs_on_the_cpu(name):
    rows = measure(small(OPTIONS[name]).case("options", name, False))
    alone = name in ("softcap", "sinks", "lse", "left_padded")
    assert timed(rows) == ({"cpu", "cpu_no_plan", "torch"} if alone else set(implementations.ON_CPU))
    assert rows["cpu"].hit_equals_miss and rows["torch"].hit_equals_miss and rows["torch"].floor_share is None


@pytest.mark.parametrize("name", ["window", "softcap", "sinks", "alibi", "non_causal", "scale"])
def test_a_peer_that_ignores_an_option_is_wrong(name, monkeypatch):
    def careless(inputs):
        return sdpa.sdpa(type(inputs)(*inputs.args[:3], inputs.block_table, inputs.fresh, inputs.keys))

    monkeypatch.setitem(
        implementations.IMPLEMENTATIONS,
        "sdpa",
        implementations.Implementation("dense", careless, pack=sdpa.pack_outputs),
    )
    row = measure(small(OPTIONS[name]).case("options", name, False))["sdpa"]
    assert (row.status, row.micros, row.is_our_fault) == ("wrong", None, False)


TROUBLE = """
import os, time
from dataclasses import replace

class Timer:
    def __init__(self, announce):
        self.announce, self.reset = announce, lambda: None

def measure(result, timer):
    if result.name == "broken":
        raise MemoryError("no room")
    for row in result.pending():
        timer.announce(row.name)
        if row.name == "exits":
            os._exit(7)
        if row.name == "hangs":
            time.sleep(600)
        row.record([1, 2, 3])
"""


def test_a_crash_or_a_hang_costs_only_its_own_rows(tmp_path, monkeypatch):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker, "SET_UP_PATIENCE", 100)
    import trouble

    with closing(worker.Worker(trouble.Timer, 2)) as runner:

        def notes(name, *rows):
            result = runner.measure(Case(CaseResult("shape", name, "", [Row(row) for row in rows]), trouble.measure))
            return [row.micros or row.note for row in result.rows]

        exited, banned = "the process ended with exit code 7", "crashed or hung in earlier cases"
        hung = "no answer in 2 s; --patience waits longer"
        assert notes("first", "good", "exits", "hangs", "last") == [2, exited, hung, 2]
        assert notes("broken", "good") == ["MemoryError: no room"]
        assert notes("second", "exits", "hangs", "good") == [exited, banned, 2]
        assert notes("third", "exits", "good") == [banned, 2]


def test_host_cases_run_at_full_size():
    plans = measure(host.plan_case("", WORKLOADS["shared_tree"]))
    assert all(row.micros and row.workspace_bytes for row in plans.values())
    assert timed(measure(host.lookup_case(120_000))) == {"lookup_list", "lookup_array"}
    assert not host.call_case([own(3, 1)], False).result.pending()


def test_llama_cases_hit_exactly_what_they_say():
    rows = measure(llama.first_token_case("", LlamaConfig(50, 16, 16, 1, 2, 1, 8), 95, 5))
    assert list(rows) == [f"{cached} cached" for cached in (0, 50, 75, 90, 95)]
    assert all(row.micros and row.hit_equals_miss for row in rows.values())


@pytest.mark.parametrize("window", [None, 1, 7, 100])
def test_flops_and_bytes_count_what_is_visible(window):
    requests = [*SHARED, own(0, 9), RequestSpec([("doc", 35)], 4)]
    table, _ = make_table(requests, 1)
    seen = [
        table[index, max(end - (window or end), 0) : end]
        for index, request in enumerate(requests)
        for end in range(request.keys - request.fresh + 1, request.keys + 1)
    ]
    assert count_scores(requests, True, window) == sum(map(len, seen))
    assert count_keys(requests, window) == len(torch.cat(seen).unique())


def test_our_speed_is_given_against_the_best_peer_that_was_timed(capsys):
    results = [
        CaseResult(
            "workloads", name, "", [Row("cpu"), Row("a", "paged"), Row("b", "dense"), Row("c", "dense", "wrong")]
        )
        for name in ("first", "second")
    ]
    for result, times in zip(results, [(100, 900, 800), (100, 50, 70)]):
        for row, micros in zip(result.rows, times):
            row.record([micros] * 3)
        result.compare()
    assert [[row.speed_up for row in result.rows] for result in results] == [[8, *[None] * 3], [0.5, *[None] * 3]]
    tables.print_suite(results)
    assert (
        "prefixattn (cpu): 2.00x the best peer, as a geometric mean of 2 cases; the least is 0.50x, in second"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(("cached", "samples"), [(0, 0), (30, 0), (40, 3)])
def test_engines_are_timed_only_if_their_logits_are_right(cached, samples, monkeypatch):
    def ignores_the_prompt(model):
        server = engine_peers.Ours(model)
        return SimpleNamespace(prefill=lambda *_: server.prefill([5], 0)._replace(tokens=[6]), decode=fail)

    monkeypatch.setattr(engines, "PROMPT_TOKENS", 40)
    monkeypatch.setitem(engines.ENGINES, "careless", engine_peers.EngineImplementation("dense", ignores_the_prompt))
    result = engines.engine_cases()[0].result
    result.facts["model"] = chat_checkpoint()
    rows = measure(Case(result, partial(engines._measure, cached, samples)))
    assert rows.pop("careless").status == ("failed" if samples else "wrong")
    assert all(row.micros or (name.startswith("llama_cpp") and row.status == "absent") for name, row in rows.items())


def test_the_suites_fit_an_h100_and_a_laptop():
    for on_gpu, memory in (True, 70e9), (False, 8e9):
        cases = all_cases(on_gpu, TYPICAL_STEPS)
        assert len({case.result.id for case in cases}) == len(cases)
        assert max(case.memory_bytes for case in cases) < memory


def test_steps_are_drawn_by_seed_from_an_untidy_file(tmp_path):
    path = tmp_path / "steps.csv"
    rows = "".join(f"{1000 + step}, {step},x\r\n" for step in range(20))
    path.write_bytes(f"\ufeffCached_Prefix, FRESH_SUFFIX ,other\r\n\r\n{rows},,\r\n20190,190,Total\r\n".encode())
    steps = draw_steps(path, 100, 0)
    assert (len(steps), steps["line_3"], steps["line_22"]) == (20, own(999, 1), own(1019, 19))
    assert draw_steps(path, 3, 1) == draw_steps(path, 3, 1) != draw_steps(path, 3, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"cached_prefix;fresh_suffix\n1;2\n", "separated by commas"),
        (b"cached_prefix,fresh_suffix\n", "no steps"),
        (b"cached_prefix,fresh_suffix\n1,2\n3\n", "line 3: .* whole numbers"),
        (b"cached_prefix,fresh_suffix\n-1,2\n", "line 2: .* whole numbers"),
        (b"cached_prefix,fresh_suffix\n2000000,2\n", "line 2: .*1,048,576"),
        ("cached_prefix".encode("utf-16"), "utf-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "steps.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"steps.csv: .*{cause}"):
        draw_steps(tmp_path / "steps.csv", 1, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--cached 1000000 --fresh 1 --requests 4096", "the shape needs about"),
        ("--cached 2000000 --fresh 1", "--cached plus --fresh"),
        ("--cached 5", "needs --fresh"),
        ("--fresh 1 --shared 5", "--shared"),
        ("--fresh 1 --q-heads 9", "--q-heads"),
        ("--fresh 1 --dim 12", "--dim"),
        ("--only nothing", "matches no case"),
        ("--skip nobody", "matches no implementation"),
        ("--rounds 2", "--rounds"),
        ("--trace missing.csv", "missing.csv"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err and not os.listdir()


def test_a_cpus_workload_never_has_the_name_of_a_gpus():
    assert not CPU_WORKLOADS.keys() & WORKLOADS.keys()


def test_training_is_checked_against_float64_beside_sdpa():
    result = measure(training_case("", [70, 9, 9], 20, Format(2, 1, 16)))
    assert [row.status for row in result.values()] == ["ok", "ok"] and result["varlen_attention"].hit_equals_miss


def test_cases_are_chosen_by_suite_and_name(capsys):
    name = "pages/decode_long" if torch.cuda.is_available() else "pages/decode_32k"
    main(["bench", "--list", "--suite", "host", "pages", "--only", "lookup", "h*/decode", name, "--fresh", "1"])
    names = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["shape/given", "host/decode", "host/lookup", name]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command without a second process. Gives its exit status, its JSON and the cases that it measured."""
    monkeypatch.setattr("cpuinfo.get_cpu_info", lambda: {"brand_raw": "[red]A $5^_$ CPU"})

    def run(*arguments):
        measured = []

        def in_process(self, case):
            saved = json.loads((tmp_path / session.RESULTS).read_text())["cases"]
            assert set(measured) <= {f"{each['suite']}/{each['name']}" for each in saved}
            measured.append(case.result.id)
            measure(case)
            return case.result

        monkeypatch.setattr(worker.Worker, "measure", in_process)
        status = main(["bench", "--out", str(tmp_path), *TINY_SHAPE, *arguments])
        return status, json.loads((tmp_path / session.RESULTS).read_text()), measured

    return run


def test_a_run_saves_as_it_goes_and_resumes(bench, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(llama, "SMOLLM2_135M", LlamaConfig(50, 8, 8, 1, 1, 1, 8, 4096))
    monkeypatch.setattr(llama, "HIT_RATES", [0.9])
    status, first, _ = bench("--only", "smollm2_135m", "--commit", "abc")
    assert (status, first["commit"], first["versions"]["torch"]) == (0, "abc", torch.__version__)
    assert {path.name for path in tmp_path.iterdir()} == {
        "results.json",
        "speed_up.png",
        "speed.png",
        "first_token.png",
    }
    out = capsys.readouterr().out
    assert all(
        text in out for text in ("[red]A $5^_$ CPU", "Absent: fa3", "prefixattn (cpu)", "sdpa_float32", "vs peer")
    )

    monkeypatch.setitem(sys.modules, "prefixattn.bench.report.charts", None)
    status, second, measured = bench("--only", "smollm2_135m", "lookup", "--commit", "abc", "--resume")
    assert (status, measured) == (2, ["shape/given", "host/lookup"])
    assert first["cases"][1] in second["cases"] and len(second["cases"]) == 3

    assert bench("--commit", "other", "--resume") == (2, second, [])
    assert "differs in commit" in capsys.readouterr().err


def test_a_wrong_result_of_ours_is_a_non_zero_exit(bench, monkeypatch, capsys):
    monkeypatch.setitem(
        implementations.IMPLEMENTATIONS,
        "torch",
        implementations.Implementation("ours", spoiled(lambda out, *_: out * 1.1)),
    )
    status, document, _ = bench()
    assert status == 1 and "torch in shape/given" in capsys.readouterr().err
    assert ["micros" in row for row in document["cases"][0]["rows"]] == [True, True, False, True, True]


def test_help_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; from prefixattn.cli.main import main; main(['bench', '--help'])"
    assert "--trace" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_pytest_benchmark_gets_the_times_of_the_rounds(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch pytest-benchmark off
    arguments = " ".join([*TINY_SHAPE, "--out", "out", "--skip", "sdpa"])
    command = ["pytest", Path(__file__).parents[2] / "bench", f"--bench={arguments}", "--benchmark-json=theirs.json"]
    subprocess.run([sys.executable, "-m", *command, "-p", "no:cacheprovider"], cwd=tmp_path, check=True)
    text = (tmp_path / "out" / session.RESULTS).read_text()
    ours = [row["micros"] for row in json.loads(text)["cases"][0]["rows"] if row["status"] == "ok"]
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    assert len(ours) == 4 and [1e6 * each["stats"]["median"] for each in theirs["benchmarks"]] == pytest.approx(ours)
    assert "node" not in theirs["machine_info"]
    assert f'"{socket.gethostname()}"' not in text and not re.search(r'[" ]/\w', text)


def test_a_new_run_keeps_the_earlier_results(bench, tmp_path):
    runs = [bench("--commit", commit)[1] for commit in "abc"]
    assert [json.loads((tmp_path / f"earlier/{number}/results.json").read_text()) for number in (1, 2)] == runs[:2]
    assert (tmp_path / "earlier/1/speed.png").exists()


def test_a_trace_with_other_contents_is_not_resumed(bench, tmp_path, capsys):
    trace = tmp_path / "steps.csv"
    for cached, status in (10, 0), (10, 0), (11, 2):
        trace.write_text(f"cached_prefix,fresh_suffix\n{cached},1\n")
        assert bench("--trace", str(trace), "--commit", "a", "--resume")[0] == status
    assert "differs in trace" in capsys.readouterr().err
