"""The Hodgkin-Huxley cell of docs/experiments.md against Brian2."""

import re
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import snn
from tests.test_docs import ROOT

if find_spec("brian2") is None:
    pytest.skip("Brian2 is not installed", allow_module_level=True)

from benchmarks.brian_import import brian2 as b2

b2.prefs.codegen.target = "numpy"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EQUATIONS = """
dv/dt = (120 * m**3 * h * (50 - v) + 36 * n**4 * (-77 - v) + 0.3 * (-54.4 - v) + current) / ms : 1
dm/dt = (0.1 * (v + 40) / (1 - exp(-(v + 40) / 10)) * (1 - m) - 4 * exp(-(v + 65) / 18) * m) / ms : 1
dh/dt = (0.07 * exp(-(v + 65) / 20) * (1 - h) - h / (1 + exp(-(v + 35) / 10))) / ms : 1
dn/dt = (0.01 * (v + 55) / (1 - exp(-(v + 55) / 10)) * (1 - n) - 0.125 * exp(-(v + 65) / 80) * n) / ms : 1
current : 1 (constant)
"""


def test_the_manuals_cell_fires_when_brian2s_does():
    page, names = (ROOT / "docs" / "experiments.md").read_text(encoding="utf-8"), {"snn": snn, "torch": torch}
    exec(re.search(r"^def gate_rates.*?(?=^net = )", page, re.DOTALL | re.MULTILINE)[0], names)
    currents, dt_ms, duration_ms = [2, 5, 10, 30], 0.025, 60

    net = snn.Network("squid", dt=dt_ms * snn.ms)
    net.inject(net.population("axon", size=4, neuron=names["HodgkinHuxley"]()), currents * snn.nA, name="bias")
    ours = snn.Model(snn.compile(net))(steps=duration_ms * snn.ms, spike_times=["axon"]).spike_times["axon"]

    cells = b2.NeuronGroup(
        4, EQUATIONS, threshold="v >= 0", refractory="v >= 0", method="exponential_euler", dt=dt_ms * b2.ms
    )
    cells.v, cells.m, cells.h, cells.n, cells.current = -65, 0.053, 0.596, 0.318, currents
    theirs = b2.SpikeMonitor(cells)
    b2.Network(cells, theirs).run(duration_ms * b2.ms, namespace={})

    assert theirs.num_spikes > 10
    np.testing.assert_array_equal(ours.cells, theirs.i)
    np.testing.assert_allclose(ours.times_ms, theirs.t / b2.ms, rtol=0, atol=1.01 * dt_ms)
