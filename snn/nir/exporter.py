"""A model as a NIR graph."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike

import nir
import numpy as np

from snn.dynamics import Delta, Direct, ExponentialCurrent, Impulse, LeakyIntegrator
from snn.errors import SnnError
from snn.graph import Conv2d, OneToOne, Operation, Population, Projection
from snn.graph.convolution import Convolution
from snn.graph.links import padded
from snn.graph.sparse import Sparse
from snn.model import Model
from snn.nir.conventions import Clock, Method, Names, by_channel, share_of, step_ms
from snn.nir.membranes import check_cells, membrane, per_cell
from snn.nir.nodes import POOLS, Shape
from snn.storage import atomic_write, check_size
from snn.units import Quantity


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
        source = writer.emit(known[name].id)
        writer.add(name, nir.Output(np.array(writer.shapes[source])), source)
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
    """[source, target]; a kernel; or one weight for each cell, from the source in the same place."""
    delay: int = 0
    tau_steps: tuple[float, ...] | None = None
    """The synapse's time constant, if it has one."""
    bias: np.ndarray | None = None
    """For each cell."""
    convolution: Convolution | None = None


class _Writer:
    """Adds nodes as signals are asked for."""

    def __init__(self, model: Model, clock: Clock, per_step: bool) -> None:
        self.model, self.graph, self.clock, self.per_step = model, model.bundle.graph, clock, per_step
        self.dtype = np.float64 if any(w.element_size() == 8 for w in model.parameters()) else np.float32
        self.weights = model.weights()
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.names = Names()
        self.shapes: dict[str, Shape] = {}
        """What each node emits."""
        self.flattened: dict[str, str] = {}
        self.emitters: dict[str, str] = {}
        self.pending: list[tuple[Population, str]] = []

    def add(self, wanted: str, node: nir.NIRNode, *sources: str, shape: Shape | None = None) -> str:
        """Adds a node, and returns its name. `shape` is what it emits, if the node does not say."""
        name = self.names.claim(wanted)
        self.nodes[name], self.shapes[name] = node, shape or tuple(map(int, node.output_type["output"]))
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
            name = self.add(signal.owner, nir.Input(np.array(signal.cell_shape)))
        elif signal.owner in self.graph.operations:
            name = self._operation(self.graph.operations[signal.owner])
        elif signal.owner in self.graph.populations:
            population = self.graph.populations[signal.owner]
            check_cells(self.model, population)
            if signal.variable not in (("spikes",) if population.spiking else ("voltage", "pre_reset_voltage")):
                raise SnnError(
                    f"cannot export {signal_id!r}: a NIR cell emits its spikes or, if it has none, its voltage"
                )
            name = self.emitters.get(population.id, "")
            if not name:
                name = self.emitters[population.id] = self.names.claim(population.id)
                self.shapes[name] = self._shape(population)
                self.pending.append((population, name))
        else:
            raise SnnError(f"cannot export {signal_id!r}: NIR does not expose a synapse's state")
        self.emitters[signal_id] = name
        return name

    def _shape(self, population: Population) -> Shape:
        """NIR has no node that gives a vector a shape, so cells that a matrix feeds are written as a vector."""
        incoming = [k for k in self._incoming(population) if self._level(k) is None]
        keeps = [self._is_convolution(k) or self._is_in_place(k) for k in incoming]
        return population.cell_shape if keeps and all(keeps) else (population.size,)

    def _incoming(self, population: Population) -> list[Projection]:
        return [k for k in self.graph.projections.values() if k.target == population.id and k.enabled]

    def _is_convolution(self, projection: Projection) -> bool:
        return isinstance(self.graph.connectivity(projection.weight), Convolution)

    def _is_in_place(self, projection: Projection) -> bool:
        """Whether it joins two sets of feature maps of the same shape, one to one."""
        joined, shape = self.graph.connectivity(projection.weight), self.graph.populations[projection.target].cell_shape
        if projection.source is None or len(shape) != 3 or self.graph.signals[projection.source].cell_shape != shape:
            return False
        return isinstance(joined, Sparse) and isinstance(joined.rule, OneToOne) and not projection.is_sliced

    def _maps(self, signal_id: str, reader: str) -> str:
        """The node that emits a signal in its declared shape."""
        name, shape = self.emit(signal_id), self.graph.signals[signal_id].cell_shape
        if self.shapes[name] != shape:
            raise SnnError(
                f"cannot export {reader!r}: a matrix feeds its source {signal_id!r}, and NIR has no node that gives a "
                f"vector the shape {shape}"
            )
        return name

    def _flat(self, name: str) -> str:
        """The node that emits what this one does, as a vector."""
        if len(self.shapes[name]) > 1 and name not in self.flattened:
            self.flattened[name] = self.add(f"{name}_flat", nir.Flatten(np.array(self.shapes[name]), 0), name)
        return self.flattened.get(name, name)

    def _operation(self, operation: Operation) -> str:
        if operation.kind == "linear" and operation.weight:
            linear = nir.Linear(self._stored(self._weight(operation.weight).T))
            return self.add(operation.id, linear, self._flat(self.emit(operation.source)))
        if cells := operation.cells:
            check_size(f"the NIR matrix that selects {operation.id!r}", 8 * len(cells) * cells.width)
            linear = nir.Linear(self._stored(cells.indices[:, None] == np.arange(cells.width)))
            return self.add(operation.id, linear, self._flat(self.emit(operation.source)))
        if pooling := operation.pooling:
            kind = next((kind for kind, name in POOLS.items() if name == pooling.operation), None)
            if kind is None:
                raise SnnError(f"cannot export {operation.id!r}: NIR has no max pooling; pool by 'sum' or 'mean'")
            node = getattr(nir, kind)(*map(np.array, (pooling.size, pooling.stride, (0, 0))))
            source = self._maps(operation.source, operation.id)
            return self.add(operation.id, node, source, shape=operation.signal.cell_shape)
        if not self.per_step:
            raise SnnError(
                f"cannot export {operation.id!r}: NIR has no {operation.kind} over time. Pass per_step=True to export "
                "the sequence that it reduces, or choose other signals with outputs="
            )
        return self.emit(operation.source)

    def _weight(self, parameter_id: str) -> np.ndarray:
        """A weight as a [source, target] matrix."""
        return self.graph.connectivity(parameter_id).to_dense(self.weights[parameter_id].cpu().double()).numpy()

    def _stored(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, dtype=self.dtype, order="C")

    def _population(self, population: Population, name: str) -> None:
        self._check_no_injection(population)
        values, gain, bias = membrane(self.model, population, self.clock)
        shape, leaks = self.shapes[name], "tau" in values
        branches = [self._branch(projection, gain, shape) for projection in self._incoming(population)]
        for branch in [branch for branch in branches if branch.weight.ndim == 1 and branch.bias is not None]:
            branches.append(_Branch(f"{branch.name}_bias", None, np.array([branch.bias]), 0, branch.tau_steps))
        if bias.any():
            branches.append(_Branch(f"{name}_bias", None, bias[None]))

        filters = {branch.tau_steps for branch in branches}
        shared = next(iter(filters)) if len(filters) == 1 and leaks else None
        if shared:
            values["tau_mem"] = values.pop("tau")
            values |= {"tau_syn": self.clock.tau_s(np.array(shared)), "w_in": 1 / share_of(np.array(shared))}
        kind = "Cuba" * bool(shared) + "L" * leaks + ("IF" if population.spiking else "I")
        fields = {key: self._stored(value).reshape(shape) for key, value in values.items()}
        self.nodes[name] = getattr(nir, kind)(**fields)
        loop = next((b for b in branches if b.source == name and not b.delay and b.tau_steps == shared), None)
        if loop is not None:
            self.nodes[name] = _recurrent(self.nodes[name], self._weighted(loop, shape), shape)
        branches = [branch for branch in branches if branch is not loop]
        # NIR gives a node that nothing feeds an Input of its own, so such a population gets a bias of zero.
        branches = branches or [_Branch(f"{name}_bias", None, np.zeros((1, population.size)))]
        for branch in self._biases_merged(branches, shape):
            self.edges.append((self._chain(branch, shape, filtered=not shared), name))

    def _check_no_injection(self, population: Population) -> None:
        for injection in self.graph.injections.values():
            if injection.target == population.id:
                raise SnnError(
                    f"cannot export stimulus {injection.id!r}: NIR has no current that is injected over time"
                )

    def _branch(self, projection: Projection, gain: np.ndarray, shape: Shape) -> _Branch:
        """`shape` is that of the target's node."""
        if projection.source is None:
            raise SnnError(f"cannot export background {projection.id!r}: NIR has no Poisson source")
        if projection.plasticity:
            raise SnnError(
                f"cannot export projection {projection.id!r}: NIR has no plasticity "
                f"({type(projection.plasticity).__name__}); load the weights that it left into a network without it"
            )
        if projection.short_term:
            raise SnnError(
                f"cannot export projection {projection.id!r}: NIR has no short-term plasticity "
                f"({type(projection.short_term).__name__})"
            )
        gains = {Delta: 1.0, Direct: gain, Impulse: gain / self.graph.dt_ms, ExponentialCurrent: gain}
        kind = type(projection.synapse)
        if kind not in gains:
            raise SnnError(
                f"cannot export projection {projection.id!r}: NIR has no {kind.__name__} synapse; "
                f"only {', '.join(known.__name__ for known in gains)} can be exported"
            )
        gain = np.broadcast_to(gains[kind], projection.size) * (1 if projection.port == "excitatory" else -1)
        branch = _Branch(projection.id, None, self._weight_with_gain(projection, gain, shape))
        if kind is ExponentialCurrent:
            branch.tau_steps = tuple(per_cell(self.model, projection, "tau") / self.graph.dt_ms)
        if projection.bias:
            branch.bias = per_cell(self.model, projection, "bias") * gain
        steps, owner = self._delays(projection), self.graph.signals[projection.source].owner
        if (level := self._level(projection)) is not None:
            return replace(branch, weight=level[None] @ branch.weight, delay=int(steps[0]))
        if owner == projection.target and (steps == 1).all():
            steps = 0 * steps  # every NIR simulator gives a population's loop to itself one step
        if branch.weight.ndim == 2:
            source = self._flat(self.emit(projection.source))
        else:
            source = self._maps(projection.source, projection.id)
        if isinstance(joined := self.graph.connectivity(projection.weight), Convolution):
            branch.convolution = joined
        if steps.any() and (np.ptp(steps) or branch.bias is not None):  # a bias must not be delayed
            delay = nir.Delay((steps * self.clock.dt_s).reshape(self.shapes[source]))
            return replace(branch, source=self.add(f"{projection.id}_delay", delay, source))
        return replace(branch, source=source, delay=int(steps[0]))

    def _weight_with_gain(self, projection: Projection, gain: np.ndarray, shape: Shape) -> np.ndarray:
        joined, weight = self.graph.connectivity(projection.weight), self.weights[projection.weight].cpu().double()
        if isinstance(joined, Convolution):
            if (shared := by_channel(gain, joined.out_shape)) is None:
                raise SnnError(
                    f"cannot export projection {projection.id!r}: the cells of a channel turn current into voltage "
                    "differently, which one NIR kernel cannot express"
                )
            return joined.link_weight(weight).numpy() * shared[:, None, None, None]
        in_place = len(shape) > 1 and self._is_in_place(projection)
        if in_place:
            return gain * weight.numpy()
        sources = self.graph.signals[str(projection.source)].width
        check_size(f"the NIR matrix of projection {projection.id!r}", 8 * sources * projection.size)
        return gain * padded(projection, joined.to_dense(weight)).numpy()

    def _delays(self, projection: Projection) -> np.ndarray:
        """The whole steps that each source's spikes take."""
        if projection.learned_delay and self.model.delay_smoothing.value:
            raise SnnError(f"cannot export projection {projection.id!r}: NIR has no smoothed delay; set the width to 0")
        try:
            return self.model.source_delays(projection.id).cpu().numpy()
        except SnnError as error:
            lacking = "NIR has no delay for each connection, and none between whole steps"
            raise SnnError(f"cannot export projection {projection.id!r}: {lacking} ({error})") from None

    def _level(self, projection: Projection) -> np.ndarray | None:
        """The source's voltage, if it is an integrator that never moves, which is how an imported bias is held."""
        if projection.source is None or projection.bias or projection.delays or projection.learned_delay:
            return None
        owner = self.graph.signals[projection.source].owner
        population = self.graph.populations.get(owner)
        if population is None or type(population.neuron) is not LeakyIntegrator or len(population.cell_shape) > 1:
            return None
        check_cells(self.model, population)
        self._check_no_injection(population)
        level = per_cell(self.model, population, "initial_voltage")
        fed = any(k.target == owner for k in self.graph.projections.values())
        return None if fed or (level != per_cell(self.model, population, "bias_na")).any() else level

    def _biases_merged(self, branches: list[_Branch], shape: Shape) -> list[_Branch]:
        """NIR keeps a bias only in an Affine or Conv2d node: that of a like branch, or else one of zero weights."""
        merged = [branch for branch in branches if branch.source is not None]
        for bias in (branch for branch in branches if branch.source is None):
            like = (b for b in merged if (b.delay, b.tau_steps) == (bias.delay, bias.tau_steps))
            host = next((b for b in like if b.weight.ndim == (4 if len(shape) > 1 else 2)), None)
            if host is None:
                silent = self._silent(merged, shape, bias.name)
                merged.append(host := replace(silent, delay=bias.delay, tau_steps=bias.tau_steps))
            host.bias = bias.weight[0] + (0 if host.bias is None else host.bias)
        return merged

    def _silent(self, branches: list[_Branch], shape: Shape, name: str) -> _Branch:
        """A branch whose weights are zero, into cells of this shape."""
        if len(shape) == 3 and branches:
            size = math.prod(shape)
            joined = branches[0].convolution or Convolution(size, size, Conv2d(1), shape, shape)
            return _Branch(name, branches[0].source, np.zeros(joined.weight_shape), convolution=joined)
        if len(shape) > 1 or not self.graph.inputs:
            raise SnnError(f"cannot export {name!r} of {self.graph.name!r}: NIR needs an input that reaches its cells")
        anchor = next(iter(self.graph.inputs.values())).signal
        return _Branch(name, self._flat(self.emit(anchor.id)), np.zeros((anchor.width, shape[0])))

    def _weighted(self, branch: _Branch, shape: Shape) -> nir.NIRNode:
        """The node that holds a branch's weights."""
        if branch.convolution:
            return self._convolution(branch, branch.convolution)
        if branch.weight.ndim == 1:
            return nir.Scale(self._stored(branch.weight).reshape(shape))
        weight = self._stored(branch.weight.T)
        return nir.Linear(weight) if branch.bias is None else nir.Affine(weight, self._stored(branch.bias))

    def _convolution(self, branch: _Branch, joined: Convolution) -> nir.Conv2d:
        shape, window = joined.out_shape, joined.window
        bias = np.zeros(shape[0]) if branch.bias is None else by_channel(branch.bias, shape)
        if bias is None:
            raise SnnError(f"cannot export {branch.name!r}: NIR has no bias that differs within a channel of a Conv2d")
        sizes = window.stride, window.padding, window.dilation, window.groups
        node = nir.Conv2d(joined.source_shape[1:], self._stored(branch.weight), *sizes, self._stored(bias))
        # nir 1.0.8 works these out as if there were one group and a square kernel.
        node.input_type, node.output_type = {"input": np.array(joined.source_shape)}, {"output": np.array(shape)}
        return node

    def _chain(self, branch: _Branch, shape: Shape, *, filtered: bool) -> str:
        """The nodes of one branch. Where a population's synapses differ, each is a leaky integrator of its own."""
        last = self.add(branch.name, self._weighted(branch, shape), str(branch.source))
        if len(shape) == 1:
            last = self._flat(last)
        if branch.delay:
            last = self.add(f"{branch.name}_delay", nir.Delay(np.full(shape, branch.delay * self.clock.dt_s)), last)
        if filtered and branch.tau_steps:
            tau = np.reshape(branch.tau_steps, shape)
            synapse = nir.LI(*map(self._stored, (self.clock.tau_s(tau), 1 / share_of(tau), np.zeros(shape))))
            last = self.add(f"{branch.name}_synapse", synapse, last)
        return last


def _recurrent(cell: nir.NIRNode, weights: nir.NIRNode, shape: Shape) -> nir.NIRGraph:
    """A recurrent layer as a subgraph. Given the same loop in the open, snnTorch's importer miswires its input."""
    ends = {"input": nir.Input(np.array(shape)), "output": nir.Output(np.array(shape))}
    return nir.NIRGraph(
        nodes=ends | {"cell": cell, "loop": weights},
        edges=[("input", "cell"), ("cell", "loop"), ("loop", "cell"), ("cell", "output")],
    )
