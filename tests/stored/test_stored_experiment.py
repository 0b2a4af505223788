"""The stored form of slices, stimuli and dropout, and what they draw. Never rewrite `experiment/`."""

from pathlib import Path

import numpy as np

import snn
from snn import Hz, ms, mV, nA

STORED = Path(__file__).parent / "experiment"


def network():
    """`experiment/bundle` is this network."""
    net = snn.Network("experiment", dt=1 * ms)
    p = net.population("p", size=30, neuron=snn.LIF())
    rules = snn.FixedProbability(0.5), snn.FixedIndegree(8), snn.FixedTotal(200)
    for name, rule in zip(("probability", "indegree", "total"), rules, strict=True):
        keywords = {"connectivity": rule, "weight": 0.125 * mV, "dropout": 0.25}
        net.connect(p[:20].spikes, p[::-2].excitatory, name=name, synapse=snn.Delta(), **keywords)
    net.inject(p[:2], snn.Step([1, 2] * nA, start=2 * ms, stop=9 * ms), name="step")
    net.inject(p[3], snn.Ramp(0 * nA, [[1], [2]] * nA, stop=5 * ms), name="ramp")
    net.inject(p, snn.Sampled([1, 0, 2] * nA, interval=2 * ms), name="trace")
    rate = snn.Sinusoid(10 * Hz, 100 * Hz, offset=[[10], [500]] * Hz)
    wave = net.poisson(p[5:9].excitatory, name="wave", sources=100, rate=rate, weight=1 * mV, synapse=snn.Delta())
    net.expose(wave.jump[5:9], name="counts")
    net.output("peak", snn.ops.reduce(p[:4].voltage, operation="max", over="time", name="highest"))
    return snn.compile(net)


def results(bundle):
    model = snn.Model(bundle, backend="reference").eval()
    run = model({}, steps=10, seed=0)
    found = {name: x.detach().numpy() for name, x in (run.outputs | run.recordings).items()}
    for name in "probability", "indegree", "total":
        connections = model.connections(name)
        found[name] = np.stack([connections.sources, connections.targets])
    return found


def test_it_keeps_its_digest_its_draws_and_its_results():
    bundle = snn.load_bundle(STORED / "bundle")
    assert bundle.graph.digest == network().graph.digest
    with np.load(STORED / "results.npz") as stored:
        for name, values in results(bundle).items():
            np.testing.assert_allclose(values, stored[name], rtol=1e-6)
