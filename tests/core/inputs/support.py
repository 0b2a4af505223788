import numpy as np

import snn


def bundle(dt=1.0, mask=False, **widths):
    """Spike inputs of the given widths (continuous, if the name starts with "c"), one layer and a readout."""
    net = snn.Network("small", dt=dt * snn.ms)
    h = net.population("h", size=6, neuron=snn.CUBA_LIF())
    for name, width in (widths or {"x": 4}).items():
        continuous = name.startswith("c")
        x = net.input(name, shape=("time", "batch", width), signal_type="continuous" if continuous else "spikes")
        weight = np.random.default_rng(width).integers(1, 9, (width, 6)).astype("f4")
        net.connect(x, h.excitatory, name=f"{name}_h", synapse=snn.Delta(), weight=weight)
    if mask:
        valid = net.input("valid", shape=("time", "batch"), signal_type="mask")
        net.output("out", snn.readouts.SpikeRate(source=h.spikes, classes=3, name="read", mask=valid))
    else:
        net.output("out", snn.readouts.SpikeCount(source=h.spikes, classes=3, name="read"))
    net.expose(h.spikes, name="hidden")
    return snn.compile(net)


def graph(*args, **keywords):
    return bundle(*args, **keywords).graph


def spikes(steps=12, batch=3, width=4, seed=0):
    return np.random.default_rng(seed).random((steps, batch, width)) < 0.4


def event_arrays(dense):
    steps, batches, channels = np.nonzero(dense)
    return dict(steps=steps, batches=batches, channels=channels, steps_count=len(dense), batch_size=dense.shape[1])


def timestamped(dense, dt=1.0):
    steps, samples, channels = np.nonzero(dense)
    labels = np.arange(dense.shape[1])
    return dict(event_sample=samples, event_time_ms=(steps + 0.5) * dt, event_channel=channels, labels=labels)


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


def snapshot(folder, arrays, encoder, input_id="x", **keywords):
    path = saved(folder / f"{encoder.kind}.npz", **arrays)
    return snn.DatasetSnapshotBinding(path, input_id, "toy", "test", encoder, **keywords)


def encoded(graph, binding):
    return snn.resolve_dataset_snapshot_binding(graph, binding)[0].tensors[binding.input_id].numpy()
