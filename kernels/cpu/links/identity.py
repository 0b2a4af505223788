"""The identity link on the CPU: a copy."""

import numpy as np

from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.rows import clear_row, copy_rows
from snn.kernels.cpu.workspace import open_call


def _copy(address: int) -> None:
    call, lists = open_call(address)
    sources = min(call.sources, call.cells)
    for r in range(call.rows if call.sources > 1 else 0):
        lists.sources[r] += call.first_cell * max(call.element, 1)
    copy_rows(
        lists.targets, lists.sources, call.rows, sources, call.element, call.cells, call.add != 0, np.int64(VECTOR)
    )


def _clear(address: int) -> None:
    call, lists = open_call(address)
    for r in range(call.rows):
        clear_row(lists.targets[r], call.cells)


COPY, CLEAR = Routine("a copy", _copy, splits=True), Routine("zeros", _clear, splits=True)


class CpuIdentity(CpuLink):
    def product(self) -> Routine:
        return COPY

    def transpose(self, rows: int) -> Routine | None:
        return COPY if self.sources == self.cells else None  # that of a broadcast is a sum
