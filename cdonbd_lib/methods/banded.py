"""Inverses of K + αI for several α, from one reduction K = Q B Qᵀ to a block tridiagonal matrix B.

An eigendecomposition reduces K to a tridiagonal matrix first, by matrix-vector products that memory bandwidth limits.
The reduction to blocks, and every solve with B + αI = L Lᵀ, consists of matrix products.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.interrupts import check_cancelled

BLOCK_SIZE = 128
ROWS_PER_UPDATE = 384  # bounds the temporary array of an update, which is then reused from the processor's cache


def reduce_to_band(matrix: FloatArray) -> FloatArray:
    """Reduce the symmetric `matrix` in place by block Householder reflections, and return Q.

    Afterwards, its blocks on and directly below the diagonal are those of B. Its other entries are unspecified.
    """
    factorize_qr = get_lapack_funcs("geqrt", (matrix,))
    reflections = []  # each is I - V T Vᵀ, on the rows from `start`
    for start in range(BLOCK_SIZE, len(matrix), BLOCK_SIZE):
        check_cancelled()
        panel = matrix[start:, start - BLOCK_SIZE : start]
        rank = min(panel.shape)
        packed, triangle, _ = factorize_qr(rank, panel)
        panel[:] = np.triu(packed)
        vectors = np.tril(packed[:, :rank], -1) + np.eye(len(panel), rank, dtype=matrix.dtype)
        scaled_vectors = vectors @ np.triu(triangle)
        trailing = matrix[start:, start:]
        products = trailing @ scaled_vectors
        products -= vectors @ (scaled_vectors.T @ products / 2)
        _subtract_product(trailing, np.hstack([vectors, products]), np.hstack([products, vectors]).T)
        reflections.append((start, vectors, scaled_vectors))
    basis = np.eye(len(matrix), dtype=matrix.dtype)
    for start, vectors, scaled_vectors in reversed(reflections):
        _subtract_product(basis[start:, start:], scaled_vectors, vectors.T @ basis[start:, start:])
    return basis


def _subtract_product(matrix: FloatArray, left: FloatArray, right: FloatArray) -> None:
    for start in range(0, len(matrix), ROWS_PER_UPDATE):
        matrix[start : start + ROWS_PER_UPDATE] -= left[start : start + ROWS_PER_UPDATE] @ right


class _BlockRow(NamedTuple):
    """The nonzero blocks in one block row of L."""

    columns: slice  # of the diagonal block
    inverse: FloatArray  # of the diagonal block
    coupling: FloatArray  # the block to its left


class BandCholesky:
    """The factor L of B + `shift` · I, where `band` holds B as `reduce_to_band` leaves it.

    Attributes
    ----------
    log_determinant : float
        Of B + `shift` · I.
    """

    def __init__(self, band: FloatArray, shift: float) -> None:
        self.log_determinant = 0.0
        self._block_rows = []
        previous_columns = slice(0, 0)
        inverse = np.empty((0, 0))
        for start, stop in pairwise([*range(0, len(band), BLOCK_SIZE), len(band)]):
            columns = slice(start, stop)
            coupling = band[columns, previous_columns] @ inverse.T
            diagonal = np.linalg.cholesky(band[columns, columns] + shift * np.eye(stop - start) - coupling @ coupling.T)
            inverse = np.linalg.inv(diagonal)
            self.log_determinant += 2 * np.log(diagonal.diagonal()).sum()
            self._block_rows.append(_BlockRow(columns, inverse.astype(band.dtype), coupling.astype(band.dtype)))
            previous_columns = columns

    def solve_lower(self, vectors: FloatArray) -> FloatArray:
        """Compute L⁻¹ x for each row x of `vectors`."""
        solutions = np.empty_like(vectors)
        block = vectors[:, :0]
        for columns, inverse, coupling in self._block_rows:
            solutions[:, columns] = block = (vectors[:, columns] - block @ coupling.T) @ inverse.T
        return solutions

    def solve(self, vectors: FloatArray) -> FloatArray:
        """Compute (L Lᵀ)⁻¹ x for each row x of `vectors`."""
        solutions = self.solve_lower(vectors)
        correction: FloatArray | float = 0.0
        for columns, inverse, coupling in reversed(self._block_rows):
            solutions[:, columns] = block = (solutions[:, columns] - correction) @ inverse
            correction = block @ coupling
        return solutions
