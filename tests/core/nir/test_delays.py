"""A delay for each source, fixed or learned, in and out of NIR."""

import numpy as np
import pytest
import torch

import snn
from snn import ms
from tests.core.nir.helpers import DT, assert_survives_round_trips, graph_of, imported, lif, model_of, nir, noise, run


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_delays_before_and_after_a_matrix_match_a_plain_loop(backend):
    """The loop closes at `a`, so its undelayed source waits a step, and the one on the way to `b` does not."""
    rng, x = np.random.default_rng(0), noise(4)
    w_in, w_ab, w_ba = rng.normal(0.4, 0.3, (3, 4)), rng.normal(0.5, 0.3, (3, 3)), rng.normal(0, 0.4, (3, 3))
    lags = {"d_in": [0, 5, 2, 2], "d_out": [1, 0, 1], "d_ab": [0, 2, 3], "d_ba": [4, 0, 2]}
    graph = graph_of(
        "input>d_in d_in>w_in w_in>d_out d_out>a a>d_ab d_ab>w_ab w_ab>b b>d_ba d_ba>w_ba w_ba>a b>output",
        input=nir.Input([4]),
        output=nir.Output([3]),
        **{name: nir.Linear(weight) for name, weight in {"w_in": w_in, "w_ab": w_ab, "w_ba": w_ba}.items()},
        **{name: nir.Delay(np.array(steps) * DT) for name, steps in lags.items()},
        **{name: lif(3) for name in "ab"},
    )

    def late(sequence, t, steps):
        return np.stack([sequence[t - lag, :, i] * (t >= lag) for i, lag in enumerate(steps)], axis=1)

    drive, (a, b), v_a, v_b = np.zeros((80, 2, 3)), np.zeros((2, 80, 2, 3)), 0, 0
    for t in range(80):
        drive[t] = late(x, t, lags["d_in"]) @ w_in.T
        v_a = 0.9 * v_a + late(drive, t, lags["d_out"]) + late(b, t, [4, 1, 2]) @ w_ba.T
        a[t] = v_a > 1
        v_b = 0.9 * v_b + late(a, t, lags["d_ab"]) @ w_ab.T
        b[t] = v_b > 1
        v_a, v_b = v_a * (1 - a[t]), v_b * (1 - b[t])
    assert 30 < b.sum() < 0.8 * b.size
    np.testing.assert_array_equal(run(imported(graph, backend=backend), x)["output"], b)


def delayed(forward, back=None, **options):
    net, rng = snn.Network("delayed", dt=0.5 * ms), np.random.default_rng(0)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    h = net.population("h", size=3, neuron=snn.Leaky(0.8, reset="hard"))
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=0.437, delay=forward, **options)
    net.connect(h.spikes, h.inhibitory, name="h_h", synapse=snn.Delta(), weight=rng.random((3, 3)), delay=back)
    net.output("spikes", h.spikes)
    return model_of(net)


EACH_INPUT, EACH_CELL = np.array([[0], [1.5], [4], [0.5]]) * ms, np.array([[0.5], [2], [1]]) * ms


@pytest.mark.parametrize("options", [{}, {"bias": [0.1, 0, -0.1]}, {"connectivity": snn.FixedIndegree(3)}], ids=str)
def test_fixed_delays_for_each_source_survive_round_trips_as_one_projection(options, tmp_path):
    model = delayed(EACH_INPUT, EACH_CELL, **options)
    np.testing.assert_allclose(snn.nir.to_nir(model).nodes["h_h_delay"].delay, [0.0005, 0.002, 0.001])
    again = assert_survives_round_trips(model, noise(4), tmp_path)
    assert set(again.bundle.graph.projections) - {"bias_to_h"} == {"x_to_h", "h_to_h"}


def test_learned_delays_export_once_they_are_rounded(tmp_path):
    model = delayed(snn.Learnable(EACH_INPUT, high=5 * ms), snn.Learnable(EACH_CELL, high=3 * ms))
    with torch.no_grad():
        model.parameter("x_h.delay").add_(0.4)
    with pytest.raises(snn.SnnError, match=r"'x_h'.*between whole steps.*round_delays_"):
        snn.nir.to_nir(model)
    model.round_delays_()
    np.testing.assert_allclose(snn.nir.to_nir(model).nodes["x_h_delay"].delay, [0.0005, 0.002, 0.0045, 0.001])
    assert_survives_round_trips(model, noise(4), tmp_path)
    model.delay_smoothing = 1 * ms
    with pytest.raises(snn.SnnError, match="NIR has no smoothed delay"):
        snn.nir.to_nir(model)


@pytest.mark.parametrize("learned", [False, True])
def test_a_delay_for_each_connection_is_refused_by_name(learned):
    times = np.arange(12.0).reshape(4, 3) * ms
    with pytest.raises(snn.SnnError, match="'x_h': NIR has no delay for each connection"):
        snn.nir.to_nir(delayed(snn.Learnable(times, high=20 * ms) if learned else times))
