"""The comparison methods without a neural network: per-scan features, and SVMs on them."""

from typing import Any, Self

import numpy as np
from scipy.stats import entropy
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray, Split
from cdonbd_lib.methods.logistic import compute_leave_one_out_errors
from cdonbd_lib.model.base import BinaryClassifier
from cdonbd_lib.model.matrices import (
    Spectrum,
    align_procrustes,
    extract_edges,
    multiply_by_transpose,
    select_balanced_scans,
)
from cdonbd_lib.model.templates import TemplateClassifier

KERNEL_WEIGHTS = (0.5, 0.25, 0.75, 0.0, 1.0)  # of the functional kernel; ordered so that ties favor an even mixture


def compute_function_entropy(connectome: FloatArray, n_bins: int = 20) -> FloatArray:
    """Compute the entropy of the correlation histogram of each region and of the whole brain: (n_regions + 1,)."""
    bin_indices = np.minimum(((np.tanh(connectome) + 1) / 2 * n_bins).astype(int), n_bins - 1)
    counts = np.array([np.bincount(np.delete(row, region), minlength=n_bins) for region, row in enumerate(bin_indices)])
    return entropy(np.vstack([counts, counts.sum(axis=0)]), axis=1)


def compute_variability(series: FloatArray, window_length: int = 20) -> FloatArray:
    """Compute each region's temporal, then spatial, variability over non-overlapping windows: (2 * n_regions,)."""
    n_volumes, n_regions = series.shape
    n_windows = max(n_volumes // window_length, 3)
    windows = series[: n_volumes // n_windows * n_windows].reshape(n_windows, -1, n_regions)
    correlations = multiply_by_transpose(_normalize_rows(windows.swapaxes(1, 2)))
    profiles = correlations[:, ~np.eye(n_regions, dtype=bool)].reshape(n_windows, n_regions, -1)
    temporal = _average_correlations(profiles.transpose(1, 0, 2))
    spatial = _average_correlations(profiles.transpose(1, 2, 0))
    return 1 - np.concatenate([temporal, spatial])


def _normalize_rows(rows: FloatArray) -> FloatArray:
    """Center `rows` and scale them to unit norm, along the last axis."""
    centered = rows - rows.mean(axis=-1, keepdims=True)
    return centered / np.maximum(np.linalg.norm(centered, axis=-1, keepdims=True), 1e-12)


def _average_correlations(matrices: FloatArray) -> FloatArray:
    """Average the correlations between the rows of each matrix: (n_matrices, n_rows, n_columns) to (n_matrices,)."""
    n_rows = matrices.shape[1]
    return ((_normalize_rows(matrices).sum(axis=1) ** 2).sum(axis=-1) - n_rows) / (n_rows * (n_rows - 1))


def fit_regression_weights(connectome: FloatArray, l1: float = 0.05, l2: float = 0.25) -> FloatArray:
    """Fit an elastic net of each standardized region on all others, by accelerated proximal gradient descent.

    Column j holds the coefficients for region j. The loss depends on the time series only through their correlations.
    """
    correlations = multiply_by_transpose(Spectrum.from_connectome(connectome).compute_root()).astype(np.float32)
    step_size = 1 / (np.linalg.eigvalsh(correlations)[-1] + l2)
    convergence_rate = np.sqrt(step_size * l2)
    momentum = (1 - convergence_rate) / (1 + convergence_rate)
    weights = lookahead = np.zeros_like(correlations)
    for _ in range(int(8 / convergence_rate)):
        updated = lookahead - step_size * (correlations @ lookahead - correlations + l2 * lookahead)
        updated -= np.clip(updated, -step_size * l1, step_size * l1)  # soft threshold
        np.fill_diagonal(updated, 0)
        lookahead = updated + momentum * (updated - weights)
        weights = updated
    return weights


def compute_regression_connectivity(connectome: FloatArray) -> FloatArray:
    """Compute the symmetrized elastic-net weights, shape (n_edges,)."""
    weights = fit_regression_weights(connectome)
    return extract_edges(weights + weights.T) / 2


def embed_nodes(connectome: FloatArray, n_components: int = 10) -> FloatArray:
    """Compute node vectors, shape (n_regions, n_components), whose inner products best approximate the correlations."""
    return Spectrum.from_connectome(connectome).compute_root()[:, -n_components:]


class AlignedTemplates(BinaryClassifier):
    """nSEAL: a template classifier on node embeddings that are aligned to the embedding of the mean network."""

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Fit the reference embedding and the templates on `X`, shape (n_scans, n_regions, n_components)."""
        eigenvalues, eigenvectors = np.linalg.eigh(np.tensordot(X, X, ((0, 2), (0, 2))) / len(X))
        self.reference_ = (eigenvectors * np.sqrt(np.abs(eigenvalues)))[:, -X.shape[2] :]
        self.model_ = TemplateClassifier().fit(align_procrustes(X, self.reference_), y)
        self.classes_ = self.model_.classes_
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        return self.model_.decision_function(align_procrustes(X, self.reference_))


def compute_clustering(connectome: FloatArray) -> FloatArray:
    """Compute each region's weighted clustering coefficient over the positive correlations."""
    roots = np.cbrt(np.maximum(np.tanh(connectome), 0))
    degrees = (roots > 0).sum(axis=1)
    return (roots @ roots * roots).sum(axis=1) / np.maximum(degrees * (degrees - 1), 1)


def compute_strength(connectome: FloatArray) -> FloatArray:
    """Compute each region's mean Fisher z."""
    return connectome.mean(axis=1)


class PooledScaler:
    """Center each feature, and divide all by one pooled standard deviation.

    Scaling each feature separately would amplify a tract that is present in only a few training subjects.
    """

    def __init__(self, X_train: FloatArray) -> None:
        self.mean = X_train.mean(axis=0)
        self.std = float(np.sqrt(X_train.var(axis=0).mean())) or 1.0

    def transform(self, X: FloatArray) -> FloatArray:
        """Center and scale `X` with the training statistics."""
        return (X - self.mean) / self.std


def score_mean_kernel(views: list[FloatArray], kind: str, C: float, split: Split) -> FloatArray:
    """Score the test scans with an SVM on the mean of the views' kernels. All labelings share the kernels."""
    train = _select_training_scans(split)
    kernel = np.mean([_compute_kernel(view[train], view[split.test], kind) for view in views], axis=0)
    return np.array([_score_svm(kernel, y_train, C) for y_train in split.labels[:, train]])


def score_two_kernels(functional: FloatArray, structural: FloatArray, split: Split) -> FloatArray:
    """Score the test scans with an SVM on a mixture of two kernels.

    Each labeling uses the mixture with the lowest leave-one-family-out error.
    """
    train = _select_training_scans(split)
    labels = split.labels[:, train]
    functional_kernel = _compute_kernel(functional[train], functional[split.test], "pooled")
    structural_kernel = _compute_kernel(structural[train], structural[split.test], "pooled")
    mixtures = [weight * functional_kernel + (1 - weight) * structural_kernel for weight in KERNEL_WEIGHTS]
    errors = [
        compute_leave_one_out_errors(mixture[: len(train)], labels, split.family_codes[train]).min(axis=0)
        for mixture in mixtures
    ]
    best_indices = np.argmin(errors, axis=0)
    return np.array([_score_svm(mixtures[index], y, 10) for index, y in zip(best_indices, labels, strict=True)])


def _select_training_scans(split: Split) -> IntArray:
    """Return the indices of an equal number of training scans per subject."""
    return split.train[select_balanced_scans(split.subject_codes[split.train])]


def _compute_kernel(X_train: FloatArray, X_test: FloatArray, kind: str) -> FloatArray:
    """Compute a kernel of shape (n_train + n_test, n_train).

    `kind` is "linear" or "rbf" on standardized features, or "pooled" for an RBF kernel after `PooledScaler`.
    """
    scaler = PooledScaler(X_train) if kind == "pooled" else StandardScaler().fit(X_train)
    scaled = scaler.transform(np.vstack([X_train, X_test])).astype(float)
    kernel_function = linear_kernel if kind == "linear" else rbf_kernel
    return kernel_function(scaled, scaled[: len(X_train)])


def _score_svm(kernel: FloatArray, y_train: BoolArray, C: float) -> FloatArray:
    """Fit a class-balanced SVM on the training rows of `kernel`, and score its test rows."""
    train_kernel, test_kernel = np.split(kernel, [len(y_train)])
    svm = SVC(C=C, kernel="precomputed", class_weight="balanced")
    return svm.fit(train_kernel, y_train).decision_function(test_kernel)
