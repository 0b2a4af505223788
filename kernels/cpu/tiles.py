"""The innermost loops of the products, which keep a tile of sums in registers. Each shape is written out as LLVM IR.

Addresses, widths and strides are in bytes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

from numba import types

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.processor import HAS_AVX512, HAS_BFLOAT16
from snn.kernels.private.numba import cgutils

_AHEAD_ROWS, _AHEAD_EVENTS = 16, 8  # how long before its use a weight is fetched


def multiply_add(builder: Any, a: Any, b: Any, total: Any, pairs: bool) -> Any:
    return write.add_pair_products(builder, a, b, total) if pairs else write.math(builder, "fmuladd", a, b, total)


class Sums:
    """The vectors at some addresses, starting from zero unless `add`. `pairs` says that factors hold bfloat16 pairs."""

    def __init__(self, builder: Any, addresses: Sequence[Any], add: Any, pairs: bool = False) -> None:
        self.builder, self.addresses, self.pairs = builder, addresses, pairs
        self.slots = [cgutils.alloca_once_value(builder, write.constant(0.0)) for _ in addresses]
        with builder.if_then(cgutils.is_not_null(builder, add)):
            for slot, address in zip(self.slots, addresses, strict=True):
                builder.store(write.load(builder, address), slot)

    def add(self, i: int, factor: Any, vector: Any) -> None:
        """No factor means one."""
        builder, total = self.builder, self.builder.load(self.slots[i])
        total = (
            builder.fadd(vector, total) if factor is None else multiply_add(builder, factor, vector, total, self.pairs)
        )
        builder.store(total, self.slots[i])

    def store(self) -> None:
        for slot, address in zip(self.slots, self.addresses, strict=True):
            write.store(self.builder, address, self.builder.load(slot))


def offset(builder: Any, origin: Any, index: Any, stride: Any) -> Any:
    index, stride = (write.I64(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.add(origin, builder.mul(index, stride))


def least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _dense(rows: int, vectors: int, pairs: bool, builder: Any, *arguments: Any) -> None:
    """`targets` and `a` are the addresses of lists of rows. A strip is one vector of columns."""
    targets, a, last_row, strip, last_strip, a_offset, a_step, b, b_row, b_strip, steps, add = arguments
    # Rows and strips past the end repeat the last.
    lines = [least(builder, write.I64(i), last_row) for i in range(rows)]
    strips = [least(builder, offset(builder, strip, v, 1), last_strip) for v in range(vectors)]
    outs, lefts = (
        [write.load(builder, offset(builder, x, line, 8), write.I64) for line in lines] for x in (targets, a)
    )
    rights = [offset(builder, b, s, b_strip) for s in strips]
    sums = Sums(builder, [offset(builder, out, s, VECTOR) for out in outs for s in strips], add, pairs)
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
        # The inner loop's values stay in registers. AVX2 has none to spare for more than one vector of weights.
        order = product(range(rows), range(vectors))
        for i, v in order if HAS_AVX512 else sorted(order, key=itemgetter(1)):
            factor = write.broadcast(builder, builder.add(lefts[i], x))
            sums.add(i * vectors + v, factor, write.load(builder, weights[v]))
    sums.store()


def _sparse(vectors: int, weighted: bool, builder: Any, *arguments: Any) -> None:
    """Events `first` to `end`, whose `terms` are offsets from `origin`. It reads `_AHEAD_EVENTS` terms past the end."""
    target, later_target, origin, terms, values, first, end, add = arguments
    for v in range(vectors):
        write.prefetch(builder, offset(builder, later_target, v, VECTOR))
    sums = Sums(builder, [offset(builder, target, v, VECTOR) for v in range(vectors)], add)
    with cgutils.for_range(builder, end, first) as loop:
        term = offset(builder, terms, loop.index, 8)
        row, later = (write.load(builder, offset(builder, term, k, 8), write.I64) for k in (0, _AHEAD_EVENTS))
        row, later = (write.opaque(builder, builder.add(origin, x)) for x in (row, later))
        factor = write.broadcast(builder, offset(builder, values, loop.index, 4)) if weighted else None
        for v in range(vectors):
            write.prefetch(builder, offset(builder, later, v, VECTOR))
            sums.add(v, factor, write.load(builder, offset(builder, row, v, VECTOR)))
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


PRECISIONS = (False, True) if HAS_BFLOAT16 else (False,)
"""Whether factors are bfloat16 pairs, for each way of multiplying that the processor has."""

_SHAPES = [(rows, vectors) for rows in (2, 3, 5, 6) for vectors in ((1, 2, 4) if HAS_AVX512 else (6 // rows,))]
dense = one_of({64 * p + 8 * r + v: partial(_dense, r, v, p) for r, v in _SHAPES for p in PRECISIONS}, 12)
"""2, 3, 5 or 6 rows of a GEMM. The case is 8 times their number, plus that of the vectors, plus 64 for bfloat16.

With too few sums, each would wait for its last addition. AVX2 takes `6 // rows` vectors, which fill 10 or 12 of its 16
registers. AVX-512 takes up to 4, which fill 24 of its 32.
"""

LONGEST_SUM = 16 if HAS_AVX512 else 4
_LENGTHS = [vectors for vectors in (1, 2, 3, 4, 8, 16) if vectors <= LONGEST_SUM]
sparse = one_of({2 * v + w: partial(_sparse, v, bool(w)) for v in _LENGTHS for w in range(2)}, 8)
"""1 to 4, 8 or 16 vectors of a sum of rows. The case is twice their number, plus one if the rows have factors."""
