"""NPY and NPZ files. Every header is checked against the file and the size limit before any array is allocated."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from snn.errors import SnnError
from snn.storage.files import PathLike, atomic_write, existing_file
from snn.storage.limits import check_size

# What NumPy's header parser and zipfile raise on damaged bytes.
_DAMAGE = (ValueError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@contextmanager
def _naming_damage(path: PathLike, kind: str) -> Iterator[None]:
    try:
        yield
    except (SnnError, PermissionError):
        raise
    except (*_DAMAGE, OSError) as error:
        raise SnnError(f"{path} is truncated, altered or not an {kind} file ({error})") from None


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type that an NPY header declares."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return shape, dtype


def _declared_size(stream: IO[bytes], stored: int, what: str) -> int:
    """The bytes that an NPY header declares, having checked that the `stored` bytes hold them."""
    shape, dtype = _header(stream)
    if dtype.hasobject:
        raise SnnError(f"{what} holds pickled Python objects, which are never loaded; save a numeric array")
    size, held = math.prod(shape) * dtype.itemsize, stored - stream.tell()
    check_size(f"{what}, of shape {shape},", size)
    if size != held:
        raise SnnError(f"{what} is truncated or altered: {dtype} of shape {shape} takes {size} bytes, found {held}")
    stream.seek(0)
    return size


def _load(stream: IO[bytes]) -> np.ndarray:
    array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {info.filename.removesuffix(".npy"): info for info in archive.infolist() if info.filename.endswith(".npy")}


def read_array(path: PathLike) -> np.ndarray:
    """The array in an NPY file, in native byte order."""
    file = existing_file(path)
    with _naming_damage(path, "NPY"), file.open("rb") as stream:
        _declared_size(stream, file.stat().st_size, str(path))
        return _load(stream)


def array_names(path: PathLike) -> tuple[str, ...]:
    """The keys of an NPZ file."""
    with _naming_damage(path, "NPZ"), zipfile.ZipFile(existing_file(path)) as archive:
        return tuple(_members(archive))


def array_shapes(path: PathLike) -> dict[str, tuple[int, ...]]:
    """The shape of each array in an NPZ file. Only the headers are read."""
    with _naming_damage(path, "NPZ"), zipfile.ZipFile(existing_file(path)) as archive:
        shapes = {}
        for key, member in _members(archive).items():
            with archive.open(member) as stream:
                shapes[key], _ = _header(stream)
        return shapes


def read_arrays(path: PathLike, keys: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays in an NPZ file, in native byte order. With `keys`, each must be there and no other is read."""
    with _naming_damage(path, "NPZ"), zipfile.ZipFile(existing_file(path)) as archive:
        members = _members(archive)
        wanted = list(members if keys is None else dict.fromkeys(keys))
        if missing := [key for key in wanted if key not in members]:
            raise SnnError(f"{path} lacks the arrays {missing}; it holds {sorted(members)}")
        total = 0
        for key in wanted:
            with archive.open(members[key]) as stream:
                total += _declared_size(stream, members[key].file_size, f"array {key!r} of {path}")
        check_size(f"the arrays of {path}", total)
        arrays = {}
        for key in wanted:
            with archive.open(members[key]) as stream:
                arrays[key] = _load(stream)
        return arrays


def write_arrays(path: PathLike, arrays: Mapping[str, Any], *, compress: bool = False) -> None:
    """Write an NPZ file atomically. Any key is allowed, and equal arrays give equal bytes."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w", method, compresslevel=1) as archive:
        for key, value in arrays.items():
            array = np.asarray(value)
            if array.dtype.hasobject:
                raise SnnError(f"array {key!r} for {path} holds Python objects; expected numbers in a regular shape")
            with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
