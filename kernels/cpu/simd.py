"""Vectors of 16 floats for Numba, which LLVM maps onto whatever registers the processor has.

Addresses are plain integers. No operation has fast-math flags, so NaN and infinity behave as in PyTorch.
"""

import math
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from snn.kernels.padding import LANES

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class Vector(types.Type):
    """Floats, or the booleans that comparing them gives."""


FLOATS, MASK = Vector("floats"), Vector("mask")


@register_model(Vector)
def _model(manager: Any, kind: Vector) -> Any:
    return models.PrimitiveModel(manager, kind, _FLOATS if kind == FLOATS else ir.VectorType(ir.IntType(1), LANES))


def _define(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """A Numba function whose body is the instructions that `build(builder, *arguments)` writes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = build(builder, *values)
        return context.get_dummy_value() if result == types.void else value

    typed = result(*arguments), lower
    arities: dict[int, Any] = {
        1: lambda _, a: typed,
        2: lambda _, a, b: typed,
        3: lambda _, a, b, c: typed,
        5: lambda _, a, b, c, d, e: typed,
    }
    return intrinsic(arities[len(arguments)])  # Numba reads the arity from the signature


def _llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _math(builder: Any, name: str, *args: Any) -> Any:
    return _llvm(builder, f"{name}.v{LANES}f32", _FLOATS, *args)


def _all(value: float, kind: Any = _FLOATS) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _splat(builder: Any, x: Any) -> Any:
    first = builder.insert_element(_all(0.0), x, _I32(0))
    return builder.shuffle_vector(first, first, _all(0, _INTS))


def _load(builder: Any, address: Any, kind: Any = _FLOATS) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), typ=kind, align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


def _exp(builder: Any, x: Any) -> Any:
    """2^n times a Taylor polynomial of the remainder, to within 2 ulp. Numba's own exp is not vectorised."""
    x = builder.select(builder.fcmp_ordered("<", x, _all(-88.0)), _all(-88.0), x)  # 2^n is then exactly zero
    x = builder.select(builder.fcmp_ordered(">", x, _all(89.0)), _all(89.0), x)  # and here infinite
    magic = _all(1.5 * 2**23 + 127)  # adding it rounds to an integer, and leaves n + 127 in the low bits
    shifted = _math(builder, "fmuladd", x, _all(1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    r = _math(builder, "fmuladd", n, _all(-0.693359375), x)
    r = _math(builder, "fmuladd", n, _all(0.693359375 - math.log(2)), r)
    # Pairs of terms (Estrin's scheme) shorten the chain of dependent operations, which is what limits an update.
    square = builder.fmul(r, r)
    pairs = [
        _math(builder, "fmuladd", _all(1 / math.factorial(k + 1)), r, _all(1 / math.factorial(k))) for k in (2, 4, 6)
    ]
    tail = _math(builder, "fmuladd", _math(builder, "fmuladd", pairs[2], square, pairs[1]), square, pairs[0])
    series = builder.fadd(_math(builder, "fmuladd", tail, square, r), _all(1.0))
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, _INTS), _all(23, _INTS)), _FLOATS))


def _store_spikes(builder: Any, address: Any, x: Any) -> None:
    _store(builder, address, builder.zext(builder.fcmp_ordered("<", _all(0.0), x), ir.VectorType(_I8, LANES)))


def _nonzero(element: Any, count: int) -> Any:
    """Which of `count` elements at an address are not zero, as the bits of an integer."""

    def build(builder: Any, address: Any) -> Any:
        kind = ir.VectorType(element, count)
        flags = builder.icmp_unsigned("!=", _load(builder, address, kind), _all(0, kind))
        bits = builder.zext(builder.bitcast(flags, ir.IntType(count)), _I64)
        # Empty assembly hides where the bits came from. Otherwise LLVM counts them one flag at a time.
        return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [bits], side_effect=False)

    return _define(types.int64, (types.int64,), build)


def _or_else(builder: Any, a: Any, b: Any) -> Any:
    """`a or b`, marked so that LLVM does not make a branch of it."""
    chosen = builder.select(builder.icmp_unsigned("==", a, _I64(0)), b, a)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


def _swap_float_mode(builder: Any, mode: Any) -> Any:
    if not _X86:
        return mode
    slot = cgutils.alloca_once(builder, _I32)
    _llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, _I8.as_pointer()))
    previous = builder.load(slot)
    builder.store(mode, slot)
    _llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, _I8.as_pointer()))
    return previous


def _call(builder: Any, function: Any, *args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I64] * 4)
    builder.call(builder.inttoptr(function, kind.as_pointer()), args)


def _unary(name: str) -> Any:
    return _define(FLOATS, (FLOATS,), lambda builder, x: _math(builder, name, x))


def _binary(name: str, kind: Vector = FLOATS) -> Any:
    return _define(kind, (kind, kind), lambda builder, a, b: getattr(builder, name)(a, b))


def _comparison(sign: str) -> Any:
    return _define(MASK, (FLOATS, FLOATS), lambda builder, a, b: builder.fcmp_ordered(sign, a, b))


_ADDRESS = types.int64
add, sub, mul, div = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
fabs, log, sqrt, sin, cos, floor = map(_unary, ("fabs", "log", "sqrt", "sin", "cos", "floor"))
lt, le, eq = map(_comparison, ("<", "<=", "=="))
both, either = _binary("and_", MASK), _binary("or_", MASK)
neg = _define(FLOATS, (FLOATS,), lambda builder, x: builder.fneg(x))
exp = _define(FLOATS, (FLOATS,), _exp)
fma = _define(FLOATS, (FLOATS,) * 3, lambda builder, *args: _math(builder, "fmuladd", *args))
invert = _define(MASK, (MASK,), lambda builder, x: builder.not_(x))
where = _define(FLOATS, (MASK, FLOATS, FLOATS), lambda builder, *args: builder.select(*args))
splat = _define(FLOATS, (types.float32,), _splat)

load = _define(FLOATS, (_ADDRESS,), _load)
broadcast = _define(FLOATS, (_ADDRESS,), lambda builder, at: _splat(builder, _load(builder, at, ir.FloatType())))
store = _define(types.void, (_ADDRESS, FLOATS), _store)
store_spikes = _define(types.void, (_ADDRESS, FLOATS), _store_spikes)
load_bytes = _define(FLOATS, (_ADDRESS,), lambda b, at: b.uitofp(_load(b, at, ir.VectorType(_I8, LANES)), _FLOATS))
read_float = _define(types.float32, (_ADDRESS,), lambda builder, at: _load(builder, at, ir.FloatType()))
read_int = _define(types.int32, (_ADDRESS,), lambda builder, at: _load(builder, at, _I32))
read_byte = _define(types.uint8, (_ADDRESS,), lambda builder, at: _load(builder, at, _I8))
port = _define(_ADDRESS, (_ADDRESS,) * 3, lambda b, at, by, n: b.add(_load(b, at, _I64), b.mul(_load(b, by, _I64), n)))
write_float = _define(types.void, (_ADDRESS, types.float32), _store)
pointer = _define(types.voidptr, (_ADDRESS,), lambda builder, at: builder.inttoptr(at, _I8.as_pointer()))
prefetch = _define(
    types.void,
    (_ADDRESS,),
    lambda b, at: _llvm(b, "prefetch.p0", ir.VoidType(), b.inttoptr(at, _I8.as_pointer()), _I32(0), _I32(2), _I32(1)),
)
fetch_add = _define(
    types.int64, (_ADDRESS, types.int64), lambda b, at, n: b.atomic_rmw("add", _word(b, at), n, "acq_rel")
)
publish = _define(types.void, (_ADDRESS, types.int64), lambda b, at, n: b.store_atomic(n, _word(b, at), "release", 8))
watch = _define(types.int64, (_ADDRESS,), lambda b, at: b.load_atomic(_word(b, at), "acquire", 8, typ=_I64))
pause = _define(types.void, (types.int64,), lambda b, _: _X86 and _llvm(b, "x86.sse2.pause", ir.VoidType()))

bytes16, bytes64, floats16, floats64 = (_nonzero(element, count) for element in (_I8, _I32) for count in (16, 64))
or_else = _define(types.int64, (types.int64,) * 2, _or_else)
count_bits = _define(types.int64, (types.int64,), lambda builder, x: builder.ctpop(x))
lowest_bit = _define(types.int64, (types.int64,), lambda builder, x: builder.cttz(x, ir.IntType(1)(0)))
high_bits = _define(types.int64, (types.int64,) * 2, lambda builder, x, n: builder.lshr(x, n))

FLUSH_DENORMALS = 0x9FC0
"""The x86 float mode that reads and writes denormals as zero. Decaying traces reach them, and they are slow."""
swap_float_mode = _define(types.int32, (types.int32,), _swap_float_mode)
call = _define(types.void, (types.int64,) * 5, _call)
"""Calls a C function of up to four integers by its address."""
