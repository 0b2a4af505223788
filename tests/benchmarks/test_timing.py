from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks import timing


@pytest.mark.parametrize(
    ("limits", "calls"),
    [({"least": 3}, 3), ({"least": 3, "seconds": 9.5}, 10), ({"least": 3, "seconds": 9.5, "most": 6}, 6)],
)
def test_a_measurement_is_repeated_within_its_limits(monkeypatch, limits, calls):
    clock, results = SimpleNamespace(now=0), count()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def measure():
        clock.now += 1
        return next(results)

    assert timing.repeat(measure, **limits) == list(range(calls))
