"""Child processes. Systems run apart, so that thread pools, memory and crashes stay their own."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Self


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def configure(device: str, threads: int, environment: Mapping[str, str]) -> None:
    """Hold this process to `threads` cores. Call it before importing a system."""
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads), **environment)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        if hasattr(os, "sched_setaffinity"):  # XLA has no thread setting; it counts the cores that it may use
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


class Worker:
    """A fresh interpreter that runs functions one after another and keeps its state between them."""

    def __init__(self, device: str, threads: int, environment: Mapping[str, str] | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, configure, (device, threads, dict(environment or {})))
        self._pid = self._last = self._pool.submit(os.getpid)

    def submit(self, function: Callable, *arguments: Any) -> Future:
        self._last = self._pool.submit(function, *arguments)
        return self._last

    def close(self) -> None:
        """End the process, even in the middle of a call."""
        if not self._last.done():
            with contextlib.suppress(Exception):  # it may die by itself meanwhile
                os.kill(self._pid.result(60), signal.SIGKILL)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
