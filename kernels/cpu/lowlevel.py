"""What the CPU's compiled functions share."""

from typing import Any

import numba

VECTOR = 64
"""Bytes."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
internal = numba.njit(**_OPTIONS)
"""For functions that only compiled code calls."""
inlined = numba.njit(forceinline=True, **_OPTIONS)
