import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        interpreter.speed_up()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # a child must add in the same order

DATA = Path(os.environ.get("SNN_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets, which the repository does not hold."""
    if not DATA.is_dir():
        pytest.skip("the public datasets are absent; point SNN_TEST_DATA at them")
    return DATA


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def device(backend):
    """Triton runs on the GPU where there is one, and otherwise in its interpreter."""
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
