"""snnfuse, called as a user calls it: through `snn.Model`, with its default settings."""

from functools import partial

import numba  # noqa: F401  (a model loads it at its first call, but it belongs with the imports)
import numpy as np
import torch
from torch.nn.functional import cross_entropy

import snn
from benchmarks.circuits.models import DT_MS, Brunel, Circuit, Microcircuit, VogelsAbbott, steps_in
from benchmarks.circuits.simulation import Schedule, Simulated, Stopwatch, run_windows
from benchmarks.circuits.sparse_layer import SparseLayer
from benchmarks.systems.ours import lif_neuron
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE
from snn import Model
from snn.recipes import brunel, microcircuit


def _vogels_abbott(model: VogelsAbbott) -> snn.Network:
    net = snn.Network("vogels_abbott", dt=DT_MS * snn.ms)
    cell = partial(
        snn.COBA_LIF,
        tau_mem=model.capacitance / model.leak * snn.ms,
        capacitance_nf=model.capacitance * snn.pF,
        resting_mv=model.rest,
        reset_mv=model.rest,
        threshold_mv=model.threshold,
        refractory=model.refractory * snn.ms,
        bias_na=model.current * snn.pA,
        excitatory_reversal_mv=model.reversals["E"],
        inhibitory_reversal_mv=model.reversals["I"],
    )
    voltages = dict(zip("EI", np.split(model.starting_voltages(), [model.sizes["E"]]), strict=True))
    cells = {name: net.population(name, size=len(v), neuron=cell(initial_voltage_mv=v)) for name, v in voltages.items()}
    for name, target in cells.items():
        for source, port, synapse in ("E", target.excitatory, snn.AMPA), ("I", target.inhibitory, snn.GABA):
            net.connect(
                cells[source].spikes,
                port,
                name=f"{source}_{name}",
                synapse=synapse(tau=model.taus[source] * snn.ms),
                connectivity=snn.FixedIndegree(model.indegrees[source]),
                weight=model.weights[source] * snn.nS,
                seed=model.seed,
            )
    return net


def _network(model: Circuit) -> snn.Network:
    if isinstance(model, Brunel):
        return brunel.network(g=model.g, eta=model.eta, seed=model.seed)
    if isinstance(model, Microcircuit):
        return microcircuit.network(scale=model.scale, seed=model.seed)
    return _vogels_abbott(model)


@torch.no_grad()
def simulate(model: Circuit, schedule: Schedule, threads: int, device: str) -> Simulated:
    watch = Stopwatch()
    bundle = snn.compile(_network(model))
    sizes = {name: population.size for name, population in bundle.graph.populations.items()}
    if sizes != model.sizes:
        raise ValueError(f"the peers simulate populations of {model.sizes}, but this network has {sizes}")
    ours, state = Model(bundle, seed=model.seed).to(device), None

    def advance(duration_ms: float) -> np.ndarray:
        nonlocal state
        seed = model.seed if state is None else None
        run = ours({}, state, steps=steps_in(duration_ms), batch=1, record="none", spike_times=list(sizes), seed=seed)
        state = run.state
        if device == "cuda":
            torch.cuda.synchronize()
        return np.array([len(run.spike_times[name].cells) for name in model.sizes])

    advance(DT_MS)
    build_s = watch.end_build()
    return Simulated("spikes recorded", build_s, *run_windows(advance, schedule))


def layer_model(layer: SparseLayer) -> Model:
    """The layer with its weights. The PyTorch loops take their connections from it too."""
    net = snn.Network(layer.name, dt=layer.dt_ms * snn.ms)
    x = net.input("x", shape=("time", "batch", layer.inputs), signal_type="spikes")
    cells = net.population("h0", size=layer.sizes[0], neuron=lif_neuron(layer))
    connect = partial(net.connect, target=cells.excitatory, synapse=snn.Delta())
    connect(x, name="in0", weight=layer.weights["in0"])
    connect(cells.spikes, name="rec0", connectivity=snn.FixedProbability(layer.probability), seed=layer.seed)
    readout = partial(snn.readouts.SpikeRate, duration=layer.seconds, classes=layer.classes)
    net.output("logits", readout(source=cells.spikes, name="out", weight=layer.weights["out"]))
    model = Model(snn.compile(net), surrogate=snn.FastSigmoid(slope=SLOPE))
    with torch.no_grad():
        weight = model.parameter("rec0.weight")
        weight.copy_(torch.from_numpy(layer.recurrent_weights(len(weight))))
    return model


class _Trainer(TorchRunner):
    def __init__(self, layer: SparseLayer, device: str, system: str) -> None:
        self.layer, self.model = layer, layer_model(layer).to(device)
        self.inputs, self.labels = (
            {"x": torch.from_numpy(layer.x).to(device)},
            torch.from_numpy(layer.labels).to(device),
        )
        ids = {"in0": "in0.weight", "rec0": "rec0.weight", "out": "out_projection.weight"}
        parameters = {name: self.model.parameter(key) for name, key in ids.items()}
        super().__init__(self._loss, parameters, "train", graph=False, note="FixedProbability")

    def _loss(self) -> torch.Tensor:
        return cross_entropy(self.model(self.inputs).outputs["logits"], self.labels)

    @torch.no_grad()
    def rates_hz(self) -> dict[str, float]:
        return {"h0": float(self.model(self.inputs, count=["h0"]).counts["h0"].mean()) / self.layer.seconds}


trainer = _Trainer
