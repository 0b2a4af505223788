"""Checks the sizes, flags and seeds of a declaration or a call."""

import hashlib
import math
from numbers import Integral
from typing import Any

import numpy as np

from snn.errors import SnnError


def whole_number(value: Any, what: str, low: float = 1, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`. Floats and booleans are refused."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or not low <= int(value) <= high:
        expected = {-math.inf: "a whole number", 1: "a positive whole number"}.get(low, f"a whole number from {low}")
        limit = f" up to the limit of {high:,}" if is_whole and int(value) > high else ""
        raise SnnError(f"{what}: expected {expected}{limit}, got {value!r}")
    return int(value)


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of `parts`, so that each element draws from its own stream."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8]) >> 1


def checked_seed(value: Any, what: str) -> int:
    """`value` as an int. Anything else would be hashed as text, and so `None` would mean one fixed seed."""
    return whole_number(value, what, low=-math.inf)


def flag(value: Any, what: str) -> bool:
    """`value` as a bool. Text is refused, because "false" is true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise SnnError(f"{what}: expected True or False, got {value!r}")
    return bool(value)
