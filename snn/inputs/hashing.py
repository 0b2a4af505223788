"""Random bits as a function of a key and a count, for compiled loops. All of it rounds the same on every machine."""

import numpy as np
from numba.extending import register_jitable

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
helper = register_jitable(error_model="numpy")  # a check for division by zero would stop loops from vectorising


@helper
def child(key: np.uint64, index: int) -> np.uint64:
    """Output `index` of SplitMix64 (Steele, Lea and Flood 2014), seeded with `key`."""
    z = key + _GOLDEN * np.uint64(index) + _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def uniform(key: np.uint64, index: int) -> float:
    """Draw `index` of the stream with this key, as a float64 in [0, 1)."""
    return np.int64(child(key, index) >> np.uint64(11)) * 2.0**-53


@helper
def _mix32(x: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser. Unlike a 64-bit hash, it vectorises on every CPU."""
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    x = np.uint32((x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ (x >> np.uint32(16)))


@helper
def word(low: np.uint32, high: np.uint32, index: int) -> np.uint32:
    """Draw `index` of the stream with this key."""
    return _mix32(np.uint32(_mix32(np.uint32(low + np.uint32(index * 0x9E3779B9))) ^ high))


@helper
def fraction(bits: np.uint32) -> np.float32:
    """In (0, 1]."""
    return (np.float32(np.int32(bits >> np.uint32(1))) + np.float32(0.5)) * np.float32(2.0**-31)


@helper
def log(x: np.float32) -> np.float32:
    """The logarithm to float32 accuracy, by the series of 2 atanh(s). Unlike the library's, it vectorises."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # leaves a mantissa in [sqrt(1/2), sqrt(2))
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    z = s * s
    series = np.float32(2) + z * (np.float32(2 / 3) + z * (np.float32(2 / 5) + z * np.float32(2 / 7)))
    return np.float32(exponent) * np.float32(0.6931471805599453) + s * series
