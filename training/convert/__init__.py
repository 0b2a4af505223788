"""Readers that turn published datasets into snapshots. Each returns its splits by name, for `write_splits`."""

from snn.training.convert.events import read_nmnist, read_shd
from snn.training.convert.images import read_digits, read_mnist, read_plain_arrays
from snn.training.convert.splits import SPLITS, Events, Features, Splits, write_splits

__all__ = [
    "SPLITS",
    "Events",
    "Features",
    "Splits",
    "read_digits",
    "read_mnist",
    "read_nmnist",
    "read_plain_arrays",
    "read_shd",
    "write_splits",
]
