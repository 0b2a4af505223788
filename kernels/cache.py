"""Generated modules, and the on-disk cache of their machine code.

The cache only saves time: an entry that is missing, damaged or cannot be written is compiled again.
"""

import contextlib
import hashlib
import inspect
import linecache
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from snn.kernels.private.numba import cached_cfunc, cached_njit


def cache_folder() -> Path:
    """`$SNN_CACHE_DIR`, or `snnfuse` in the user's cache folder."""
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SNN_CACHE_DIR") or Path(user, "snnfuse"))


@cache
def generated_module(source: str) -> ModuleType:
    """Run source that we generated, as a module named by its hash. Source is never read back from disk."""
    name = _module_name(source)
    module, filename = ModuleType(name), f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[name] = module
    exec(compile(source, filename, "exec"), vars(module))
    return module


def saved_source(source: str) -> Path:
    """Writes generated source to a file for a person to read, and returns its path."""
    path = cache_folder() / "source" / f"{_module_name(source)}.py"
    _write(path, source.encode())
    return path


def jit(function: Callable[..., Any]) -> Any:
    """`numba.njit`, without the GIL, cached until a file in the function's folder changes."""
    return cached_njit(function, _MachineCode(function, Path(inspect.getfile(function)).parent))


def c_function(function: Callable[..., Any], signature: Any, folder: Path) -> Any:
    """`numba.cfunc`, cached until the function's own file or one under `folder` changes."""
    return cached_cfunc(function, signature, _MachineCode(function, folder))


def _module_name(source: str) -> str:
    return f"snn_generated_{hashlib.sha256(source.encode()).hexdigest()[:24]}"


def _write(path: Path, content: bytes) -> None:
    """By renaming, so that processes can share the folder."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


@cache
def _source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


class _MachineCode:
    """One function's entries in the cache. Each starts with the checksum of the rest."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._name, self._folder = f"{function.__module__}.{function.__qualname__}", folder
        if function.__closure__:  # Numba would freeze those values into code that is cached under one name
            raise TypeError(f"{self._name} is a closure, which cannot be cached; pass its values to it as data")
        self._own_source = "".join(linecache.getlines(function.__code__.co_filename))

    def _path(self, key: object) -> Path:
        identity = self._name, self._own_source, _source_digest(self._folder), key, numba.__version__, sys.version
        return cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.numba"

    def load(self, key: object) -> bytes | None:
        with contextlib.suppress(OSError):
            entry = self._path(key).read_bytes()
            if entry[:32] == hashlib.sha256(entry[32:]).digest():
                return entry[32:]
        return None

    def save(self, key: object, code: bytes) -> None:
        with contextlib.suppress(OSError):
            _write(self._path(key), hashlib.sha256(code).digest() + code)
