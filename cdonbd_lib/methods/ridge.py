"""Calibrated Bayesian ridge regression for many targets, from one decomposition that is independent of the labels.

K is the Gram matrix of the centered features of n subjects, scaled to unit mean squared norm. t is a centered target
and α a penalty. The fitted values are H t, with H = K (K + αI)⁻¹. K is in single precision, like the features.

Labels, targets and scores have shape (n_labelings, n_subjects). A labeling is the true labels or one permutation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib.methods.banded import BandCholesky, reduce_to_band
from cdonbd_lib.model.fast import decompose_symmetric

MIN_RELATIVE_VARIANCE = 1e-4  # relative to the squared mean; float32 inner products have a relative error up to 1e-6
PENALTIES = np.logspace(-2, 1.5, 15)
MIN_BAND_SUBJECTS = 2000  # from this size, `BandRidge` is faster than an eigendecomposition
NEGLIGIBLE_WEIGHT = 1e-9  # relative to a labeling's largest weight; far below the precision of float32


class Ridge(ABC):
    """Ridge regression at all `PENALTIES`, from a decomposition K = V B Vᵀ with an orthogonal `basis` V."""

    basis: FloatArray

    @staticmethod
    def from_kernel(kernel: FloatArray) -> Ridge:
        """Decompose K, of shape (n_subjects, n_subjects). A large `kernel` is overwritten."""
        return BandRidge(kernel) if len(kernel) >= MIN_BAND_SUBJECTS else EigenRidge(*decompose_symmetric(kernel))

    @staticmethod
    def from_features(features: FloatArray) -> Ridge:
        """Decompose K = X Xᵀ through Xᵀ X, which is smaller if n_features < n_subjects."""
        eigenvalues, axes = np.linalg.eigh(features.T @ features)
        is_nonzero = eigenvalues > 1e-9
        return EigenRidge(eigenvalues[is_nonzero], features @ (axes[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])))

    def compute_log_evidence(self, targets: FloatArray) -> FloatArray:
        """Compute log p(t | α) - log p(t | no signal), shape (n_labelings, n_penalties).

        For t ~ N(0, σ² (I + K / α)) with unknown σ², it equals ½ log det(I - H) - ½ (n - 1) log(1 - tᵀ H t / tᵀ t).
        """
        sum_of_squares = np.maximum((targets**2).sum(axis=1, keepdims=True), 1e-12)
        explained_fraction = self._compute_explained_squares(self._project(targets)) / sum_of_squares
        return (self._compute_log_determinants() - (targets.shape[1] - 1) * np.log1p(-explained_fraction)) / 2

    def solve_dual(self, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Compute the dual coefficients Σ_α weight · (K + αI)⁻¹ t, shape (n_labelings, n_subjects).

        The score of a new subject is their product with that subject's centered inner products.
        """
        dual = self._reconstruct(self._solve(self._project(targets), weights)).astype(float)
        # The mean is only rounding error, but uncentered inner products would amplify it.
        return dual - dual.mean(axis=1, keepdims=True)

    def predict_leave_one_out(self, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Compute Σ_α weight · leave-one-out score in closed form, shape (n_labelings, n_subjects).

        The leave-one-out residual of subject i is (t - H t)ᵢ / (1 - 1/n - Hᵢᵢ). Omitting subject i also shifts the
        mean target by -tᵢ / (n - 1). That shift would bias the score against the subject's class, and is removed.
        """
        n_subjects = targets.shape[1]
        shifted_targets = weights.sum(axis=1, keepdims=True) * targets * n_subjects / (n_subjects - 1)
        return shifted_targets - self._compute_leave_one_out_residuals(targets, weights)

    def _project(self, targets: FloatArray) -> FloatArray:
        return targets.astype(self.basis.dtype, copy=False) @ self.basis

    def _reconstruct(self, components: FloatArray) -> FloatArray:
        return components.astype(self.basis.dtype, copy=False) @ self.basis.T

    @abstractmethod
    def _compute_log_determinants(self) -> FloatArray:
        """Compute log det(I - H), shape (n_penalties,)."""

    @abstractmethod
    def _compute_explained_squares(self, components: FloatArray) -> FloatArray:
        """Compute tᵀ H t from `components` Vᵀ t, shape (n_labelings, n_penalties)."""

    @abstractmethod
    def _solve(self, components: FloatArray, weights: FloatArray) -> FloatArray:
        """Compute Σ_α weight · (B + αI)⁻¹ Vᵀ t."""

    @abstractmethod
    def _compute_leave_one_out_residuals(self, targets: FloatArray, weights: FloatArray) -> FloatArray:
        """Compute Σ_α weight · leave-one-out residual."""


class EigenRidge(Ridge):
    """`Ridge` from the eigenpairs of K, so that B is diagonal. Those with eigenvalue 0 may be omitted."""

    def __init__(self, eigenvalues: FloatArray, eigenvectors: FloatArray) -> None:
        self.basis = eigenvectors
        self.gains = 1 / (np.maximum(eigenvalues[:, None], 0, dtype=float) + PENALTIES)  # 1 / (e + α)
        self.filter_factors = 1 - PENALTIES * self.gains  # e / (e + α), shape (n_components, n_penalties)

    def _compute_log_determinants(self) -> FloatArray:
        return np.log1p(-self.filter_factors).sum(axis=0)

    def _compute_explained_squares(self, components: FloatArray) -> FloatArray:
        return components**2 @ self.filter_factors

    def _solve(self, components: FloatArray, weights: FloatArray) -> FloatArray:
        return components * (weights @ self.gains.T)

    def _compute_leave_one_out_residuals(self, targets: FloatArray, weights: FloatArray) -> FloatArray:
        components = self._project(targets)
        leverages = self.basis**2 @ self.filter_factors.astype(self.basis.dtype)
        # Each term costs a product with V. All leverages vary similarly with α, so a few terms cover the 15 penalties.
        subject_factors, penalty_factors = _decompose_low_rank(1 / (1 - 1 / len(leverages) - leverages))
        residuals = weights @ penalty_factors.T @ subject_factors * targets
        for subject_factor, penalty_factor in zip(subject_factors, penalty_factors, strict=True):
            fitted = self._reconstruct(components * (weights * penalty_factor @ self.filter_factors.T))
            fitted *= subject_factor
            residuals -= fitted
        return residuals


class BandRidge(Ridge):
    """`Ridge` with a block tridiagonal B, which is faster to compute, and I - H = α V (B + αI)⁻¹ Vᵀ."""

    def __init__(self, kernel: FloatArray) -> None:
        self.basis = reduce_to_band(kernel)
        self.factors = [BandCholesky(kernel, penalty) for penalty in PENALTIES]

    def _compute_log_determinants(self) -> FloatArray:
        return len(self.basis) * np.log(PENALTIES) - [factor.log_determinant for factor in self.factors]

    def _compute_explained_squares(self, components: FloatArray) -> FloatArray:
        inverse_forms = np.column_stack([_sum_squares(factor.solve_lower(components)) for factor in self.factors])
        return _sum_squares(components)[:, None] - PENALTIES * inverse_forms

    def _solve(self, components: FloatArray, weights: FloatArray) -> FloatArray:
        solutions = np.zeros(components.shape)
        for index, rows in _find_weighted_labelings(weights):
            solutions[rows] += weights[rows, index, None] * self.factors[index].solve(components[rows])
        return solutions

    def _compute_leave_one_out_residuals(self, targets: FloatArray, weights: FloatArray) -> FloatArray:
        components = self._project(targets)
        residuals = np.zeros(targets.shape)
        for index, rows in _find_weighted_labelings(weights):
            factor = self.factors[index]
            inverse_diagonal = _sum_squares(factor.solve_lower(self.basis))
            duals = self._reconstruct(factor.solve(components[rows]))
            denominators = inverse_diagonal - 1 / (len(self.basis) * PENALTIES[index])
            residuals[rows] += weights[rows, index, None] * duals / denominators
        return residuals


def _sum_squares(rows: FloatArray) -> FloatArray:
    return np.vecdot(rows, rows).astype(float)


def _find_weighted_labelings(weights: FloatArray) -> Iterator[tuple[int, IntArray]]:
    """Yield each penalty's index with the labelings in which it has a weight. Many subjects leave few penalties."""
    is_weighted = weights > NEGLIGIBLE_WEIGHT * weights.max(axis=1, keepdims=True)
    for index in np.flatnonzero(is_weighted.any(axis=0)).tolist():
        yield index, np.flatnonzero(is_weighted[:, index])


def _decompose_low_rank(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return U and W with few rows, such that Uᵀ W is the positive `matrix` to a precision of eps^(2/3)."""
    column_means = matrix.mean(axis=0)
    left, singular_values, right = np.linalg.svd(matrix / column_means, full_matrices=False)
    is_significant = singular_values > singular_values[0] * np.finfo(matrix.dtype).eps ** (2 / 3)
    return (left * singular_values).T[is_significant], (right * column_means)[is_significant]


class Calibration(NamedTuple):
    """The map log-likelihood ratio = slope · (score - midpoint). Both fields have shape (n_labelings, 1)."""

    slope: FloatArray
    midpoint: FloatArray


def aggregate_labels(averager: sparse.csr_array, labels: BoolArray) -> BoolArray:
    """Convert labels per scan to labels per subject, with `averager` of shape (n_subjects, n_scans)."""
    mean_labels = labels @ averager.T
    if (np.abs(mean_labels - mean_labels.round()) > 1e-9).any():
        raise ValueError("All scans of a subject must have the same class.")
    return mean_labels > 0.5


def count_minority_class(labels: BoolArray) -> IntArray:
    """Count the subjects in the smaller class of each labeling."""
    return np.minimum(labels.sum(axis=1), (~labels).sum(axis=1))


def average_by_class(scores: FloatArray, labels: BoolArray) -> list[FloatArray]:
    """Return the mean score of the negative and of the positive class, each (n_labelings, 1); 0 for an empty class."""
    return [
        (scores * mask).sum(axis=1, keepdims=True) / np.maximum(mask.sum(axis=1, keepdims=True), 1)
        for mask in (~labels, labels)
    ]


def calibrate(scores: FloatArray, labels: BoolArray) -> Calibration:
    """Fit the map from `scores` to log-likelihood ratios, for two normal distributions of equal variance.

    The slope is the difference between the class means over the variance. The difference is estimated by its
    posterior mean given that it is positive, SE · (z + φ(z) / Φ(z)) with z = observed difference / SE.
    Noise therefore shrinks the scores towards 0 and never reverses their sign.
    """
    if (count_minority_class(labels) < 2).any():
        raise ValueError("Each class must have at least 2 subjects.")
    n_subjects = labels.shape[1]
    n_positives = labels.sum(axis=1, keepdims=True)
    negative_mean, positive_mean = average_by_class(scores, labels)
    deviations = scores - np.where(labels, positive_mean, negative_mean)
    variance = np.maximum((deviations**2).sum(axis=1, keepdims=True) / (n_subjects - 2), 1e-12)
    standard_error = np.sqrt(variance * (1 / n_positives + 1 / (n_subjects - n_positives)))
    z = (positive_mean - negative_mean) / standard_error
    difference = standard_error * (z + np.exp(-(z**2) / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi))
    return Calibration(np.maximum(difference, 0) / variance, (negative_mean + positive_mean) / 2)


class CenteredKernel(NamedTuple):
    """The Gram matrix of subjects whose features are centered and scaled to unit mean squared norm."""

    matrix: FloatArray
    scale: float  # mean squared norm before scaling
    offsets: FloatArray  # inner product of each subject with the mean, which centering subtracted

    @classmethod
    def from_gram(cls, gram: FloatArray, rows: IntArray, averager: sparse.csr_array) -> Self:
        """Build the kernel from `rows` of the Gram matrix of all scans. `averager` averages the scans by subject."""
        matrix = gram.take(rows, axis=0).take(rows, axis=1).astype(np.float32, copy=False)
        is_identity = averager.shape[0] == len(rows) and np.array_equal(averager.indices, np.arange(len(rows)))
        if not is_identity:
            averager = averager.astype(np.float32)
            matrix = averager @ (averager @ matrix).T
        offsets = matrix.mean(axis=0, dtype=float)
        matrix -= offsets  # in place: the matrix takes 100 MB at 5,000 subjects
        matrix -= (offsets - offsets.mean())[:, None]
        scale = float(matrix.diagonal().mean())
        if scale <= MIN_RELATIVE_VARIANCE * offsets.mean():
            scale = np.inf  # the features are constant, and scaling would amplify rounding errors
        matrix /= scale
        return cls(matrix, scale, offsets)
