"""Datasets with one feature vector a sample: scikit-learn's digits, MNIST and plain arrays."""

import math
from pathlib import Path

import numpy as np

from snn.errors import SnnError
from snn.storage import check_size, read_array, read_arrays
from snn.storage.compressed import open_unpacked
from snn.storage.files import PathLike
from snn.training.convert.pixel_table import read_pixel_table
from snn.training.convert.splits import Features, Splits, integer_labels


def read_digits() -> Splits:
    """The 1,797 8 x 8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI), scaled to [0, 1]."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return {"train": _features(images, labels, 16, "digits")}


def read_mnist(source: PathLike) -> Splits:
    """MNIST, scaled to [0, 1], from a folder of IDX files, a CSV file or Keras's `mnist.npz`.

    IDX and CSV files may be gzipped or zipped.
    """
    path = Path(source)
    if path.is_dir():
        found = {name: _idx_pair(path, prefix) for name, prefix in (("train", "train"), ("test", "t10k"))}
        return {name: _features(*pair, 255, path) for name, pair in found.items()}
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path, ("x_train", "y_train", "x_test", "y_test"))
        return {name: _features(arrays[f"x_{name}"], arrays[f"y_{name}"], 255, path) for name in ("train", "test")}
    return {"train": _features(*read_pixel_table(path), 255, path)}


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
    with open_unpacked(path) as stream:
        header = stream.read(4 + 4 * axes)
        if header[:4] != bytes((0, 0, 8, axes)) or len(header) < 4 + 4 * axes:
            raise SnnError(f"{path} is not an IDX file of bytes with {axes} axes")
        shape = np.frombuffer(header, ">u4", offset=4).tolist()
        check_size(f"{path}, of shape {tuple(shape)},", math.prod(shape))
        data = stream.read(math.prod(shape) + 1)
    if len(data) != math.prod(shape):
        raise SnnError(f"{path} is truncated or altered: its bytes do not fill the declared shape {tuple(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)
