"""Plasticity under fixed spike trains, against Brian2."""

from functools import cache

import numpy as np
import pytest
import torch

import snn
from tests.core.taught import inputs, taught, trains
from tests.peers import brian_plasticity as brian

DT_MS, SOURCES, TARGETS = 0.5, 5, 3
RNG = np.random.default_rng(0)
EDGES = RNG.integers(SOURCES, size=12), RNG.integers(TARGETS, size=12)  # out of order, and some pairs repeat
WEIGHTS, DELAYS_MS = RNG.uniform(0, 1, 12), RNG.integers(1, 5, size=12) * DT_MS
PAIRS = {"a_plus": 0.11, "a_minus": 0.09, "w_max": 1.0}
TAUS, TAUS_MS = {"tau_pre": 15 * snn.ms, "tau_post": 25 * snn.ms}, {"tau_pre_ms": 15, "tau_post_ms": 25}
INHIBITION = {"rate": 0.05, "target_hz": 150.0, "w_max": 1.0}
RULES = {
    "additive": (snn.STDP(**PAIRS, **TAUS), brian.additive_stdp, PAIRS | TAUS_MS),
    "multiplicative": (snn.STDP(**PAIRS, **TAUS, multiplicative=True), brian.multiplicative_stdp, PAIRS | TAUS_MS),
    "inhibitory": (snn.InhibitorySTDP(**INHIBITION), brian.inhibitory_stdp, INHIBITION),
}


def length(backend, device):
    """Triton's interpreter takes a tenth of a second for a step."""
    return 24 if backend == "triton" and device.type == "cpu" else 600


@cache
def brian_weights(rule, delayed, steps):
    _, run, keywords = RULES[rule]
    spikes = trains(1, steps, SOURCES, TARGETS)
    return run(*spikes, EDGES, WEIGHTS, dt_ms=DT_MS, delays_ms=DELAYS_MS * delayed, **keywords)


@pytest.mark.parametrize(
    ("rule", "delayed"), [("additive", False), ("additive", True), ("multiplicative", False), ("inhibitory", True)]
)
def test_weights_match(rule, delayed, backend, device):
    wiring = {"connectivity": snn.Edges(*EDGES), "weight": WEIGHTS, "delay": DELAYS_MS * delayed * snn.ms}
    net = taught(SOURCES, TARGETS, DT_MS, relayed=delayed, plasticity=RULES[rule][0], **wiring)
    steps, model = length(backend, device), snn.Model(snn.compile(net), backend=backend).to(device)
    found = model(inputs(*trains(1, steps, SOURCES, TARGETS), device)).state["k.weight"][0].cpu()
    expected = brian_weights(rule, delayed, steps)
    assert np.abs(expected - WEIGHTS).max() > 0.1
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("U", "tau_rec_ms", "tau_fac_ms"), [(0.5, 800, 0), (0.03, 130, 530)])
def test_short_term_amplitudes_match(U, tau_rec_ms, tau_fac_ms, backend, device):
    model = snn.TsodyksMarkram(U=U, tau_rec=tau_rec_ms * snn.ms, tau_fac=tau_fac_ms * snn.ms)
    wiring = {"connectivity": snn.Edges(*EDGES), "weight": WEIGHTS, "delay": DELAYS_MS * snn.ms}
    net = taught(SOURCES, TARGETS, DT_MS, relayed=bool(tau_fac_ms), short_term=model, **wiring)
    pre, post = trains(2, length(backend, device), SOURCES, TARGETS)
    with torch.no_grad():
        run = snn.Model(snn.compile(net), backend=backend).to(device)(inputs(pre, post, device), record=["k.jump"])
    constants = {"U": U, "tau_rec_ms": tau_rec_ms, "tau_fac_ms": tau_fac_ms}
    expected = brian.tsodyks_markram(pre, EDGES, WEIGHTS, dt_ms=DT_MS, delays_ms=DELAYS_MS, **constants)
    assert expected.any()
    np.testing.assert_allclose(run.recordings["k.jump"][:, 0].cpu(), expected, rtol=1e-4, atol=0)
