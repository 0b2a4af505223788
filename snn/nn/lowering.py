"""A layer as a kernel program: the plan of a network with one population, whose input needs no weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from snn.dynamics import Neuron, Surrogate, Synapse
from snn.graph import Network, compile
from snn.kernels import Identity, Link, Program, Step
from snn.kernels.program import Tensors
from snn.model.plan import Plan
from snn.model.planner import Planner
from snn.model.wishes import Wishes
from snn.units import Quantity

CELLS, PROJECTION, INPUT = "cells", "connections", "input"
"""The ids of a layer's population and of its one projection, and the name of its input."""


def output_of(signal: str) -> tuple[str, str]:
    """The name under which a layer's program records one of its cells' signals, such as "spikes"."""
    return "output", signal


@dataclass(frozen=True)
class _ShowingFaults:
    """A step that also emits each output plus zero times the voltage.

    A cell whose voltage is NaN only falls silent, which would look ordinary. Its output is NaN instead.
    """

    step: Step
    outputs: Mapping[Any, str]

    def __call__(self, state: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        new, signals = self.step(state, drives, constants)
        fault = new[f"{CELLS}.voltage"].detach() * 0
        return new, signals | {name: signals[signal] + fault for name, signal in self.outputs.items()}


class Lowering:
    """The plans and programs of a layer whose rows have `width` cells.

    Args:
        loop: Keywords of `Network.connect` for a projection of the cells onto themselves, or None to have none.
    """

    def __init__(
        self,
        width: int,
        cell: Neuron,
        synapse: Synapse,
        surrogate: Surrogate | None,
        dt: Quantity,
        spiking: bool,
        loop: Mapping[str, Any] | None,
    ) -> None:
        net = Network("layer", dt=dt)
        cells = net.population(CELLS, size=width, neuron=cell, spiking=spiking)
        # The projection gives the cells their synapse. Without a loop, it is a stand-in whose link is dropped.
        source = net.input(INPUT, shape=("time", "batch", 1), signal_type="spikes") if loop is None else cells.spikes
        options: Any = {"weight": 1.0} if loop is None else loop
        net.connect(source, cells.excitatory, name=PROJECTION, synapse=synapse, **options)
        bundle = compile(net)
        self.graph, self._has_loop = bundle.graph, loop is not None
        self._planner = Planner(bundle, surrogate)
        self._programs: dict[Wishes, tuple[Plan, Program]] = {}

    def program(self, outputs: tuple[str, ...], *, fused: bool) -> tuple[Plan, Program]:
        """The network's plan, and the program to run in its place, which records these signals of the cells."""
        signals = tuple(f"{CELLS}.{name}" for name in outputs)
        wishes = Wishes(record=signals, no_grad=self._planner.has_custom_steps and not torch.is_grad_enabled())
        plan = self._planner.plan(wishes, fused=fused)
        if wishes not in self._programs or self._programs[wishes][0] is not plan:
            self._programs[wishes] = plan, self._with_identity_input(plan.program, outputs)
        return self._programs[wishes]

    def _with_identity_input(self, program: Program, signals: tuple[str, ...]) -> Program:
        group = program.groups[CELLS]
        links = {name: link for name, link in program.links.items() if self._has_loop or name != PROJECTION}
        links = {INPUT: Link(INPUT, CELLS, kind=Identity(), drive=program.drive_of(PROJECTION))} | links
        sources = {link.source for link in links.values()}
        inputs = {INPUT: group.size} | {name: width for name, width in program.inputs.items() if name in sources}
        outputs = {output_of(signal): f"{CELLS}.{signal}" for signal in signals}
        group = replace(group, step=_ShowingFaults(group.step, outputs), signals=(*group.signals, *outputs))
        return Program(inputs, {CELLS: group}, links, tuple(outputs))
