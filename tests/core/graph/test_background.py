"""`net.poisson`, as far as the graph."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import snn
from snn import Hz, SnnError, ms, mV
from tests.core.networks import layer


def driven(**keywords):
    net = layer(dt=0.1)
    defaults = {"name": "noise", "sources": 1000, "rate": 20 * Hz, "synapse": snn.Delta()}
    net.poisson(net.populations["h"].excitatory, **defaults | keywords)
    return net


def test_it_is_a_frozen_weight_for_each_cell_and_a_poisson_link(tmp_path):
    bundle = snn.load_bundle(snn.compile(driven(weight=np.arange(5) * mV)).write(tmp_path / "bundle"))
    weight, (delay, kind) = snn.Model(bundle).parameter("noise.weight"), bundle.graph.link("noise")
    assert torch.equal(weight, torch.arange(5.0)) and not weight.requires_grad
    assert (bundle.graph.projections["noise"].source, delay, kind.mean) == (None, 0, 2)
    assert kind.salt != snn.compile(driven(name="other")).graph.link("other")[1].salt
    assert "1,000 sources at 20 Hz" in bundle.report()


@pytest.mark.parametrize(("sources", "rate"), [(10, 50), (1000, 8)])
def test_its_default_weight_makes_the_cells_fire(sources, rate):
    net = snn.Network("net", dt=1 * ms)
    h = net.population("h", size=20, neuron=snn.LIF())
    net.poisson(h.excitatory, name="noise", sources=sources, rate=rate * Hz, synapse=snn.ExponentialCurrent())
    counts = snn.Model(snn.compile(net), backend="reference")({}, steps=300, seed=0, count=["h"]).counts["h"]
    assert counts.min() / 0.3 > 10 and counts.max() / 0.3 < 100


def test_it_is_drawn_in_a_diagram():
    axes = snn.plot.circuit(driven(), ax=Figure().add_subplot())
    assert any("1,000 Poisson at 20 Hz" in text.get_text() for text in axes.texts)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rate": 20}, "expected a rate"),
        ({"rate": -1 * Hz}, "non-negative"),
        ({"sources": 2.5}, "whole number"),
        ({"sources": 10**10}, r"2e\+07 events a step, past the limit"),
        ({"weight": np.ones(4)}, r"expected shape \(5,\)"),
        ({"synapse": snn.AMPA()}, "conductance"),
    ],
)
def test_a_bad_background_is_refused_by_name(keywords, message):
    with pytest.raises(SnnError, match=f"background 'noise'.*{message}"):
        driven(**keywords)


def test_nir_refuses_backgrounds_and_mixed_delays_by_name_and_takes_sparse_weights():
    pytest.importorskip("nir")

    def exported(net):
        return snn.nir.to_nir(snn.Model(snn.compile(net)), outputs=["h.spikes"])

    with pytest.raises(SnnError, match="background 'noise': NIR has no Poisson"):
        exported(driven())
    with pytest.raises(SnnError, match="projection 'x_h': NIR has no delay for each"):
        exported(layer(delay=snn.Uniform(1 * ms, 5 * ms)))
    net = layer(synapse=snn.Delta(), connectivity=snn.Edges([4, 0, 4], [1, 2, 1]), weight=[1, 2, 4])
    expected = np.zeros((5, 6))
    expected[1, 4], expected[2, 0] = 5, 2
    np.testing.assert_array_equal(exported(net).nodes["x_h"].weight, expected)
