"""What the NIR tests share."""

import numpy as np
import pytest
import torch

import snn

nir = pytest.importorskip("nir")

DT = 1e-3


def imported(source, dt_ms=1.0, backend="reference", **options):
    return snn.Model(snn.compile(snn.nir.from_nir(source, dt=dt_ms * snn.ms, **options)), backend=backend)


def model_of(net):
    return snn.Model(snn.compile(net), backend="reference")


def run(model, x, name="input"):
    with torch.no_grad():
        return model({name: torch.as_tensor(x).float()}).outputs


def lif(size, tau=0.01, threshold=1.0, leak=0.0, reset=0.0):
    tau, r, leak, threshold, reset = (np.full(size, value) for value in (tau, tau / DT, leak, threshold, reset))
    return nir.LIF(tau=tau, r=r, v_leak=leak, v_threshold=threshold, v_reset=reset)


def graph_of(edges, **nodes):
    return nir.NIRGraph(nodes, [tuple(edge.split(">")) for edge in edges.split()], type_check=False)


def noise(*shape, steps=80):
    return np.random.default_rng(0).random((steps, 2, *shape)) < 0.3


def assert_survives_round_trips(model, x, folder, **options):
    """Exports and imports twice. The model has one input, "x", and every one of its outputs must be active."""
    expected = {name: value.flatten(2) for name, value in run(model, x, "x").items()}
    assert all(value.std() > 0 for value in expected.values())
    for _ in range(2):
        assert snn.nir.to_nir(model, folder / "model.nir", **options).check_types()
        model = imported(folder / "model.nir", model.bundle.graph.dt_ms, **options)
        outputs = run(model, x.reshape(*x.shape[:2], *model.bundle.graph.inputs["x"].shape[2:]), "x")
        actual = {name: value.flatten(2) for name, value in outputs.items()}
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return model
