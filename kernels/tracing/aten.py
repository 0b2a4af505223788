"""The PyTorch operations that a step function and its adjoint may use, in terms of our few."""

from collections.abc import Callable
from typing import Any

import torch

from snn.kernels.tracing.expression import Node

# These make a tensor of one number, whatever tensor they take their shape from.
FACTORIES = frozenset(
    {"empty_like", "scalar_tensor", "lift_fresh"}
    | {form.format(value) for value in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
)


def _same(x: Node, *_: Any, **__: Any) -> Node:
    return x


def _convert(x: Node, dtype: torch.dtype | None = None, **_: Any) -> Node:
    if dtype == torch.bool:
        return x.as_bool()
    if dtype not in (None, torch.float32) and not x.boolean:
        raise NotImplementedError(f"a conversion to {dtype}")
    return x if dtype is None else x.as_float()


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise NotImplementedError("division with a rounding mode")
    return a / b


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op != "literal":
        raise NotImplementedError("a power whose exponent is a tensor")
    n = exponent.label
    if n < 0:
        return 1.0 / _power(x, x.pool.wrap(-n))
    if n == 0.5:
        return x.call("sqrt")
    if n != int(n):
        return (x.call("log") * n).call("exp")
    if n == 0:
        return x.pool.wrap(1.0)
    half = _power(x, x.pool.wrap(n // 2))
    return half * half * x if n % 2 else half * half


def _log1p(x: Node) -> Node:
    u = 1.0 + x  # the quotient below cancels the rounding of this sum
    return u.equals(1.0).where(x, u.call("log") * u.equals(x).where(1.0, x / (u - 1.0)))


def _sign(x: Node) -> Node:
    return (x > 0.0).as_float() - (x < 0.0).as_float()


def _tanh(x: Node) -> Node:
    e = (-2.0 * x.call("abs")).call("expm1")
    return -_sign(x) * e / (e + 2.0)


def _sigmoid(x: Node) -> Node:
    return 1.0 / (1.0 + (-x).call("exp"))


def _softplus(x: Node, beta: Node | float = 1.0, threshold: Node | float = 20.0) -> Node:
    return (x * beta > threshold).where(x, _log1p((x * beta).call("exp")) / beta)


def _xor(a: Node, b: Node) -> Node:
    return (a | b) & ~(a & b)


OPERATIONS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("detach", "alias", "clone", "view", "expand"), _same),
    **{op: (lambda x, op=op: x.call(op)) for op in ("neg", "abs", "exp", "log", "sqrt", "sin", "cos", "floor")},
    "_to_copy": _convert,
    "add": lambda a, b, alpha=1.0: a + b * alpha,
    "sub": lambda a, b, alpha=1.0: a - b * alpha,
    "rsub": lambda a, b, alpha=1.0: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "addcmul": lambda a, b, c, value=1.0: a + b * value * c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.call("sqrt"),
    "pow": _power,
    "ceil": lambda x: -(-x).call("floor"),
    "expm1": lambda x: x.call("expm1"),
    "log1p": _log1p,
    "sign": _sign,
    "sgn": _sign,
    "tanh": _tanh,
    "tanh_backward": lambda g, y: g * (1.0 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda g, y: g * (1.0 - y) * y,
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: (x * beta > threshold).where(g, g * _sigmoid(x * beta)),
    "relu": lambda x: (x < 0.0).where(0.0, x),
    "threshold_backward": lambda g, x, threshold: (x <= threshold).where(0.0, g),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "maximum": lambda a, b: ((a < b) | ~b.equals(b)).where(b, a),
    "minimum": lambda a, b: ((a > b) | ~b.equals(b)).where(b, a),
    "where": lambda condition, a, b: condition.where(a, b),
    "fill": lambda x, value: value,
    "zero": lambda x: x.pool.wrap(0.0),
    "masked_fill": lambda x, condition, value: condition.where(value, x),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: ~a.equals(b),
    "isnan": lambda x: ~x.equals(x),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: a & b),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: a | b),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: ~x),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), _xor),
}
