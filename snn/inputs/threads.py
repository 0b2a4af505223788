"""Shares the samples of a batch between threads."""

import threading
from collections.abc import Callable
from typing import TypeVar

from snn.kernels.cpu.threads import parallel_map, thread_shares

T = TypeVar("T")

_CELLS_A_THREAD = 1 << 21  # some 200 microseconds of work


def for_rows(function: Callable[[tuple[int, int]], T], rows: int, cells: int) -> list[T]:
    """Call `function` on ranges that cover the rows, at the same time if so many `cells` repay that.

    Only the main thread shares its work. Any other would start a second set of threads, beside those of the kernels.
    """
    most = 1 + cells // _CELLS_A_THREAD if threading.current_thread() is threading.main_thread() else 1
    return parallel_map(function, thread_shares(rows, most))
