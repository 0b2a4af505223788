"""A bundle stores rules and seeds, so what they draw may never change. Never rewrite `drawn/` or its digests."""

import hashlib
import json
from pathlib import Path

import numpy as np

import snn
from snn import ms, mV

STORED = Path(__file__).parent / "drawn"


def network():
    """Uses every rule, law and record that is drawn from a seed. `drawn/bundle` is this network."""
    net = snn.Network("drawn", dt=0.1 * ms)
    neuron = snn.LIF(initial_voltage_mv=snn.Normal(-68 * mV, 5 * mV), tau_mem=snn.Uniform(10 * ms, 30 * ms))
    a, wide = net.population("a", size=700, neuron=neuron), net.population("wide", size=70_000, neuron=neuron, seed=3)
    normal, uniform = snn.Normal(1 * mV, 1 * mV, low=0 * mV), snn.Uniform(-1, 2)
    short, long = snn.Normal(1.5 * ms, 0.75 * ms, low=0.1 * ms), snn.Uniform(0 * ms, 40 * ms)
    zeros = snn.LowerClampedNormal(1, 1, initial_zero_fraction=0.5)
    projections = {
        "probability": (a, snn.FixedProbability(0.3), normal, short),
        "rare": (wide, snn.FixedProbability(1e-4), uniform, long),
        "indegree": (a, snn.FixedIndegree(200), uniform, long),
        "wide_indegree": (wide, snn.FixedIndegree(2), zeros, 1 * ms),
        "total": (a, snn.FixedTotal(150_000), normal, short),
        "wide_total": (wide, snn.FixedTotal(5000), 0.5, None),
        "edges": (a, snn.Edges([3, 1, 1], [0, 2, 2]), [1, 2, 3] * mV, [3, 2, 1] * ms),
        "drawn_edges": (a, snn.Edges([3, 1, 1], [0, 2, 2]), normal, long),
    }
    for seed, (name, (target, rule, weight, delay)) in enumerate(projections.items()):
        keywords = {"connectivity": rule, "weight": weight, "delay": delay, "seed": seed}
        net.connect(a.spikes, target.excitatory, name=name, synapse=snn.Delta(), **keywords)
    keywords = {"synapse": snn.ExponentialCurrent(tau=snn.Uniform(1 * ms, 2 * ms)), "allow_autapses": True}
    net.connect(a.spikes, a.inhibitory, name="own", connectivity=snn.OneToOne(), weight=80 * snn.pA, **keywords)
    net.poisson(a.excitatory, name="background", sources=100, rate=8 * snn.Hz, weight=normal, synapse=snn.Delta())
    return net


def digests(bundle):
    graph, model = bundle.graph, snn.Model(bundle, seed=7)
    arrays = model.weights() | {
        name: model.constant(name) for name in ("a.initial_voltage_mv", "wide.tau_mem", "own.tau")
    }
    for name in (k.id for k in graph.projections.values() if k.source):
        arrays |= {f"{name}.{part}": values for part, values in vars(graph.connections(name)).items()}
    arrays["background.salt"] = graph.link("background")[1].salt
    found = {name: hashlib.sha256(np.asarray(x).astype("<f8").tobytes()).hexdigest()[:16] for name, x in arrays.items()}
    return found | {"graph": graph.digest}


def test_a_stored_bundle_and_its_declaration_draw_what_they_always_have():
    expected = json.loads((STORED / "digests.json").read_text())
    assert digests(snn.load_bundle(STORED / "bundle")) == expected
    assert digests(snn.compile(network())) == expected
