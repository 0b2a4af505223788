"""The innermost loops of the products, which keep a tile of sums in registers. Each shape is written out as LLVM IR.

Addresses, widths and strides are in bytes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numba import types

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.private.numba import cgutils

_AHEAD_ROWS, _AHEAD_EVENTS = 16, 8  # how long before its use a weight is fetched


class Sums:
    """The vectors at some addresses, starting from zero unless `add`."""

    def __init__(self, builder: Any, addresses: Sequence[Any], add: Any) -> None:
        self.builder, self.addresses = builder, addresses
        self.slots = [cgutils.alloca_once_value(builder, write.constant(0.0)) for _ in addresses]
        with builder.if_then(cgutils.is_not_null(builder, add)):
            for slot, address in zip(self.slots, addresses, strict=True):
                builder.store(write.load(builder, address), slot)

    def add(self, i: int, factor: Any, vector: Any) -> None:
        """No factor means one."""
        builder, total = self.builder, self.builder.load(self.slots[i])
        total = builder.fadd(vector, total) if factor is None else write.math(builder, "fmuladd", factor, vector, total)
        builder.store(total, self.slots[i])

    def store(self) -> None:
        for slot, address in zip(self.slots, self.addresses, strict=True):
            write.store(self.builder, address, self.builder.load(slot))


def offset(builder: Any, origin: Any, index: Any, stride: Any) -> Any:
    index, stride = (write.I64(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.add(origin, builder.mul(index, stride))


def least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _dense(rows: int, vectors: int, builder: Any, *arguments: Any) -> None:
    """`targets` and `a` are the addresses of lists of rows. A strip is one vector of columns."""
    targets, a, last_row, strip, last_strip, a_offset, a_step, b, b_row, b_strip, steps, add = arguments
    # Rows and strips past the end repeat the last.
    lines = [least(builder, write.I64(i), last_row) for i in range(rows)]
    strips = [least(builder, offset(builder, strip, v, 1), last_strip) for v in range(vectors)]
    outs, lefts = (
        [write.load(builder, offset(builder, x, line, 8), write.I64) for line in lines] for x in (targets, a)
    )
    rights = [offset(builder, b, s, b_strip) for s in strips]
    sums = Sums(builder, [offset(builder, out, s, VECTOR) for out in outs for s in strips], add)
    # To the last byte of a vector, which is the one in a new cache line if it straddles two.
    laters = [offset(builder, offset(builder, right, _AHEAD_ROWS, b_row), VECTOR - 1, 1) for right in rights]
    rights, laters = ([write.opaque(builder, address) for address in part] for part in (rights, laters))
    with cgutils.for_range(builder, steps) as loop:
        # One offset for all rows, where LLVM would keep and advance an address for each.
        x = write.opaque(builder, offset(builder, a_offset, loop.index, a_step))
        y = write.opaque(builder, builder.mul(loop.index, b_row))
        weights = [builder.add(right, y) for right in rights]
        for later in laters:
            write.prefetch(builder, builder.add(later, y))
        for v, weight in enumerate(weights):
            for i, left in enumerate(lefts):
                sums.add(i * vectors + v, write.broadcast(builder, builder.add(left, x)), write.load(builder, weight))
    sums.store()


def _sparse(vectors: int, weighted: bool, builder: Any, *arguments: Any) -> None:
    """Events `first` to `end`, whose `terms` are offsets from `origin`. It reads `_AHEAD_EVENTS` terms past the end."""
    target, later_target, origin, terms, values, first, end, add = arguments
    columns = [offset(builder, origin, v, VECTOR) for v in range(vectors)]
    for v in range(vectors):
        write.prefetch(builder, offset(builder, later_target, v, VECTOR))
    sums = Sums(builder, [offset(builder, target, v, VECTOR) for v in range(vectors)], add)
    with cgutils.for_range(builder, end, first) as loop:
        term = offset(builder, terms, loop.index, 8)
        row, later = (write.load(builder, offset(builder, term, k, 8), write.I64) for k in (0, _AHEAD_EVENTS))
        factor = write.broadcast(builder, offset(builder, values, loop.index, 4)) if weighted else None
        for v, j in enumerate(columns):
            write.prefetch(builder, builder.add(later, j))
            sums.add(v, factor, write.load(builder, builder.add(row, j)))
    sums.store()


def one_of(cases: dict[int, Callable[..., None]], arguments: int) -> Any:
    """A Numba function of a case's number and a tuple of its arguments."""

    def build(builder: Any, number: Any, values: Any) -> None:
        done = builder.append_basic_block()
        values, switch = cgutils.unpack_tuple(builder, values), builder.switch(number, done)
        for key, case in cases.items():
            switch.add_case(write.I64(key), block := builder.append_basic_block())
            builder.position_at_end(block)
            case(builder, *values)
            builder.branch(done)
        builder.position_at_end(done)

    return write.define(types.void, (types.int64, types.UniTuple(types.int64, arguments)), build)


dense = one_of({rows: partial(_dense, rows, 6 // rows) for rows in (2, 3, 5, 6)}, 12)
"""2, 3, 5 or 6 rows of a GEMM, by `6 // rows` vectors. That fills 10 or 12 of AVX2's 16 registers; with fewer sums,
each would wait for its last addition."""

sparse = one_of({2 * v + w: partial(_sparse, v, bool(w)) for v in range(1, 5) for w in range(2)}, 8)
"""One to four vectors of a sum of rows. The case is twice their number, plus one if the rows have factors."""
