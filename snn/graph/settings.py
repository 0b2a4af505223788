"""Checks the sizes, flags and seeds that a declaration or a call is given."""

import hashlib
from numbers import Integral
from typing import Any

import numpy as np

from snn.errors import SnnError


def whole_number(value: Any, what: str) -> int:
    """`value` as a positive int."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise SnnError(f"{what}: expected a positive whole number, got {value!r}")
    return int(value)


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of `parts`, so that each element draws from its own stream."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8]) >> 1


def checked_seed(value: Any, what: str) -> int:
    """`value` as an int. Anything else would be hashed as text, and so `None` would mean one fixed seed."""
    if not isinstance(value, Integral):
        raise SnnError(f"{what}: expected a whole number, got {value!r}")
    return int(value)


def flag(value: Any, what: str) -> bool:
    """`value` as a bool. Text is refused, because "false" is true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise SnnError(f"{what}: expected True or False, got {value!r}")
    return bool(value)
