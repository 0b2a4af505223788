"""Lets the short-lived models of one bundle share their plans, since tracing takes far longer than a short run."""

import weakref

from snn.graph.bundle import Bundle
from snn.model.module import Model

_shared: dict[int, dict] = {}
"""By the identity of a bundle that is alive."""


def model_of(bundle: Bundle, seed: int, backend: str) -> Model:
    model = Model(bundle, seed, backend)
    if id(bundle) not in _shared:
        _shared[id(bundle)] = {}
        weakref.finalize(bundle, _shared.pop, id(bundle), None)
    model._plans = _shared[id(bundle)]
    return model
