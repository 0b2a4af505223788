"""Networks that between them use every type of record, and whose digests in release 0.1 are in digests-0.1.json.

Every weight is explicit, since the last bits of a default weight may depend on the platform.
"""

import numpy as np

import snn
from snn import ms
from snn.graph import recipe

WEIGHT = snn.Uniform(0.1, 0.5)
NEURONS = ("CUBA_LIF", "COBA_LIF", "LeakyIntegrator", "ALIF", "AdLIF", "AdEx", "Izhikevich")
CURRENTS = ("ExponentialCurrent", "Delta", "Direct", "Impulse", "DoubleExponentialCurrent")
CONDUCTANCES = ("AMPA", "GABA", "DoubleExponential", "NMDA")


class Biased(snn.CUBA_LIF, name="stored_biased"):
    """A user's model, which has keywords of its own and inherits those of a built-in one."""

    offset_mv: float = snn.constant(0.0, "mV")


def start():
    net = snn.Network("net", dt=1 * ms)
    return net, net.input("x", shape=("time", "batch", 4), signal_type="spikes")


def models():
    net, x = start()
    for name in NEURONS:
        net.population(name, size=3, neuron=getattr(snn, name)())
    for names, target in ((CURRENTS, "CUBA_LIF"), (CONDUCTANCES, "COBA_LIF")):
        for name in names:
            net.connect(x, net.populations[target].excitatory, name=name, synapse=getattr(snn, name)(), weight=WEIGHT)
    return snn.compile(net)


def weights():
    net, x = start()
    h = net.population("h", size=3, neuron=snn.LIF(threshold_mv=snn.Learnable([-50, -51, -52], high=-40)))
    shared = net.parameter("shared", shape=(4, 3), initializer=snn.Normal(0, 1))
    keywords = [
        {"weight": snn.Normal(1, 2), "constraint": snn.Bounds(-1, 3), "delay": 2 * ms},
        {"weight": snn.LowerClampedNormal(1, 2, initial_zero_fraction=0.5, zeroing="exact_k"), "enabled": False},
        {"weight": snn.Constant(2, scaling="direct"), "mask": np.arange(12).reshape(4, 3) % 2},
        {"weight": snn.Zeros(), "constraint": snn.NonNegative()},
        {"weight": np.arange(12.0).reshape(4, 3)},
        {"weight": shared},
    ]
    for index, chosen in enumerate(keywords):
        net.connect(x, h.excitatory, name=f"k{index}", synapse=snn.Delta(), **chosen)
    net.connect(h.spikes, h.inhibitory, name="h_h", synapse=snn.Delta(), weight=WEIGHT, constraint=None)
    net.expose(h.spikes, h.voltage)
    return snn.compile(net)


def trained(neuron=None, surrogate=None, schedule=None):
    net, x = start()
    h = net.population("h", size=3, neuron=neuron or snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=WEIGHT)
    net.output("y", snn.readouts.SpikeRate(source=h.spikes, classes=2, name="out", duration=0.01, weight=WEIGHT))
    kinds = (recipe.CrossEntropy, recipe.PoissonLikelihood, recipe.MeanSquaredError)
    training = recipe.TrainSpec(
        [kind(prediction="y", target=kind.__name__) for kind in kinds],
        regularizers=[recipe.UpperRatePenalty(signal=h.spikes, threshold=20, strength=0.5)],
        stop_gradients=[recipe.StopGradient(x)],
        gradient_clip=2,
        surrogate=surrogate,
        presentation_duration=10 * ms,
        schedule=schedule,
    )
    return snn.compile(net, training=training)


def digests():
    """The digests of each network's graph.json and training.json."""
    bundles = {
        "models": models(),
        "weights": weights(),
        "custom neuron": trained(Biased()),
        "cosine": trained(schedule=recipe.CosineSchedule(epochs=3)),
        "step": trained(schedule=recipe.StepSchedule(gamma=0.5)),
    }
    for name in ("FastSigmoid", "ArcTan", "Triangle", "Boxcar"):
        bundles[name] = trained(surrogate=getattr(snn, name)())
    return {name: [file["digest"] for file in bundle.manifest["files"]] for name, bundle in bundles.items()}
