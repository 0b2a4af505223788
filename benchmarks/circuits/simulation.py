"""How a simulation is timed, and what a simulator hands back."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.runner import status_bytes


@dataclass(frozen=True)
class Schedule:
    """A network settles, and then runs on through `windows` stretches of simulated time, each timed by itself."""

    settle_ms: float
    window_ms: float
    windows: int

    @property
    def timed_ms(self) -> float:
        return self.window_ms * self.windows

    def describe(self) -> str:
        return f"{self.windows} x {self.window_ms:,g} ms after {self.settle_ms:,g} ms"


@dataclass(frozen=True)
class Simulated:
    note: str
    """The configuration, in a few words."""
    build_s: float
    """From the end of the imports to the end of the first step."""
    window_s: list[float]
    counts: np.ndarray
    """The spikes of each population within the windows."""
    peak_bytes: int = field(default_factory=lambda: status_bytes("VmHWM"))
    """The peak resident memory of the process that simulated."""


class Stopwatch:
    def __init__(self) -> None:
        self.start = time.perf_counter()

    def read(self) -> float:
        return time.perf_counter() - self.start

    def end_build(self) -> float:
        """Read the time and log it, so that a slow row shows whether it is still building."""
        seconds = self.read()
        print(f"(built in {seconds:.1f} s)", file=sys.stderr, flush=True)
        return seconds


def run_windows(advance: Callable[[float], np.ndarray], schedule: Schedule) -> tuple[list[float], np.ndarray]:
    """Settle, then time each window. `advance(ms)` continues the run, and returns each population's new spikes."""
    advance(schedule.settle_ms)
    times, counts = [], []
    for _ in range(schedule.windows):
        watch = Stopwatch()
        counts.append(advance(schedule.window_ms))
        times.append(watch.read())
    return times, np.sum(counts, axis=0)
