"""What the CPU's compiled functions share."""

from typing import Any

import numba

from snn.kernels.private.numba import NO_RUNTIME

VECTOR = 64
"""Bytes."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_BARE: dict[str, Any] = _OPTIONS | NO_RUNTIME
internal = numba.njit(**_BARE)
"""For functions that only compiled code calls."""
inlined = numba.njit(forceinline=True, **_BARE)
with_arrays = numba.njit(**_OPTIONS)
"""For an internal function that calls `carray`, which Numba compiles only with its runtime."""
