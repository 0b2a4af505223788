"""A projection between two fixed spike trains: a teacher fires the targets, whatever the projection delivers."""

import numpy as np
import torch

import snn


def taught(sources, targets, dt_ms=1.0, *, relayed=False, modulated=False, **keywords):
    """The projection is "k". If `relayed`, its sources are a population that repeats the input."""
    net = snn.Network("taught", dt=dt_ms * snn.ms)

    def repeating(name, size):
        cells = net.population(name, size=size, neuron=snn.Leaky(beta=0.0, threshold=1000, reset="hard"))
        teacher = net.input(f"{name}_teacher", shape=("time", "batch", size), signal_type="spikes")
        one_to_one = {"connectivity": snn.OneToOne(), "weight": 1e4, "trainable": False}
        net.connect(teacher, cells.excitatory, name=f"teach_{name}", synapse=snn.Delta(), **one_to_one)
        return cells

    post = repeating("post", targets)
    if relayed:
        pre = repeating("pre", sources).spikes
    else:
        pre = net.input("pre_teacher", shape=("time", "batch", sources), signal_type="spikes")
    if modulated:
        keywords["modulator"] = net.input("reward", shape=("time", "batch", 1), signal_type="continuous")
    net.connect(pre, post.excitatory, name="k", synapse=snn.Delta(), **keywords)
    return net


def inputs(pre, post, device="cpu"):
    """From (steps, cells) or (steps, batch, cells) arrays."""
    tensors = (torch.as_tensor(np.asarray(x), device=device) for x in (pre, post))
    return dict(zip(("pre_teacher", "post_teacher"), (x if x.dim() == 3 else x[:, None] for x in tensors), strict=True))


def trains(seed, steps, *widths, chance=0.1):
    rng = np.random.default_rng(seed)
    return [rng.random((steps, *np.atleast_1d(width))) < chance for width in widths]
