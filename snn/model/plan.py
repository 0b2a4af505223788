"""A graph's kernel program for one kind of call, with what the call must give it and can read from its result."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snn.graph.elements import Projection
from snn.graph.graph import Graph
from snn.graph.links import link_weight, padded
from snn.graph.shapes import for_each_cell
from snn.kernels import Group, Program
from snn.kernels.fused.plasticity import rule_drives, rule_group
from snn.kernels.program import Name, Tensors
from snn.model.delays import DelayedWeight
from snn.model.dropout import Dropout
from snn.model.fingerprint import Fingerprint, fingerprint
from snn.model.formulas import Formula
from snn.model.interventions import ScaleProjection
from snn.model.shapes import ResultShapes
from snn.model.sizes import RunSize
from snn.model.steps import GroupStep
from snn.model.stimuli import Current
from snn.model.transforms import hides_values


@dataclass(frozen=True, eq=False)
class Plan:
    """A program, and how to read a run's outputs, recordings and counts from its result."""

    graph: Graph
    program: Program
    steps: Mapping[str, GroupStep]
    owners: Mapping[Name, Any]
    """The projection or operation of each weighted link."""
    outputs: Mapping[str, Formula]
    recordings: Mapping[str, Formula]
    counts: Mapping[str, Formula]
    returned_inputs: tuple[str, ...]
    """Inputs that are needed whole."""
    noisy: tuple[str, ...]
    """The populations that read noise."""
    size_limit: RunSize
    delayed_weights: Mapping[Name, DelayedWeight]
    """By link, for those whose delays are learned."""
    shapes: ResultShapes | None
    """None if the cells of every input and population form a row."""
    dropouts: Mapping[str, Dropout]
    """By projection."""
    currents: tuple[Current, ...]
    counted: tuple[str, ...]
    """The backgrounds whose counts are inputs."""
    starts: dict[tuple[str, torch.device, torch.dtype], Tensor] = field(default_factory=dict)
    constants: dict[tuple[str, torch.device, torch.dtype], Tensors] = field(default_factory=dict)

    def weights(self, values: Tensors, scales: tuple[ScaleProjection, ...] = ()) -> Tensors:
        """The scan's weights by link, from the values of the parameters."""
        weights = {link: as_linked(values[name]) for link, name, as_linked in self._weights}
        for scale in scales:
            for link in (link for link, owner in self.owners.items() if owner.id == scale.projection_id):
                weights[link] = weights[link] * scale.factor
        for link, owner in self.owners.items() if self.dropouts else ():
            if (copy := self.dropouts.get(owner.id)) and copy.probability:
                weights[link] = weights[link] * (1 / (1 - copy.probability))
        for link, delayed in self.delayed_weights.items():
            weights[link] = delayed.stacked(weights[link], values[delayed.parameter])
        return weights | {
            link: kind.connections.prepare(weights[link][None]) for link, kind in self.program.plastic.items()
        }

    def learned(self, values: Tensors, scales: tuple[ScaleProjection, ...] = ()) -> Tensors:
        """The scan's learned constants, each as one number or a row."""
        groups = self.program.groups.values()
        values = values | {k.bias: padded(k, values[k.bias]) for k in self._biased_slices}
        learned = {name: for_each_cell(values[name], group.size) for group in groups for name in group.learned}
        for scale in scales:
            if (bias := self.graph.projections[scale.projection_id].bias) in learned:
                learned[bias] = learned[bias] * scale.factor
        return learned

    @cached_property
    def _weights(self) -> list[tuple[Name, str, Callable[[Tensor], Tensor]]]:
        """Each weighted link, the id of its parameter, and what turns that into the link's weight."""

        def as_linked(link: Name, owner: Any) -> Callable[[Tensor], Tensor]:
            if isinstance(owner, Projection):
                return link_weight(self.graph, owner, self.program.links[link].kind)
            return self.graph.connectivity(owner.weight).link_weight

        return [(link, owner.weight, as_linked(link, owner)) for link, owner in self.owners.items()]

    @cached_property
    def _biased_slices(self) -> list[Projection]:
        return [k for k in self.graph.projections.values() if k.bias and k.cells]

    def fingerprints(self, *, backward: bool) -> list[Fingerprint]:
        """What the steps that a user wrote do at present. A plan must be made again once this changes."""
        return [fingerprint(group, drives, backward=backward) for group, drives in self._custom_steps]

    @cached_property
    def _custom_steps(self) -> list[tuple[Group, tuple[Name, ...]]]:
        """Each with its drives. A plasticity rule counts as the step of a group of weights."""
        program = self.program
        steps = [(group, program.drives[name]) for name, group in program.groups.items()]
        for kind in program.plastic.values():
            steps += [(rule_group(kind, rule), rule_drives(kind)) for rule in (kind.on_source, kind.on_target) if rule]
        return [(group, drives) for group, drives in steps if group.numbers_vary]

    @cached_property
    def _parameter_bytes(self) -> int:
        return 4 * sum(math.prod(parameter.shape) for parameter in self.graph.parameters.values())

    def size(self, steps: int, batch: int) -> int:
        """About how many bytes a call works on."""
        return steps * batch * self.program.step_bytes + self._parameter_bytes

    def start(self, name: Any, learned: Tensors, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A group's starting state, shaped (states, 1, size). It is made once, unless it may change."""
        key, group = (name, device, dtype), self.program.groups[name]
        if key in self.starts:
            return self.starts[key]
        like = torch.empty((), device=device, dtype=dtype)
        if hides_values():
            return self._stack(name, {k: value.to(like) for k, value in group.fixed.items()} | learned, like)
        if key not in self.constants:
            with torch.inference_mode(False), torch.enable_grad():
                fixed = {k: value.to(like) for k, value in group.fixed.items()}
                marked = {k: like.new_ones(group.size).requires_grad_() for k in group.learned}
                start = self._stack(name, fixed | marked, like)
            if not start.requires_grad and not group.numbers_vary:
                return self.starts.setdefault(key, start)
            self.constants[key] = fixed
        return self._stack(name, self.constants[key] | learned, like)

    def _stack(self, name: str, constants: Tensors, like: Tensor) -> Tensor:
        group, values = self.program.groups[name], self.steps[name].initial(constants)
        zero = like.new_zeros(1, group.size)
        rows = [zero + values.get(k, 0.0) for k in group.states]
        return torch.stack(torch.broadcast_tensors(*rows)) if rows else zero[None][:0]
