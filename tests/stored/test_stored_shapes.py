"""A stored bundle with shapes, windows, biases and learnable delays keeps its meaning. Never rewrite `shaped/`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import snn
from snn import ms
from snn.graph.codec import decode, encode
from snn.graph.recipe import CrossEntropy, DelaySmoothing, TrainSpec

STORED = Path(__file__).parent / "shaped"


def declared():
    net = snn.Network("shaped", dt=0.5 * ms)
    x = net.input("x", shape=("time", "batch", 2, 9, 8), signal_type="spikes")
    maps = net.population("maps", shape=(4, 5, 4), neuron=snn.LIF(tau_mem=snn.Learnable([5, 10, 15, 20] * ms)))
    h = net.population("h", size=3, neuron=snn.LIF())
    plain = {"synapse": snn.Delta(), "weight": snn.Normal(1, 2)}
    window = snn.Conv2d(3, stride=2, padding=1, groups=2)
    net.connect(x, maps.excitatory, name="conv", connectivity=window, bias=True, trainable=False, **plain)
    net.connect(maps.spikes, maps.excitatory, name="loop", connectivity=snn.Conv2d(3, padding="same"), **plain)
    pooled = snn.ops.pool(maps.spikes, size=(3, 2), stride=2, operation="max", name="pooled")
    net.connect(
        pooled, h.excitatory, name="each", delay=snn.Learnable(snn.Uniform(0 * ms, 4 * ms), high=4 * ms), **plain
    )
    net.connect(h.spikes, h.excitatory, name="own", delay=snn.Learnable(np.ones((3, 1)) * ms, high=2 * ms), **plain)
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=2, name="out", weight=0.5))
    smoothing = DelaySmoothing(width=2 * ms, epochs=3)
    return snn.compile(
        net, training=TrainSpec([CrossEntropy(prediction="y", target="label")], delay_smoothing=smoothing)
    )


def test_the_stored_bundle_is_what_its_declaration_compiles_to():
    assert snn.load_bundle(STORED).manifest["files"] == declared().manifest["files"]


@pytest.mark.parametrize(
    ("table", "name", "change"),
    [
        ("populations", "maps", {"shape": (4, 5, 5)}),
        ("operations", "pooled", {"pooling": None}),
        ("projections", "each", {"delay_steps": 3}),
        ("parameters", "each.delay", {"constraint": None}),
        ("parameters", "own.delay", {"shape": (2, 1)}),
        ("parameters", "conv.bias", {"shape": (5,)}),
    ],
)
def test_a_stored_graph_that_contradicts_itself_is_refused(table, name, change):
    graph = declared().graph
    elements = getattr(graph, table)
    with pytest.raises(snn.SnnError, match=r"do not fit together|joins the widths"):
        decode(*encode(replace(graph, **{table: elements | {name: replace(elements[name], **change)}})))
