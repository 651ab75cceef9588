"""The same tests run the real kernels on a GPU where there is one, and through kernels_on_cpu elsewhere."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    import kernels_on_cpu  # noqa: F401

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=["hopper", "triton", "cpu", "torch"])
def backend(request, device):
    if request.param == "hopper" and device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    if request.param == "cpu" and device.type == "cuda":
        pytest.skip("the tensors are on a GPU")
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
