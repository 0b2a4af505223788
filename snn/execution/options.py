"""A simulation's options, and interventions as the JSON rows that options and stored runs share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from snn.errors import SnnError
from snn.execution.spec import ExecutionSpec
from snn.graph import Graph
from snn.graph.codec import stored_fields
from snn.inputs.checks import json_copy, whole
from snn.model import AddPoissonSpikes, DropSpikes, FreezeWeights, ScaleProjection
from snn.model.arguments import ids
from snn.model.interventions import Intervention, check_intervention, check_spiking
from snn.units import Quantity

_KINDS: dict[str, Any] = {
    "drop_spikes": DropSpikes,
    "add_poisson_spikes": AddPoissonSpikes,
    "scale_projection": ScaleProjection,
    "freeze_weights": FreezeWeights,
}


def intervention_row(change: Intervention) -> dict[str, Any]:
    kind = next(name for name, kind in _KINDS.items() if isinstance(change, kind))
    row = {"kind": kind, **stored_fields(change, kind)}
    return row | {"seed": whole(f"the seed of {kind}", row["seed"])} if "seed" in row else row


def _intervention(row: Mapping[str, Any]) -> Intervention:
    fields = json_copy("an intervention", row)
    if (kind := fields.pop("kind", None)) not in list(_KINDS):
        raise SnnError(f"an intervention's kind must be one of {list(_KINDS)}, got {kind!r}")
    try:
        return _KINDS[kind](**fields)
    except TypeError as error:
        raise SnnError(f"intervention {row}: {error}") from None


def _only(what: str, options: Mapping[str, Any], known: Collection[str]) -> Mapping[str, Any]:
    if unknown := [name for name in options if name not in known]:
        raise SnnError(f"{what} may hold only {sorted(known)} for this run, got {unknown}")
    return options


@dataclass(frozen=True)
class Options:
    """What `snn.simulate` reads from `ExecutionSpec.options`, `.interventions`, `.spike_times` and `.weights_every`."""

    interventions: tuple[Intervention, ...]
    spike_times: tuple[str, ...]
    weights_every: Quantity | None
    batch_size: int | None
    duration_ms: float | None

    @classmethod
    def of(cls, spec: ExecutionSpec, graph: Graph) -> "Options":
        known = ["inference_interventions", "inference_overrides", "batch_size"]
        options = _only("options", spec.options, known if graph.inputs else [*known, "duration_ms"])
        overrides = _only("inference_overrides", options.get("inference_overrides", {}), ["projection_scales"])
        changes: tuple[Any, ...] = (
            *spec.interventions,
            *map(_intervention, options.get("inference_interventions", ())),
            *(ScaleProjection(*scale) for scale in overrides.get("projection_scales", {}).items()),
        )
        for change in changes:
            check_intervention(graph, change)
        # A simulation's record must be enough to repeat it, so no seed is left to chance.
        changes = tuple(replace(c, seed=0) if getattr(c, "seed", 0) is None else c for c in changes)
        timed = tuple(dict.fromkeys(ids(spec.spike_times, "spike_times")))
        for population in timed:
            check_spiking(graph, population, "spike_times")
        size = options.get("batch_size")
        batch_size = None if size is None else whole("batch_size", size, 1)
        return cls(changes, timed, spec.weights_every, batch_size, options.get("duration_ms"))
