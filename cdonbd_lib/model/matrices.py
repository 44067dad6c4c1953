"""Operations on stacks of symmetric matrices, and weighting of repeated scans."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cdonbd_lib._utils.arrays import FloatArray, IntArray


def invert_fisher_z(connectomes: FloatArray) -> FloatArray:
    """Convert Fisher z matrices to correlation matrices with a unit diagonal."""
    return np.where(np.eye(connectomes.shape[-1], dtype=bool), 1.0, np.tanh(connectomes, dtype=float))


def extract_edges(matrices: FloatArray) -> FloatArray:
    """Extract the values above the diagonal, in row-major order.

    Parameters
    ----------
    matrices : ndarray of shape (..., n_regions, n_regions)
        One square matrix, or a stack of them.

    Returns
    -------
    edges : ndarray of shape (..., n_regions * (n_regions - 1) / 2)
        The strict upper triangle of each matrix.

    Examples
    --------
    >>> extract_edges(np.arange(9).reshape(3, 3))
    array([1, 2, 5])
    """
    size = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], size**2).take(_get_edge_indices(size), axis=-1)


@cache
def _get_edge_indices(size: int) -> IntArray:
    """Return the flat indices of the strict upper triangle of a (size, size) matrix."""
    return np.flatnonzero(~np.tri(size, dtype=bool))


def apply_to_eigenvalues(matrices: FloatArray, function: Callable[[FloatArray], FloatArray]) -> FloatArray:
    """Compute V f(Λ) Vᵀ. Negative eigenvalues, which only rounding or thresholding can cause, are clipped to 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors * function(np.maximum(eigenvalues, 0))[..., None, :]) @ eigenvectors.swapaxes(-1, -2)


class Spectrum(NamedTuple):
    """The eigendecomposition V diag(e) Vᵀ of a correlation matrix."""

    values: FloatArray
    vectors: FloatArray

    @classmethod
    def from_connectome(cls, connectome: FloatArray, dtype: type = float) -> Spectrum:
        """Decompose a Fisher z matrix. Thresholding or averaging can cause negative eigenvalues, which become 0."""
        values, vectors = np.linalg.eigh(invert_fisher_z(connectome))
        return cls(np.maximum(values, 0, dtype=dtype), vectors.astype(dtype, copy=False))

    def compute_root(self, shrinkage: float = 0, power: float = 1) -> FloatArray:
        """Compute R such that R Rᵀ = ((1 - shrinkage) C + shrinkage I) ** power, where C is the correlation matrix."""
        return self.vectors * ((1 - shrinkage) * self.values + shrinkage) ** (power / 2)


def multiply_by_transpose(root: FloatArray) -> FloatArray:
    """Compute R Rᵀ, which BLAS does in half the time of a general matrix product."""
    return root @ root.swapaxes(-1, -2)


def align_procrustes(points: FloatArray, reference: FloatArray) -> FloatArray:
    """Rotate or reflect each matrix of `points` (n_subjects, n_nodes, n_dimensions) to best match `reference`."""
    left, _, right = np.linalg.svd(points.swapaxes(-1, -2) @ reference)
    return points @ (left @ right)


def build_subject_averager(subject_codes: np.ndarray) -> sparse.csr_array:
    """Build the sparse matrix of shape (n_subjects, n_scans) that averages each subject's scans."""
    _, subject_indices = np.unique(subject_codes, return_inverse=True)
    scan_indices = np.arange(len(subject_codes))
    return sparse.csr_array((compute_scan_weights(subject_codes), (subject_indices, scan_indices)))


def compute_scan_weights(subject_codes: np.ndarray) -> FloatArray:
    """Compute one weight per scan, such that each subject's weights sum to 1."""
    _, subject_indices, scan_counts = np.unique(subject_codes, return_inverse=True, return_counts=True)
    return 1 / scan_counts[subject_indices]


def select_balanced_scans(subject_codes: np.ndarray) -> IntArray:
    """Return the sorted indices of each subject's first k scans, where k is the minimum scan count of any subject."""
    _, offsets, scan_counts = np.unique(np.sort(subject_codes), return_index=True, return_counts=True)
    scan_order = np.argsort(subject_codes, kind="stable")
    return np.sort(scan_order[offsets[:, None] + np.arange(scan_counts.min())], axis=None)


def flatten(representations: FloatArray) -> FloatArray:
    """Reshape `representations` from (n_subjects, ...) to (n_subjects, n_features)."""
    return representations.reshape(len(representations), -1)


def compute_gram_matrix(representations: FloatArray) -> FloatArray:
    """Compute the Gram matrix of the flattened `representations`, shape (n_subjects, n_subjects)."""
    return multiply_by_transpose(flatten(representations).astype(float))
