"""Numba's private names."""

from collections.abc import Callable
from typing import Any, Protocol

import numba

from snn.kernels.private import PrivateNames

private = PrivateNames()

cgutils = private.required("numba.core.cgutils")
"""Numba's helpers for writing LLVM instructions."""

NO_RUNTIME = {"_nrt": False} if private.optional("numba.core.options:DefaultOptions._nrt") else {}
"""The option that leaves reference counting out of a function that allocates nothing."""

# Without any one of the rest, machine code is not kept on disk, and each process compiles it again.

_missing_before = len(private.missing)
_NullCache = private.optional("numba.core.caching:NullCache", object)
_CFunc = private.optional("numba.core.ccallback:CFunc")
_rebuild = private.optional("numba.core.compiler:CompileResult._rebuild")
_dumps, _loads = private.optional("numba.core.serialize:dumps"), private.optional("numba.core.serialize:loads")
private.optional("numba.core.compiler:CompileResult._reduce")
private.optional("numba.core.codegen:CPUCodegen.magic_tuple")
CAN_CACHE = len(private.missing) == _missing_before


class Store(Protocol):
    """Keeps one function's machine code, under a key that stands for its signature and the processor."""

    def load(self, key: object) -> bytes | None: ...

    def save(self, key: object, code: bytes) -> None: ...


class _Cache(_NullCache):  # type: ignore[misc,valid-type]
    """Replaces Numba's cache, which misses edits to callees, and loads damaged code or fails on it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        code = self._store.load((sig, target_context.codegen().magic_tuple()))
        return code and _rebuild(target_context, *_loads(code))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # those are addresses that are valid in this process only
            self._store.save((sig, cres.codegen.magic_tuple()), _dumps(cres._reduce()))


def cached_njit(function: Callable[..., Any], store: Store) -> Any:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy")(function)
    if CAN_CACHE:
        dispatcher._cache = _Cache(store)
    return dispatcher


def cached_cfunc(function: Callable[..., Any], signature: Any, store: Store) -> Any:
    if not CAN_CACHE:
        return numba.cfunc(signature, error_model="numpy")(function)
    compiled = _CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = _Cache(store)
    compiled.compile()
    return compiled
