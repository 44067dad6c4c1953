"""Spectral CDON: CDON-BD without sampling noise, from the closed-form pooled weights of a denoising autoencoder.

The readout is ridge regression, averaged over bands of scales and over penalties by their marginal likelihood:

    K_b      = the mean, over the scales s of band b, of K_s / mean(diag K_s)
    w(b, α)  ∝ p(t | K_b, α)
    score(x) = Σ w(b, α) · k_b(x)ᵀ (K_b + αI)⁻¹ t

K_s is the centered Gram matrix of the training subjects at scale s, k_b(x) holds the inner products of a new scan
with those subjects, and t is the centered label vector.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.distance import squareform
from scipy.special import expit, logit, softmax
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, FoldScores, IntArray, Split
from cdonbd_lib._utils.parallel import limit_blas_threads
from cdonbd_lib.methods.ridge import CenteredKernel, Ridge, aggregate_labels, calibrate
from cdonbd_lib.model.base import BinaryClassifier, ConnectomeInputMixin, check_connectomes, check_two_classes
from cdonbd_lib.model.matrices import Spectrum, build_subject_averager, extract_edges, multiply_by_transpose
from cdonbd_lib.model.training_summary import TrainingSetSummary

SCALES = (0.25, 1.0, 4.0, 16.0, 64.0)
BAND_WIDTH = 3  # adjacent scales per band
MAX_MULTIBAND_SUBJECTS = 2000  # above this number of subjects, the eigendecompositions dominate the run time


def compute_weight_geometry(connectome: FloatArray, scales: Sequence[float]) -> tuple[FloatArray, FloatArray]:
    """Compute the cosines (n_scales, n_edges) and the norms (n_scales, n_regions) of the regions' weight vectors.

    The optimal tied linear autoencoder under noise of variance λ has W Wᵀ = C (C + λI)⁻¹. With C = V diag(e) Vᵀ, its
    weights are W = V diag(√(e / (e + λ))).
    """
    eigenvalues, eigenvectors = Spectrum.from_connectome(connectome)
    gains = eigenvalues / np.add.outer(scales, eigenvalues)
    norms = np.sqrt(gains @ (eigenvectors**2).T)
    cosines = []
    for gain, norm in zip(gains, norms, strict=True):
        unit_weights = (eigenvectors * np.sqrt(gain) / norm[:, None]).astype(np.float32)
        cosines.append(extract_edges(multiply_by_transpose(unit_weights)))
    return np.array(cosines), norms


@limit_blas_threads()
def compute_spectral_edges(
    connectomes: FloatArray | Sequence[FloatArray], scales: Sequence[float] = SCALES
) -> FloatArray:
    """Compute the cosine between the weight vectors of each pair of regions, shape (n_scales, n_scans, n_edges)."""
    n_regions = len(connectomes[0])
    features = np.empty((len(scales), len(connectomes), n_regions * (n_regions - 1) // 2), np.float32)
    for index, connectome in enumerate(connectomes):
        features[:, index], _ = compute_weight_geometry(connectome, scales)
    return features


class CalibratedClassifier(BinaryClassifier):
    """Base class of the classifiers whose `decision_function` returns calibrated log odds."""

    def predict_proba(self, X: Any) -> FloatArray:
        """Compute class probabilities, calibrated for the training prevalence of the second class, `prior_`.

        Parameters
        ----------
        X : array-like or Cohort
            Scans, of the same type as in `fit`.

        Returns
        -------
        probabilities : ndarray of shape (n_scans, 2)
            One column per class, in the order of `classes_`.
        """
        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def _fit_prior(self, is_positive: BoolArray, subject_ids: np.ndarray) -> None:
        """Set `prior_` to the fraction of subjects in the positive class, and `intercept_` to its log odds."""
        _, first_scan_indices = np.unique(subject_ids, return_index=True)
        self.prior_ = float(is_positive[first_scan_indices].mean())
        self.intercept_ = float(logit(self.prior_))


@dataclass(eq=False, repr=False)
class SpectralCDONClassifier(ConnectomeInputMixin, CalibratedClassifier):
    """Classify Fisher z connectomes from the closed-form weights of a denoising autoencoder.

    The features are the cosines between the regions' weight vectors at each scale, and the readout is Bayesian ridge
    regression. The estimator is deterministic, and `fit` weights its scales and penalties by marginal likelihood.

    Parameters
    ----------
    scales : sequence of float, default=(0.25, 1.0, 4.0, 16.0, 64.0)
        Candidate noise variances λ. Each must be positive and finite.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Sorted class labels. The second is the positive class.
    coef_ : ndarray of shape (n_scales, n_edges)
        Coefficient of each cosine in the log odds.
    intercept_ : float
        Constant term of the log odds, including the log odds of `prior_`.
    prior_ : float
        Fraction of the training subjects in the second class.
    scale_weights_ : ndarray of shape (n_scales,)
        Posterior weight of each scale. The weights sum to 1, and are equal above 2,000 training subjects.
    region_importance_ : ndarray of shape (n_regions,)
        Each region's fraction of the difference between the mean scores of the classes.
    training_ : TrainingSetSummary
        Summary of the training connectomes, used to detect out-of-distribution scans.
    n_features_in_ : int
        Number of regions seen in `fit`.

    Examples
    --------
    >>> from cdonbd_lib import SpectralCDONClassifier, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> model.predict_proba(cohort.connectomes).shape
    (20, 2)
    >>> model.scale_weights_.shape, model.region_importance_.shape
    ((5,), (90,))
    """

    scales: Sequence[float] = SCALES

    @limit_blas_threads()
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the readout and its calibration.

        Parameters
        ----------
        X : array-like of shape (n_scans, n_regions, n_regions)
            Symmetric Fisher z connectomes.
        y : array-like of shape (n_scans,)
            Labels of two classes, each with at least 2 subjects.
        groups : array-like of shape (n_scans,), optional
            Subject id of each scan. The scans of one subject are averaged. By default, each scan is one subject.

        Returns
        -------
        self : SpectralCDONClassifier
            The fitted estimator.
        """
        if np.ndim(self.scales) != 1 or not len(self.scales) or not all(0 < scale < np.inf for scale in self.scales):
            raise ValueError(f"`scales` must be a sequence of positive numbers, got {self.scales!r}.")
        X = check_connectomes(self, X, reset=True)
        self.classes_, is_positive = check_two_classes(X, y)
        check_consistent_length(X, groups)
        features = compute_spectral_edges(X, self.scales)
        rows = np.arange(len(X))
        subject_ids = rows if groups is None else np.asarray(groups)
        grams = map(multiply_by_transpose, features)
        solution = Readout(grams, len(features), subject_ids, rows).solve(is_positive[None])
        self.coef_ = np.einsum("si,sie->se", solution.dual[:, 0], features)
        self.scale_weights_ = solution.scale_weights[0]
        self._fit_prior(is_positive, subject_ids)
        self.intercept_ += solution.intercept.item()
        self.training_ = TrainingSetSummary.from_connectomes(X, groups)
        signed_weights = np.where(is_positive, 1 / is_positive.sum(), -1 / (~is_positive).sum())
        mean_difference = np.einsum("i,sie->se", signed_weights, features)
        contributions = squareform(np.einsum("se,se->e", self.coef_, mean_difference))
        self.region_importance_ = contributions.sum(axis=0) / (contributions.sum() or 1)
        return self

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the log odds of the second class.

        Parameters
        ----------
        X : array-like of shape (n_scans, n_regions, n_regions)
            Symmetric Fisher z connectomes.

        Returns
        -------
        log_odds : ndarray of shape (n_scans,)
            A positive value predicts `classes_[1]`.
        """
        check_is_fitted(self)
        features = compute_spectral_edges(check_connectomes(self, X, reset=False), self.scales)
        return np.einsum("sie,se->i", features, self.coef_) + self.intercept_


class Solution(NamedTuple):
    """A fitted readout: log-likelihood ratio = Σ over scales and training scans of dual · inner product + intercept."""

    dual: FloatArray  # (n_scales, n_labelings, n_training_scans)
    intercept: FloatArray  # (n_labelings, 1)
    scale_weights: FloatArray  # (n_labelings, n_scales)


def build_bands(n_scales: int, n_subjects: int) -> FloatArray:
    """Return the weight of each scale in each band, shape (n_bands, n_scales).

    A large training set gets a single band of all scales, which saves two eigendecompositions.
    """
    width = n_scales if n_subjects > MAX_MULTIBAND_SUBJECTS else min(BAND_WIDTH, n_scales)
    return np.mean([np.eye(n_scales - width + 1, n_scales, shift) for shift in range(width)], axis=0)


class Readout:
    """The label-independent part of the readout, computed once so that each label permutation is cheap.

    `grams` yields the Gram matrix of all scans at each scale. Only the training `rows` are read.
    """

    def __init__(self, grams: Iterable[FloatArray], n_scales: int, subject_ids: np.ndarray, rows: IntArray) -> None:
        self.rows = rows
        self.averager = build_subject_averager(subject_ids[rows])
        n_subjects = self.averager.shape[0]
        self.bands = build_bands(n_scales, n_subjects)
        self.kernel_scales = np.empty(n_scales)
        self.offsets = np.empty((n_scales, n_subjects))
        kernels = np.zeros((len(self.bands), n_subjects, n_subjects), np.float32)
        for index, gram in enumerate(grams):
            matrix, self.kernel_scales[index], self.offsets[index] = CenteredKernel.from_gram(gram, rows, self.averager)
            for band in np.flatnonzero(self.bands[:, index]):
                kernels[band] += float(self.bands[band, index]) * matrix
        del matrix, gram  # 100 MB each at 5,000 subjects
        self.ridges = [Ridge.from_kernel(kernel) for kernel in kernels]

    def solve(self, labels: BoolArray) -> Solution:
        """Fit each row of `labels`, shape (n_labelings, n_scans)."""
        subject_labels = aggregate_labels(self.averager, labels[:, self.rows])
        targets = subject_labels - subject_labels.mean(axis=1, keepdims=True)
        weights = softmax([ridge.compute_log_evidence(targets) for ridge in self.ridges], axis=(0, 2))
        weighted_ridges = list(zip(self.ridges, weights, strict=True))
        loo_scores = np.sum([ridge.predict_leave_one_out(targets, weight) for ridge, weight in weighted_ridges], axis=0)
        slope, midpoint = calibrate(loo_scores, subject_labels)
        band_duals = slope * np.array([ridge.solve_dual(targets, weight) for ridge, weight in weighted_ridges])
        scale_duals = np.tensordot((self.bands / self.kernel_scales).T, band_duals, 1)
        intercept = -np.einsum("sli,si->l", scale_duals, self.offsets)[:, None] - slope * midpoint
        scale_weights = weights.sum(axis=2).T @ self.bands
        return Solution(np.array([dual @ self.averager for dual in scale_duals]), intercept, scale_weights)


@limit_blas_threads()
def build_spectral_scorer(connectomes: FloatArray | Sequence[FloatArray]) -> Callable[[Split], FoldScores]:
    """Return a scorer of the classifier's log-likelihood ratios on any fold. All folds share the Gram matrices."""
    return partial(_score_fold, multiply_by_transpose(compute_spectral_edges(connectomes)))


def _score_fold(grams: FloatArray, split: Split) -> FoldScores:
    """Score the test scans. The detail "fitted" holds the first labeling's scores of all scans, up to a constant."""
    dual, intercept, _ = Readout(grams, len(grams), split.subject_codes, split.train).solve(split.labels)
    test_grams = (gram[split.test].take(split.train, axis=1).T for gram in grams)
    scores = sum(map(np.matmul, dual, test_grams, strict=True), intercept)
    padded_dual = np.zeros(grams.shape[:2])
    padded_dual[:, split.train] = dual[:, 0]
    return FoldScores(scores, {"fitted": np.einsum("si,sij->j", padded_dual, grams)[None]})
