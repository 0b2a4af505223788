import pytest

from snn.kernels.capture.capture import Capture


@pytest.fixture
def repeats(backend, device, monkeypatch):
    """Gains an item at each repeat of a capture."""
    if backend == "reference" or (backend == "triton" and device.type == "cpu"):
        pytest.skip("only the compiled backends are captured")
    calls, call = [], Capture.__call__
    monkeypatch.setattr(Capture, "__call__", lambda *args: calls.append(1) or call(*args))
    return calls
