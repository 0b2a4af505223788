"""Runs work on PyTorch's own threads.

They spin for milliseconds after each PyTorch operation, so a second pool would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numba import types

from snn.kernels.cache import c_function
from snn.kernels.cpu import machine, products
from snn.kernels.private.pytorch import openmp_parallel

T = TypeVar("T")
U = TypeVar("U")


@cache
def compiled(function: Any, arguments: int) -> Any:
    """One of this folder's functions of integers, as C."""
    return c_function(function, types.void(*[types.int64] * arguments), Path(__file__).parent)


@cache
def sharing_functions() -> tuple[int, int, int]:
    """A job's `multiply`, `give_way` and `sleep`."""

    def of_system(name: str) -> int:
        return (openmp_parallel() and ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value) or 0

    return compiled(products.multiply, 3).address, of_system("sched_yield"), of_system("usleep")


def _on_pool(function: Any, argument: int, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, [argument] * threads))


def _spawning(function: Any, argument: int, threads: int) -> Callable[[], None]:
    """What calls a C function on `threads` threads at once, or on as many as there are to be had."""
    if threads == 1:
        return partial(function, argument)
    if spawn := openmp_parallel():
        return partial(spawn, function, argument, threads, 0)
    return partial(_on_pool, function, argument, threads)  # a PyTorch build without that interface


def launcher(job: np.ndarray, threads: int, rounds: np.ndarray | None) -> Callable[[], None]:
    """What runs a job, as often as it is called. `rounds` holds the counts of its strips."""
    spawn, counts = _spawning(compiled(machine.work, 1).ctypes, job.ctypes.data, threads), job.data

    def launch() -> None:
        counts[0] = counts[1] = 0  # of slices taken and finished
        if rounds is not None:
            rounds.fill(0)
        spawn()

    return launch


def thread_shares(count: int, most: int) -> list[tuple[int, int]]:
    """Even ranges of `count` things, one for each of up to `most` threads."""
    threads = min(torch.get_num_threads(), count, most)
    return [(count * i // threads, count * (i + 1) // threads) for i in range(threads)]


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map` with a thread for each item. That is faster only if `function` releases the GIL."""
    if len(items) == 1:
        return [function(items[0])]
    futures: list[Future[U]] = [Future() for _ in items]
    tickets = count()

    def serve(_: int) -> None:
        while (i := next(tickets)) < len(items):
            try:
                futures[i].set_result(function(items[i]))
            except BaseException as error:  # it cannot cross C, so it is raised again below
                futures[i].set_exception(error)

    _spawning(ctypes.CFUNCTYPE(None, ctypes.c_int64)(serve), 0, len(items))()
    return [future.result() for future in futures]
