"""The stored form of plasticity: a bundle, a state, and a run that continued from it. Never rewrite `plastic/`."""

from pathlib import Path

import torch

import snn
from snn import Hz, ms, mV

STORED = Path(__file__).parent / "plastic"


def network():
    """`plastic/bundle` is this network."""
    net = snn.Network("plastic", dt=1 * ms)
    p = net.population("p", size=12, neuron=snn.LIF())
    net.poisson(p.excitatory, name="drive", sources=10, rate=100 * Hz, weight=3 * mV, synapse=snn.Delta())
    usual = {"synapse": snn.Delta(), "weight": snn.Uniform(0.5 * mV, 1.5 * mV)}
    rule = snn.STDP(a_plus=0.1 * mV, a_minus=0.12 * mV, w_max=2 * mV, multiplicative=True)
    short_term = snn.TsodyksMarkram(U=snn.Learnable(0.3), tau_fac=50 * ms)
    net.connect(p.spikes, p.excitatory, name="masked", p=0.5, plasticity=rule, short_term=short_term, **usual)
    rule = snn.InhibitorySTDP(rate=0.05 * mV, w_max=4 * mV)
    sparse = {"connectivity": snn.FixedIndegree(2), "delay": snn.Uniform(1 * ms, 4 * ms)}
    net.connect(p[8:].spikes, p[:8].inhibitory, name="sparse", plasticity=rule, **sparse, **usual)
    return snn.compile(net)


def continued(bundle, state):
    """`plastic/weights.npz` is from the folder of this run, and `plastic/state.npz` from 30 ms without a state."""
    options = {"duration_ms": 30}
    spec = snn.ExecutionSpec(bundle=bundle, weights_every=10 * ms, options=options, device="cpu", backend="reference")
    return snn.simulate(spec, runtime_state=state)


def test_it_keeps_its_digest_and_a_stored_state_learns_on_as_it_did():
    assert snn.load_bundle(STORED / "bundle").graph.digest == network().graph.digest
    found = continued(STORED / "bundle", STORED / "state.npz").weights
    stored = snn.load_weight_samples(STORED / "weights.npz")
    assert stored.keys() == found.keys() == {"masked.weight", "sparse.weight"}
    for name, samples in stored.items():
        assert samples.times_ms.tolist() == found[name].times_ms.tolist() == [40, 50, 60]
        assert samples.unit == "mV" and not torch.equal(samples.values[0], samples.values[-1])
        torch.testing.assert_close(found[name].values, samples.values)
    assert torch.equal(found["masked.weight"].connected, stored["masked.weight"].connected)
