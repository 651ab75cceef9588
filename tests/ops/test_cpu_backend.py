"""The "cpu" back end in a process: what it imports and caches, threads, forks, and the batches that it remembers."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from attention_tools import assert_same_bits, torch_threads

import prefixattn
from prefixattn.bench.batches import Format, RequestSpec, make_inputs, own
from prefixattn.kernels.cpu.runtime.recording import Recording
from prefixattn.ops import layers

SMALL = Format(4, 2, 64)
PREAMBLE = "import os, sys, torch\nfrom prefixattn import ops\nx = torch.ones(1, 2)\n"
NOTICE = "is compiling"


def python(script, **environment):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_the_ops_does_not_import_numba():
    script = PREAMBLE + "print('numba' in sys.modules, ops.choose_backend('cpu', torch.float32, 8, 1))"
    assert python(script).stdout.split() == ["False", "cpu"]


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("import sys; sys.modules['numba'] = None", "[cpu] extra"),
        ("import numba; numba.version_info = numba.version_info._replace(short=(0, 50))", "0.61 or later"),
        ("import os; os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
    ],
    ids=["absent", "old", "switched off"],
)
def test_with_no_usable_numba_auto_takes_torch(setup, reason):
    script = f"""{setup}
{PREAMBLE}
print(ops.choose_backend("cpu", torch.float32, 8, 1), ops.layers.matmul(x, x).item())
try:
    ops.layers.matmul(x, x, backend="cpu")
except ValueError as error:
    print(error)
"""
    printed = python(script).stdout
    assert printed.startswith("torch 2.0") and reason in printed


@pytest.fixture
def install(tmp_path):
    """A copy of the package, beside which nothing can be written. Files stand in the way, since root ignores modes."""
    shutil.copytree(Path(prefixattn.__file__).parent, tmp_path / "prefixattn", ignore=shutil.ignore_patterns("__py*"))
    for package in tmp_path.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    return tmp_path


SILU = PREAMBLE + "print(round(ops.layers.gated_silu(x).item(), 3))"


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
@pytest.mark.slow
def test_a_read_only_install_compiles_once_and_again_when_an_imported_file_changes(install):
    def run():
        done = python(SILU, PYTHONPATH=install, XDG_CACHE_HOME=install / "cache", NUMBA_CACHE_DIR="")
        return done.stdout.strip(), done.stderr.count(NOTICE)

    assert [run(), run()] == [("0.731", 1), ("0.731", 0)]
    functions = install / "prefixattn/kernels/cpu/primitives/functions.py"
    functions.write_text(functions.read_text().replace("LOG2_E = 1.4426950408889634", "LOG2_E = 1.0"))
    assert run() == ("0.667", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
def test_it_runs_with_nowhere_to_write(install):
    done = python(SILU, PYTHONPATH=install, XDG_CACHE_HOME=os.devnull, NUMBA_CACHE_DIR="")
    assert done.stdout.strip() == "0.731" and done.stderr.count("NUMBA_CACHE_DIR") == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_forked_child_computes_on_all_threads_whatever_its_parent_ran(backend):
    script = f"""{PREAMBLE}
import multiprocessing, signal
torch.set_num_threads(3)
x = torch.ones(512, 512)
ops.layers.matmul(x, x, backend="{backend}")

def compute():
    signal.alarm(90)
    assert (ops.layers.matmul(x, x, backend="cpu") == 512).all() and torch.get_num_threads() == 3

child = multiprocessing.get_context("fork").Process(target=compute)
child.start()
child.join()
compute()
sys.exit(child.exitcode)
"""
    python(script)


def test_python_threads_may_call_at_once():
    batches = [make_inputs([own(600 + 300 * index, 1 + 9 * index)], SMALL, "cpu") for index in range(6)]
    weight = torch.randn(300, 256).bfloat16()

    def step(inputs):
        return layers.matmul(inputs.attend("cpu").flatten(1), weight, backend="cpu")

    with torch_threads(2), ThreadPoolExecutor(4) as pool:
        for out, expected in zip(pool.map(step, batches * 30), [step(inputs) for inputs in batches] * 30):
            assert_same_bits(out, expected)


def test_a_plan_outlives_a_change_of_the_thread_count():
    inputs = make_inputs([RequestSpec([("doc", 3_000)], 1)] * 3, SMALL, "cpu")
    with torch_threads(4):
        plan = inputs.plan()
        assert plan.geometry.queues == 4 and plan.shares and plan.schedule.partials
        expected = inputs.attend("cpu", plan=plan)
    with torch_threads(1):
        assert_same_bits(inputs.attend("cpu", plan=plan), expected)


def test_a_remembered_batch_is_not_taken_for_one_that_was_changed_in_place():
    inputs = make_inputs([RequestSpec([("doc", 1_100)], 1)] * 2, SMALL, "cpu")
    plan = inputs.plan()
    for each in plan, None:
        inputs.attend("cpu", plan=each)
    table, keys = inputs.block_table.numpy(), inputs.seqused_k.numpy()  # writes that torch cannot see
    table[1, 0] = table[1, 1]
    with pytest.raises(ValueError, match="plan was made for other"):
        inputs.attend("cpu", plan=plan)
    assert_same_bits(inputs.attend("cpu"), inputs.repaged(16).attend("cpu"))
    inputs.attend("cpu")
    keys[1] = 9
    torch.testing.assert_close(inputs.attend("cpu").double(), inputs.expected(), rtol=0.02, atol=0.01)
    table[1, 0] = 10**6
    with pytest.raises(ValueError, match="uses page 1000000"):
        inputs.attend("cpu")


def test_a_recording_runs_nothing_until_it_is_replayed_on_new_values():
    x, weight, outs = torch.zeros(3, 41), torch.randn(10, 41), []

    def step():
        outs.append(layers.gated_silu(layers.matmul(x, weight, backend="cpu"), backend="cpu").fill_(7))
        return outs[0]

    recording = Recording(step)
    assert (outs[0] == 7).all()
    x.normal_()
    out = recording.replay()
    assert_same_bits(out, layers.gated_silu(layers.matmul(x, weight, backend="cpu"), backend="cpu"))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_cpu_plans_for_its_threads_though_the_interpreter_is_on(threads):
    with torch_threads(threads):
        assert make_inputs([own(9, 1)], Format(4, 2, 64), "cpu").plan().geometry.queues == threads


NORM = (
    "import torch; from prefixattn.ops import layers; print(layers.rms_norm(torch.ones(1, 8), torch.ones(8), 0).sum())"
)


@pytest.mark.slow
def test_damaged_files_of_compiled_code_are_compiled_again(tmp_path):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", NORM], env=environment, capture_output=True, text=True, check=True)
        assert done.stdout == "tensor(8.)\n"
        return "is compiling" in done.stderr

    def cut(data):
        return data[: len(data) // 2]

    def zero_a_block(data):
        return data[:500] + bytes(1500) + data[2000:]

    assert run()
    for pattern, damage in ("*.nbi", cut), ("*.nbc", cut), ("*.nbc", zero_a_block):
        for path in tmp_path.rglob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert run()
    assert not run()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("event", ["import", "open"], ids=["importing", "reading compiled code"])
def test_a_child_that_is_forked_while_a_thread_loads_the_kernels_can_use_them(event):
    script = f"""
import os, signal, sys, threading, time, torch
from prefixattn.ops import layers

def pause_once(event, args):
    if event == {event!r} and str(args[0]).endswith(("numba.core.types", ".nbc")) and not inside.is_set():
        inside.set()
        time.sleep(0.5)

inside, norm = threading.Event(), lambda: layers.rms_norm(torch.ones(1, 8), torch.ones(8), 0).sum()
sys.addaudithook(pause_once)
threading.Thread(target=norm).start()
assert inside.wait(120)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(norm() != 8))
assert os.waitpid(child, 0)[1] == 0
"""
    layers.rms_norm(torch.ones(1, 8), torch.ones(8), 0)  # so that its code is on disk
    subprocess.run([sys.executable, "-c", script], check=True)
