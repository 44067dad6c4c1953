"""The tangent space of correlation matrices, in single precision."""

from collections.abc import Sequence

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.model.fast import decompose_symmetric
from cdonbd_lib.model.matrices import Spectrum, apply_to_eigenvalues, compute_scan_weights, multiply_by_transpose

SHRINKAGES = (0.05, 0.2, 0.6)


def compute_inverse_root(matrix: FloatArray) -> FloatArray:
    """Compute the inverse square root of a symmetric positive definite `matrix`."""
    return apply_to_eigenvalues(matrix, lambda eigenvalues: eigenvalues**-0.5)


class TangentSpace:
    """The map log(W C W) of shrunk correlation matrices C, where W whitens the weighted mean of `spectra`.

    The mean is the geometric midpoint of the arithmetic and harmonic means (pyRiemann's `kullback_sym`), a close
    and non-iterative approximation of the geometric mean.
    """

    def __init__(self, spectra: Sequence[Spectrum], weights: FloatArray, shrinkage: float) -> None:
        self.shrinkage = shrinkage
        arithmetic_mean, mean_inverse = np.zeros((2, *spectra[0].vectors.shape))
        for spectrum, weight in zip(spectra, (weights / weights.sum()).tolist(), strict=True):
            arithmetic_mean += weight * multiply_by_transpose(spectrum.compute_root(shrinkage))
            mean_inverse += weight * multiply_by_transpose(spectrum.compute_root(shrinkage, -1))
        root = apply_to_eigenvalues(arithmetic_mean, np.sqrt)
        mean = root @ compute_inverse_root(root @ mean_inverse @ root) @ root
        self.whitening = compute_inverse_root(mean).astype(np.float32)

    def project(self, spectra: Sequence[Spectrum]) -> FloatArray:
        """Compute tangent vectors, shape (n_scans, n (n + 1) / 2), with the Frobenius norms of the logarithms."""
        upper_indices = np.flatnonzero(np.triu(np.ones_like(self.whitening)))
        entry_weights = np.sqrt(2 - np.eye(len(self.whitening), dtype=np.float32)).take(upper_indices)
        vectors = np.empty((len(spectra), len(entry_weights)), np.float32)
        for vector, spectrum in zip(vectors, spectra, strict=True):
            whitened = multiply_by_transpose(self.whitening @ spectrum.compute_root(self.shrinkage))
            eigenvalues, eigenvectors = decompose_symmetric(whitened)
            logarithm = (eigenvectors * np.log(eigenvalues)) @ eigenvectors.T
            vector[:] = logarithm.take(upper_indices) * entry_weights
        return vectors


def compute_tangent_gram(spectra: Sequence[Spectrum], subject_codes: IntArray, reference: IntArray) -> FloatArray:
    """Compute the Gram matrix (n_scans, n_scans) of the tangent vectors, concatenated over `SHRINKAGES`.

    Only the scans indexed by `reference` determine the origin and the variance of each space, with equal weight
    per subject.
    """
    weights = compute_scan_weights(subject_codes[reference])
    gram = np.zeros((len(spectra), len(spectra)), np.float32)
    for shrinkage in SHRINKAGES:
        vectors = TangentSpace([spectra[row] for row in reference], weights, shrinkage).project(spectra)
        squared_norms = np.einsum("ij,ij->i", vectors, vectors)
        vectors /= np.sqrt(max(np.average(squared_norms[reference], weights=weights), 1e-12))
        gram += vectors @ vectors.T
    return gram


def split_folds_in_half(folds: IntArray) -> list[IntArray]:
    """Return the scan indices of two sets of whole folds. Each fold, largest first, joins the smaller set."""
    halves = [np.empty(0, int)] * 2
    for fold in np.argsort(-np.bincount(folds), kind="stable"):
        smaller, larger = sorted(halves, key=len)
        halves = [np.union1d(smaller, np.flatnonzero(folds == fold)), larger]
    return halves
