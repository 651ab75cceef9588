"""The same tests run the real kernels on a GPU where there is one, and through kernels_on_cpu elsewhere."""

import importlib.util
import os
import re
import sys

import checkout
import compiler_process
import gpu_report
import pretend_cuda
import pytest
import torch

if importlib.util.find_spec("prefixattn") is None:
    CHECKOUT = checkout.link_package()
    sys.path.append(CHECKOUT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), CHECKOUT]))

CAPABILITY = int("{}{}".format(*torch.cuda.get_device_capability())) if torch.cuda.is_available() else 0
if not CAPABILITY:
    import kernels_on_cpu  # noqa: F401

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# A machine with a card may have little else. Any other import that fails is an error.
EXTRAS = {
    "cpuinfo",
    "dateutil",
    "hypothesis",
    "jinja2",
    "llvmlite",
    "matplotlib",
    "numba",
    "rich",
    "tokenizers",
    "tqdm",
    "transformers",
}
ABSENT = {name for name in EXTRAS if importlib.util.find_spec(name) is None}

if "hypothesis" not in ABSENT:
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")


def _skip_for_an_absent_extra(report):
    missing = report.failed and re.search(r"No module named '(\w+)", report.longreprtext)
    if missing and missing[1] in ABSENT:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_for_an_absent_extra((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_for_an_absent_extra((yield))


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("compiler"):
        arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
        compiler_process.call(pyfuncitem.function, arguments)
        return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and CAPABILITY < 80:
        pytest.skip("needs a GPU of sm_80 or later, or pretend_cuda")
    if item.get_closest_marker("pretend") and pretend_cuda.capability() < 80:
        pytest.skip("needs pretend_cuda, as sm_80 or later")


@pytest.fixture(scope="session")
def device():
    """The last GPU, if there is any."""
    return torch.device("cuda", torch.cuda.device_count() - 1) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(autouse=True)
def _current_device(request):
    """Work goes to the last GPU. Where a test names its `device`, the first stays current, which must not matter."""
    with torch.cuda.device(-1 if "device" in request.fixturenames else torch.cuda.device_count() - 1):
        yield


@pytest.fixture(autouse=True)
def _share_of_the_card(request):
    """`make gpu-report` runs tests side by side, as many as fit if each keeps to its share and then hands it back."""
    devices = range(torch.cuda.device_count())
    before = [torch.cuda.memory_allocated(device) for device in devices]
    held = devices if pretend_cuda.capability() and request.path.parent.name != "project" else ()  # it leaves those out
    for device in held:
        torch.cuda.reset_peak_memory_stats(device)
    yield
    torch.cuda.empty_cache()
    for device in held:
        assert torch.cuda.max_memory_allocated(device) - before[device] <= gpu_report.TEST_BYTES


@pytest.fixture(autouse=True)
def _quick_models(request):
    """Under pretend_cuda, the kernels are interpreted in the ops' tests and where a test names a back end or a GPU."""
    is_about_kernels = (
        request.path.parent.name in ("ops", "kernels", "bench")
        or request.path.stem in ("test_flash_attn", "test_verify")
        or "backend" in request.fixturenames
        or any(map(request.node.get_closest_marker, ("gpu", "pretend")))
    )
    if is_about_kernels or not pretend_cuda.capability():
        yield
        return
    from pretend_cuda import quick

    with quick.on_cpu_kernels():
        yield


@pytest.fixture(params=["hopper", "triton", "cpu", "torch"])
def backend(request, device):
    if request.param == "hopper" and CAPABILITY not in (0, 90):
        pytest.skip("needs a Hopper GPU")
    if request.param == "triton" and 0 < CAPABILITY < 80:
        pytest.skip("needs a GPU of sm_80 or later")
    if request.param == "cpu" and (device.type == "cuda" or "numba" in ABSENT):
        pytest.skip("needs Numba, and tensors on the CPU")
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
