"""Generated files in the layouts that SHD, N-MNIST and the spoken digits are published in."""

import h5py
import numpy as np
from scipy.io import wavfile
from scipy.signal import chirp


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


def glide(start_hz, end_hz, seconds=0.3):
    """A tone at 8 kHz that fades in, moves from one pitch to another, and fades out."""
    time = np.arange(round(seconds * 8000)) / 8000
    return 0.8 * chirp(time, start_hz, seconds, end_hz) * np.sin(np.pi * time / seconds) ** 2


def write_spoken_digits(folder):
    """Ten takes by two speakers. A 0 is a rising tone and a 1 is the same backwards, so only their timing differs."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for speaker in ("ann", "mary_jo"):
        for take in range(10):
            rising = glide(rng.uniform(300, 500), rng.uniform(2000, 3000), rng.uniform(0.2, 0.4))
            for digit, sound in enumerate((rising, rising[::-1])):
                wavfile.write(folder / f"{digit}_{speaker}_{take}.wav", 8000, (sound * 2**15).astype(np.int16))
    return folder
