"""A model as a NIR graph."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import nir
import numpy as np

from snn.dynamics import CUBA_LIF, Delta, Direct, ExponentialCurrent, Impulse, LeakyIntegrator
from snn.errors import SnnError
from snn.graph import Operation, Population, Projection
from snn.model import Model
from snn.nir.conventions import Clock, Method, Names, nudged, share_of, step_ms
from snn.storage import atomic_write
from snn.units import Quantity, nearest_steps


def to_nir(
    model: Model,
    path: str | PathLike[str] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    per_step: bool = False,
    peer_dt: Quantity | None = None,
    method: Method = "euler",
) -> nir.NIRGraph:
    """The NIR graph of all that the outputs depend on, with the model's current weights and constants.

    Args:
        model: The model.
        path: A file to write the graph to.
        outputs: Names of outputs or observables, or signal ids such as "h.spikes". By default the network's outputs.
        per_step: NIR cannot reduce over time. If true, a readout exports the sequence that it would reduce.
        peer_dt: The step that the importer will assume, if it is not the model's. snnTorch always assumes 0.1 ms.
        method: "euler" lets snnTorch and SpikingJelly repeat our steps. "exact" keeps time constants as they are.
    """
    if not isinstance(model, Model):
        raise SnnError(f"expected an snn.Model, which holds the weights; got a {type(model).__name__}")
    graph = model.bundle.graph
    dt_ms = graph.dt_ms if peer_dt is None else step_ms(peer_dt, "peer_dt")
    writer = _Writer(model, Clock(dt_ms / 1000, method), per_step)
    known = {**graph.signals, **graph.observables, **graph.outputs}
    wanted = [outputs] if isinstance(outputs, str) else list(outputs or graph.outputs or graph.observables)
    if not wanted or not set(wanted) <= set(known):
        raise SnnError(f"outputs: expected some of {', '.join(sorted(known))}; got {wanted}")
    for name in wanted:
        writer.add(name, nir.Output(np.array([known[name].width])), writer.emit(known[name].id))
    writer.finish()
    result = nir.NIRGraph(nodes=writer.nodes, edges=writer.edges, metadata={"dt": dt_ms / 1000, "method": method})
    if path is not None:
        content = io.BytesIO()  # HDF5 cannot close a file cleanly once a write to a full disk has failed
        nir.write(content, result)
        with atomic_write(path) as draft:
            draft.write_bytes(content.getbuffer())
    return result


@dataclass
class _Branch:
    """One way into a population, in mV per step."""

    name: str
    source: str | None
    """A node. None makes this a bias."""
    weight: np.ndarray
    """[source, target]."""
    delay: int = 0
    tau_steps: tuple[float, ...] | None = None
    """The synapse's time constant, if it has one."""
    bias: np.ndarray | None = None


class _Writer:
    """Adds nodes as signals are asked for."""

    def __init__(self, model: Model, clock: Clock, per_step: bool) -> None:
        self.model, self.graph, self.clock, self.per_step = model, model.bundle.graph, clock, per_step
        self.dtype = np.float64 if any(w.element_size() == 8 for w in model.parameters()) else np.float32
        self.weights = model.weights()
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.names = Names()
        self.emitters: dict[str, str] = {}
        self.pending: list[tuple[Population, str]] = []

    def add(self, wanted: str, node: nir.NIRNode, *sources: str) -> str:
        name = self.names.claim(wanted)
        self.nodes[name] = node
        self.edges += [(source, name) for source in sources]
        return name

    def finish(self) -> None:
        while self.pending:
            self._population(*self.pending.pop(0))

    def emit(self, signal_id: str) -> str:
        """The node that emits a signal."""
        signal = self.graph.signals[signal_id]
        if signal_id in self.emitters:
            return self.emitters[signal_id]
        if signal.owner in self.graph.inputs:
            name = self.add(signal.owner, nir.Input(np.array([signal.width])))
        elif signal.owner in self.graph.operations:
            name = self._operation(self.graph.operations[signal.owner])
        elif signal.owner in self.graph.populations:
            population = self.graph.populations[signal.owner]
            self._check(population)
            if signal.variable not in (("spikes",) if population.spiking else ("voltage", "pre_reset_voltage")):
                raise SnnError(
                    f"cannot export {signal_id!r}: a NIR cell emits its spikes or, if it has none, its voltage"
                )
            name = self.emitters.get(population.id, "")
            if not name:
                name = self.emitters[population.id] = self.names.claim(population.id)
                self.pending.append((population, name))
        else:
            raise SnnError(f"cannot export {signal_id!r}: NIR does not expose a synapse's state")
        self.emitters[signal_id] = name
        return name

    def _operation(self, operation: Operation) -> str:
        if operation.kind == "linear" and operation.weight:
            linear = nir.Linear(self._stored(self._weight(operation.weight).T))
            return self.add(operation.id, linear, self.emit(operation.source))
        if not self.per_step:
            raise SnnError(
                f"cannot export {operation.id!r}: NIR has no {operation.kind} over time. Pass per_step=True to export "
                "the sequence that it reduces, or choose other signals with outputs="
            )
        return self.emit(operation.source)

    def _check(self, population: Population) -> None:
        neuron: Any = population.neuron
        if type(neuron) is CUBA_LIF:
            lacking = {
                "refractory period": nearest_steps(neuron.value("refractory"), self.graph.dt_ms).any(),
                "subtractive reset": neuron.reset != "hard",
                "membrane noise": not neuron.always("noise_mv", 0),
            }
        elif type(neuron) is LeakyIntegrator:
            soft = "soft reset, which MeanVoltage uses; choose signals before it with outputs="
            lacking = {soft: neuron.soft_reset_threshold is not None}
        else:
            lacking = {f"{type(neuron).__name__} neuron; only CUBA_LIF and LeakyIntegrator can be exported": True}
        if any(lacking.values()):
            features = " and no ".join(feature for feature, used in lacking.items() if used)
            raise SnnError(f"cannot export population {population.id!r}: NIR has no {features}")

    def _constant(self, element: Population | Projection, name: str) -> np.ndarray:
        dynamics = element.neuron if isinstance(element, Population) else element.synapse
        if name in dynamics.learnable:
            return self.model.constant(f"{element.id}.{name}").detach().cpu().double().numpy()
        return np.broadcast_to(dynamics.value(name), element.size)

    def _weight(self, parameter_id: str) -> np.ndarray:
        """A weight as a [source, target] matrix."""
        return self.graph.connectivity(parameter_id).to_dense(self.weights[parameter_id].cpu().double()).numpy()

    def _stored(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, dtype=self.dtype, order="C")

    def _population(self, population: Population, name: str) -> None:
        def constant(key: str) -> np.ndarray:
            return self._constant(population, key)

        # NIR has no starting state, so the starting voltage becomes v_leak and the difference becomes a bias.
        neuron = population.neuron
        tau = constant("tau_mem" if isinstance(neuron, CUBA_LIF) else "tau") / self.graph.dt_ms
        share, zero = share_of(tau), np.zeros(population.size)
        if isinstance(neuron, CUBA_LIF):
            start = constant("resting_mv" if neuron.initial_voltage_mv is None else "initial_voltage_mv")
            rest, gain = constant("resting_mv"), share * constant("tau_mem") / constant("capacitance_nf")
        else:
            start, rest, gain = constant("initial_voltage"), zero, share
        values = {"v_leak": start}
        if population.spiking:  # only spikes leave, so voltages can count from the start, as snnTorch requires
            values = {"v_leak": zero, "v_reset": constant("reset_mv") - start}
            values["v_threshold"] = nudged(constant("threshold_mv") - start, -1)
        bias = share * (rest - start) + gain * constant("bias_na")
        incoming = [p for p in self.graph.projections.values() if p.target == population.id and p.enabled]
        branches = [self._branch(projection, gain) for projection in incoming]
        if bias.any():
            branches.append(_Branch(f"{name}_bias", None, bias[None]))

        filters = {branch.tau_steps for branch in branches}
        shared = next(iter(filters)) if len(filters) == 1 else None
        values |= {"tau_mem" if shared else "tau": self.clock.tau_s(tau), "r": 1 / share}
        if shared:
            values |= {"tau_syn": self.clock.tau_s(np.array(shared)), "w_in": 1 / share_of(np.array(shared))}
        kind = ("Cuba" if shared else "") + ("LIF" if population.spiking else "LI")
        self.nodes[name] = getattr(nir, kind)(**{key: self._stored(value) for key, value in values.items()})
        loop = next((b for b in branches if b.source == name and not b.delay and b.tau_steps == shared), None)
        if loop is not None:
            self.nodes[name] = _recurrent(self.nodes[name], self._matrix(loop), population.size)
        # NIR gives a node that nothing feeds an Input of its own, so such a population gets a bias of zero.
        branches = [branch for branch in branches if branch is not loop] or [_Branch(f"{name}_bias", None, zero[None])]
        self.edges += [(self._chain(branch, filtered=not shared), name) for branch in self._biases_merged(branches)]

    def _branch(self, projection: Projection, gain: np.ndarray) -> _Branch:
        if projection.source is None:
            raise SnnError(f"cannot export background {projection.id!r}: NIR has no Poisson source")
        delay, longest = self.graph.delay_limits(projection)
        if longest > delay:
            raise SnnError(f"cannot export projection {projection.id!r}: NIR has no delay for each connection")
        gains = {Delta: 1.0, Direct: gain, Impulse: gain / self.graph.dt_ms, ExponentialCurrent: gain}
        kind = type(projection.synapse)
        if kind not in gains:
            raise SnnError(
                f"cannot export projection {projection.id!r}: NIR has no {kind.__name__} synapse; "
                f"only {', '.join(known.__name__ for known in gains)} can be exported"
            )
        weight = self._weight(projection.weight) * gains[kind] * (1 if projection.port == "excitatory" else -1)
        tau = tuple(self._constant(projection, "tau") / self.graph.dt_ms) if kind is ExponentialCurrent else None
        owner = self.graph.signals[projection.source].owner
        level = self._level(owner)
        if level is not None:
            return _Branch(projection.id, None, level[None] @ weight, delay, tau)
        if owner == projection.target and delay == 1:
            delay = 0  # every NIR simulator gives a population's loop to itself one step
        return _Branch(projection.id, self.emit(projection.source), weight, delay, tau)

    def _level(self, owner: str) -> np.ndarray | None:
        """The voltage of an integrator that never moves, which is how an imported bias is held."""
        population = self.graph.populations.get(owner)
        if population is None or type(population.neuron) is not LeakyIntegrator:
            return None
        self._check(population)
        level = self._constant(population, "initial_voltage")
        fed = any(projection.target == owner for projection in self.graph.projections.values())
        return None if fed or (level != self._constant(population, "bias_na")).any() else level

    def _biases_merged(self, branches: list[_Branch]) -> list[_Branch]:
        """NIR keeps a bias only in an Affine node: that of a like branch, or else one whose weights are zero."""
        merged = [branch for branch in branches if branch.source is not None]
        for bias in (branch for branch in branches if branch.source is None):
            host = next((b for b in merged if (b.delay, b.tau_steps) == (bias.delay, bias.tau_steps)), None)
            if host is None:
                if not self.graph.inputs:
                    raise SnnError(f"cannot export {self.graph.name!r}: a NIR graph needs an input")
                anchor = next(iter(self.graph.inputs.values())).signal
                weight = np.zeros((anchor.width, bias.weight.shape[1]))
                merged.append(host := _Branch(bias.name, self.emit(anchor.id), weight, bias.delay, bias.tau_steps))
            host.bias = bias.weight[0] + (0 if host.bias is None else host.bias)
        return merged

    def _matrix(self, branch: _Branch) -> nir.NIRNode:
        weight = self._stored(branch.weight.T)
        return nir.Linear(weight) if branch.bias is None else nir.Affine(weight, self._stored(branch.bias))

    def _chain(self, branch: _Branch, *, filtered: bool) -> str:
        """The nodes of one branch. Where a population's synapses differ, each is a leaky integrator of its own."""
        size = branch.weight.shape[1]
        last = self.add(branch.name, self._matrix(branch), str(branch.source))
        if branch.delay:
            last = self.add(f"{branch.name}_delay", nir.Delay(np.full(size, branch.delay * self.clock.dt_s)), last)
        if filtered and branch.tau_steps:
            tau = np.array(branch.tau_steps)
            synapse = nir.LI(*map(self._stored, (self.clock.tau_s(tau), 1 / share_of(tau), np.zeros(size))))
            last = self.add(f"{branch.name}_synapse", synapse, last)
        return last


def _recurrent(cell: nir.NIRNode, matrix: nir.NIRNode, size: int) -> nir.NIRGraph:
    """A recurrent layer as a subgraph. Given the same loop in the open, snnTorch's importer miswires its input."""
    shape = np.array([size])
    return nir.NIRGraph(
        nodes={"input": nir.Input(shape), "cell": cell, "loop": matrix, "output": nir.Output(shape)},
        edges=[("input", "cell"), ("cell", "loop"), ("loop", "cell"), ("cell", "output")],
    )
