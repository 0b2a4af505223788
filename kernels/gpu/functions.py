"""Elementwise functions that Triton has only through libdevice, which its interpreter cannot run."""

import triton
import triton.language as tl


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """`exp(x) - 1`. Near zero the subtraction would cancel, so there it is the Taylor series up to `x^7`."""
    series = tl.fma(x, 1 / 5040, 1 / 720)
    series = tl.fma(series, x, 1 / 120)
    series = tl.fma(series, x, 1 / 24)
    series = tl.fma(series, x, 1 / 6)
    series = tl.fma(series, x, 1 / 2)
    return tl.where(tl.abs(x) < 0.35, tl.fma(series, x * x, x), tl.exp(x) - 1)
