"""The identity link on the CPU: a copy."""

import numpy as np

from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.rows import copy_rows
from snn.kernels.cpu.workspace import open_call


def _copy(address: int) -> None:
    call, lists = open_call(address)
    copy_rows(
        lists.targets, lists.sources, call.rows, call.sources, call.element, call.cells, call.add != 0, np.int64(VECTOR)
    )


COPY = Routine("a copy", _copy)


class CpuIdentity(CpuLink):
    def product(self) -> Routine:
        return COPY

    def transpose(self, rows: int) -> Routine | None:
        return COPY if self.sources == self.cells else None  # that of a broadcast is a sum
