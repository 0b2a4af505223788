"""Datasets of timestamped events: SHD and SSC, and N-MNIST."""

import io
import re
from pathlib import Path
from typing import IO

import numpy as np

from snn.errors import SnnError
from snn.storage import check_size
from snn.storage.compressed import COMPRESSED_SUFFIXES, open_unpacked
from snn.storage.files import PathLike, existing_file
from snn.training.convert.folders import sample_files
from snn.training.convert.splits import Events, Splits, integer_labels

_SIDE = 34
_CLOCK_OVERFLOW_ROW, _CLOCK_PERIOD_US = 240, 2**13
_EVENT_BYTES = 10  # in a snapshot: sample, channel and time
_UNPACK_BYTES = 2**22  # between two checks of the size limit
_SPLIT_WORDS = {"train": "train", "valid": "validation", "validation": "validation", "test": "test"}


def read_shd(*sources: PathLike) -> Splits:
    """SHD or SSC (Cramer et al. 2020) from HDF5 files, or a folder of them, with train, valid or test in each name.

    Each may be gzipped or zipped.
    """
    files: dict[str, Path] = {}
    for source in map(Path, sources):
        for file in _hdf5_files(source) if source.is_dir() else [existing_file(source)]:
            names = {_SPLIT_WORDS[word] for word in re.split("[^a-z]+", file.name.lower()) if word in _SPLIT_WORDS}
            if len(names) != 1:
                raise SnnError(f"{file}: expected one of train, valid and test in the name, as in shd_train.h5")
            if (name := names.pop()) in files:
                raise SnnError(f"{files[name]} and {file} both hold a {name} split; list the files of one dataset")
            files[name] = file
    if not files:
        raise SnnError(f"found no .h5, .h5.gz or .h5.zip file in {', '.join(map(str, sources))}")
    return {name: _heidelberg(file) for name, file in files.items()}


def _hdf5_files(folder: Path) -> list[Path]:
    """One copy of each HDF5 file: the unpacked one, if the folder also holds it compressed."""
    copies: dict[str, Path] = {}
    for suffix in ("", *COMPRESSED_SUFFIXES):
        for file in folder.glob(f"[!.]*.h5{suffix}"):
            copies.setdefault(file.name.removesuffix(suffix), file)
    return sorted(copies.values())


def _seekable(path: Path) -> IO[bytes]:
    """The file's unpacked bytes. HDF5 is read out of order, so a compressed file is unpacked once, into memory."""
    if path.suffix.lower() not in COMPRESSED_SUFFIXES:
        check_size(str(path), path.stat().st_size)
        return path.open("rb")
    unpacked = io.BytesIO()
    with open_unpacked(path) as stream:
        while block := stream.read(_UNPACK_BYTES):
            check_size(f"{path}, unpacked,", unpacked.tell() + len(block))
            unpacked.write(block)
    return unpacked


def _heidelberg(path: Path) -> Events:
    import h5py

    keys = ("spikes/times", "spikes/units", "labels")
    try:
        with _seekable(path) as stream, h5py.File(stream) as file:
            if missing := [key for key in keys if not isinstance(file.get(key), h5py.Dataset)]:
                raise SnnError(f"{path} lacks the datasets {missing}; expected the layout of SHD and SSC")
            check_size(str(path), sum(file[key].nbytes for key in keys))
            seconds, units, labels = (file[key][()] for key in keys)
    except OSError as error:
        raise SnnError(f"{path} is truncated, altered or not an HDF5 file ({error})") from None
    if seconds.dtype != object or units.dtype != object or list(map(np.shape, seconds)) != list(map(np.shape, units)):
        raise SnnError(f"{path}: spikes/times and spikes/units must be ragged, with equal lengths for each sample")
    check_size(f"the events of {path}", sum(map(np.size, seconds)) * _EVENT_BYTES)
    # Widen float16, which holds only whole milliseconds past one second. Narrowing float64 could change an event's bin.
    times = [row.astype(np.promote_types(row.dtype, np.float32)) * 1000 for row in seconds]
    return Events(integer_labels(labels, len(times), path), times, list(units))


def read_nmnist(*sources: PathLike) -> Splits:
    """N-MNIST (Orchard et al. 2015) from folders or zip files of `Train/<label>/*.bin` and `Test/<label>/*.bin`.

    An event's channel is `polarity * 34 * 34 + y * 34 + x`.
    """
    found: dict[str, dict[tuple[str, int], tuple[np.ndarray, np.ndarray]]] = {}
    for source in map(Path, sources):
        for path, data in sample_files(source, ".bin", growth=_EVENT_BYTES // 5):
            split, label, name = ("", "", *path.parts)[-3:]
            if split.lower() not in _SPLIT_WORDS or not label.isdecimal():
                raise SnnError(f"{path} in {source}: expected Train/<label>/<id>.bin or Test/<label>/<id>.bin")
            samples = found.setdefault(_SPLIT_WORDS[split.lower()], {})
            if (name, int(label)) in samples:
                raise SnnError(f"{split}/{label}/{name} appears twice; give one copy of the dataset")
            samples[name, int(label)] = _decode(data, f"{path} in {source}")
    if not found:
        raise SnnError(f"found no .bin recording in {', '.join(map(str, sources))}")
    splits = {}
    for split, samples in found.items():
        order = sorted(samples)
        times, channels = zip(*(samples[key] for key in order), strict=True)
        splits[split] = Events(np.array([label for _, label in order], np.int64), times, channels)
    return splits


def _decode(data: bytes, where: str) -> tuple[np.ndarray, np.ndarray]:
    """Times (ms) and channels from 40-bit events: x (8), y (8), polarity (1), microseconds (23)."""
    if len(data) % 5:
        raise SnnError(f"{where} is truncated: {len(data)} bytes are not a whole number of 5-byte events")
    x, y, high, middle, low = np.frombuffer(data, np.uint8).reshape(-1, 5).astype(np.int64).T
    real = y != _CLOCK_OVERFLOW_ROW
    microseconds = ((high & 127) << 16 | middle << 8 | low) + np.cumsum(~real) * _CLOCK_PERIOD_US
    if (np.maximum(x, y)[real] >= _SIDE).any():
        raise SnnError(f"{where} has an event outside N-MNIST's {_SIDE} x {_SIDE} pixels")
    channels = ((high >> 7) * _SIDE + y) * _SIDE + x
    return (microseconds[real] / 1000).astype(np.float32), channels[real].astype(np.int16)
