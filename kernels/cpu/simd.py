"""Vectors of 16 floats for Numba, which LLVM maps onto whatever registers the processor has.

Addresses are plain integers. No operation has fast-math flags, so NaN and infinity behave as in PyTorch.
"""

import math
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu.instructions import FLOAT_LANES, I8, I32, I64, INT_LANES, constant, define, llvm
from snn.kernels.fused.padding import LANES
from snn.kernels.private.numba import cgutils

_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Vector(types.Type):
    """Floats, or the booleans that comparing them gives."""


FLOAT_VECTOR, MASK = Vector("floats"), Vector("mask")


@register_model(Vector)
def _model(manager: Any, kind: Vector) -> Any:
    return models.PrimitiveModel(
        manager, kind, FLOAT_LANES if kind == FLOAT_VECTOR else ir.VectorType(ir.IntType(1), LANES)
    )


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any]:
    """`exp(x)` as `2^n * (1 + p)`, where `p` is a Taylor polynomial of the remainder. Returns `2^n` and `p`."""
    x = builder.select(builder.fcmp_ordered("<", x, constant(-88.0)), constant(-88.0), x)  # 2^n is then exactly zero
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.375)), constant(89.0), x)  # and here infinite
    magic = constant(1.5 * 2**23 + 127)  # adding it rounds to an integer, and leaves n + 127 in the low bits
    shifted = write.math(builder, "fmuladd", x, constant(1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    r = write.math(builder, "fmuladd", n, constant(-0.693359375), x)
    r = write.math(builder, "fmuladd", n, constant(0.693359375 - math.log(2)), r)
    # Pairs of terms (Estrin's scheme) shorten the chain of dependent operations, which is what limits an update.
    square = builder.fmul(r, r)
    pairs = [
        write.math(builder, "fmuladd", constant(1 / math.factorial(k + 1)), r, constant(1 / math.factorial(k)))
        for k in (2, 4, 6)
    ]
    tail = write.math(builder, "fmuladd", write.math(builder, "fmuladd", pairs[2], square, pairs[1]), square, pairs[0])
    exponent = builder.shl(builder.bitcast(shifted, INT_LANES), constant(23, INT_LANES))
    return builder.bitcast(exponent, FLOAT_LANES), write.math(builder, "fmuladd", tail, square, r)


def _exp(builder: Any, x: Any) -> Any:
    """To within 2 ulp. Numba's own exp is not vectorised."""
    power, series = _exp_parts(builder, x)
    return builder.fmul(builder.fadd(series, constant(1.0)), power)


def _expm1(builder: Any, x: Any) -> Any:
    """`exp(x) - 1`. Near zero the power is 1, so the result is the series itself and nothing cancels."""
    power, series = _exp_parts(builder, x)
    return write.math(builder, "fmuladd", series, power, builder.fsub(power, constant(1.0)))


def _store_spikes(builder: Any, address: Any, x: Any) -> None:
    write.store(builder, address, builder.zext(builder.fcmp_ordered("<", constant(0.0), x), ir.VectorType(I8, LANES)))


def _store_bits(builder: Any, address: Any, x: Any) -> None:
    write.store(builder, address, builder.bitcast(builder.fcmp_ordered("<", constant(0.0), x), ir.IntType(LANES)))


def _nonzero(element: Any, count: int) -> Any:
    """Which of `count` elements at an address are not zero, as the bits of an integer."""

    def build(builder: Any, address: Any) -> Any:
        kind = ir.VectorType(element, count)
        flags = builder.icmp_unsigned("!=", write.load(builder, address, kind), constant(0, kind))
        bits = builder.zext(builder.bitcast(flags, ir.IntType(count)), I64)
        return write.opaque(builder, bits)  # or LLVM counts them one flag at a time

    return define(types.int64, (types.int64,), build)


def _list_bits(builder: Any, address: Any, bits: Any, first: Any) -> None:
    """Writes `first` plus the place of each of the lowest 8 set bits, as 8 words. It needs `HAS_BYTE_COMPRESS`."""
    kind, words = ir.VectorType(I8, 64), ir.VectorType(I64, 8)
    places, chosen = ir.Constant(kind, list(range(64))), builder.bitcast(bits, ir.VectorType(ir.IntType(1), 64))
    packed = llvm(builder, "x86.avx512.mask.compress.v64i8", kind, places, places, chosen)
    lowest = builder.zext(write.lanes(builder, packed, packed, range(8)), words)
    write.store(builder, address, builder.add(lowest, write.splat(builder, first, words)))


def _transpose(builder: Any, targets: Any, sources: Any) -> None:
    """8 x 8 floats, given the addresses of their rows, by three perfect shuffles."""
    rows = [write.load(builder, at, ir.VectorType(ir.FloatType(), 8)) for at in cgutils.unpack_tuple(builder, sources)]
    halves = [ir.Constant(ir.VectorType(I32, 8), [half + i // 2 + i % 2 * 8 for i in range(8)]) for half in (0, 4)]
    for _ in range(3):
        rows = [builder.shuffle_vector(rows[i], rows[i + 4], half) for i in range(4) for half in halves]
    for at, row in zip(cgutils.unpack_tuple(builder, targets), rows, strict=True):
        write.store(builder, at, row)


def _or_else(builder: Any, a: Any, b: Any) -> Any:
    """`a or b`, marked so that LLVM does not make a branch of it."""
    chosen = builder.select(builder.icmp_unsigned("==", a, I64(0)), b, a)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


def _swap_float_mode(builder: Any, mode: Any) -> Any:
    if not _X86:
        return mode
    slot = cgutils.alloca_once(builder, I32)
    llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    previous = builder.load(slot)
    builder.store(mode, slot)
    llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    return previous


def _swap_if(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Replaces a word if it is `old`, atomically, and returns whether it was."""
    return builder.extract_value(builder.cmpxchg(_word(builder, address), old, new, "acq_rel", "acquire"), 1)


def _call(builder: Any, function: Any, *args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * 4)
    builder.call(builder.inttoptr(function, kind.as_pointer()), args)


def _unary(name: str) -> Any:
    return define(FLOAT_VECTOR, (FLOAT_VECTOR,), lambda builder, x: write.math(builder, name, x))


def _binary(name: str, kind: Vector = FLOAT_VECTOR) -> Any:
    return define(kind, (kind, kind), lambda builder, a, b: getattr(builder, name)(a, b))


def _comparison(sign: str) -> Any:
    return define(MASK, (FLOAT_VECTOR, FLOAT_VECTOR), lambda builder, a, b: builder.fcmp_ordered(sign, a, b))


_ADDRESS = types.int64
add, sub, mul, div = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
fabs, log, sqrt, sin, cos, floor = map(_unary, ("fabs", "log", "sqrt", "sin", "cos", "floor"))
lt, le, eq = map(_comparison, ("<", "<=", "=="))
both, either = _binary("and_", MASK), _binary("or_", MASK)
neg = define(FLOAT_VECTOR, (FLOAT_VECTOR,), lambda builder, x: builder.fneg(x))
exp, expm1 = (define(FLOAT_VECTOR, (FLOAT_VECTOR,), build) for build in (_exp, _expm1))
invert = define(MASK, (MASK,), lambda builder, x: builder.not_(x))
where = define(FLOAT_VECTOR, (MASK, FLOAT_VECTOR, FLOAT_VECTOR), lambda builder, *args: builder.select(*args))
fma = define(FLOAT_VECTOR, (FLOAT_VECTOR,) * 3, lambda builder, *args: write.math(builder, "fmuladd", *args))
round_to_pairs = define(FLOAT_VECTOR, (FLOAT_VECTOR,) * 2, write.round_to_pairs)
splat = define(FLOAT_VECTOR, (types.float32,), write.splat)

load = define(FLOAT_VECTOR, (_ADDRESS,), write.load)
store = define(types.void, (_ADDRESS, FLOAT_VECTOR), write.store)
store_spikes = define(types.void, (_ADDRESS, FLOAT_VECTOR), _store_spikes)
store_bits = define(types.void, (_ADDRESS, FLOAT_VECTOR), _store_bits)
load_bytes = define(
    FLOAT_VECTOR, (_ADDRESS,), lambda b, at: b.uitofp(write.load(b, at, ir.VectorType(I8, LANES)), FLOAT_LANES)
)
read_float = define(types.float32, (_ADDRESS,), lambda builder, at: write.load(builder, at, ir.FloatType()))
read_int = define(types.int32, (_ADDRESS,), lambda builder, at: write.load(builder, at, I32))
read_short = define(types.uint16, (_ADDRESS,), lambda builder, at: write.load(builder, at, ir.IntType(16)))
read_word = define(types.int64, (_ADDRESS,), lambda builder, at: write.load(builder, at, I64))
read_byte = define(types.uint8, (_ADDRESS,), lambda builder, at: write.load(builder, at, I8))
row_address = define(
    _ADDRESS, (_ADDRESS,) * 3, lambda b, at, by, n: b.add(write.load(b, at, I64), b.mul(write.load(b, by, I64), n))
)
write_float = define(types.void, (_ADDRESS, types.float32), write.store)
write_word = define(types.void, (_ADDRESS, types.int64), write.store)
fma_float = define(types.float32, (types.float32,) * 3, lambda b, *x: llvm(b, "fmuladd.f32", ir.FloatType(), *x))
prefetch = define(types.void, (_ADDRESS,), write.prefetch)
pointer = define(types.voidptr, (_ADDRESS,), lambda builder, at: builder.inttoptr(at, I8.as_pointer()))
transpose = define(types.void, (types.UniTuple(_ADDRESS, 8),) * 2, _transpose)
fetch_add = define(
    types.int64, (_ADDRESS, types.int64), lambda b, at, n: b.atomic_rmw("add", _word(b, at), n, "acq_rel")
)
swap_if = define(types.boolean, (types.int64,) * 3, _swap_if)
publish = define(types.void, (_ADDRESS, types.int64), lambda b, at, n: b.store_atomic(n, _word(b, at), "release", 8))
watch = define(types.int64, (_ADDRESS,), lambda b, at: b.load_atomic(_word(b, at), "acquire", 8, typ=I64))
pause = define(types.void, (types.int64,), lambda b, _: _X86 and llvm(b, "x86.sse2.pause", ir.VoidType()))

bytes16, bytes64, floats16, floats64 = (_nonzero(element, count) for element in (I8, I32) for count in (16, 64))
words8 = _nonzero(I64, 8)
list_bits = define(types.void, (types.int64,) * 3, _list_bits)
or_else = define(types.int64, (types.int64,) * 2, _or_else)
count_bits = define(types.int64, (types.int64,), lambda builder, x: builder.ctpop(x))
lowest_bit = define(types.int64, (types.int64,), lambda builder, x: builder.cttz(x, ir.IntType(1)(0)))
high_bits = define(types.int64, (types.int64,) * 2, lambda builder, x, n: builder.lshr(x, n))

FLUSH_DENORMALS = 0x9FC0
"""The x86 float mode that reads and writes denormals as zero. Decaying traces reach them, and they are slow."""
swap_float_mode = define(types.int32, (types.int32,), _swap_float_mode)
call = define(types.void, (types.int64,) * 5, _call)
"""Calls a C function of up to four integers by its address."""
