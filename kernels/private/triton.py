"""Triton's private names. The GPU backend needs them all, so without one it is not offered."""

from typing import Any

from snn.kernels.private import PrivateNames

private = PrivateNames()

ASTSource = private.optional("triton.compiler:ASTSource")
"""A kernel with its argument types, which can be compiled without a launch."""
INTERPRETED = bool(private.optional("triton:knobs.runtime.interpret"))
cache_settings = private.optional("triton:knobs.cache")
_init_handles = private.optional("triton.compiler:CompiledKernel._init_handles")


def load(compiled: Any) -> Any:
    """Puts a compiled kernel on the current device, after which it knows its `n_regs`."""
    _init_handles(compiled)
    return compiled
