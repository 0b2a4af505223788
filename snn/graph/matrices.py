"""Reads SciPy's and PyTorch's sparse matrices, as [source, target]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.connectivity import Connectivity
from snn.graph.rules import Edges
from snn.units import Quantity, ScaledMatrix, as_regular


def edges_and_values(
    matrix: Any, shape: tuple[int, int], what: str, *, add_repeats: bool = True
) -> tuple[Edges, np.ndarray | Quantity]:
    """The entries that a matrix stores, sorted by row and then by column. Repeated entries add up to one."""
    from scipy import sparse

    if isinstance(matrix, ScaledMatrix):
        edges, values = edges_and_values(matrix.matrix, shape, what, add_repeats=add_repeats)
        return edges, matrix.factor * values
    if tuple(matrix.shape) != shape:
        hint = "; transpose it" if tuple(matrix.shape) == shape[::-1] else ""
        raise SnnError(f"{what}: expected shape {shape}, as [source, target], got {tuple(matrix.shape)}{hint}")
    try:
        rows, columns, values, in_blocks = _entries(matrix)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"it holds {values.dtype}")
        # As floats, so that repeated entries of a narrow type do not overflow.
        values = values.astype(np.float32 if values.dtype == np.float32 else np.float64)
        entries = sparse.coo_array((values, (rows, columns)), shape=shape).tocsr()
    except (ValueError, RuntimeError) as error:
        raise SnnError(f"{what}: expected a valid sparse matrix of real numbers ({error})") from None
    entries.sum_duplicates()
    if entries.nnz < len(values) and not add_repeats:
        raise SnnError(f"{what}: the matrix repeats an entry; list repeated connections with snn.Edges instead")
    if in_blocks:  # their zeros only fill the blocks
        entries.eliminate_zeros()
    if not np.isfinite(entries.data).all():
        raise SnnError(f"{what}: expected finite values, got NaN or infinity")
    return Edges(np.repeat(np.arange(shape[0], dtype=np.int32), np.diff(entries.indptr)), entries.indices), entries.data


def _entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Rows, columns and values, and whether the format stores whole blocks."""
    if not isinstance(matrix, Tensor):
        entries = matrix.tocoo()
        return entries.row, entries.col, entries.data, matrix.format == "bsr"
    if matrix.dense_dim():  # whole rows are stored
        matrix = matrix.to_dense().to_sparse()
    listed = matrix.detach().cpu().to_sparse_coo().coalesce()
    rows, columns = listed.indices().numpy()
    in_blocks = matrix.layout in (torch.sparse_bsr, torch.sparse_bsc)
    return rows, columns, as_regular(listed.values(), "a sparse tensor"), in_blocks


def values_at(matrix: ScaledMatrix, connectivity: Connectivity, what: str) -> np.ndarray:
    """A sparse matrix's value for each weight, in the matrix's unit. Where it has no entry, that is zero."""
    from scipy import sparse

    shape = connectivity.sources, connectivity.targets
    edges, values = edges_and_values(matrix, shape, what, add_repeats=False)
    assert isinstance(values, Quantity)
    entries = sparse.csr_array((values.value, (edges.sources, edges.targets)), shape=shape)
    if connectivity.weight_shape == shape:
        return entries.toarray()
    return np.asarray(entries[connectivity.ends()]) if connectivity.count else np.zeros(0)
