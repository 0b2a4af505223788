"""Counts for a Poisson background. The kernels draw its events and keep none, so this is their expected number."""

import numpy as np
from torch import Tensor

from snn.graph.sparse import Background
from snn.graph.stimuli import Step
from snn.profiling.operations import Counts
from snn.profiling.report import share_of_zeros
from snn.units import Hz


class BackgroundCounter:
    """Adds up the events that each target can expect."""

    def __init__(self, background: Background) -> None:
        self.background, self._rows = background, 0.0
        self._events = np.zeros(background.targets)

    def add(self, first_step: int, steps: int, batch: int, valid: Tensor | None) -> None:
        background = self.background
        rate = background.stimulus or Step(background.rate_hz * Hz)
        counted = np.ones((steps, batch, 1)) if valid is None else valid.cpu().numpy()[..., None]
        for course, amplitude in rate.terms(first_step, first_step + steps, background.dt_ms, "kHz"):
            self._events += ((course * counted).sum(0) * amplitude).sum(0) * background.sources * background.dt_ms
        self._rows += float(counted.sum())

    def counts(self, weight: Tensor) -> Counts:
        live, sources = (weight != 0).cpu().numpy(), self.background.sources
        possible = sources * len(live)
        sparsity = max(0.0, share_of_zeros(float(self._events.sum()), possible * self._rows))
        operations, connections = float(self._events[live].sum()), sources * int(live.sum())
        return Counts(operations, True, possible * self._rows, sparsity, connections, possible, weight.nbytes)
