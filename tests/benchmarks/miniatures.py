from dataclasses import replace

import pytest
import torch

from benchmarks.workloads import WORKLOADS

_LAYERS = dict(inputs=30, classes=3, steps=30, batch=3, density=0.2, activity=0.1)

MINIATURES = {
    "ping": replace(WORKLOADS["ping"], inputs=20, n_e=12, n_i=3, classes=3, steps=120, batch=2, density=0.03),
    "rlif": replace(WORKLOADS["rlif"], sizes=(11,), **_LAYERS),
    "boxcar": replace(WORKLOADS["rlif-boxcar"], sizes=(11,), **_LAYERS),
    "triangle": replace(WORKLOADS["rlif-triangle"], sizes=(11,), **_LAYERS),
    "lif": replace(WORKLOADS["lif"], sizes=(11,), **_LAYERS),
    "adaptive": replace(WORKLOADS["adaptive"], sizes=(11, 7), **_LAYERS),
    "continuous": replace(WORKLOADS["rlif"], name="continuous", sizes=(11,), **_LAYERS | {"density": None}),
    "ei": replace(WORKLOADS["ei"], inputs=40, n_e=40, n_i=10, connectivity=0.2, steps=150, density=0.02),
}


def assert_same(outcome, expected, scale=lambda name: 1):
    assert float(outcome.loss) == pytest.approx(float(expected.loss), rel=1e-4)
    assert outcome.gradients.keys() == expected.gradients.keys()
    for name, gradient in expected.gradients.items():
        wanted = gradient * scale(name)
        assert wanted.abs().max() > 0, name
        torch.testing.assert_close(outcome.gradients[name], wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
