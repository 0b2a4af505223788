"""Poisson counts on the CPU: 16 cells' hashes at a time, compared with the thresholds of the distribution."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from torch import Tensor

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu import memory, simd
from snn.kernels.cpu.instructions import FLOAT_LANES, I32, INT_LANES
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.lowlevel import inlined
from snn.kernels.cpu.records import record_type
from snn.kernels.cpu.rows import read_element
from snn.kernels.cpu.workspace import open_call
from snn.kernels.fused.padding import LANES, padded, power_of_two
from snn.kernels.links.poisson import GOLDEN, MIX_1, MIX_2, Poisson
from snn.kernels.private.numba import cgutils

_COMPARED = 12
"""So many thresholds are compared with every hash, from registers. A hash above them all is looked up."""
_WORD = 0xFFFFFFFF


class Distribution(NamedTuple):
    """What compiled code reads of a `Poisson`."""

    low_salt: int
    high_salt: int
    least: int
    thresholds: int
    """The address of a uint32 for each count, which the hash must exceed. It is filled up with the largest word."""
    length: int
    """A power of two."""


DISTRIBUTION = record_type(Distribution)


def _words(builder: Any, x: Any) -> Any:
    """The low 32 bits of an integer, in every lane."""
    first = builder.insert_element(write.constant(0, INT_LANES), builder.trunc(x, I32), I32(0))
    return builder.shuffle_vector(first, first, write.constant(0, INT_LANES))


def _mix(builder: Any, x: Any) -> Any:
    for shift, factor in (16, MIX_1), (13, MIX_2), (16, 1):
        x = builder.xor(x, builder.lshr(x, write.constant(shift, INT_LANES)))
        x = builder.mul(x, write.constant(factor, INT_LANES))
    return x


def _look_up(builder: Any, hashes: Any, thresholds: Any, length: Any) -> Any:
    """For each lane, how many thresholds its hash exceeds, by a binary search."""
    counts = cgutils.alloca_once_value(builder, write.constant(0, INT_LANES))
    with cgutils.for_range(builder, builder.cttz(length, ir.IntType(1)(0))) as loop:
        half = _words(builder, builder.lshr(builder.lshr(length, loop.index), write.I64(1)))
        tried, found = builder.add(builder.load(counts), half), write.constant(0, INT_LANES)
        for lane in map(I32, range(LANES)):
            place = builder.sub(builder.zext(builder.extract_element(tried, lane), write.I64), write.I64(1))
            threshold = write.load(builder, builder.add(thresholds, builder.mul(place, write.I64(4))), I32)
            found = builder.insert_element(found, threshold, lane)
        builder.store(builder.select(builder.icmp_unsigned(">", hashes, found), tried, builder.load(counts)), counts)
    return builder.load(counts)


def _add_counts(builder: Any, arguments: Any) -> None:
    """Adds weights times counts to the vectors of a row."""
    row, weights, vectors, low, high, least, thresholds, length, add = cgutils.unpack_tuple(builder, arguments)
    lanes = ir.Constant(INT_LANES, [lane * GOLDEN & _WORD for lane in range(LANES)])
    places = (builder.add(thresholds, write.I64(4 * i)) for i in range(_COMPARED))
    compared = [_words(builder, write.load(builder, place, write.I64)) for place in places]
    counts, add = cgutils.alloca_once(builder, INT_LANES), cgutils.is_not_null(builder, add)
    with cgutils.for_range(builder, vectors) as loop:
        first = builder.add(low, builder.mul(loop.index, write.I64(LANES * GOLDEN)))
        hashes = _mix(builder, builder.add(_words(builder, first), lanes))
        hashes = _mix(builder, builder.xor(hashes, _words(builder, high)))
        total = write.constant(0, INT_LANES)
        for count, threshold in enumerate(compared, 1):
            above = builder.icmp_unsigned(">", hashes, threshold)
            total = builder.select(above, write.constant(count, INT_LANES), total)
        builder.store(total, counts)
        with builder.if_then(cgutils.is_not_null(builder, builder.bitcast(above, ir.IntType(LANES))), likely=False):
            builder.store(_look_up(builder, hashes, thresholds, length), counts)
        drawn = builder.sitofp(builder.add(builder.load(counts), _words(builder, least)), FLOAT_LANES)
        out, weight = (builder.add(x, builder.mul(loop.index, write.I64(4 * LANES))) for x in (row, weights))
        before = builder.select(add, write.load(builder, out), write.constant(0.0))
        write.store(builder, out, builder.fadd(before, builder.fmul(drawn, write.load(builder, weight))))


add_counts = write.define(types.void, (types.UniTuple(types.int64, 9),), _add_counts)


@inlined
def _key_word(row: int, first: int, element: int) -> np.int64:
    word = np.int64(0)
    for k in range(4):
        word |= np.int64(read_element(row, first + k, element)) << 8 * k
    return word


def _product(address: int) -> None:
    call, lists = open_call(address)
    law = carray(simd.pointer(call.structure), 1, DISTRIBUTION)[0]
    weights, vectors = call.weight + 4 * call.first_cell, (call.cells + 15) // 16
    for r in range(call.rows):
        low = (_key_word(lists.sources[r], np.int64(0), call.element) ^ law.low_salt) + call.first_cell * GOLDEN
        high = _key_word(lists.sources[r], np.int64(4), call.element) ^ law.high_salt
        add_counts((lists.targets[r], weights, vectors, low, high, law.least, law.thresholds, law.length, call.add))


PRODUCT = Routine("a hash for each cell, compared with the distribution", _product, splits=True, hoist=False)


class CpuPoisson(CpuLink):
    def __init__(self, kind: Poisson, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._thresholds = np.full(power_of_two(max(len(kind.thresholds), _COMPARED) + 1), _WORD, np.uint32)
        self._thresholds[: len(kind.thresholds)] = kind.thresholds - 1
        record = Distribution(*kind.salt, kind.least, self._thresholds.ctypes.data, len(self._thresholds))
        self._distribution = torch.tensor(record, device="cpu")

    def product(self) -> Routine:
        return PRODUCT

    def structure(self, strips: int, weight: Tensor) -> Tensor:
        return self._distribution

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        return memory.empty(padded(self.cells))[: self.cells].copy_(weight)
