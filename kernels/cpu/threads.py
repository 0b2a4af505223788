"""Runs the machine on PyTorch's own threads.

They spin for milliseconds after each PyTorch operation, so a second pool would have to fight them for the cores.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import types

from snn.kernels.cache import c_function
from snn.kernels.cpu import machine, products


@cache
def _compiled(function: Any) -> Any:
    return c_function(function, types.void(types.int64), Path(__file__).parent)


@cache
def _openmp() -> Any:
    spawn = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if spawn:
        spawn.argtypes, spawn.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return spawn


@cache
def product_fields(helpers: int) -> tuple[int, int, int]:
    """A job's `multiply`, `helpers` and `spawn`."""
    spawn = ctypes.cast(_openmp(), ctypes.c_void_p).value or 0
    return _compiled(products.multiply).address, helpers if spawn else 1, spawn


def run_job(job: np.ndarray, address: int, threads: int) -> None:
    job[0] = 0  # its ticket counter
    work, spawn = _compiled(machine.work), _openmp()
    if threads == 1:
        work.ctypes(address)
    elif spawn:
        spawn(work.address, address, threads, 0)
    else:  # a PyTorch build without that interface
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work.ctypes, [address] * threads))
