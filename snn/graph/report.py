"""A network in words: the summary that `print(net)` gives, and the Markdown report in a bundle."""

import re
from collections.abc import Sequence

from snn.graph.elements import Parameter, Projection
from snn.graph.graph import Graph
from snn.graph.slices import label

Table = list[tuple[str, ...]]


def _shape(shape: Sequence[str | int]) -> str:
    return f"({', '.join(map(str, shape))})"


def _parameter(parameter: Parameter) -> tuple[str, ...]:
    unit = f"log {parameter.unit}" if parameter.logarithmic else parameter.unit
    start = "default" if parameter.initializer is None else repr(parameter.initializer)
    limits = "{:.4g} to {:.4g}".format(*parameter.constraint.limits) if parameter.constraint else ""
    return parameter.id, _shape(parameter.shape), f"{parameter.count:,}", unit, start, limits


def _tables(net: Graph, *, compiled: bool) -> dict[str, Table]:
    """The non-empty tables, each under its header row."""

    def projection(k: Projection) -> tuple[str, ...]:
        connectivity = net.connectivity(k.weight)
        if k.source is None:
            delay = ""
        elif k.delays:
            delay = repr(k.delays)
        elif k.learned_delay:
            delay = "learned, {:g} to {:g} ms".format(*net.delay_bounds(k.learned_delay))
        elif compiled:
            delay = f"{k.delay_steps * net.dt_ms:g} ms"
        else:
            delay = "default" if k.delay_ms is None else f"{k.delay_ms:g} ms"
        synapse = repr(k.synapse) if k.enabled else "disabled"
        connections = connectivity.describe() + f", dropout {k.dropout:g}" * bool(k.dropout)
        connections += "".join(f", {model!r}" for model in (k.plasticity, k.short_term) if model)
        return (
            k.id,
            (k.source or "Poisson") + label(k.source_cells),
            f"{k.target}{label(k.cells)}.{k.port}",
            synapse,
            delay,
            connections,
        )

    tables: dict[str, Table] = {
        "Inputs": [
            ("name", "type", "shape", "unit"),
            *((x.id, x.signal_type, _shape(x.shape), x.unit) for x in net.inputs.values()),
        ],
        "Populations": [
            ("name", "size", "neuron"),
            *((p.id, _shape(p.shape) if p.shape else str(p.size), repr(p.neuron)) for p in net.populations.values()),
        ],
        "Projections": [
            ("name", "source", "target", "synapse", "delay", "connections"),
            *map(projection, net.projections.values()),
        ],
        "Injected currents": [
            ("name", "target", "stimulus"),
            *((x.id, x.target + label(x.cells), repr(x.stimulus)) for x in net.injections.values()),
        ],
        "Operations": [
            ("name", "kind", "source", "shape", "unit"),
            *((o.id, o.describe(), o.source, _shape(o.shape), o.unit) for o in net.operations.values()),
        ],
        "Parameters": [
            ("name", "shape", "values", "unit", "start", "range"),
            *map(_parameter, net.parameters.values()),
        ],
    }
    for title, signals in (("Outputs", net.outputs), ("Observables", net.observables)):
        rows = ((name, signal.id, _shape(signal.shape), signal.unit) for name, signal in signals.items())
        tables[title] = [("name", "signal", "shape", "unit"), *rows]
    return {title: rows for title, rows in tables.items() if len(rows) > 1}


def headline(net: Graph) -> str:
    """The size of a network, in one line."""
    cells, values = sum(p.size for p in net.populations.values()), sum(w.count for w in net.parameters.values())
    return f"dt {net.dt_ms:g} ms, {cells:,} cells, {values:,} parameters"


def summary(net: Graph) -> str:
    """A network as it was declared, in aligned plain text."""
    lines = [f"Network {net.name!r}: {headline(net)}"]
    for title, rows in _tables(net, compiled=False).items():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """`text` as a Markdown code span, in which nothing is markup."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return (f"{fence} {text} {fence}" if "`" in text else f"`{text}`") if text else ""


def markdown(graph: Graph, lists: dict[str, Sequence[str]]) -> str:
    """The tables, then each non-empty list under its title."""
    lines = [f"# {_literal(graph.name)}", "", f"{headline(graph)}. Graph digest: `{graph.digest}`"]
    for title, (header, *rows) in _tables(graph, compiled=True).items():
        cells = [header, ["---"] * len(header), *([_literal(cell) for cell in row] for row in rows)]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in cells)]
    for title, items in lists.items():
        if items:
            lines += ["", f"## {title}", "", *(f"- {_literal(item)}" for item in items)]
    return "\n".join(lines) + "\n"
