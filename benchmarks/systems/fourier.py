"""What the peers that convolve through a Fourier transform share."""

import numpy as np

from benchmarks.layers.workloads import Delayed
from benchmarks.workloads import Array


def length(workload: Delayed) -> int:
    """The least power of two at which no delay wraps round to the start."""
    return 1 << (workload.steps + workload.longest - 1).bit_length()


def matrices(length: int) -> tuple[Array, Array]:
    """The DFT of a real signal as a (part, time) matrix, and its inverse. Each frequency has two parts in a row:
    real, then imaginary. For short signals a product with these can be faster than an FFT."""
    spectra = np.fft.rfft(np.eye(length), axis=0)
    forward = np.stack([spectra.real, spectra.imag], 1).reshape(-1, length)
    units = np.eye(len(spectra))
    inverse = np.stack([np.fft.irfft(units * part, length, axis=0) for part in (1, 1j)], 2).reshape(length, -1)
    return forward.astype(np.float32), inverse.astype(np.float32)
