"""A network and a dataset small enough to train in a blink."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import snn
from snn.training import AdamW, CrossEntropy, SnapshotData, SpikingModule, TrainSpec, train

WIDTH, CLASSES, STEPS = 9, 3, 8
QUIET = {"enable_progress_bar": False, "tensorboard": False, "accelerator": "cpu"}


def tiny_network(neuron=None, weight=None):
    net = snn.Network("tiny", dt=2 * snn.ms)
    x = net.input("x", shape=("time", "batch", WIDTH), signal_type="spikes")
    h = net.population("h", size=7, neuron=neuron or snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=weight or snn.Normal(2, 5, scaling="direct"))
    net.output("logits", snn.readouts.SpikeCount(source=h.spikes, classes=CLASSES, name="out"))
    return net


def tiny_bundle(net=None, **recipe):
    defaults = {"objectives": [CrossEntropy(prediction="logits", target="label")], "optimizer": AdamW(lr=0.05)}
    return snn.compile(net or tiny_network(), training=TrainSpec(**defaults | recipe))


def tiny_snapshot(path, samples=10, seed=0, **binding):
    """Each class lights its own third of the channels."""
    labels = np.arange(samples) % CLASSES
    lit = np.arange(WIDTH) // 3 == labels[:, None]
    noise = np.random.default_rng(seed).uniform(0, 0.1, lit.shape)
    snn.write_snapshot(path, features=(0.85 * lit + noise).astype(np.float32), labels=labels)
    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=2 * STEPS, max_rate_hz=400)
    return snn.DatasetSnapshotBinding(path, "x", "tiny", path.stem, encoder, **{"target_id": "label"} | binding)


def tiny_spec(folder, bundle=None, **fields):
    spec = snn.ExecutionSpec(
        bundle=bundle or tiny_bundle(),
        dataset_binding=tiny_snapshot(folder / "train.npz"),
        validation_binding=tiny_snapshot(folder / "validation.npz", samples=5, seed=1),
        backend="reference",
        device="cpu",
        options={"batch_size": 4},
    )
    return replace(spec, **fields)


def run(spec, **options):
    return train(spec, **{"progress": False, "tensorboard": False} | options)


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def contents(folder):
    """Everything in a folder, with the bytes of each file."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def simulated_loss(spec, checkpoint):
    request = snn.ExecutionSpec(checkpoint=checkpoint, dataset_binding=spec.validation_binding, backend="reference")
    logits = snn.simulate(request).outputs["logits"].cpu()
    return pytest.approx(torch.nn.functional.cross_entropy(logits, torch.arange(5) % 3).item(), rel=1e-5)


def parts(spec):
    """A new module, and data whose test split is the validation split."""
    data = SnapshotData(spec.dataset_binding, spec.validation_binding, spec.validation_binding, batch_size=4)
    return SpikingModule(spec.bundle, backend="reference"), data
