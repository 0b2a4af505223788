import numpy as np
import torch

import snn


def noisy_bundle(noise_mv, driven=True):
    """A recurrent layer with a delay, a per-step output and a summed one."""
    net = snn.Network("noisy", dt=1 * snn.ms)
    h = net.population("h", size=6, neuron=snn.CUBA_LIF(noise_mv=noise_mv))
    if driven:
        x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
        net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=np.arange(24.0).reshape(4, 6) / 2)
    net.connect(h.spikes, h.inhibitory, name="h_h", synapse=snn.Delta(), weight=1 - np.eye(6), delay=3 * snn.ms)
    net.output("trace", snn.readouts.CumulativePotential(source=h.spikes, classes=2, name="running"))
    net.output("total", snn.readouts.SpikeCount(source=h.spikes, classes=2, name="count"))
    return snn.compile(net)


def plastic_bundle(**wiring):
    """Four inputs onto three cells through the plastic projection "k", which by default lacks some connections."""
    net = snn.Network("plastic", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    h = net.population("h", size=3, neuron=snn.CUBA_LIF())
    rule, wiring = snn.STDP(a_plus=0.5, a_minus=0.25, w_max=30), wiring or {"mask": np.eye(4, 3) == 0}
    net.connect(x, h.excitatory, name="k", synapse=snn.Delta(), weight=12 * snn.mV, plasticity=rule, **wiring)
    return snn.compile(net)


def checkpoint(path, bundle, seed):
    weights = snn.Model(bundle, seed=seed).weights()
    torch.save({"snnfuse": {"format": 1, "bundle": bundle.to_payload(), "protocol": {}, "weights": weights}}, path)
    return path


def spike_times_of(counts, dt_ms=1.0, first_step=0):
    """The events of a (time, batch, cells) table of spike counts."""
    counts = np.asarray(counts)
    events = (torch.from_numpy(np.repeat(x, counts[counts != 0].astype(int))).int() for x in np.nonzero(counts))
    steps, batch, size = counts.shape
    return snn.SpikeTimes(*events, dt_ms, size, batch, first_step, steps)


def as_table(times):
    counts = np.zeros((times.duration_steps, times.batch, times.size), dtype=int)
    np.add.at(counts, (times.steps.numpy(), times.samples.numpy(), times.cells.numpy()), 1)
    return counts
