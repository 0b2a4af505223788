"""The features that a graph needs, and whether this installation has them."""

from typing import Any

from snn.dynamics.base import REGISTRY, Dynamics
from snn.errors import SnnError
from snn.graph.convolution import Convolution
from snn.graph.elements import Projection
from snn.graph.graph import Graph
from snn.graph.sparse import Sparse

SCHEMA = "snnfuse.capabilities/v1"
OPERATIONS = (
    *("linear", "pool", "select", "reduce_sum", "reduce_mean", "reduce_max"),
    *("select_final", "cumulative_sum", "duration_normalise"),
)
_FIXED = {
    *("connection:feedforward", "connection:recurrent", "delay:none", "delay:explicit"),
    *("connectivity:sparse", "delay:per_connection", "source:poisson", "constant:drawn"),
    *("connectivity:conv2d", "delay:learned", "projection:bias", "projection:dropout", "shape:axes"),
    *("projection:slice", "stimulus:step", "stimulus:ramp", "stimulus:sinusoid", "stimulus:sampled"),
    *(f"operation:{kind}" for kind in OPERATIONS),
}


def required_capabilities(graph: Graph) -> dict[str, Any]:
    """The features of each element, sorted by element."""
    needs = [
        *((x.id, ["shape:axes"]) for x in graph.inputs.values() if len(x.signal.cell_shape) > 1),
        *((p.id, _of_model(p.neuron) + ["shape:axes"] * bool(p.shape)) for p in graph.populations.values()),
        *((k.id, _of_projection(graph, k)) for k in graph.projections.values()),
        *((op.id, [f"operation:{op.kind}"]) for op in graph.operations.values()),
        *((name, [f"stimulus:{x.stored_as.lower()}"]) for name, (x, _) in graph.stimuli.items()),
        *((name, [f"recording:{signal.variable}"]) for name, signal in graph.observables.items()),
    ]
    return {"schema": SCHEMA, "elements": [{"element": name, "features": features} for name, features in sorted(needs)]}


def _of_model(model: Dynamics) -> list[str]:
    return [f"{model.role}:{model.kind}", *(["constant:drawn"] if model.drawn else [])]


def _of_projection(graph: Graph, projection: Projection) -> list[str]:
    delay = "per_connection" if projection.delays else "explicit" if projection.delay_steps else "none"
    delay = "learned" if projection.learned_delay else delay
    features = [*_of_model(projection.synapse), f"connection:{projection.connection}", f"delay:{delay}"]
    if isinstance(graph.connectivity(projection.weight), Sparse):
        features.append("connectivity:sparse")
    if isinstance(graph.connectivity(projection.weight), Convolution):
        features.append("connectivity:conv2d")
    features += [feature for x in (projection.plasticity, projection.short_term) if x for feature in _of_model(x)]
    if projection.bias:
        features.append("projection:bias")
    if projection.is_sliced:
        features.append("projection:slice")
    if projection.dropout:
        features.append("projection:dropout")
    return features if projection.source else [*features, "source:poisson"]


def check_capabilities(required: dict[str, Any]) -> None:
    """Refuses, by name, a feature that no backend here has. Every backend runs every feature that passes."""
    for entry in required["elements"]:
        for feature in entry["features"]:
            role, _, kind = feature.partition(":")
            if feature in _FIXED or role == "recording" or (role, kind) in REGISTRY:
                continue
            remedy = "this release has no such feature; upgrade snnfuse"
            if role in ("neuron", "synapse", "plasticity", "short_term"):
                remedy = (
                    f"no {role} is registered as {kind!r}; import the module that defines it first "
                    "(on the command line, --import MODULE)"
                )
            raise SnnError(f"{entry['element']!r} needs the capability {feature!r}, but {remedy}")
