"""Stimuli in a run: injected currents and Poisson counts, as inputs that are made a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.graph.elements import Injection
from snn.graph.graph import Graph
from snn.graph.slices import indices_of
from snn.graph.sparse import Background
from snn.graph.stimuli import Step
from snn.inputs.counts import fill_counts
from snn.kernels import Identity, Link
from snn.kernels.cpu.threads import parallel_map, thread_shares
from snn.kernels.links import Scatter
from snn.model.names import Internal, Purpose
from snn.settings import derive_seed
from snn.units import Hz

_BLOCK_COUNTS = 1 << 17  # a thread computes about so many rates at a time, which keeps them in its cache
_MOST_MEAN_IN_BYTES = 100  # a count of this mean never passes 255


class Current(NamedTuple):
    """One term of an injected current. Its input is the course in time, which is one value wide unless cells differ."""

    name: Internal
    """That of its input and its link, and of any drive and state of its own."""
    injection: Injection
    term: int
    width: int
    """Of its input."""
    by_sample: np.ndarray | float
    """The amplitude, if it is the same for all cells. The input then includes it."""
    link: Link
    """It applies an amplitude that differs between cells, but not between samples."""
    held: Tensor | None
    """A (samples, cells) amplitude. Only a state can differ in both, so the group holds it as one."""


def currents(graph: Graph) -> list[Current]:
    """Those of a population add into one drive, unless their amplitude is held."""
    found = []
    for injection in graph.injections.values():
        size, cells = graph.populations[injection.target].size, injection.cells
        for term, (course, amplitude) in enumerate(injection.stimulus.terms(0, 1, graph.dt_ms, "nA")):
            name, drive = Internal(Purpose.STIMULUS, (injection.id, term)), Internal(Purpose.STIMULUS, injection.target)
            by_sample: np.ndarray | float = 1.0
            by_cell, held = None, None
            if amplitude.shape[1] == 1:
                by_sample = amplitude
            elif len(amplitude) == 1:
                by_cell = amplitude[0]
            else:
                drive, held = name, torch.tensor(amplitude)
                held = cells.select.place(held) if cells else held
            scatter = Scatter(indices_of(cells, size), size, 1.0 if by_cell is None else by_cell)
            kind = Identity() if cells is None and by_cell is None else scatter
            link = Link(name, injection.target, kind=kind, drive=drive)
            found.append(Current(name, injection, term, course.shape[2], by_sample, link, held))
    return found


def stimulus_inputs(
    graph: Graph,
    injected: Sequence[Current],
    counted: Sequence[str],
    seed: int | None,
    first_step: int,
    steps: int,
    batch: int,
    dtype: torch.dtype,
) -> dict[Internal, Any]:
    """The inputs of these currents, and the counts of these backgrounds."""
    inputs: dict[Internal, Any] = {
        current.name: Course((steps, batch, current.width), first_step, current, graph.dt_ms, dtype)
        for current in injected
    }
    for name in counted:
        background = graph.connectivity(graph.projections[name].weight)
        assert isinstance(background, Background)
        inputs[Internal(Purpose.COUNTS, name)] = Counts(
            (steps, batch, background.targets), first_step, background, seed
        )
    return inputs


@dataclass(frozen=True)
class Course:
    """The input of a `Current`. It follows the steps of the whole run, so a split run reads the same values."""

    shape: tuple[int, int, int]
    first_step: int
    current: Current
    dt_ms: float
    dtype: torch.dtype

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        current, first = self.current, self.first_step
        course = current.injection.stimulus.terms(first + start, first + stop, self.dt_ms, "nA")[current.term].course
        return torch.from_numpy(course * current.by_sample).to(device, self.dtype).expand(-1, *self.shape[1:])


@dataclass(frozen=True)
class Counts:
    """How many events each cell of a background gets at each step. They are drawn on the CPU, for any device."""

    shape: tuple[int, int, int]
    first_step: int
    background: Background
    seed: int | None

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        background, key = self.background, derive_seed("counts", self.seed, self.background.salt)
        stimulus = background.stimulus or Step(background.rate_hz * Hz)
        dtype = np.uint8 if background.mean <= _MOST_MEAN_IN_BYTES else np.float32
        out = np.empty((stop - start, *self.shape[1:]), dtype)

        def means(first: int, steps: int) -> np.ndarray:
            """(steps, samples, cells), where samples or cells that share their rate have one value."""
            terms = stimulus.terms(first, first + steps, background.dt_ms, "kHz")
            rates_khz = sum(course * amplitude for course, amplitude in terms)
            return np.ascontiguousarray(rates_khz * (background.sources * background.dt_ms))

        length = max(1, _BLOCK_COUNTS // means(0, 1).size)

        def fill(share: tuple[int, int]) -> None:
            for offset in range(*share, length):
                block, first = out[offset : min(offset + length, share[1])], self.first_step + start + offset
                fill_counts(block, means(first, len(block)), key, first)

        parallel_map(fill, thread_shares(len(out), 1 + out.size // _BLOCK_COUNTS))
        return torch.from_numpy(out).to(device)
