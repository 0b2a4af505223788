"""A NIR graph as a network."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import h5py
import nir
import numpy as np
from nir.serialization import hdf2dict

from snn import ops
from snn.dynamics import CUBA_LIF, IF, Delta, ExponentialCurrent, LeakyIntegrator, Neuron, Synapse
from snn.errors import SnnError
from snn.graph import Conv2d, Network, OneToOne, Population, Signal
from snn.nir.conventions import INSTANT, Clock, Method, Names, by_channel, nudged, step_ms, tau_steps_of
from snn.nir.nodes import CELLS, POOLS, Node, Shape
from snn.nir.wiring import BIAS, Route, Terms, Wiring, dense, read_wiring
from snn.storage import check_size
from snn.storage.files import existing_file
from snn.units import Quantity, ms

Reset = Literal["hard", "subtract", "subtract_next_step"]


@dataclass(frozen=True)
class _Cell:
    neuron: Neuron
    synapse: Synapse
    gain: np.ndarray
    """From what NIR's node receives to the unit of our synapse."""


def from_nir(
    source: nir.NIRGraph | str | PathLike[str],
    *,
    dt: Quantity = 0.1 * ms,
    peer_dt: Quantity | None = None,
    method: Method = "euler",
    reset: Reset = "hard",
    signal_type: str = "spikes",
    name: str = "nir",
) -> Network:
    """The network that a NIR graph or file describes, ready to extend or compile.

    Args:
        source: The graph, or the path of its file.
        dt: The network's time step.
        peer_dt: The step that the exporter assumed, if it is not `dt`. snnTorch always assumes 0.1 ms.
            Without it, an `IF` node with `r = 1` counts time in steps, as Sinabs writes it.
        method: "euler" repeats the steps of snnTorch and SpikingJelly. "exact" keeps time constants as written.
        reset: NIR resets to a fixed voltage. "subtract" and "subtract_next_step" (snnTorch's default) restore
            a reset that the exporter could not write down.
        signal_type: What the inputs carry: "spikes" or "continuous".
        name: The network's name.
    """
    if reset not in ("hard", "subtract", "subtract_next_step"):
        raise SnnError(f"reset: expected 'hard', 'subtract' or 'subtract_next_step', got {reset!r}")
    dt_ms = step_ms(dt, "dt")
    clock = Clock(step_ms(peer_dt or dt, "peer_dt") / 1000, method)
    wiring = read_wiring(_read(source) if isinstance(source, str | PathLike) else _graph(source), clock)
    builder = _Builder(Network(name, dt=dt), wiring)
    for key, node in wiring.nodes.items():
        shape = wiring.emitted[key]
        if node.kind == "Input":
            builder.add_input(key, signal_type)
        elif node.kind in ("IF", "I"):
            builder.add_cells(key, _cell_without_leak(node, shape, clock, reset, step_is_known=peer_dt is not None))
        elif node.kind in CELLS:
            builder.add_cells(key, _leaky_cell(node, shape, clock, dt_ms, reset))
    return builder.finish()


class _Builder:
    """Declares every input and population first, so that projections can then form loops."""

    def __init__(self, net: Network, wiring: Wiring) -> None:
        self.net, self.wiring, self.names = net, wiring, Names()
        self.ids = {key: self.names.claim(key) for key in wiring.nodes}
        self.instant = INSTANT * net.dt_ms * ms
        self.has_maps = any(len(shape) == 3 for shape in wiring.emitted.values())
        self.signals: dict[str | None, Signal] = {}
        self.unconnected: list[tuple[Population, _Cell, Terms]] = []

    def add_input(self, key: str, signal_type: str) -> None:
        shape: list[str | int] = ["time", "batch", *self.wiring.emitted[key]]
        self.signals[key] = self.net.input(self.ids[key], shape=shape, signal_type=signal_type)

    def add_cells(self, key: str, cell: _Cell) -> None:
        spiking, shape = self.wiring.nodes[key].kind.endswith("IF"), self.wiring.emitted[key]
        self.signals[key] = self._population(self.ids[key], shape, cell, self.wiring.terms[key], spiking=spiking)

    def finish(self) -> Network:
        if not self.has_maps and any(route.source is None for terms in self.wiring.terms.values() for route in terms):
            self._signal(None)  # before any sum, since the order of declaration is part of a network's digest
        for key, node in self.wiring.nodes.items():
            if node.kind == "Output":
                self.net.output(self.ids[key], self._arriving(key))
        while self.unconnected:
            self._connect(*self.unconnected.pop(0))
        return self.net

    def _population(self, name: str, shape: Shape, cell: _Cell, terms: Terms, *, spiking: bool) -> Signal:
        population = self.net.population(name, shape=shape, neuron=cell.neuron, spiking=spiking)
        self.unconnected.append((population, cell, terms))
        return population.spikes if spiking else population.voltage

    def _sum(self, name: str, shape: Shape, terms: Terms) -> Signal:
        """A membrane without memory adds up the terms."""
        cell = _Cell(LeakyIntegrator(tau=self.instant), Delta(), np.ones(math.prod(shape)))
        return self._population(name, shape, cell, terms, spiking=False)

    def _signal(self, key: str | None) -> Signal:
        """What a node emits. Pooling, sums and the source of biases are declared when they are first needed."""
        if key in self.signals:
            return self.signals[key]
        if key is None:
            one = LeakyIntegrator(tau=self.instant, bias_na=1.0, initial_voltage=1.0)
            signal = self.net.population(self.names.claim("bias"), size=1, neuron=one, spiking=False).voltage
        elif (node := self.wiring.nodes[key]).kind in POOLS:
            window, source = node.window(self.wiring.taken[key]), self._arriving(key)
            operation, name = POOLS[node.kind], self.ids[key]
            signal = ops.pool(source, size=window.size, stride=window.stride, operation=operation, name=name)
        else:
            signal = self._sum(self.ids[key], self.wiring.taken[key], self.wiring.terms[key])
        self.signals[key] = signal
        return signal

    def _arriving(self, key: str) -> Signal:
        """What a node receives, as one signal."""
        terms, shape = self.wiring.terms[key], self.wiring.taken[key]
        (route, weight), *others = terms.items()
        if not others and route.delay == 0 and self.wiring.is_copy(route, weight, shape):
            return self._signal(route.source)
        return self._sum(self.names.claim(f"{key}_sum"), shape, terms)

    def _connect(self, population: Population, cell: _Cell, terms: Terms) -> None:
        shape, terms = population.cell_shape, dict(terms)
        gain = by_channel(cell.gain, shape)
        bias = _take_channel_bias(terms)
        for route, weight in terms.items():
            source, options = self._signal(route.source), {}
            if (window := route.window) is None:
                options = self._matrix(weight, cell.gain)
            elif gain is not None and window.shape == shape:
                kernel = Conv2d(window.size, window.stride, window.padding, window.dilation, window.groups)
                options = {"connectivity": kernel, "weight": weight * gain[:, None, None, None]}
                options["trainable"] = window.trainable
                if route in bias:
                    options["bias"] = by_channel(bias[route][0], shape) * gain
            else:  # one kernel cannot give each cell of a channel its own gain
                convolved = {route: weight} | ({BIAS: bias[route]} if route in bias else {})
                source = self._sum(self.names.claim(f"{population.id}_input"), window.shape, convolved)
                route, options = Route(None), self._matrix(np.ones(population.size), cell.gain)
            steps = np.array(route.delay)[:, None] if isinstance(route.delay, tuple) else route.delay
            self.net.connect(
                source,
                population.excitatory,
                name=self.names.claim(f"{source.owner}_to_{population.id}"),
                synapse=cell.synapse,
                delay=steps * self.net.dt_ms * ms,
                allow_autapses=True,
                **options,
            )

    def _matrix(self, weight: np.ndarray, gain: np.ndarray) -> dict[str, Any]:
        """The keywords of `connect` for a matrix or a diagonal. Feature maps are too wide for a masked matrix."""
        if weight.ndim == 1 and self.has_maps:
            return {"connectivity": OneToOne(), "weight": weight * gain}
        return {"weight": dense(weight) * gain, "mask": dense(weight) != 0 if weight.ndim == 1 else None}


def _take_channel_bias(terms: Terms) -> Terms:
    """Removes a bias that a convolution can hold as its own, and returns it under that convolution's route."""
    for route in terms:
        window = route.window
        if window and window.trainable and BIAS in terms and by_channel(terms[BIAS], window.shape) is not None:
            return {route: terms.pop(BIAS)}
    return {}


def _cell_without_leak(node: Node, shape: Shape, clock: Clock, reset: Reset, *, step_is_known: bool) -> _Cell:
    """`dv/dt = r I`, so a step adds `r dt I`. Exporters that count time in steps, as Sinabs does, write `r = 1`."""
    resistance = node.row("r", shape)
    gain = resistance * clock.dt_s if step_is_known or (resistance != 1).any() else resistance
    if node.kind == "I":
        return _Cell(IF(), Delta(), gain)
    threshold, lowered = _threshold_and_reset(node, shape)
    return _Cell(IF(threshold=_compact(threshold - lowered), reset=reset), Delta(), gain)


def _threshold_and_reset(node: Node, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    threshold, lowered = node.row("v_threshold", shape), node.row("v_reset", shape)
    if (lowered > threshold).any():
        raise SnnError(f"{node}: v_reset lies above v_threshold")
    return threshold, lowered


def _leaky_cell(node: Node, shape: Shape, clock: Clock, dt_ms: float, reset: Reset) -> _Cell:
    def time(share: np.ndarray) -> Quantity:
        return _compact(tau_steps_of(share) * dt_ms) * ms

    filtered = node.kind.startswith("Cuba")
    key = "tau_mem" if filtered else "tau"
    share = clock.share(node.row(key, shape), f"{node}, {key}")
    tau, rest, resistance = time(share), _compact(node.row("v_leak", shape)), node.row("r", shape)
    neuron: Neuron = LeakyIntegrator(tau=tau, bias_na=rest, initial_voltage=rest)
    if node.kind.endswith("LIF"):
        threshold, lowered = _threshold_and_reset(node, shape)
        if reset == "subtract_next_step":  # the same as taking off more now, before one step's decay
            if (share == 1).any():
                raise SnnError(f"{node} keeps no voltage from step to step, so its reset cannot wait for the next")
            lowered = threshold - (threshold - lowered) / (1 - share)
        neuron = CUBA_LIF(
            tau_mem=tau,
            capacitance_nf=tau.value,  # a resistance of 1, as in the integrator
            resting_mv=rest,
            threshold_mv=_compact(nudged(threshold, 1)),
            reset_mv=_compact(lowered),
            reset="hard" if reset == "hard" else "subtract",
        )
    if not filtered:
        return _Cell(neuron, Delta(), share * resistance)
    synaptic = clock.share(node.row("tau_syn", shape), f"{node}, tau_syn")
    return _Cell(neuron, ExponentialCurrent(tau=time(synaptic)), synaptic * node.row("w_in", shape) * resistance)


def _compact(values: np.ndarray) -> Any:
    """One number, if all cells share it."""
    return float(values[0]) if (values == values[0]).all() else values


def _graph(graph: object) -> nir.NIRGraph:
    if not isinstance(graph, nir.NIRGraph):
        raise SnnError(f"expected a nir.NIRGraph or the path of one, got a {type(graph).__name__}")
    return graph


def _read(path: str | PathLike[str]) -> nir.NIRGraph:
    file, sizes = existing_file(path), []
    try:
        with h5py.File(file) as stored:
            stored.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
            check_size(f"the arrays in {file}", sum(sizes))
            fields = hdf2dict(stored["node"])
        return _graph(nir.dict2NIRNode(_without_type_checks(fields)))
    except SnnError:
        raise
    except (OSError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SnnError(f"{file} is damaged, or is not a graph that nir {nir.version} reads: {error!r}") from None


def _without_type_checks(fields: dict[str, Any]) -> dict[str, Any]:
    """A stored node, with nir's check of declared shapes turned off at every depth.

    Exporters declare wrong shapes, as Rockpool does for a subgraph's input, and `nir.read` can skip the check only for
    the outermost graph. `read_wiring` checks the widths that the weights and cells really have.
    """
    if fields["type"] != "NIRGraph":
        return fields
    nodes = {name: _without_type_checks(node) for name, node in fields["nodes"].items()}
    return fields | {"nodes": nodes, "type_check": False}
