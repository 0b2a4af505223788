"""Runs workloads on systems in waves: workers compile side by side, then are timed one at a time."""

import argparse
import gc
import math
import statistics
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from benchmarks.results import Machine, Row
from benchmarks.runner import Runner
from benchmarks.systems import OURS, SYSTEMS, variants
from benchmarks.worker import Worker, cores
from benchmarks.workloads import Workload

GRADIENT_TOLERANCE = 0.05
"""How far the norm of each weight's gradient may differ between systems."""


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    jobs: int
    seconds: float
    timeout: float

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser, seconds: float = 2.0) -> None:
        add = parser.add_argument
        add("--device", choices=["cpu", "cuda"], help="default: cuda where there is one")
        add("--threads", type=int, help="CPU threads for every system (default: all cores; with cuda, 1)")
        add("--jobs", type=int, help="processes that compile at once (default: 1; with cuda, two a core up to 32)")
        add("--seconds", type=float, help=f"time spent repeating each row (default: {seconds:g}; with cuda, 0.4)")
        parser.set_defaults(cpu_seconds=seconds)
        add("--timeout", type=float, help="seconds allowed to compile, or to time a row (default: 600; with cuda, 180)")

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        import torch

        device = flags.device or ("cuda" if torch.cuda.is_available() else "cpu")
        defaults = (1, min(2 * cores(), 32), 0.4, 180) if device == "cuda" else (cores(), 1, flags.cpu_seconds, 600)
        given = flags.threads, flags.jobs, flags.seconds, flags.timeout
        return cls(device, *(value or default for value, default in zip(given, defaults, strict=True)))

    @property
    def machine(self) -> Machine:
        return Machine.here(self.device, self.threads, self.jobs)


@dataclass(frozen=True)
class _Task:
    """The rows of one system on one workload, which share a process."""

    system: str
    workload: Workload
    rows: tuple[Row, ...]


def failed(row: Row, error: BaseException) -> Row:
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return replace(row, status="failed", note=reason[:200].rstrip(": "))


_runners: dict[tuple[str, str], Runner] = {}
"""In a worker: what `_prepare` left for `_time`, by mode and variant."""


def norm(gradient: Any) -> float:
    return math.sqrt(float((gradient * gradient).sum()))


def _prepare_row(row: Row, workload: Workload, device: str) -> Row:
    runner = SYSTEMS[row.system].build(workload, row.mode, device, row.variant)
    start = time.perf_counter()
    outcome = runner.call()
    first_call = time.perf_counter() - start
    peak = runner.peak_bytes()
    start = time.perf_counter()
    loss, gradients = runner.capture() or outcome
    first_call += time.perf_counter() - start
    norms = {name: norm(gradient) for name, gradient in gradients.items() if name in workload.weights}
    row = replace(row, note=runner.note, first_call_s=first_call, loss=float(loss), gradient_norms=norms)
    _runners[row.mode, row.variant] = runner
    rates = runner.rates_hz() if (row.mode, row.variant) == (workload.modes[0], "") else {}
    return replace(row, peak_mb=None if peak is None else peak / 1e6, rates_hz=rates)


def _prepare(task: _Task, device: str) -> list[Row]:
    _runners.clear()
    gc.collect()  # a CUDA graph must not be freed in the middle of another's capture
    rows = []
    for row in task.rows:
        try:
            rows.append(_prepare_row(row, task.workload, device))
        except Exception as error:
            traceback.print_exc()
            rows.append(failed(row, error))
    return rows


def with_times(row: Row, seconds: Sequence[float]) -> Row:
    low, median, high = statistics.quantiles([1000 * t for t in seconds], method="inclusive")
    return replace(row, median_ms=median, quartiles_ms=(low, high), repeats=len(seconds))


def _time(row: Row, settings: Settings) -> Row:
    runner = _runners.pop((row.mode, row.variant))
    gc.collect()
    stop = time.perf_counter() + (0.1 if settings.device == "cuda" else 0)
    while time.perf_counter() < stop:  # an idle GPU has lowered its clocks
        runner.call()
    return with_times(row, runner.times(settings.seconds))


def _difference(value: float, reference: float) -> float:
    difference = abs(value - reference) / max(abs(reference), 1e-30)
    return difference if math.isfinite(difference) else 1e30


def check(row: Row, reference: Row, tolerance: float) -> Row:
    """`row`, with its relative differences from `reference`, and marked if they are too large."""
    loss = _difference(row.loss, reference.loss)
    gradient = max((_difference(row.gradient_norms[k], n) for k, n in reference.gradient_norms.items()), default=None)
    status = "ok" if loss <= tolerance and (gradient or 0) <= GRADIENT_TOLERANCE else "disagrees"
    return replace(row, status=status, checked_against=reference.system, loss_error=loss, gradient_error=gradient)


def _plan(workloads: Sequence[Workload], systems: Sequence[str], modes: Sequence[str], device: str) -> Iterator[_Task]:
    for system in (name for name in SYSTEMS if name in systems):
        for workload in workloads:
            reason = SYSTEMS[system].refusal(workload, device)
            apart = isinstance(workload, SYSTEMS[system].variants_apart)
            groups: dict[str, list[Row]] = {}
            for mode in (mode for mode in workload.modes if mode in modes):
                for variant in ("",) if reason else variants(system, workload, mode, device):
                    row = Row(workload.name, mode, system, variant, "skipped" if reason else "ok", reason or "")
                    groups.setdefault(variant if apart else "", []).append(row)
            for rows in groups.values():
                rows.sort(key=lambda row: row.variant == "graph")  # last, since a failed capture spoils what follows
                yield _Task(system, replace(workload), tuple(rows))  # a copy, without its cached arrays


class _Lanes:
    """Up to `jobs` workers. Each stays alive while its tasks are of one system, to save the imports."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers: dict[int, tuple[str, Worker]] = {}

    def get(self, lane: int, system: str) -> Worker:
        if lane in self.workers and self.workers[lane][0] != system:
            self.close(lane)
        if lane not in self.workers:
            # Inductor would start a pool of compilers in every worker.
            environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if self.settings.jobs > 1 else {}
            self.workers[lane] = system, Worker(self.settings.device, self.settings.threads, environment)
        return self.workers[lane][1]

    def close(self, lane: int) -> None:
        if lane in self.workers:
            self.workers.pop(lane)[1].close()


def measure(
    workloads: Sequence[Workload],
    systems: Sequence[str],
    modes: Sequence[str],
    settings: Settings,
    earlier: Sequence[Row] = (),
) -> Iterator[Row]:
    """Every row, as soon as it is known.

    Each is checked against the first row of the same case, which may be an `earlier` one of another system.
    """
    tasks = list(_plan(workloads, systems, modes, settings.device))
    yield from (row for task in tasks for row in task.rows if row.status == "skipped")
    queue = deque(task for task in tasks if task.rows[0].status != "skipped")
    others = [row for row in earlier if row.status == "ok" and row.system not in systems]
    references = {(row.workload, row.mode): row for row in reversed(others)}
    lanes = _Lanes(settings)
    try:
        while queue:
            wave = [queue.popleft() for _ in range(min(settings.jobs, len(queue)))]
            futures = [lanes.get(i, task.system).submit(_prepare, task, settings.device) for i, task in enumerate(wave)]
            deadline, ready = time.monotonic() + settings.timeout, []
            for lane, (task, future) in enumerate(zip(wave, futures, strict=True)):
                try:
                    rows = future.result(max(deadline - time.monotonic(), 0))
                except Exception as error:
                    rows = [failed(row, error) for row in task.rows]
                if all(row.status == "ok" for row in rows):
                    ready += [(lane, task, row) for row in rows]
                    continue
                lanes.close(lane)  # a failure can leave CUDA unusable, so the other rows start again in a new process
                yield from (row for row in rows if row.status != "ok")
                if survivors := tuple(old for old, new in zip(task.rows, rows, strict=True) if new.status == "ok"):
                    queue.append(replace(task, rows=survivors))
            for lane, task, row in ready:
                row = check(row, references.setdefault((row.workload, row.mode), row), task.workload.tolerance)
                try:
                    row = lanes.get(lane, task.system).submit(_time, row, settings).result(settings.timeout)
                except Exception as error:
                    row = failed(row, error)
                    lanes.close(lane)
                yield row
    finally:
        for lane in list(lanes.workers):
            lanes.close(lane)


def complete(rows: Sequence[Row]) -> bool:
    """Whether ours always ran, and nothing disagreed. A peer's failure is only reported."""
    return not any(row.status == "disagrees" or (row.system, row.status) == (OURS, "failed") for row in rows)
