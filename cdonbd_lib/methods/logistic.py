"""Tuned L2 logistic regression on a Gram matrix, batched over labelings of the same subjects."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import expit
from sklearn.utils.extmath import randomized_range_finder

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray, Split
from cdonbd_lib.methods.ridge import CenteredKernel
from cdonbd_lib.model.fast import decompose_symmetric
from cdonbd_lib.model.matrices import build_subject_averager

C_GRID = np.logspace(0, 3, 7)  # inverse regularization strengths, for features of unit mean squared norm
CURVATURE = 0.1  # a typical p (1 - p): logistic regression with C approximates ridge with penalty 1 / (C p (1 - p))
MAX_TUNING_SUBJECTS = 1500  # the best C hardly depends on n_subjects, and the cost of tuning is cubic in it
MAX_PRECONDITIONER_RANK = 100
TOLERANCE = 1e-5  # gradient norm, relative to the initial gradient norm


def score_logistic(gram: FloatArray, split: Split) -> FloatArray:
    """Compute the signed distances of the test scans from the decision boundary, shape (n_labelings, n_test_scans).

    `gram` is the Gram matrix of all scans. Each labeling uses the C that minimizes `compute_leave_one_out_errors`.
    Unlike log odds, distances keep their scale when C changes, so that the folds can be pooled in one ROC curve.
    """
    subject_codes = split.subject_codes[split.train]
    averager = build_subject_averager(subject_codes)
    kernel, scale, offsets = CenteredKernel.from_gram(gram, split.train, averager)
    test_kernel = (averager @ gram[np.ix_(split.train, split.test)]).T - offsets
    test_kernel = (test_kernel - test_kernel.mean(axis=1, keepdims=True)) / scale
    first_scan_indices = split.train[np.unique(subject_codes, return_index=True)[1]]
    labels = split.labels[:, first_scan_indices]
    family_codes = split.family_codes[first_scan_indices]

    sample = _sample_tuning_subjects(family_codes)
    errors = compute_leave_one_out_errors(kernel[np.ix_(sample, sample)], labels[:, sample], family_codes[sample])
    train_kernel = kernel + 1  # a constant feature provides the intercept
    train_kernel[np.diag_indices_from(train_kernel)] += 1e-4  # rounding can make eigenvalues slightly negative
    duals = fit_duals(train_kernel, labels, C_GRID[errors.argmin(axis=0)])
    weight_norms = np.sqrt(_compute_row_dots(duals.astype(np.float32) @ train_kernel, duals))
    return duals @ (test_kernel + 1).T / weight_norms


def _sample_tuning_subjects(family_codes: IntArray) -> IntArray:
    """Return the indices of all subjects, or of a fixed sample of about `MAX_TUNING_SUBJECTS` in whole families."""
    shuffled_codes = np.random.default_rng(0).permutation(np.unique(family_codes))
    n_families = int(np.ceil(len(shuffled_codes) * MAX_TUNING_SUBJECTS / len(family_codes)))
    return np.flatnonzero(np.isin(family_codes, shuffled_codes[:n_families]))


def compute_leave_one_out_errors(kernel: FloatArray, labels: BoolArray, family_codes: IntArray) -> FloatArray:
    """Compute the balanced leave-one-family-out squared error of ridge regression, shape (len(C_GRID), n_labelings).

    With A = (K + λ I)⁻¹, the residuals of family f are exactly (A_ff)⁻¹ (A y)_f, so one eigendecomposition suffices.
    """
    means = kernel.mean(axis=0)
    centered = kernel - means - means[:, None] + means.mean()
    # Subtracting 1 sorts the intercept's direction first. It is dropped, so that the intercept is not penalized.
    eigenvalues, eigenvectors = decompose_symmetric(centered - 1)
    eigenvalues = np.maximum(eigenvalues[1:], 0)
    eigenvectors = eigenvectors[:, 1:]
    rows, columns = np.nonzero(family_codes[:, None] == family_codes)
    gains = 1 / (eigenvalues + 1 / (CURVATURE * C_GRID[:, None])).astype(kernel.dtype)
    blocks = gains @ (eigenvectors[rows] * eigenvectors[columns]).T
    components = labels @ eigenvectors
    weights = compute_balanced_weights(labels)
    errors = []
    for gain, block in zip(gains, blocks, strict=True):
        factorization = splu(sparse.csc_array((block, (rows, columns))))
        residuals = factorization.solve(eigenvectors @ (components * gain).T).T
        errors.append((weights * residuals**2).mean(axis=1))
    return np.array(errors)


def compute_balanced_weights(labels: BoolArray) -> FloatArray:
    """Compute sample weights with mean 1 and an equal sum in both classes, along the last axis."""
    prevalence = labels.mean(axis=-1, keepdims=True)
    return 0.5 / np.where(labels, prevalence, 1 - prevalence)


def fit_duals(kernel: FloatArray, labels: BoolArray, C: FloatArray) -> FloatArray:
    """Find the duals a that minimize Σ balanced log loss(K a) + aᵀ K a / 2C, for each row of `labels` and its `C`.

    An iteration costs one product with K, which all labelings share. Convergence is tested for each labeling.
    """
    duals = np.empty(labels.shape)
    active_rows = np.arange(len(labels))
    zeros = np.zeros(labels.shape)
    ones = np.ones((len(labels), 1))
    solver = _Solver(labels, compute_balanced_weights(labels), 1 / C[:, None], zeros, zeros, zeros, zeros, zeros, ones)
    preconditioner = _Preconditioner.from_kernel(kernel)
    thresholds = TOLERANCE**2 * solver.run_iteration(kernel, preconditioner)
    while len(active_rows):
        is_active = solver.run_iteration(kernel, preconditioner) > thresholds[active_rows]
        if not is_active.all():
            duals[active_rows[~is_active]] = solver.duals[~is_active]
            active_rows = active_rows[is_active]
            solver = _Solver(*(array[is_active] for array in vars(solver).values()))
    return duals


class _Preconditioner(NamedTuple):
    """Approximate leading eigenpairs of K, whose large eigenvalues would slow convergence several times."""

    eigenvalues: FloatArray
    eigenvectors: FloatArray
    products: FloatArray  # K @ eigenvectors

    @classmethod
    def from_kernel(cls, kernel: FloatArray) -> Self:
        rank = min(MAX_PRECONDITIONER_RANK, len(kernel) // 4 + 1)
        basis = randomized_range_finder(kernel, size=rank, n_iter=1, random_state=0)
        products = (kernel @ basis).astype(float)
        eigenvalues, rotation = np.linalg.eigh(basis.T @ products)
        return cls(eigenvalues, basis @ rotation, products @ rotation)


@dataclass
class _Solver:
    """Preconditioned Polak-Ribière conjugate gradients on the weights Xᵀ a. Every field has one row per labeling."""

    labels: BoolArray
    sample_weights: FloatArray
    penalty: FloatArray
    duals: FloatArray
    scores: FloatArray  # K @ duals
    direction: FloatArray
    score_direction: FloatArray  # K @ direction
    gradient: FloatArray
    squared_norm: FloatArray  # of the gradient

    def run_iteration(self, kernel: FloatArray, preconditioner: _Preconditioner) -> FloatArray:
        """Run one iteration, and return the squared norm of the gradient at its starting point."""
        eigenvalues, eigenvectors, products = preconditioner
        probabilities = expit(self.scores)
        gradient = self.sample_weights * (probabilities - self.labels) + self.penalty * self.duals
        score_gradient = gradient.astype(kernel.dtype) @ kernel
        curvatures = self.sample_weights * probabilities * (1 - probabilities)
        # Along a leading eigenvector with eigenvalue λ, scale the gradient by 1 / (1 + C λ mean curvature).
        damping = score_gradient @ eigenvectors / (eigenvalues + self.penalty / curvatures.mean(1, keepdims=True))
        ascent = gradient - damping @ eigenvectors.T
        score_ascent = score_gradient - damping @ products.T
        beta = np.maximum(_compute_row_dots(gradient - self.gradient, score_ascent), 0) / self.squared_norm
        self.gradient = gradient
        self.squared_norm = _compute_row_dots(gradient, score_ascent)
        self.direction = beta * self.direction - ascent
        self.score_direction = beta * self.score_direction - score_ascent
        curvature = _compute_row_dots(curvatures, self.score_direction**2)
        curvature += self.penalty * _compute_row_dots(self.direction, self.score_direction)
        newton_step = -_compute_row_dots(self.direction, score_gradient) / np.maximum(curvature, 1e-300)
        # The curvature grows at most e-fold per unit change in a score, so this damped step never overshoots.
        max_change = np.abs(self.score_direction).max(axis=1, keepdims=True) + 1e-300
        step_size = np.sign(newton_step) * np.log1p(np.abs(newton_step) * max_change) / max_change
        self.duals = self.duals + step_size * self.direction
        self.scores = self.scores + step_size * self.score_direction
        return self.squared_norm[:, 0]


def _compute_row_dots(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute the dot product of each pair of corresponding rows, shape (n_rows, 1)."""
    return np.einsum("ij,ij->i", left, right)[:, None]
