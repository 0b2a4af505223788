"""The timing loop that every benchmark uses."""

import math
import time
from collections.abc import Callable


def seconds_of(action: Callable[[], object]) -> float:
    """The wall-clock time of one call."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def repeat(measure: Callable[[], float], *, least: int, seconds: float = 0, most: float = math.inf) -> list[float]:
    """Take `least` measurements, then more until `seconds` have passed since the first or there are `most`.

    `measure` returns its own time, because a system that runs in another process may keep its own clock.
    """
    times, stop = [], time.perf_counter() + seconds
    while len(times) < least or (time.perf_counter() < stop and len(times) < most):
        times.append(measure())
    return times


def time_calls(action: Callable[[], object], *, least: int, seconds: float = 0) -> list[float]:
    """The wall-clock times of repeated calls."""
    return repeat(lambda: seconds_of(action), least=least, seconds=seconds)
