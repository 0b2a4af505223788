"""Runs work on PyTorch's own threads.

They spin for milliseconds after each PyTorch operation, so a second pool would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numba import types

from snn.kernels.cache import c_function
from snn.kernels.cpu import machine, products

T = TypeVar("T")
U = TypeVar("U")


@cache
def _compiled(function: Any, arguments: int) -> Any:
    return c_function(function, types.void(*[types.int64] * arguments), Path(__file__).parent)


@cache
def _openmp() -> Any:
    spawn = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if spawn:
        spawn.argtypes, spawn.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return spawn


@cache
def job_functions() -> dict[str, int]:
    give_way = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value if _openmp() else None
    return {"multiply": _compiled(products.multiply, 3).address, "give_way": give_way or 0}


def _spawn(function: Any, argument: int, threads: int) -> None:
    """Call a C function on `threads` threads at once, or on as many as there are to be had."""
    if threads == 1:
        function(argument)
    elif spawn := _openmp():
        spawn(function, argument, threads, 0)
    else:  # a PyTorch build without that interface
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(function, [argument] * threads))


def run_job(job: np.ndarray, address: int, threads: int) -> None:
    job[0] = job[1] = 0  # its counts of slices taken and finished
    _spawn(_compiled(machine.work, 1).ctypes, address, threads)


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map` with a thread for each item. It pays only if `function` releases the GIL."""
    futures: list[Future[U]] = [Future() for _ in items]
    tickets = count()

    def serve(_: int) -> None:
        while (i := next(tickets)) < len(items):
            try:
                futures[i].set_result(function(items[i]))
            except BaseException as error:  # it cannot cross C, so it is raised again below
                futures[i].set_exception(error)

    _spawn(ctypes.CFUNCTYPE(None, ctypes.c_int64)(serve), 0, len(items))
    return [future.result() for future in futures]
