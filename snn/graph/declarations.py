"""The half of a `Network` that keeps what has been declared, and checks names and owners."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from snn.dynamics import Synapse
from snn.dynamics.probe import probe
from snn.errors import SnnError
from snn.graph.connectivity import Connectivity
from snn.graph.elements import (
    SYNAPSE_UNITS,
    Injection,
    Input,
    Operation,
    Parameter,
    Population,
    PopulationSlice,
    Port,
    Projection,
    Signal,
)
from snn.graph.graph import LEARNED_DELAY_BYTES, Graph, weights_size
from snn.graph.parameters import (
    as_initializer,
    check_shared,
    default_constraint,
    learnable_constants,
    new_weight,
)
from snn.graph.plasticity import PLASTIC_BYTES
from snn.graph.weights import with_scaling
from snn.storage import check_size
from snn.units import Quantity, scalar

_ELEMENTS = ("inputs", "populations", "projections", "operations", "parameters", "injections")
"""The tables of a network whose names must all differ."""


class Declarations:
    """A network's elements by name. Its public methods serve the compiler, ops, readouts and components."""

    def __init__(self, name: str, dt: Quantity) -> None:
        self.name = checked_name(name, (), "network")
        self.dt_ms = scalar(dt, "ms", f"dt of network {name!r}")
        if self.dt_ms <= 0:
            raise SnnError(f"dt of network {name!r}: expected a positive time, got {dt!r}")
        self.inputs: dict[str, Input] = {}
        self.populations: dict[str, Population] = {}
        self.projections: dict[str, Projection] = {}
        self.operations: dict[str, Operation] = {}
        self.parameters: dict[str, Parameter] = {}
        self.outputs: dict[str, Signal] = {}
        self.observables: dict[str, Signal] = {}
        self.injections: dict[str, Injection] = {}

    def declared(self) -> Graph:
        """A frozen copy of what has been declared so far. Its delays in steps and default weights are still unset."""
        tables: dict[str, Any] = {
            table: {name: replace(element, network=None) for name, element in getattr(self, table).items()}
            for table in (*_ELEMENTS, "outputs", "observables")
        }
        # A declaration that was refused may have left a select that nothing reads.
        read = {element.source for table in ("projections", "operations") for element in tables[table].values()}
        read |= {projection.modulator for projection in self.projections.values()}
        read |= {signal.id for table in ("outputs", "observables") for signal in tables[table].values()}
        tables["operations"] = {k: op for k, op in tables["operations"].items() if not op.cells or op.signal.id in read}
        return Graph(self.name, self.dt_ms, **tables)

    def new(self, name: str, role: str) -> str:
        """Checks that a name is valid and free, and returns how errors should refer to the element."""
        for table in _ELEMENTS:
            checked_name(name, getattr(self, table), role)
        return f"{role} {name!r}"

    def own(self, value: Any, what: str) -> Signal:
        """The signal that `value` stands for, which must be one of this network's.

        A slice becomes the signal of an operation that selects it. That has the slice's id, such as "e[0:3].voltage".
        """
        part = self._own_part(value, what)
        if part.cells is None:
            return part
        kept: dict[str, Any] = {"signal_type": part.signal_type, "cells": part.cells, "network": self}
        select = Operation(part.id, "select", part.whole_id, part.shape, part.unit, **kept)
        if self.operations.get(part.id) != select:
            self.new(part.id, "slice")
            self.operations[part.id] = select
        return select.signal

    def _own_part(self, value: Any, what: str) -> Signal:
        """Like `own`, but a slice stays one."""
        signal = as_signal(value, what)
        tables = (self.inputs, self.populations, self.projections, self.operations)
        if signal.network is not self or not any(signal.owner in table for table in tables):
            raise SnnError(f"{what}: the signal {signal.id} belongs to another network")
        return signal

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Takes back what the block declared, if it fails."""
        tables = [(table, len(table)) for table in vars(self).values() if isinstance(table, dict)]
        try:
            yield
        except BaseException:
            for table, length in tables:
                while len(table) > length:
                    table.popitem()
            raise

    def add_weight(
        self,
        owner: str,
        connectivity: Connectivity,
        unit: str,
        weight: Any,
        constraint: Any,
        what: str,
        scaling: Literal["fan_in", "direct"],
        *,
        trainable: bool = True,
    ) -> str:
        """Declares `<owner>.weight`, or checks a shared parameter. Returns the parameter's id."""
        if not isinstance(weight, Parameter):
            weight = with_scaling(weight, scaling)
            parameter = new_weight(f"{owner}.weight", connectivity, unit, weight, constraint, what)
            self._add(replace(parameter, trainable=trainable))
            return parameter.id
        if weight.network is not self:
            raise SnnError(f"{what}: the parameter {weight.id!r} belongs to another network")
        check_shared(weight, connectivity, unit, constraint, what, trainable=trainable)
        return weight.id

    def _target(self, target: Any, synapse: Any, what: str) -> Population:
        """The population that has this port, which must take what this synapse gives."""
        if not isinstance(target, Port):
            got = f"population {target.id!r}" if isinstance(target, Population | PopulationSlice) else repr(target)
            raise SnnError(f"{what}: the target must be a population's .excitatory or .inhibitory, got {got}")
        if target.network is not self or target.population not in self.populations:
            raise SnnError(f"{what}: the target {target.population!r} belongs to another network")
        population = self.populations[target.population]
        _check_synapse(synapse, population, target.name, what)
        return population

    def _project(
        self,
        name: str,
        source: str | None,
        target: Port,
        synapse: Synapse,
        connectivity: Connectivity,
        weight: Any,
        constraint: Any,
        trainable: bool,
        seed: int,
        what: str,
        **more: Any,
    ) -> Projection:
        """Declares a projection and its parameters. `more` holds further fields of the projection."""
        population, delays = self.populations[target.population], more.get("delays")
        unit, size = SYNAPSE_UNITS[synapse.output], population.size
        delay_bytes = delays.itemsize(self.dt_ms) if delays else LEARNED_DELAY_BYTES * ("learned_delay" in more)
        delay_bytes += PLASTIC_BYTES * bool(more.get("plasticity"))
        if delay_bytes or not isinstance(weight, Parameter):
            added = connectivity.size(delay_bytes)
            total = added + weights_size(self.parameters, self.projections, self.dt_ms)
            check_size(f"the connections of network {self.name!r}, with {what},", total)
        weight = as_initializer(weight, connectivity, unit, what)
        if constraint == "auto":
            constraint = default_constraint(synapse.output, target.name, weight, math.prod(connectivity.weight_shape))
        synapse = synapse.drawn_for(size, seed, what)
        with self.all_or_nothing():
            weight_id = self.add_weight(
                name, connectivity, unit, weight, constraint, what, "fan_in", trainable=trainable
            )
            self._add(*learnable_constants(name, synapse, population.cell_shape, what))
            self.projections[name] = Projection(
                name,
                source,
                target.population,
                target.name,
                size,
                synapse,
                weight_id,
                shape=population.shape,
                cells=target.cells,
                network=self,
                **more,
            )
        return self.projections[name]

    def _add(self, *parameters: Parameter) -> None:
        for parameter in parameters:
            checked_name(parameter.id, self.parameters, "parameter")
            self.parameters[parameter.id] = replace(parameter, network=self)


def as_signal(value: Any, what: str) -> Signal:
    """The signal that `value` stands for."""
    signal = getattr(value, "signal", None)
    if not isinstance(signal, Signal):
        got = (
            f"population {value.id!r}; use its .spikes"
            if isinstance(value, Population | PopulationSlice)
            else repr(value)
        )
        raise SnnError(f"{what}: expected a signal, got {got}")
    return signal


def checked_name(name: Any, taken: Any, role: str) -> str:
    if not isinstance(name, str) or name.split() != [name]:
        raise SnnError(f"{role} {name!r}: a name is non-empty text without whitespace")
    if name in taken:
        raise SnnError(f"{role} {name!r}: duplicate name; the network already has a {name!r}")
    return name


def _check_synapse(synapse: Any, population: Population, port: str, what: str) -> None:
    if not isinstance(synapse, Synapse):
        raise SnnError(f"{what}: expected a synapse, such as snn.ExponentialCurrent() or snn.Direct(), got {synapse!r}")
    probe(synapse)
    if (port if synapse.output == "conductance" else synapse.output) not in probe(population.neuron).reads:
        raise SnnError(
            f"{what}: {type(synapse).__name__} gives a {synapse.output} in {SYNAPSE_UNITS[synapse.output]}, which the "
            f"{port} port of population {population.id!r} ({type(population.neuron).__name__}) does not take"
        )
