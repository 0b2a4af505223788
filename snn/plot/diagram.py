"""The circuit diagram: inputs on the left, outputs on the right, and the populations of a loop in one column."""

import math
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from snn.errors import SnnError
from snn.plot.canvas import axes, inches, legend, plain

if TYPE_CHECKING:
    from snn.graph import Graph

# Lengths are inches, on a figure of the natural size.
_BOX = np.array([1.5, 0.66])
_PITCH = np.array([3.2, 1.7])
_LARGEST = np.array([24, 16])
_BENDS = [side * size / 10 for size in range(1, 9) for side in (-1, 1)]  # gentlest first
_MOST_LABELLED_WIRES = 20  # more labels would hide each other, and the wires
_TIMES = " \N{MULTIPLICATION SIGN} "
_FILLS = {"input": "#eeeeee", "population": "#dbe9f6", "output": "#e3f1dc"}
_LINES = {
    "excitatory": ("#b2182b", "-|>"),
    "inhibitory": ("#2166ac", "-["),
    "readout": ("#666666", "->"),
    "injected current": ("#1b7837", "-|>"),
}

Key = tuple[str, str]
"""A box's role and its name."""


@dataclass(frozen=True)
class _Wire:
    source: Key
    target: Key
    kind: str
    label: str
    enabled: bool = True


def circuit(source: Any, *, ax: Axes | None = None) -> Axes:
    """The populations and projections of a network, bundle or model, with sizes, synapses and delays."""
    graph = _graph_of(source)
    boxes, wires = _parts(graph)
    places = _layout(boxes, wires)
    bends = _bends(wires, places)
    low, high = _extent(wires, places)
    ax = axes(ax, natural_size(graph))
    zoom = min(1.3, *(inches(ax) / (high - low)) * 1.15)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set_axis_off()

    patches = {}
    for key, detail in boxes.items():
        (x, y), (left, bottom) = places[key], places[key] - _BOX / 2
        style = "round,pad=0,rounding_size=0.1"
        patches[key] = FancyBboxPatch(
            (left, bottom), _BOX[0], _BOX[1], style, fc=_FILLS[key[0]], ec="#444444", zorder=3
        )
        ax.add_patch(patches[key])
        for text, shift, points, weight in (key[1], 0.13, 10, "bold"), (detail, -0.14, 8, "normal"):
            size = zoom * min(points, 150 / max(len(text), 1))
            ax.text(x, y + shift, plain(text), size=size, weight=weight, ha="center", va="center", zorder=4)
    for wire, bend in zip(wires, bends, strict=True):
        colour, head = _LINES[wire.kind]
        start, end = places[wire.source], places[wire.target]
        route: dict[str, Any] = {"posA": start, "posB": end, "connectionstyle": f"arc3,rad={bend}"}
        route |= {"patchA": patches[wire.source], "patchB": patches[wire.target], "shrinkB": 3}
        if wire.source == wire.target:
            side = np.sign(bend) * (_BOX[1] / 2 + 0.03)
            loop = np.array([(-0.3, side), (-0.7, side + bend / 0.75), (0.7, side + bend / 0.75), (0.3, side)])
            route = {"path": Path(start + loop, [Path.MOVETO, *[Path.CURVE4] * 3])}
        head += ",widthB=0.4,lengthB=0" if head == "-[" else ""
        dashes = "-" if wire.enabled else ":"
        ax.add_patch(
            FancyArrowPatch(**route, arrowstyle=head, mutation_scale=13 * zoom, color=colour, ls=dashes, lw=1.3)
        )
        backing = {"fc": "white", "ec": "none", "pad": 1}
        x, y = _apex(start, end, bend)
        if wire.label:
            ax.text(x, y, plain(wire.label), size=7 * zoom, color=colour, ha="center", va="center", bbox=backing)
    kinds = [kind for kind in _LINES if any(wire.kind == kind for wire in wires)]
    if kinds:
        legend(ax, [(Line2D([], [], color=_LINES[kind][0]), kind) for kind in kinds])
    return ax


def natural_size(graph: "Graph") -> tuple[float, float]:
    """The figure, in inches, that suits a graph's diagram."""
    boxes, wires = _parts(graph)
    low, high = _extent(wires, _layout(boxes, wires))
    width, height = (high - low) * min(1, *(_LARGEST / (high - low)))
    return max(width, 4), height + 0.4


def _extent(wires: list[_Wire], places: dict[Key, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a frame around every box and label."""
    bends = zip(wires, _bends(wires, places), strict=True)
    centres = np.array([*places.values(), *(_apex(places[w.source], places[w.target], bend) for w, bend in bends)])
    return centres.min(axis=0) - _BOX / 2 - 0.1, centres.max(axis=0) + _BOX / 2 + 0.1


def _graph_of(source: Any) -> "Graph":
    from snn.graph import Graph, Network, compile

    bundle = compile(source) if isinstance(source, Network) else getattr(source, "bundle", source)
    graph = getattr(bundle, "graph", bundle)
    if not isinstance(graph, Graph):
        raise SnnError(f"expected a network, a bundle or a model; got a {type(source).__name__}")
    return graph


def _parts(graph: "Graph") -> tuple[dict[Key, str], list[_Wire]]:
    """Each box's second line, and the wires. Operations become the label of the wire that passes through them."""
    from snn.graph.convolution import Convolution
    from snn.graph.sparse import Background

    def origin(signal_id: str) -> tuple[Key, list[str]]:
        signal = graph.signals[signal_id]
        steps: list[str] = []
        while signal.owner in graph.operations:
            steps.insert(0, graph.operations[signal.owner].describe().replace("_", " "))
            signal = graph.signals[graph.operations[signal.owner].source]
        if signal.owner in graph.inputs:
            return ("input", signal.owner), steps
        owner = graph.projections[signal.owner].target if signal.owner in graph.projections else signal.owner
        shown = [] if signal.variable == "spikes" else [signal.variable.replace("_", " ")]
        return ("population", owner), [*shown, *steps]

    boxes = {("input", i.id): _sized(i.signal.cell_shape, i.signal_type) for i in graph.inputs.values()}
    for p in graph.populations.values():
        boxes["population", p.id] = _sized(p.cell_shape, type(p.neuron).__name__)
    wires = []
    for link in graph.projections.values():
        if isinstance(drawn := graph.connectivity(link.weight), Background):
            rate = type(drawn.stimulus).__name__ if drawn.stimulus else f"{drawn.rate_hz:g} Hz"
            boxes["input", link.id] = f"{drawn.sources:,} Poisson at {rate}"
        start, steps = origin(link.source) if link.source else (("input", link.id), [])
        delay = [f"delay {link.delay_steps * graph.dt_ms:g} ms"] if link.delay_steps else []
        if link.delays:
            delay = textwrap.wrap(f"delay {link.delays!r}", 24)
        if link.learned_delay:
            delay = ["learned delay", "{:g} to {:g} ms".format(*graph.delay_bounds(link.learned_delay))]
        if isinstance(connectivity := graph.connectivity(link.weight), Convolution):
            steps += textwrap.wrap(connectivity.describe(), 24)
        steps += [f"{side} {cells}" for side, cells in (("from", link.source_cells), ("to", link.cells)) if cells]
        steps += [f"dropout {link.dropout:g}"] if link.dropout else []
        steps += [type(model).__name__ for model in (link.plasticity, link.short_term) if model]
        label = "\n".join([*steps, type(link.synapse).__name__, *delay])
        wires.append(_Wire(start, ("population", link.target), link.port, label, link.enabled))
    for x in graph.injections.values():
        boxes["input", x.id] = f"{type(x.stimulus).__name__} current"
        label = f"to {x.cells}" if x.cells else ""
        wires.append(_Wire(("input", x.id), ("population", x.target), "injected current", label))
    for name, signal in graph.outputs.items():
        boxes["output", name] = (
            f"{_TIMES.join(map(str, signal.cell_shape or (1,)))} {'per step' if signal.is_sequence else 'per sample'}"
        )
        start, steps = origin(signal.id)
        wires.append(_Wire(start, ("output", name), "readout", "\n".join(textwrap.fill(step, 18) for step in steps)))
    if len(wires) > _MOST_LABELLED_WIRES:
        wires = [replace(wire, label="") for wire in wires]
    return boxes, wires


def _sized(shape: tuple[int, ...], noun: str) -> str:
    """Such as "30 x LIF", or "12 x 30 x 30 LIF"."""
    return f"{_TIMES.join(map(str, shape))} {noun}" if len(shape) > 1 else f"{math.prod(shape)}{_TIMES}{noun}"


def _layout(boxes: dict[Key, str], wires: list[_Wire]) -> dict[Key, np.ndarray]:
    """Each box's centre. Within a column, boxes follow the height of their sources, which keeps wires apart."""
    wiring = nx.DiGraph([(wire.source, wire.target) for wire in wires])
    wiring.add_nodes_from(boxes)
    loops = nx.condensation(wiring)
    declared, order = list(boxes), {key: index for index, key in enumerate(boxes)}
    places: dict[Key, np.ndarray] = {}

    def height(part: int) -> float:
        sources = [s for key in loops.nodes[part]["members"] for s in wiring.predecessors(key) if s in places]
        return float(np.mean([places[s][1] for s in sources])) if sources else 0.0

    for column, parts in enumerate(nx.topological_generations(loops)):
        groups = [(-height(part), sorted(order[key] for key in loops.nodes[part]["members"])) for part in parts]
        keys = [declared[index] for _, group in sorted(groups) for index in group]
        places |= {key: _PITCH * (column, (len(keys) - 1) / 2 - row) for row, key in enumerate(keys)}
    return places


def _bends(wires: list[_Wire], places: dict[Key, np.ndarray]) -> list[float]:
    """How far each wire curves, to clear boxes and other wires. For a loop to itself, its signed height."""
    pairs = Counter((wire.source, wire.target) for wire in wires)
    drawn: dict[tuple[Key, Key], int] = defaultdict(int)
    bends = []
    for wire in wires:
        pair = wire.source, wire.target
        start, end = places[wire.source], places[wire.target]
        columns, rows = np.rint(abs(end - start) / _PITCH)
        if wire.source == wire.target:
            bend = (0.45 + 0.35 * drawn[pair]) * (1 if start[1] >= 0 else -1)
        elif columns == 0:
            bend = 0.55 + 0.1 * (rows > 1) + 0.7 * drawn[pair]
        elif columns > 1:
            others = np.array([place for key, place in places.items() if key not in pair])
            bend = sorted(_BENDS, key=lambda b: _crossings(start, end, b, others))[drawn[pair] % len(_BENDS)]
        else:
            bend = 0.3 * (drawn[pair] - (pairs[pair] - 1) / 2)
        drawn[pair] += 1
        bends.append(float(bend))
    return bends


def _crossings(start: np.ndarray, end: np.ndarray, bend: float, boxes: np.ndarray) -> int:
    """How many boxes a wire with this bend would touch."""
    t = np.linspace(0, 1, 50)[:, None]
    curve = start + t * (end - start) + 4 * t * (1 - t) * (_apex(start, end, bend) - (start + end) / 2)
    return int((abs(curve[:, None] - boxes) < _BOX / 2 + 0.15).all(axis=2).any(axis=0).sum())


def _apex(start: np.ndarray, end: np.ndarray, bend: float) -> np.ndarray:
    """The middle of a wire, where its label goes."""
    dx, dy = end - start
    if dx == dy == 0:
        return start + np.array([0, np.sign(bend) * (_BOX[1] / 2 + 0.2) + bend])
    return (start + end) / 2 + bend / 2 * np.array([dy, -dx])
