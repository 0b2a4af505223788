"""snnfuse, through `snn.Model` or as `snn.nn` layers, with its default settings."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import snn
from benchmarks.layers.workloads import Convolutional, Delayed
from benchmarks.runner import Outcome, Runner
from benchmarks.torch_runner import TorchRunner, data
from benchmarks.workloads import SLOPE, Adaptive, Balanced, Circuit, Lif, Ping, Workload

_SURROGATES = {"fast sigmoid": snn.FastSigmoid(slope=SLOPE), "boxcar": snn.Boxcar(), "triangle": snn.Triangle()}


def lif_neuron(workload: Lif) -> snn.Neuron:
    unit = {"resting_mv": 0.0, "reset_mv": 0.0, "threshold_mv": 1.0}
    if not isinstance(workload, Adaptive):
        return snn.CUBA_LIF(tau_mem=-workload.dt_ms / math.log(workload.decay) * snn.ms, **unit)
    tau_mem, tau_adapt = (snn.Learnable(tau * snn.ms) for tau in (workload.tau_mem_ms, workload.tau_adapt_ms))
    return snn.ALIF(tau_mem=tau_mem, tau_adapt=tau_adapt, adaptation_mv=workload.increment, **unit)


def _add_layers(net: snn.Network, source: snn.Signal, workload: Lif, neuron: snn.Neuron) -> snn.Signal:
    for i, size in enumerate(workload.sizes):
        layer = net.population(f"h{i}", size=size, neuron=neuron)
        connect = partial(net.connect, target=layer.excitatory, synapse=snn.Delta())
        connect(source, name=f"in{i}", weight=workload.weights[f"in{i}"])
        if workload.recurrent:
            connect(layer.spikes, name=f"rec{i}", weight=workload.weights[f"rec{i}"], allow_autapses=True)
        source = layer.spikes
    return source


def _add_circuit(net: snn.Network, x: snn.Signal, workload: Circuit) -> snn.Signal:
    cells = {}
    for name, size, cell in (("E", workload.n_e, workload.e_cell), ("I", workload.n_i, workload.i_cell)):
        neuron = snn.COBA_LIF(
            tau_mem=cell.capacitance / cell.leak * snn.ms,
            capacitance_nf=cell.capacitance,
            refractory=cell.held_steps * workload.dt_ms * snn.ms,
            voltage_grad_dampen=cell.damping,
        )
        cells[name] = net.population(name, size=size, neuron=neuron)
    ampa, gaba = snn.AMPA(tau=workload.tau_ampa_ms * snn.ms), snn.GABA(tau=workload.tau_gaba_ms * snn.ms)
    for name in (name for name in workload.weights if name != "out"):
        source, target = name.split("_")
        net.connect(
            x if source == "x" else cells[source].spikes,
            cells[target].inhibitory if source == "I" else cells[target].excitatory,
            name=name,
            synapse=gaba if source == "I" else ampa,
            weight=workload.weights[name],
            mask=workload.weights[name] != 0 if isinstance(workload, Balanced) else None,
        )
    return cells["E"].spikes


def _delayed_network(net: snn.Network, source: snn.Signal, workload: Delayed) -> dict[str, str]:
    ids, step = {}, workload.dt_ms * snn.ms
    for i, size in enumerate(workload.sizes):
        layer = net.population(f"h{i}", size=size, neuron=snn.Leaky(beta=Lif.decay, reset="hard"))
        weight, steps = workload.weights[f"in{i}"], workload.weights[f"delay{i}"]
        delay = snn.Learnable(steps * step, low=0 * step, high=workload.longest * step)
        net.connect(source, layer.excitatory, name=f"in{i}", synapse=snn.Delta(), weight=weight, delay=delay)
        ids |= {f"in{i}": f"in{i}.weight", f"delay{i}": f"in{i}.delay"}
        source = layer.spikes
    net.output("logits", snn.ops.reduce(source, operation="sum", over="time", name="counts"))
    return ids


def _leaky(workload: Convolutional) -> snn.Neuron:
    return snn.Leaky(beta=Lif.decay, threshold=workload.threshold, reset="hard")


def _convolutional_network(net: snn.Network, source: snn.Signal, workload: Convolutional) -> dict[str, str]:
    convolution = snn.Conv2d(workload.kernel_size, padding=workload.padding)
    for i, shape in enumerate(workload.maps):
        layer, name = net.population(f"h{i}", shape=shape, neuron=_leaky(workload)), f"conv{i}"
        weight = workload.weights[name]
        net.connect(source, layer.excitatory, name=name, synapse=snn.Delta(), connectivity=convolution, weight=weight)
        source = snn.ops.pool(layer.spikes, size=2, operation="max", name=f"pool{i}")
    readout = snn.readouts.SpikeCount(
        source=source, classes=workload.classes, name="out", weight=workload.weights["out"]
    )
    net.output("logits", readout)
    return {name: f"{name}.weight" for name in workload.weights} | {"out": readout.parameters[0]}


def network(workload: Workload, neuron: snn.Neuron | None = None) -> tuple[snn.Network, dict[str, str]]:
    """The workload's network, and the parameter id of each of its weights, delays and time constants."""
    net = snn.Network(workload.name, dt=workload.dt_ms * snn.ms)
    signal_type = "continuous" if workload.density is None else "spikes"
    frame = (workload.side, workload.side) if isinstance(workload, Convolutional) else ()
    x = net.input("x", shape=("time", "batch", workload.inputs, *frame), signal_type=signal_type)
    if isinstance(workload, Delayed):
        return net, _delayed_network(net, x, workload)
    if isinstance(workload, Convolutional):
        return net, _convolutional_network(net, x, workload)
    ids = {name: f"{name}.weight" for name in workload.weights}
    if isinstance(workload, Lif):
        spikes = _add_layers(net, x, workload, neuron or lif_neuron(workload))
    else:
        spikes = _add_circuit(net, x, workload)
    if isinstance(workload, Adaptive):
        ids |= {name: f"h{name[-1]}.{name[:-1]}" for name in workload.time_constants}
    if not isinstance(workload, Balanced):
        common = {"source": spikes, "classes": workload.classes, "name": "out", "weight": workload.weights["out"]}
        if isinstance(workload, Ping):
            readout = snn.readouts.MeanVoltage(tau=workload.tau_readout_ms * snn.ms, **common)
        else:
            readout = snn.readouts.SpikeRate(duration=workload.seconds, **common)
        net.output("logits", readout)
        (ids["out"],) = readout.parameters
    return net, ids


def _without_buffers(model: nn.Module) -> nn.Module:
    """A copy with the same parameters. It has kept no buffers from earlier calls, which would go uncounted."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class OurRunner(TorchRunner):
    """Spikes arrive as bool or, in the variant "float32", as floats. The variant "serial" runs the backward pass on
    the calling thread, as `snn.value_and_grad` does, "graph" is captured, and "bfloat16" runs under autocast."""

    def __init__(
        self,
        workload: Workload,
        mode: str,
        device: str,
        variant: str = "",
        *,
        backend: str = "auto",
        neuron: snn.Neuron | None = None,
    ) -> None:
        net, ids = network(workload, neuron)
        surrogate = _SURROGATES[workload.surrogate if isinstance(workload, Lif) else Lif.surrogate]
        self.model = snn.Model(snn.compile(net), backend=backend, surrogate=surrogate).to(device)
        x = torch.from_numpy(workload.x).to(device)
        self.workload, self.inputs = workload, {"x": x.float() if variant == "float32" else x}
        self.variant = variant
        self.labels = torch.from_numpy(workload.labels).to(device)
        parameters = {name: self.model.parameter(key) for name, key in ids.items()}
        super().__init__(self._loss, parameters, mode, graph=variant == "graph", note=f"{self.model.backend} backend")

    def _launch(self) -> Outcome:
        if self.variant != "serial":
            return super()._launch()
        with torch.autograd.set_multithreading_enabled(False):
            return super()._launch()

    def _loss(self) -> Tensor:
        if isinstance(self.workload, Balanced):
            counts = self.model(self.inputs, count=("E", "I")).counts
            return torch.cat([counts["E"], counts["I"]], 1).mean() / self.workload.seconds
        with torch.autocast(self.labels.device.type, torch.bfloat16) if self.variant == "bfloat16" else nullcontext():
            return cross_entropy(self.model(self.inputs).outputs["logits"], self.labels)

    def peak_bytes(self) -> int | None:
        self.model = _without_buffers(self.model)
        return super().peak_bytes()

    @torch.no_grad()
    def rates_hz(self) -> dict[str, float]:
        layers = sum(name.startswith(("in", "conv")) for name in self.workload.weights)
        names = ["E", "I"] if isinstance(self.workload, Circuit) else [f"h{i}" for i in range(layers)]
        counts = self.model(self.inputs, count=names).counts
        return {name: float(counts[name].mean()) / self.workload.seconds for name in names}


class StackRunner(TorchRunner):
    """A convolutional workload as PyTorch's own layers, with `snn.nn.Neurons` between them."""

    def __init__(self, workload: Convolutional, device: str, graph: bool) -> None:
        layers, parameters = [], {}
        for name in (name for name in workload.weights if name != "out"):
            channels, sources, size, _ = workload.weights[name].shape
            convolution = nn.Conv2d(sources, channels, size, padding=workload.padding, bias=False)
            parameters[name] = convolution.weight = nn.Parameter(torch.tensor(workload.weights[name], device=device))
            cells = snn.nn.Neurons(_leaky(workload), surrogate=snn.FastSigmoid(slope=SLOPE))
            layers += [snn.nn.OverTime(convolution), cells, snn.nn.OverTime(nn.MaxPool2d(2))]
        parameters["out"] = nn.Parameter(torch.tensor(workload.weights["out"], device=device))
        self.model = nn.Sequential(*layers).to(device)
        self.x, self.labels = data(workload, device)
        super().__init__(self._loss, parameters, "train", graph=graph, note="float32 input, not compiled")

    def _loss(self) -> Tensor:
        return cross_entropy(self.model(self.x).sum(0).flatten(1) @ self.parameters["out"], self.labels)

    def peak_bytes(self) -> int | None:
        self.model = _without_buffers(self.model)
        return super().peak_bytes()


def build(workload: Workload, mode: str, device: str, variant: str = "") -> Runner:
    if "layers" in variant:
        return StackRunner(workload, device, graph="graph" in variant)
    return OurRunner(workload, mode, device, variant)
