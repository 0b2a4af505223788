"""Generated files in the layouts that SHD and N-MNIST are published in."""

import h5py
import numpy as np


def write_heidelberg(path, seconds, units, labels, time_type=np.float16):
    with h5py.File(path, "w") as file:
        for name, rows, dtype in (("times", seconds, time_type), ("units", units, np.uint16)):
            ragged = file.create_dataset(f"spikes/{name}", (len(rows),), h5py.vlen_dtype(dtype))
            for index, row in enumerate(rows):
                ragged[index] = np.array(row, dtype)
        file["labels"] = np.array(labels, np.uint16)
        file["extra/speaker"] = np.zeros(len(labels), np.uint16)


def nmnist_bytes(*events):
    """From (x, y, polarity, microseconds)."""
    return b"".join((x << 32 | y << 24 | p << 23 | t).to_bytes(5, "big") for x, y, p, t in events)
