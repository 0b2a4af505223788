"""Lets the short-lived models of one bundle share their plans, since tracing takes far longer than a short run."""

import weakref

from snn.graph.bundle import Bundle
from snn.model.module import Model
from snn.model.plan import Plan

_shared: dict[int, dict[tuple, Plan]] = {}
"""By the identity of a bundle that is alive."""


def _built_in(bundle: Bundle) -> bool:
    """A user's own step may read a variable that has changed since it was traced."""
    graph = bundle.graph
    models = [*(p.neuron for p in graph.populations.values()), *(k.synapse for k in graph.projections.values())]
    surrogates = [bundle.training.surrogate] if bundle.training and bundle.training.surrogate else []
    return all(type(model).__module__.startswith("snn.dynamics.") for model in (*models, *surrogates))


def model_of(bundle: Bundle, seed: int, backend: str) -> Model:
    model = Model(bundle, seed, backend)
    if id(bundle) not in _shared and _built_in(bundle):
        _shared[id(bundle)] = {}
        weakref.finalize(bundle, _shared.pop, id(bundle), None)
    model._plans = _shared.get(id(bundle), model._plans)
    return model
