"""Checks a training recipe against its graph, and finds the parameters that its loss can reach."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from snn.errors import SnnError
from snn.graph.elements import Signal
from snn.graph.graph import Graph
from snn.graph.learned_delays import LEARNING_RATE_STEPS
from snn.graph.recipe_losses import Objective, RateTarget, Regularizer
from snn.graph.recipe_terms import ParameterGroup, StopGradient


class Terms(Protocol):
    """The parts of a `TrainSpec` that name elements of a graph."""

    @property
    def objectives(self) -> Sequence[Objective]: ...

    @property
    def parameter_groups(self) -> Sequence[ParameterGroup]: ...

    @property
    def regularizers(self) -> Sequence[Regularizer]: ...

    @property
    def stop_gradients(self) -> Sequence[StopGradient]: ...


def check_recipe(spec: Terms, graph: Graph) -> None:
    """Refuses a recipe that does not fit the graph. Its objectives must be resolved, and its groups filled in."""
    _check_groups(spec, graph)
    for stop in spec.stop_gradients:
        _signal(graph, stop.signal, "StopGradient")
    for penalty in spec.regularizers:
        _check_regularizer(penalty, graph)
    for term, reached in _terms(spec, graph):
        if not reached:
            raise SnnError(f"{term} reaches no trainable parameter: all on its way are frozen or behind a StopGradient")


def trained_parameters(spec: Terms, graph: Graph) -> set[str]:
    """The parameters of a resolved recipe that are not frozen and that a gradient can reach."""
    return {name for _, reached in _terms(spec, graph) for name in reached}


def _check_regularizer(penalty: Regularizer, graph: Graph) -> None:
    what = type(penalty).__name__
    for name in penalty.signals:
        signal = _signal(graph, name, what)
        if signal.variable != "spikes" or signal.owner not in graph.populations:
            raise SnnError(f"{what}: {name!r} is not the spikes of a population")
        cells = graph.populations[signal.owner].size
        for limit in penalty.limits if isinstance(penalty, RateTarget) else ():
            if limit.ndim and limit.size != cells:
                raise SnnError(f"{what}: expected a rate for each of the {cells} cells of {name!r}, got {limit.size}")
    for name in penalty.recorded:
        _signal(graph, name, what)
    if unknown := [name for name in penalty.parameters if name not in graph.parameters]:
        raise SnnError(f"{what}: there is no parameter {unknown[0]!r}; there are {list(graph.parameters)}")


def _signal(graph: Graph, name: str, what: str) -> Signal:
    if name not in graph.signals:
        raise SnnError(f"{what}: network {graph.name!r} has no signal {name!r}; it has {sorted(graph.signals)}")
    return graph.signals[name]


def resolve_objective(objective: Objective, graph: Graph) -> Objective:
    """The objective with its prediction as an output's name, and its mask as an input's id."""
    what, name = type(objective).__name__, objective.prediction
    if name not in graph.outputs:
        name = next((output for output, signal in graph.outputs.items() if signal.id == name), None)
    if name is None:
        raise SnnError(
            f"{what}: the prediction {objective.prediction!r} is not an output; the outputs are {list(graph.outputs)}. "
            "Name it with net.output"
        )
    output = graph.outputs[name]
    if objective.classifies and len(output.cell_shape) > 1:
        raise SnnError(f"{what}: expected a row of class scores, but output {name!r} is {output.shape}; add a readout")
    if objective.classifies and output.width < 2:
        raise SnnError(f"{what}: output {name!r} is 1 wide, and a softmax needs at least 2 classes")
    masks = [i for i in graph.inputs.values() if i.signal_type == "mask"]
    if objective.mask is not None:
        masks = [i for i in masks if objective.mask in (i.id, i.signal.id)]
        if not masks or not output.is_sequence:
            raise SnnError(f"{what}: mask= needs a mask input and a per-step output; got {objective.mask!r}, {name!r}")
    if len(masks) > 1 and output.is_sequence:
        raise SnnError(f"{what}: give mask= for the per-step output {name!r}; the masks are {[i.id for i in masks]}")
    return replace(objective, prediction=name, mask=masks[0].id if masks and output.is_sequence else None)


def default_groups(graph: Graph, lr: float) -> list[ParameterGroup]:
    """One group of the trainable parameters, at this learning rate, and one of the frozen. Delays are in neither."""
    trainable = [name for name, w in graph.parameters.items() if w.trainable and name not in graph.learned_delays]
    fixed = [name for name, parameter in graph.parameters.items() if not parameter.trainable]
    groups = (("trainable", trainable, lr), ("frozen", fixed, 0.0))
    return [ParameterGroup(members, name, rate, frozen=not rate) for name, members, rate in groups if members]


def with_delay_group(groups: Sequence[ParameterGroup], graph: Graph) -> list[ParameterGroup]:
    """These groups, and one for the learned delays that they leave out. A weight's rate would hardly move a delay."""
    listed, names = {name for group in groups for name in group.parameters}, {group.name for group in groups}
    if not (rest := [name for name in graph.learned_delays if name not in listed]):
        return list(groups)
    name = "other delays" if "delays" in names else "delays"
    return [*groups, ParameterGroup(rest, name, LEARNING_RATE_STEPS * graph.dt_ms)]


def _check_groups(spec: Terms, graph: Graph) -> None:
    names = Counter(group.name for group in spec.parameter_groups)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise SnnError(f"more than one parameter group is named {repeated[0]!r}")
    owners: dict[str, str] = {}
    for group in spec.parameter_groups:
        for name in group.parameters:
            if name not in graph.parameters:
                known = list(graph.parameters)
                raise SnnError(f"parameter group {group.name!r}: there is no parameter {name!r}; there are {known}")
            if name in owners:
                raise SnnError(f"parameter {name!r} is listed twice, in groups {owners[name]!r} and {group.name!r}")
            if not group.frozen and not graph.parameters[name].trainable:
                raise SnnError(f"parameter {name!r} is declared not trainable, but group {group.name!r} is not frozen")
            owners[name] = group.name
    if missing := [name for name, parameter in graph.parameters.items() if parameter.trainable and name not in owners]:
        raise SnnError(f"the parameters {missing} are in no parameter group; add them to one, frozen or not")


def _terms(spec: Terms, graph: Graph) -> Iterator[tuple[str, set[str]]]:
    """Each term of the loss, described, with the trainable parameters that its gradient reaches."""
    for objective in spec.objectives:
        reached = _reached(spec, graph, [graph.outputs[objective.prediction].id])
        yield f"{type(objective).__name__} on {objective.prediction!r}", reached
    for penalty in spec.regularizers:
        signals = [*penalty.signals, *penalty.recorded]
        reached = _reached(spec, graph, signals, penalty.parameters)
        yield f"{type(penalty).__name__} on {[*signals, *penalty.parameters]}", reached


def _reached(spec: Terms, graph: Graph, signals: Iterable[str], parameters: Iterable[str] = ()) -> set[str]:
    seen = {stop.signal for stop in spec.stop_gradients}
    found = set(parameters)
    pending = list(signals)
    while pending:
        if (signal := pending.pop()) in seen:
            continue
        seen.add(signal)
        owner = graph.signals[signal].owner
        if population := graph.populations.get(owner):
            found.update(population.parameter_ids)
            pending += [p.signal.id for p in graph.projections.values() if p.target == owner and p.enabled]
        elif projection := graph.projections.get(owner):
            found.update(projection.parameter_ids, [projection.learned_delay] if projection.learned_delay else [])
            pending.append(f"{projection.target}.voltage")  # a synapse may read the voltage
            pending += [projection.source] if projection.source else []
        elif operation := graph.operations.get(owner):
            found.update(operation.parameter_ids)
            pending.append(operation.source)
    return found & {name for group in spec.parameter_groups if not group.frozen for name in group.parameters}
