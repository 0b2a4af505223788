"""Statistics of binned spike counts. The counts are a sparse matrix, so the work follows the spikes and not the bins.

Sums of counts and of their products are whole numbers, which float64 holds exactly. Rounding therefore enters only in
the last division, and a train whose counts never vary has a variance of exactly zero.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ENTRIES_AT_ONCE = 1 << 22
"""About how many non-zero counts are gathered at a time for chosen pairs, which bounds the working memory."""


def count_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "csr_array":
    """How often each (row, column) occurs. A row is a spike train, and a column is a bin or a sample."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def fano_factors(counts: "csr_array") -> np.ndarray:
    """Each row's variance, without Bessel's correction, over its mean. It is NaN for a row without spikes."""
    sums, spreads = _moments(counts)
    with np.errstate(invalid="ignore"):
        return spreads / (counts.shape[1] * sums)


def correlation_matrix(first: "csr_array", second: "csr_array") -> np.ndarray:
    """Pearson's correlation of every row of `first` with every row of `second`."""
    (sums, spreads), (other_sums, other_spreads) = _moments(first), _moments(second)
    products = (first @ second.T).toarray()
    return _pearson(products, first.shape[1], (sums[:, None], other_sums), (spreads[:, None], other_spreads))


def pair_correlations(first: "csr_array", second: "csr_array", rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Pearson's correlation of row `rows[k]` of `first` with row `other_rows[k]` of `second`, for each k."""
    (sums, spreads), (other_sums, other_spreads) = _moments(first), _moments(second)
    entries = np.diff(first.indptr).astype(np.int64)[rows] + np.diff(second.indptr)[other_rows]
    cuts = np.flatnonzero(np.diff(entries.cumsum() // _ENTRIES_AT_ONCE)) + 1
    parts = zip(np.split(rows, cuts), np.split(other_rows, cuts), strict=True)
    products = np.concatenate([first[i].multiply(second[j]).sum(1) for i, j in parts])
    pair_sums, pair_spreads = (sums[rows], other_sums[other_rows]), (spreads[rows], other_spreads[other_rows])
    return _pearson(products, first.shape[1], pair_sums, pair_spreads)


def _moments(counts: "csr_array") -> tuple[np.ndarray, np.ndarray]:
    """Each row's sum, and its spread: the variance times the squared number of columns."""
    sums = counts.sum(1)
    return sums, counts.shape[1] * counts.power(2).sum(1) - sums**2


def _pearson(
    products: np.ndarray, bins: int, sums: tuple[np.ndarray, np.ndarray], spreads: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Turn sums of products into correlations, in place. They are NaN where either train's counts never vary."""
    products *= bins
    products -= sums[0] * sums[1]
    with np.errstate(invalid="ignore"):
        products /= np.sqrt(spreads[0] * spreads[1])
    return products
