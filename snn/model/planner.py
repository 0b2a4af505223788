"""Keeps a graph's plans, since lowering and tracing take far longer than a short run."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from snn.dynamics import Surrogate
from snn.dynamics.base import is_built_in
from snn.graph.bundle import Bundle
from snn.model.arguments import recorded_signals
from snn.model.fingerprint import Fingerprint
from snn.model.interventions import check_spiking
from snn.model.lowering import make_plan
from snn.model.plan import Plan
from snn.model.transforms import planning
from snn.model.wishes import Wishes


class Planner:
    """Makes the plan for each kind of call once, and again if a user's step has changed."""

    def __init__(self, bundle: Bundle, surrogate: Surrogate | None) -> None:
        recipe = bundle.training
        self.graph, self.surrogate = bundle.graph, surrogate or (recipe.surrogate if recipe else None)
        self.stopped = frozenset(stop.signal for stop in recipe.stop_gradients) if recipe else frozenset()
        """The signals that pass no gradient."""
        neurons = (population.neuron for population in self.graph.populations.values())
        parts = (x for k in self.graph.projections.values() for x in (k.synapse, k.plasticity, k.short_term))
        models = (*neurons, *parts, self.surrogate)
        self.has_custom_steps = not all(is_built_in(type(model)) for model in models if model is not None)
        self.has_dropout = any(projection.dropout for projection in self.graph.projections.values())
        self._plans: dict[Hashable, tuple[Plan, list[Fingerprint]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}

    def plan(self, wishes: Wishes, *, fused: bool) -> Plan:
        """The reference backend runs the steps themselves, so only a `fused` one can have a plan that is stale."""
        plan, traced = self._plans.get(wishes, (None, []))
        if plan is not None:
            present = plan.fingerprints(backward=torch.is_grad_enabled()) if fused else traced
            if len(present) == len(traced) and all(map(Fingerprint.matches, present, traced)):
                return plan
        for population in wishes.count:
            check_spiking(self.graph, population, "count")
        for population in wishes.spike_times:
            check_spiking(self.graph, population, "spike_times")
        with planning():
            signals = recorded_signals(self.graph, wishes.record)
            plan = make_plan(self.graph, self.surrogate, self.stopped, signals, wishes)
        self._plans[wishes] = plan, plan.fingerprints(backward=True) if fused else []
        return plan


_shared: dict[int, Planner] = {}
"""By the identity of a bundle that is alive."""


def shared_planner(bundle: Bundle) -> Planner:
    """One that lasts as long as the bundle does."""
    if id(bundle) not in _shared:
        _shared[id(bundle)] = Planner(bundle, None)
        weakref.finalize(bundle, _shared.pop, id(bundle), None)
    return _shared[id(bundle)]
