import pytest
import torch

from snn.kernels.cpu import memory


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    """Here only the fused backends are tested; the reference is what they are compared with."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """So that a kernel which reads what nothing wrote fails. Deterministic PyTorch fills what `empty` returns."""
    monkeypatch.setattr(memory, "_HUGE_PAGES", float("inf"))  # those come from NumPy
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    """Sets PyTorch's number of threads for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
