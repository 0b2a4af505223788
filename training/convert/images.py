"""Datasets with one feature vector a sample: scikit-learn's digits, MNIST and plain arrays."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from snn.errors import SnnError
from snn.storage import check_size, read_array, read_arrays
from snn.storage.files import PathLike, existing_file
from snn.training.convert.splits import Features, Splits, integer_labels

_PIXELS = 28 * 28
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error)


def read_digits() -> Splits:
    """The 1,797 8 x 8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI), scaled to [0, 1]."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return {"train": _features(images, labels, 16, "digits")}


def read_mnist(source: PathLike) -> Splits:
    """MNIST, scaled to [0, 1], from a folder of IDX files, a CSV file or Keras's `mnist.npz`. Gzip is read as is."""
    path = Path(source)
    if path.is_dir():
        found = {name: _idx_pair(path, prefix) for name, prefix in (("train", "train"), ("test", "t10k"))}
        return {name: _features(*pair, 255, path) for name, pair in found.items()}
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path, ("x_train", "y_train", "x_test", "y_test"))
        return {name: _features(arrays[f"x_{name}"], arrays[f"y_{name}"], 255, path) for name in ("train", "test")}
    return {"train": _features(*_csv(existing_file(path)), 255, path)}


def read_plain_arrays(
    features: PathLike, labels: PathLike | None = None, *, scale: float = 1.0, sequences: bool = False
) -> Splits:
    """Two NPY files, or one NPZ with `features` and `labels`. Each sample is flattened and divided by `scale`.

    With `sequences`, the features are (samples, time, ...), and each step is flattened.
    """
    if Path(features).suffix.lower() != (".npz" if labels is None else ".npy"):
        raise SnnError(f"{features}: expected FEATURES.npy LABELS.npy, or one NPZ; write them with numpy.save")
    if not 0 < scale < math.inf:
        raise SnnError(f"scale must be a positive number; got {scale}")
    if labels is None:
        values, classes = read_arrays(features, ("features", "labels")).values()
    else:
        values, classes = read_array(features), read_array(labels)
    if sequences and values.ndim < 3:
        raise SnnError(f"{features}: expected sequences shaped (samples, time, channels), got {values.shape}")
    flat = _features(values, classes, scale, features if labels is None else f"{features} with {labels}")
    return {"train": Features(flat.labels, flat.features.reshape(*values.shape[:2], -1)) if sequences else flat}


def _features(values: np.ndarray, labels: np.ndarray, scale: float, source: object) -> Features:
    if values.ndim < 2 or values.dtype.kind not in "biuf" or not values.size:
        raise SnnError(f"{source}: expected numbers shaped (samples, ...), got {values.dtype} of shape {values.shape}")
    if not np.isfinite(values).all():
        raise SnnError(f"{source}: features must be finite; found NaN or infinity")
    scaled = np.divide(values.reshape(len(values), -1), scale, dtype=np.float32)
    return Features(integer_labels(labels, len(values), source), scaled)


def _idx_pair(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    arrays = []
    for kind, axes in (("images", 3), ("labels", 1)):
        files = sorted(filter(Path.is_file, folder.rglob(f"{prefix}-{kind}?idx{axes}-ubyte*")))
        if not files:
            raise SnnError(f"{folder} lacks {prefix}-{kind}-idx{axes}-ubyte, with or without .gz")
        if len({file.parent for file in files}) > 1:
            raise SnnError(f"{folder} holds several copies of MNIST's files ({', '.join(map(str, files))}); name one")
        arrays.append(_idx(files[0], axes))
    return arrays[0], arrays[1]


def _idx(path: Path, axes: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            header = stream.read(4 + 4 * axes)
            if header[:4] != bytes((0, 0, 8, axes)) or len(header) < 4 + 4 * axes:
                raise SnnError(f"{path} is not an IDX file of bytes with {axes} axes")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            check_size(f"{path}, of shape {tuple(shape)},", math.prod(shape))
            data = stream.read(math.prod(shape) + 1)
    except _DAMAGE as error:
        raise SnnError(f"{path} is truncated or altered ({error})") from None
    if len(data) != math.prod(shape):
        raise SnnError(f"{path} is truncated or altered: its bytes do not fill the declared shape {tuple(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _csv(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and labels from rows of 785 numbers, with the label first or last and an optional header."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            header = any(cell.strip('" ')[:1].isalpha() for cell in stream.readline().split(","))
            stream.seek(0)
            table = np.loadtxt(stream, np.float32, delimiter=",", skiprows=int(header), ndmin=2, quotechar='"')
    except (ValueError, *_DAMAGE) as error:
        raise SnnError(f"{path} is truncated, altered or not a CSV file of numbers ({error})") from None
    if table.shape[1] != _PIXELS + 1:
        raise SnnError(f"{path}: expected {_PIXELS} pixels and a label in each row, got {table.shape[1]} columns")
    # The first and last pixels are corners, which are blank in MNIST.
    first, last = (0 < table[:, column].max() <= 9 for column in (0, -1))
    if first == last:
        raise SnnError(f"{path}: cannot tell whether the first or the last column is the label; use `snn data arrays`")
    pixels, labels = (table[:, 1:], table[:, 0]) if first else (table[:, :-1], table[:, -1])
    if pixels.min() < 0 or not 1 < pixels.max() <= 255:
        raise SnnError(f"{path}: expected pixels in 0-255, got {pixels.min():g} to {pixels.max():g}")
    return pixels, labels
