import pytest

from snn.kernels.recording import Recording


@pytest.fixture
def replays(backend, device, monkeypatch):
    """Gains an item at each replay."""
    if backend == "reference" or (backend == "triton" and device.type == "cpu"):
        pytest.skip("only the compiled backends are replayed")
    calls, call = [], Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *args: calls.append(1) or call(*args))
    return calls
