"""Readers that turn published datasets into snapshots. Each returns its splits by name, for `write_splits`."""

from snn.training.convert.audio import read_word
from snn.training.convert.events import read_nmnist, read_shd
from snn.training.convert.images import read_digits, read_mnist, read_plain_arrays
from snn.training.convert.splits import SPLITS, Events, Features, PaddedSequences, Splits, write_splits
from snn.training.convert.spoken_digits import read_spoken_digits

__all__ = [
    "SPLITS",
    "Events",
    "Features",
    "PaddedSequences",
    "Splits",
    "read_digits",
    "read_mnist",
    "read_nmnist",
    "read_plain_arrays",
    "read_shd",
    "read_spoken_digits",
    "read_word",
    "write_splits",
]
