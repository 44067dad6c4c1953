"""Fused CDON: one Bayesian ridge regression per view, and the sum of their scores.

    w_v(α)   ∝ π_v · p(t | K_v, α) / n_penalties,  against  (1 - π_v) · p(t | no signal)
    f_v(x)   = Σ_α w_v(α) · k_v(x)ᵀ (K_v + αI)⁻¹ t  -  the midpoint between the classes
    score(x) = Σ_v f_v(x)

π_v is the prior probability that view v has a signal, and t is the centered label vector. The other views of the fMRI
scan are largely redundant with the connectome. Their t is therefore the residual of the connectome's leave-one-out
scores, so that no evidence is counted twice.

The "no signal" model scores 0, so the score of a view without evidence shrinks to 0. Each view is fitted on the
subjects who have it, and f_v is 0 for a scan in which it is missing. A missing view is thus evidence for neither
class, even if it is missing more often in one of them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, FoldScores, IntArray, Split
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import limit_blas_threads
from cdonbd_lib.datasets.cohort import MAX_CORRELATION, Cohort
from cdonbd_lib.methods.ridge import (
    PENALTIES,
    CenteredKernel,
    Ridge,
    aggregate_labels,
    average_by_class,
    calibrate,
    count_minority_class,
)
from cdonbd_lib.methods.spectral import CalibratedClassifier, compute_weight_geometry
from cdonbd_lib.model.base import check_connectomes, check_two_classes
from cdonbd_lib.model.matrices import build_subject_averager, extract_edges
from cdonbd_lib.model.training_summary import TrainingSetSummary

SCALES = (0.25, 4.0, 64.0)
LAGS = (1, 2, 3)  # volumes
MIN_AMPLITUDE_STD = 0.01  # below this SD of the log amplitudes, a time series was z-scored and has no amplitude view
MAX_Z_SCORE = 3.0  # a standardized measure is clipped at this magnitude
SOURCE_DESCRIPTIONS = {
    "series": "time series",
    "structural": "structural connectomes",
    "features": "a table of measures",
}


class View(NamedTuple):
    """The specification of a feature vector that depends on a single scan."""

    source: str  # the Cohort field from which it is computed
    signal_prior: float  # prior probability that the view discriminates between the groups
    fits_residuals: bool = False  # derived from the same fMRI scan, so fitted to the connectome's residuals


VIEWS = {
    "connectome": View("connectomes", 1.0),
    "coupling": View("connectomes", 0.2, fits_residuals=True),
    "amplitude": View("series", 0.2, fits_residuals=True),
    "dynamics": View("series", 0.2, fits_residuals=True),
    "structure": View("structural", 0.5),
    "measures": View("features", 0.5),
}


def compute_connectome_views(connectome: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute the "connectome" and "coupling" views of one scan.

    The first holds the cosines of Spectral CDON as Fisher z, standardized within the scan, and their absolute values.
    The second holds what cosines discard: the log norm of each region's weights, which measures its shared signal.
    """
    cosines, norms = compute_weight_geometry(connectome, SCALES)
    z = np.arctanh(cosines.clip(-MAX_CORRELATION, MAX_CORRELATION))
    z -= z.mean(axis=1, keepdims=True)
    z /= np.maximum(z.std(axis=1, keepdims=True), 1e-6)
    return np.concatenate([z, np.abs(z)]).ravel(), np.log(norms[0])


def compute_amplitude(series: FloatArray) -> FloatArray:
    """Compute each region's log SD minus the mean over regions, which cancels the scanner's unit; NaN if z-scored."""
    log_std = np.log(series.std(axis=0, dtype=float))
    return log_std - log_std.mean() if log_std.std() > MIN_AMPLITUDE_STD else np.full_like(log_std, np.nan)


def compute_dynamics(series: FloatArray) -> FloatArray:
    """Compute each region's autocorrelation at `LAGS` minus the mean over regions, which reflects the TR and filter."""
    centered = series - series.mean(axis=0, dtype=float)
    autocovariances = np.array([(centered[lag:] * centered[:-lag]).sum(axis=0) for lag in LAGS])
    autocorrelations = autocovariances / (centered**2).sum(axis=0)
    return (autocorrelations - autocorrelations.mean(axis=1, keepdims=True)).ravel()


def scale_structural(weights: FloatArray) -> FloatArray:
    """Compute log(1 + w / m) of one (n_regions, n_regions) matrix, where m is the median of its nonzero edges.

    Dividing by m removes the unit and the number of seeded streamlines. The logarithm compresses weights that span
    orders of magnitude. An absent edge stays 0, the median edge becomes log 2, and the diagonal is 0.
    A missing matrix (all NaN) stays NaN.
    """
    off_diagonal = weights * (1 - np.eye(len(weights)))
    nonzero = off_diagonal[off_diagonal > 0]
    return np.log1p(off_diagonal / np.median(nonzero)) if nonzero.size else off_diagonal


@limit_blas_threads()
def compute_views(cohort: Cohort, rows: IntArray | None = None) -> dict[str, FloatArray]:
    """Compute every view that at least one of `rows` has, each of shape (n_scans, n_features).

    `rows` defaults to all scans. A scan in which a view is missing gets a row of NaN.
    """
    n_scans, n_regions, _ = cohort.connectomes.shape
    rows = np.arange(n_scans) if rows is None else rows
    views: dict[str, FloatArray] = {
        "connectome": np.empty((len(rows), len(SCALES) * n_regions * (n_regions - 1)), np.float32),
        "coupling": np.empty((len(rows), n_regions)),
    }
    for index, row in enumerate(rows):
        views["connectome"][index], views["coupling"][index] = compute_connectome_views(cohort.connectomes[row])
    if cohort.series is not None:
        views["amplitude"] = np.array([compute_amplitude(cohort.series[row]) for row in rows])
        views["dynamics"] = np.array([compute_dynamics(cohort.series[row]) for row in rows])
    if cohort.structural is not None:
        views["structure"] = np.array([extract_edges(scale_structural(cohort.structural[row])) for row in rows])
    if cohort.features is not None:
        views["measures"] = cohort.features.to_numpy(float)[rows]
    return {name: features for name, features in views.items() if not np.isnan(features).all()}


class Standardizer(NamedTuple):
    """Convert measures in arbitrary units to z-scores of the training scans, and clip outliers."""

    mean: FloatArray
    std: FloatArray  # infinite for a constant measure, whose z-score is then 0

    @classmethod
    def from_measures(cls, measures: FloatArray) -> Self:
        """Estimate the mean and SD of each column of `measures`, ignoring missing values."""
        observed = np.ma.masked_invalid(measures)
        has_variance = np.ma.filled(observed.max(axis=0) > observed.min(axis=0), False)
        return cls(observed.mean(axis=0).filled(0), np.where(has_variance, observed.std(axis=0).filled(0), np.inf))

    def transform(self, measures: FloatArray) -> FloatArray:
        """Standardize `measures`. A missing value is imputed with the mean, but an all-NaN row stays NaN."""
        z_scores = np.nan_to_num((measures - self.mean) / self.std).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        return np.where(np.isnan(measures).all(axis=1, keepdims=True), np.nan, z_scores)


class FusedCDONClassifier(CalibratedClassifier):
    """Classify the scans of a `Cohort` from all of its views.

    The views are "connectome" and "coupling" (from `connectomes`), "amplitude" and "dynamics" (from `series`),
    "structure" (from `structural`) and "measures" (from `features`). Each has a Bayesian ridge regression, and the
    log odds are the sum of their scores, so the model is linear in each view. The estimator is deterministic and has
    no parameters: `fit` weights the views and penalties by marginal likelihood.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Sorted class labels. The second is the positive class.
    views_ : ndarray of shape (n_views,)
        Names of the views in the training cohort.
    view_weights_ : ndarray of shape (n_views,)
        Each view's fraction of the difference between the mean leave-one-out scores of the classes.
    view_sizes_ : ndarray of shape (n_views,)
        Number of features in each view.
    view_intercepts_ : ndarray of shape (n_views,)
        Constant term of each view's score.
    coef_ : ndarray of shape (view_sizes_.sum(),)
        Coefficients of the views, concatenated in the order of `views_`.
    intercept_ : float
        Log odds of `prior_`.
    prior_ : float
        Fraction of the training subjects in the second class.
    measures_ : ndarray of shape (n_measures,)
        Column names of the "measures" view; empty without that view.
    measure_centres_, measure_spreads_ : ndarray of shape (n_measures,)
        Training mean and SD of each measure. The SD of a constant measure is stored as infinity.
    training_ : TrainingSetSummary
        Summary of the training connectomes, used to detect out-of-distribution scans.
    n_features_in_ : int
        Number of regions seen in `fit`.

    Examples
    --------
    >>> from cdonbd_lib import FusedCDONClassifier, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = FusedCDONClassifier().fit(cohort, cohort.participants["group"])
    >>> model.views_.tolist()
    ['connectome', 'coupling', 'amplitude', 'dynamics']
    >>> model.predict_proba(cohort).shape
    (20, 2)
    """

    @limit_blas_threads()
    def fit(self, X: Cohort, y: Any, groups: Any = None) -> Self:
        """Fit a ridge regression on each view, and calibrate the sum of their scores.

        Parameters
        ----------
        X : Cohort
            Training scans.
        y : array-like of shape (n_scans,)
            Labels of two classes, each with at least 2 subjects.
        groups : array-like of shape (n_scans,), optional
            Subject id of each scan. The scans of one subject are averaged. By default, the `participant_id` of `X`.

        Returns
        -------
        self : FusedCDONClassifier
            The fitted estimator.
        """
        connectomes = self._validate_cohort(X, reset=True)
        self.classes_, is_positive = check_two_classes(connectomes, y)
        subject_ids = np.asarray(X.participants["participant_id"] if groups is None else groups)
        check_consistent_length(connectomes, subject_ids)
        views = compute_views(X)
        self.measures_ = np.array([], str)
        standardizer = Standardizer(np.empty(0), np.empty(0))
        if X.features is not None and "measures" in views:
            self.measures_ = np.array(X.features.columns, str)
            standardizer = Standardizer.from_measures(views["measures"])
            views["measures"] = standardizer.transform(views["measures"])
        self.measure_centres_, self.measure_spreads_ = standardizer
        kernels = {name: ViewKernel(features) for name, features in views.items()}
        fits, shares = fuse_views(kernels, is_positive[None], subject_ids, np.arange(len(is_positive)))
        self.views_ = np.array(list(views))
        self.view_weights_ = shares[0]
        self.view_sizes_ = np.array([features.shape[1] for features in views.values()])
        self.view_intercepts_ = np.array([fit.intercept.item() for fit in fits.values()])
        self.coef_ = np.concatenate([_compute_coefficients(fits[name], views[name]) for name in views])
        self._fit_prior(is_positive, subject_ids)
        self.training_ = TrainingSetSummary.from_connectomes(connectomes, subject_ids)
        return self

    def view_scores(self, X: Cohort) -> FloatArray:
        """Compute the contribution of each view to the log odds of each scan.

        Parameters
        ----------
        X : Cohort
            Scans to score. The cohort must have every data source that was used in `fit`.

        Returns
        -------
        scores : ndarray of shape (n_scans, n_views)
            One column per entry of `views_`, with NaN where the view is missing in a scan. The sum of a row's
            other values, plus `intercept_`, is the `decision_function`.

        Examples
        --------
        >>> from cdonbd_lib import FusedCDONClassifier, simulate_cohort
        >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
        >>> model = FusedCDONClassifier().fit(cohort, cohort.participants["group"])
        >>> model.view_scores(cohort).shape
        (20, 4)
        """
        check_is_fitted(self)
        connectomes = self._validate_cohort(X, reset=False)
        views = self._compute_views(X)
        scores = np.full((len(connectomes), len(self.views_)), np.nan)
        coefficients = np.split(self.coef_, np.cumsum(self.view_sizes_)[:-1])
        for index, name in enumerate(self.views_):
            if name in views:
                scores[:, index] = np.einsum("if,f->i", views[name], coefficients[index])
        return scores + self.view_intercepts_

    def decision_function(self, X: Cohort) -> FloatArray:
        """Compute the log odds of the second class.

        Parameters
        ----------
        X : Cohort
            Scans to score. The cohort must have every data source that was used in `fit`.

        Returns
        -------
        log_odds : ndarray of shape (n_scans,)
            A positive value predicts `classes_[1]`.
        """
        return np.nansum(self.view_scores(X), axis=1) + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = tags.input_tags.three_d_array = False  # the input is a Cohort
        return tags

    def _validate_cohort(self, cohort: Cohort, reset: bool) -> FloatArray:
        """Check `cohort` and return its connectomes."""
        if not isinstance(cohort, Cohort):
            raise CdonbdError("Fused CDON requires a Cohort from load_cohort or make_cohort, not an array.")
        return check_connectomes(self, cohort.connectomes, reset)

    def _compute_views(self, cohort: Cohort) -> dict[str, FloatArray]:
        """Compute the views for scoring. A view may be missing in a scan, but a missing data source is an error."""
        for source in {VIEWS[name].source for name in self.views_}:
            if getattr(cohort, source) is None:
                raise CdonbdError(
                    f"The model was fitted with {SOURCE_DESCRIPTIONS[source]}, but the cohort {cohort.name} has none."
                )
        if cohort.features is None or not len(self.measures_):
            return compute_views(replace(cohort, features=None))
        table = cohort.features.rename(columns=str)
        if missing := [name for name in self.measures_ if name not in table]:
            raise CdonbdError(f"`features` is missing {len(missing)} of the model's columns, such as '{missing[0]}'.")
        standardizer = Standardizer(self.measure_centres_, self.measure_spreads_)
        measures = table[list(self.measures_)].to_numpy(float)
        return compute_views(cohort) | {"measures": standardizer.transform(measures)}


class ViewKernel:
    """The linear kernel of one view. The Gram matrix is precomputed only if n_features > n_scans."""

    def __init__(self, features: FloatArray) -> None:
        self.is_observed = ~np.isnan(features[:, 0])
        self.is_gram = features.shape[1] > len(features)
        self.matrix = features @ features.T if self.is_gram else features.astype(float, copy=False)

    def multiply(self, dual: FloatArray, train: IntArray, test: IntArray) -> FloatArray:
        """Compute dual @ K[train, test], shape (n_labelings, n_test_scans)."""
        if self.is_gram:
            return dual @ self.matrix[train[:, None], test]
        return dual @ self.matrix[train] @ self.matrix[test].T


class ViewFit(NamedTuple):
    """A fitted view: score = Σ over `rows` of dual · inner product + intercept, or 0 if the view is missing."""

    rows: IntArray  # indices of the training scans that have the view
    dual: FloatArray  # (n_labelings, n_rows)
    intercept: FloatArray  # (n_labelings, 1)


class Fusion(NamedTuple):
    """A fitted model, whose log-likelihood ratio is the sum of the views' scores."""

    fits: dict[str, ViewFit]
    shares: FloatArray  # (n_labelings, n_views): fraction of the class difference in mean leave-one-out score


def fuse_views(kernels: Mapping[str, ViewKernel], labels: BoolArray, subject_ids: np.ndarray, rows: IntArray) -> Fusion:
    """Fit each row of `labels`, shape (n_labelings, n_scans), on the training `rows`. No other scan is read."""
    training_ids = np.unique(subject_ids[rows])
    subject_labels = aggregate_labels(build_subject_averager(subject_ids[rows]), labels[:, rows])
    fits = {}
    loo_scores = {name: np.zeros(subject_labels.shape) for name in kernels}
    for name, kernel in kernels.items():
        view = VIEWS[name]
        observed_rows = rows[kernel.is_observed[rows]]
        targets = subject_labels - (loo_scores["connectome"] if view.fits_residuals else 0.0)
        has_view = np.isin(training_ids, subject_ids[observed_rows])
        fits[name], loo_scores[name][:, has_view] = _fit_view(
            kernel, observed_rows, subject_ids, subject_labels[:, has_view], targets[:, has_view], view.signal_prior
        )
    # Each view has its own midpoint. A midpoint of the sum would be biased towards the group with more missing views.
    slope = calibrate(np.sum(list(loo_scores.values()), axis=0), subject_labels).slope
    class_means = [average_by_class(scores, subject_labels) for scores in loo_scores.values()]
    differences = np.hstack([np.maximum(positive - negative, 0) for negative, positive in class_means])
    fits = {name: ViewFit(fit.rows, slope * fit.dual, slope * fit.intercept) for name, fit in fits.items()}
    return Fusion(fits, differences / np.maximum(differences.sum(axis=1, keepdims=True), 1e-300))


def _fit_view(
    kernel: ViewKernel,
    rows: IntArray,
    subject_ids: np.ndarray,
    subject_labels: BoolArray,
    targets: FloatArray,
    signal_prior: float,
) -> tuple[ViewFit, FloatArray]:
    """Return f_v, and the leave-one-out score of each subject who has the view."""
    can_fit = count_minority_class(subject_labels) >= 2
    if not can_fit.any():
        null_fit = ViewFit(rows, np.zeros((len(targets), len(rows))), np.zeros((len(targets), 1)))
        return null_fit, np.zeros_like(targets)
    averager = build_subject_averager(subject_ids[rows])
    if kernel.is_gram:
        matrix, scale, offsets = CenteredKernel.from_gram(kernel.matrix, rows, averager)
        ridge = Ridge.from_kernel(matrix)
    else:
        features = averager @ kernel.matrix[rows]
        mean = features.mean(axis=0)
        centered = features - mean
        scale = max((centered**2).sum() / len(centered), 1e-12)
        offsets = features @ mean
        ridge = Ridge.from_features(centered / np.sqrt(scale))
    targets = targets - targets.mean(axis=1, keepdims=True)
    weights = can_fit[:, None] * compute_posterior(ridge.compute_log_evidence(targets), signal_prior)
    loo_scores = ridge.predict_leave_one_out(targets, weights)
    dual = ridge.solve_dual(targets, weights) / scale
    midpoint = np.mean(average_by_class(loo_scores, subject_labels), axis=0)
    return ViewFit(rows, dual @ averager, -(dual @ offsets)[:, None] - midpoint), loo_scores - midpoint


def compute_posterior(log_evidence: FloatArray, signal_prior: float) -> FloatArray:
    """Compute the probability of each penalty, shape (n_labelings, n_penalties). The remainder is p(no signal)."""
    with np.errstate(divide="ignore"):
        log_no_signal = np.full((len(log_evidence), 1), np.log(1 - signal_prior))
    log_signal = log_evidence + np.log(signal_prior / len(PENALTIES))
    return softmax(np.hstack([log_signal, log_no_signal]), axis=1)[:, :-1]


def _compute_coefficients(fit: ViewFit, features: FloatArray) -> FloatArray:
    """Compute Σ dual · features one scan at a time, because a copy of the rows could take gigabytes."""
    terms = (dual * features[row] for dual, row in zip(fit.dual[0], fit.rows, strict=True))
    return sum(terms, np.zeros(features.shape[1]))


class FusedScorer:
    """A scorer of the classifier's log-likelihood ratios on any fold of the scans `rows`."""

    @limit_blas_threads()
    def __init__(self, cohort: Cohort, rows: IntArray) -> None:
        views = compute_views(cohort, rows)
        self.measures = views.pop("measures", None)
        self.kernels = {name: ViewKernel(features) for name, features in views.items()}

    def __call__(self, split: Split) -> FoldScores:
        """Score the test scans. The details hold each view's share and the number of scans in which it is missing."""
        kernels = dict(self.kernels)
        if self.measures is not None:
            standardizer = Standardizer.from_measures(self.measures[split.train])
            kernels["measures"] = ViewKernel(standardizer.transform(self.measures))
        fits, shares = fuse_views(kernels, split.labels, split.subject_codes, split.train)
        scores = np.zeros((len(split.labels), len(split.test)))
        for name, fit in fits.items():
            has_view = kernels[name].is_observed[split.test]
            scores[:, has_view] += kernels[name].multiply(fit.dual, fit.rows, split.test[has_view]) + fit.intercept
        n_missing = np.array([(~kernel.is_observed).sum() for kernel in kernels.values()])
        return FoldScores(scores, {"view": np.array(list(kernels)), "share": shares[0], "lacking": n_missing})
