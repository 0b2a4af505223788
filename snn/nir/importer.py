"""A NIR graph as a network."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import h5py
import nir
import numpy as np
from nir.serialization import hdf2dict

from snn.dynamics import CUBA_LIF, Delta, ExponentialCurrent, LeakyIntegrator, Neuron, Synapse
from snn.errors import SnnError
from snn.graph import Network, Signal
from snn.nir.conventions import INSTANT, Clock, Method, Names, nudged, step_ms, tau_steps_of
from snn.nir.wiring import CELLS, Node, Route, dense, read_wiring
from snn.storage import check_size
from snn.storage.files import existing_file
from snn.units import Quantity, ms

Reset = Literal["hard", "subtract", "subtract_next_step"]


@dataclass(frozen=True)
class _Cell:
    neuron: Neuron
    synapse: Synapse
    gain: np.ndarray | float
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
    net, names = Network(name, dt=dt), Names()
    ids = {key: names.claim(key) for key in wiring.nodes}
    signals: dict[str | None, Signal] = {}
    targets = {}
    instant = INSTANT * dt_ms * ms

    for key, node in wiring.nodes.items():
        width = wiring.widths[key]
        if node.kind == "Input":
            signals[key] = net.input(ids[key], shape=("time", "batch", width), signal_type=signal_type)
        elif node.kind in CELLS:
            cell = _cell(node, width, clock, dt_ms, reset)
            spiking = node.kind.endswith("LIF")
            population = net.population(ids[key], size=width, neuron=cell.neuron, spiking=spiking)
            signals[key], targets[key] = population.spikes if spiking else population.voltage, (population, cell)
    if any(route.source is None for terms in wiring.terms.values() for route in terms):
        one = LeakyIntegrator(tau=instant, bias_na=1.0, initial_voltage=1.0)
        signals[None] = net.population(names.claim("bias"), size=1, neuron=one, spiking=False).voltage

    for key in (key for key, node in wiring.nodes.items() if node.kind == "Output"):
        (route, matrix), *others = wiring.terms[key].items()
        if not others and route == Route(route.source, 0) and matrix.ndim == 1 and (matrix == 1).all():
            net.output(ids[key], signals[route.source])
        else:  # a membrane without memory adds up the terms
            cell = _Cell(LeakyIntegrator(tau=instant), Delta(), 1.0)
            total = net.population(
                names.claim(f"{key}_sum"), size=wiring.widths[key], neuron=cell.neuron, spiking=False
            )
            targets[key] = total, cell
            net.output(ids[key], total.voltage)

    for key, (population, cell) in targets.items():
        for route, matrix in wiring.terms[key].items():
            net.connect(
                signals[route.source],
                population.excitatory,
                name=names.claim(f"{signals[route.source].owner}_to_{population.id}"),
                synapse=cell.synapse,
                weight=dense(matrix) * cell.gain,
                mask=dense(matrix) != 0 if matrix.ndim == 1 else None,
                delay=route.delay * dt_ms * ms,
                allow_autapses=True,
            )
    return net


def _cell(node: Node, width: int, clock: Clock, dt_ms: float, reset: Reset) -> _Cell:
    def time(share: np.ndarray) -> Quantity:
        return _compact(tau_steps_of(share) * dt_ms) * ms

    filtered = node.kind.startswith("Cuba")
    key = "tau_mem" if filtered else "tau"
    share = clock.share(node.row(key, width), f"{node}, {key}")
    tau, rest, resistance = time(share), _compact(node.row("v_leak", width)), node.row("r", width)
    neuron: Neuron = LeakyIntegrator(tau=tau, bias_na=rest, initial_voltage=rest)
    if node.kind.endswith("LIF"):
        threshold, lowered = node.row("v_threshold", width), node.row("v_reset", width)
        if (lowered > threshold).any():
            raise SnnError(f"{node}: v_reset lies above v_threshold")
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
    synaptic = clock.share(node.row("tau_syn", width), f"{node}, tau_syn")
    return _Cell(neuron, ExponentialCurrent(tau=time(synaptic)), synaptic * node.row("w_in", width) * resistance)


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
