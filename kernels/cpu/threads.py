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
from snn.kernels.cpu import machine


@cache
def _machine() -> tuple[Any, Any]:
    compiled = c_function(machine.work, types.void(types.int64), Path(__file__).parent)
    openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if openmp:
        openmp.argtypes, openmp.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return compiled, openmp


def run_job(job: np.ndarray, address: int, threads: int) -> None:
    job[0] = 0  # its ticket counter
    compiled, openmp = _machine()
    if threads == 1:
        compiled.ctypes(address)
    elif openmp:
        openmp(compiled.address, address, threads, 0)
    else:  # a PyTorch build without that interface
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(compiled.ctypes, [address] * threads))
