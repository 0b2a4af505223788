"""Reading and writing the benchmark's HDF5 layouts."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from snn.errors import SnnError
from snn.storage import atomic_write, check_size
from snn.storage.files import PathLike, existing_file

Source = PathLike | Mapping[str, Any]
"""An HDF5 file, or the same tree as nested mappings of arrays."""


@contextmanager
def opened(source: Source) -> Iterator[Mapping[str, Any]]:
    """The tree of `source`. A file's arrays are read only by `load`."""
    if isinstance(source, Mapping):
        yield source
        return
    if not isinstance(source, str | os.PathLike):
        raise SnnError(f"expected the path of an HDF5 file or a mapping of arrays, got {type(source).__name__}")
    try:
        file = h5py.File(existing_file(source), "r")
    except OSError as error:
        raise SnnError(f"{source} is not a readable HDF5 file: {error}") from error
    with file:
        yield file


def load(tree: Mapping[str, Any], key: str) -> Any:
    """The array under `key`."""
    value = tree.get(key)
    if value is None or isinstance(value, Mapping):
        raise SnnError(f"the array {key!r} is missing; found {', '.join(map(str, tree)) or 'nothing'}")
    if not isinstance(value, h5py.Dataset):
        return value.detach().cpu() if hasattr(value, "detach") else value
    check_size(f"{key!r}, of shape {value.shape},", value.nbytes)
    try:
        return value[()]
    except OSError as error:
        raise SnnError(f"{key!r} in {value.file.filename} is damaged: {error}") from error


@contextmanager
def naming(context: object) -> Iterator[None]:
    """Puts `context` in front of any refusal."""
    try:
        yield
    except SnnError as error:
        raise SnnError(f"{context}: {error}") from None


def ragged(lists: Iterable[np.ndarray]) -> np.ndarray:
    """Index lists as the array of arrays that h5py reads them into, and that the official scorer expects."""
    return np.fromiter(lists, dtype=object)


def write_h5(path: PathLike, tree: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> None:
    """Write nested mappings of arrays, atomically, with the official types. A list of index arrays is kept ragged."""
    # The file is built in memory, because HDF5 cannot close a file cleanly once a write to a full disk has failed.
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update(attributes or {})
        _write(file, tree)
    with atomic_write(path) as draft:
        draft.write_bytes(content.getbuffer())


def _write(group: h5py.Group, tree: Mapping[str, Any]) -> None:
    for key in tree:
        if isinstance(tree[key], Mapping):
            _write(group.create_group(key), tree[key])
        elif key.endswith("_cond_idx"):
            lists = group.create_dataset(key, (len(tree[key]),), h5py.vlen_dtype(np.int32))
            for condition, trials in enumerate(tree[key]):
                if len(trials):
                    lists[condition] = trials
        else:
            array = np.asarray(load(tree, key))
            dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int32)
            group.create_dataset(key, data=array, dtype=dtype, compression="gzip")
