"""The features that a graph needs, and whether this installation has them."""

from typing import Any

from snn.dynamics.base import REGISTRY
from snn.errors import SnnError
from snn.graph.elements import Graph

SCHEMA = "snnfuse.capabilities/v1"
_OPERATIONS = ("linear", "reduce_sum", "reduce_mean", "select_final", "cumulative_sum", "duration_normalise")
_FIXED = {
    *("connection:feedforward", "connection:recurrent", "delay:none", "delay:explicit"),
    *(f"operation:{kind}" for kind in _OPERATIONS),
}


def required_capabilities(graph: Graph) -> dict[str, Any]:
    """The features of each element, sorted by element."""
    needs = [
        *((p.id, [f"neuron:{p.neuron.kind}"]) for p in graph.populations.values()),
        *(
            (
                k.id,
                [
                    f"synapse:{k.synapse.kind}",
                    f"connection:{k.connection}",
                    "delay:explicit" if k.delay_steps else "delay:none",
                ],
            )
            for k in graph.projections.values()
        ),
        *((op.id, [f"operation:{op.kind}"]) for op in graph.operations.values()),
        *((name, [f"recording:{signal.variable}"]) for name, signal in graph.observables.items()),
    ]
    return {"schema": SCHEMA, "elements": [{"element": name, "features": features} for name, features in sorted(needs)]}


def check_capabilities(required: dict[str, Any]) -> None:
    """Refuses, by name, a feature that no backend here has. Every backend runs every feature that passes."""
    for entry in required["elements"]:
        for feature in entry["features"]:
            role, _, kind = feature.partition(":")
            if feature in _FIXED or role == "recording" or (role, kind) in REGISTRY:
                continue
            remedy = "this release has no such feature; upgrade snnfuse"
            if role in ("neuron", "synapse"):
                remedy = (
                    f"no {role} is registered as {kind!r}; import the module that defines it first "
                    "(on the command line, --import MODULE)"
                )
            raise SnnError(f"{entry['element']!r} needs the capability {feature!r}, but {remedy}")
