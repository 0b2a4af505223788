"""The workloads, and how each system runs them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.circuits.models import Brunel, Circuit, Microcircuit, VogelsAbbott
from benchmarks.circuits.simulation import Schedule
from benchmarks.circuits.sparse_layer import SparseLayer
from benchmarks.circuits.systems import SYSTEMS
from benchmarks.results import Row
from benchmarks.systems import OURS


@dataclass(frozen=True)
class Workload:
    model: Circuit | SparseLayer
    schedules: Mapping[str, Schedule | None]
    """The systems that run it, and for how long. Training has no schedule."""
    also_serial: tuple[str, ...] = ()
    """The systems that are timed on one thread too."""


_LONG, _SHORT = Schedule(200, 1000, 5), Schedule(200, 400, 3)
_LAYER = SparseLayer(
    name="training", inputs=700, sizes=(10_000,), probability=0.01, classes=20, steps=100, batch=32, density=0.04
)

# A slow system simulates less. Brian2 and BrainPy can be faster on one thread than on two.
WORKLOADS = {
    "brunel": Workload(
        Brunel(), {"brian2": _SHORT, "nest": _SHORT, "brainpy": _SHORT, OURS: _LONG}, ("brian2", "brainpy", OURS)
    ),
    "coba-4k": Workload(
        VogelsAbbott(), {"brian2": _LONG, "nest": _SHORT, "brainpy": _LONG, OURS: _LONG}, ("brian2", "brainpy", OURS)
    ),
    "coba-40k": Workload(VogelsAbbott(cells=40_000), {OURS: _LONG}),
    "coba-400k": Workload(
        VogelsAbbott(cells=400_000),
        {
            "brian2": Schedule(200, 200, 3),
            "nest": Schedule(30, 10, 3),
            "brainpy": Schedule(200, 200, 3),
            OURS: Schedule(200, 1000, 3),
        },
        ("brian2", "brainpy"),
    ),
    "microcircuit": Workload(Microcircuit(), {"nest": Schedule(100, 30, 3), OURS: Schedule(500, 1000, 5)}),
    "training": Workload(_LAYER, dict.fromkeys(("torch-sparse", "torch-masked", OURS))),
}


@dataclass(frozen=True)
class Case:
    """One measurement: all that a child process needs to fill in `row`."""

    row: Row
    model: Circuit | SparseLayer
    schedule: Schedule | None
    threads: int
    device: str


def plan(workloads: Mapping[str, Workload], systems: Sequence[str], threads: int, device: str) -> Iterator[Case]:
    """The cases in the order in which they run. On a GPU they are ours alone."""
    for name, workload in workloads.items():
        mode = "train" if isinstance(workload.model, SparseLayer) else "simulate"
        for system in SYSTEMS:
            if system not in systems or system not in workload.schedules or (device == "cuda" and system != OURS):
                continue
            model, schedule = workload.model, workload.schedules[system]
            yield Case(Row(name, mode, system), model, schedule, threads, device)
            if system in workload.also_serial and threads > 1 and device == "cpu":
                yield Case(Row(name, mode, system, "serial"), model, schedule, 1, device)
