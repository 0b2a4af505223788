"""Generated modules, and the on-disk cache of their machine code.

The cache only saves time: an entry that is missing, damaged or cannot be written is compiled again.
"""

import contextlib
import hashlib
import inspect
import linecache
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.core.ccallback import CFunc


def cache_folder() -> Path:
    """`$SNN_CACHE_DIR`, or `snnfuse` in the user's cache folder."""
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SNN_CACHE_DIR") or Path(user, "snnfuse"))


@cache
def generated_module(source: str) -> ModuleType:
    """Run source that we generated, as a module named by its hash. Source is never read back from disk."""
    name = f"snn_generated_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    module, filename = ModuleType(name), f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[name] = module
    exec(compile(source, filename, "exec"), vars(module))
    return module


def jit(function: Callable[..., Any]) -> Any:
    """`numba.njit`, without the GIL, cached until a file in the function's folder changes."""
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = _MachineCode(function, Path(inspect.getfile(function)).parent)
    return dispatcher


def c_function(function: Callable[..., Any], signature: Any, folder: Path) -> Any:
    """`numba.cfunc`, cached until the function or a file in `folder` changes."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = _MachineCode(function, folder)
    compiled.compile()
    return compiled


@cache
def _source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


class _MachineCode(caching.NullCache):
    """Replaces Numba's cache, which misses edits to callees, and loads damaged code or fails on it."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._name, self._folder = f"{function.__module__}.{function.__qualname__}", folder

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = self._name, _source_digest(self._folder), signature, codegen.magic_tuple(), numba.__version__, sys.version
        return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.numba"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        with contextlib.suppress(OSError):
            entry = self._path(sig, target_context.codegen()).read_bytes()
            if entry[:32] == hashlib.sha256(entry[32:]).digest():
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(entry[32:]))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # it holds addresses that are valid in this process only
            return
        payload, path = serialize.dumps(cres._reduce()), self._path(sig, cres.codegen)
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(file.name, path)
