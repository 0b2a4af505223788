"""Writes LLVM instructions on vectors of 16 floats, and makes Numba functions of them."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from snn.kernels.fused.padding import LANES
from snn.kernels.private.numba import cgutils

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT_LANES, INT_LANES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


def define(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """A Numba function whose body is the instructions that `build(builder, *arguments)` writes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = build(builder, *values)
        return context.get_dummy_value() if result == types.void else value

    typed = result(*arguments), lower
    arities: dict[int, Any] = {
        1: lambda _, a: typed,
        2: lambda _, a, b: typed,
        3: lambda _, a, b, c: typed,
        4: lambda _, a, b, c, d: typed,
        5: lambda _, a, b, c, d, e: typed,
    }
    return intrinsic(arities[len(arguments)])  # Numba reads the arity from the signature


def llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def math(builder: Any, name: str, *args: Any) -> Any:
    return llvm(builder, f"{name}.v{LANES}f32", FLOAT_LANES, *args)


def constant(value: float, kind: Any = FLOAT_LANES) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def lanes(builder: Any, a: Any, b: Any, places: Sequence[int]) -> Any:
    """A vector of the chosen elements of `a` followed by `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(places)), list(places)))


def splat(builder: Any, x: Any, kind: Any = FLOAT_LANES) -> Any:
    first = builder.insert_element(ir.Constant(kind, None), x, I32(0))
    return lanes(builder, first, first, [0] * kind.count)


def load(builder: Any, address: Any, kind: Any = FLOAT_LANES) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), typ=kind, align=1)


def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def opaque(builder: Any, integer: Any) -> Any:
    """The same integer, through empty assembly, so that LLVM cannot rewrite its uses in terms of its origin."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [integer], side_effect=False)


def broadcast(builder: Any, address: Any) -> Any:
    return splat(builder, load(builder, address, ir.FloatType()))


def prefetch(builder: Any, address: Any) -> None:
    """Into the L1 cache. Any address is safe."""
    llvm(builder, "prefetch.p0", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1))


def round_to_pairs(builder: Any, low: Any, high: Any) -> Any:
    """32 floats, rounded to bfloat16, two in each lane of one vector. It needs `HAS_BFLOAT16`."""
    halves = llvm(builder, "x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(ir.IntType(16), 2 * LANES), high, low)
    return builder.bitcast(halves, FLOAT_LANES)


def add_pair_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """`total` plus both products of each lane's bfloat16 pairs, in float32. It needs `HAS_BFLOAT16`."""
    pairs = (builder.bitcast(x, INT_LANES) for x in (a, b))
    return llvm(builder, "x86.avx512bf16.dpbf16ps.512", FLOAT_LANES, total, *pairs)
