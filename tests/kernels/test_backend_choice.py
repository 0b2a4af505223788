"""A GPU that cannot run the fused kernels is passed over with a reason, and never used in silence."""

import warnings

import pytest
import torch

from snn.execution.spec import resolve_device
from snn.kernels import KernelError, choose_backend

CUDA = torch.device("cuda")
FAULTS = {
    "compute capability 8.0 or later, and this one has 7.5": lambda patch: patch.setattr(
        torch.cuda, "get_device_capability", lambda *_: (7, 5)
    ),
    "a C compiler": lambda patch: patch.setenv("CC", "no-such-compiler"),
    "C headers": lambda patch: patch.setattr("sysconfig.get_path", lambda *_: "no-such-folder"),
}


@pytest.fixture(autouse=True)
def a_capable_gpu(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", "sh")
    choose_backend.cache_clear()
    yield
    choose_backend.cache_clear()


def test_a_capable_gpu_is_chosen_without_a_word():
    with warnings.catch_warnings(action="error"):
        assert resolve_device("auto") == CUDA and choose_backend("auto", CUDA, torch.float32) == "triton"


@pytest.mark.parametrize("reason", FAULTS)
def test_a_gpu_without_fused_kernels_is_passed_over_and_the_reason_given(reason, monkeypatch):
    FAULTS[reason](monkeypatch)
    with pytest.warns(UserWarning, match=f"CPU's fused kernels.*{reason}"):
        assert resolve_device("auto").type == "cpu"
    with pytest.warns(UserWarning, match=f"slow Python loop.*{reason}") as said:
        assert [choose_backend("auto", CUDA, torch.float32) for _ in range(3)] == ["reference"] * 3
    assert len(said) == 1
    assert resolve_device("auto", "triton") == CUDA
    with pytest.raises(KernelError, match=reason):
        choose_backend("triton", CUDA, torch.float32)
