"""`Select` and `Scatter` on the CPU: one copy for each index."""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cpu import simd
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.records import BITS
from snn.kernels.cpu.rows import clear_row, read_element
from snn.kernels.cpu.workspace import open_call
from snn.kernels.links.base import Weight

_ENTRY = np.dtype([("index", np.int32), ("gain", np.float32)])
"""A link's structure is the number of its indices, as an int64, and then one of these for each."""


def _select(address: int) -> None:
    call, lists = open_call(address)
    entries = carray(simd.pointer(call.structure + 8), simd.read_word(call.structure), _ENTRY)
    for r in range(call.rows):
        out, row = lists.targets[r], lists.sources[r]
        if not call.add:
            clear_row(out, call.cells)
        for k in range(call.cells):
            source = np.int64(entries[call.first_cell + k]["index"])
            if call.element == BITS:
                x = np.float32(simd.read_word(row + 8 * (source >> 6)) >> (source & 63) & 1)
            else:
                x = read_element(row, source, call.element)
            simd.write_float(out + 4 * k, simd.read_float(out + 4 * k) + x)


def _scatter(address: int) -> None:
    call, lists = open_call(address)
    entries = carray(simd.pointer(call.structure + 8), simd.read_word(call.structure), _ENTRY)
    stride = np.int64(call.sources > 1)  # a single source goes to all of the chosen cells
    for r in range(call.rows):
        out, row = lists.targets[r], lists.sources[r]
        if not call.add:
            clear_row(out, call.cells)
        if not stride and read_element(row, np.int64(0), call.element) == 0:
            continue
        for k in range(len(entries)):
            cell = entries[k]["index"] - call.first_cell
            if 0 <= cell < call.cells:
                x = read_element(row, k * stride, call.element) * entries[k]["gain"]
                simd.write_float(out + 4 * cell, simd.read_float(out + 4 * cell) + x)


SELECT = Routine("a copy of each chosen value", _select, splits=True)
SCATTER = Routine("a copy to each chosen cell", _scatter, splits=True)


def _structure(indices: np.ndarray, gains: Any) -> Tensor:
    words = np.empty(1 + len(indices), np.int64)
    words[0], entries = len(indices), words[1:].view(_ENTRY)
    entries["index"], entries["gain"] = indices, gains
    return torch.from_numpy(words)


class CpuSelect(CpuLink):
    def __init__(self, kind: Any, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._structure = _structure(kind.indices, 1.0)

    def product(self) -> Routine:
        return SELECT

    def transpose(self, rows: int) -> Routine:
        return SCATTER

    def structure(self, strips: int, weight: Weight) -> Tensor:
        return self._structure


class CpuScatter(CpuLink):
    """Its transpose runs in PyTorch."""

    def __init__(self, kind: Any, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._structure = _structure(kind.indices, kind.gains)

    def product(self) -> Routine:
        return SCATTER

    def structure(self, strips: int, weight: Weight) -> Tensor:
        return self._structure
