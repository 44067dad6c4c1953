"""The metrics of Eq. 13 and the AUC, their 95% confidence intervals, and paired differences between methods.

Every subject counts once, regardless of the number of scans.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.metrics import roc_curve
from statsmodels.stats.proportion import proportion_confint

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib.model.matrices import build_subject_averager

METRICS = ("acc", "sen", "spe", "auc")
Z_95 = 1.959964
N_RESAMPLES = 1000
# In cross-validation each pair of subjects contributes twice: each trains the model that tests the other. With no
# effect, that doubles a linear model's variance. The remainder is a margin for training on nine tenths of the sample.
# benchmarks/intervals.py measures the coverage.
CV_VARIANCE_INFLATION = 2.4

Interval = tuple[float, float]


class Predictions(NamedTuple):
    """Decision scores and true labels, with the grouping of the scans that their statistics require."""

    y_true: BoolArray  # (n_repeats, n_scans)
    scores: FloatArray  # (n_repeats, n_scans); a score above 0 predicts the positive group
    subject_codes: IntArray
    family_codes: IntArray | None = None
    strata: IntArray | None = None  # the AUC compares only subjects of the same stratum
    cross_validated: bool = True  # False for an independent test set

    def aggregate_by_subject(self) -> Predictions:
        """Return one column per subject, with the mean score of the subject's scans."""
        first_scans = np.unique(self.subject_codes, return_index=True)[1]
        subject_codes = np.arange(len(first_scans))
        return self._replace(
            y_true=self.y_true[:, first_scans],
            scores=self.scores @ build_subject_averager(self.subject_codes).T,
            subject_codes=subject_codes,
            family_codes=subject_codes if self.family_codes is None else self.family_codes[first_scans],
            strata=None if self.strata is None else self.strata[first_scans],
        )

    @classmethod
    def stack(cls, runs: Sequence[Predictions]) -> Predictions:
        """Concatenate several `runs` on the same scans, as additional repeats."""
        y_true = np.vstack([run.y_true for run in runs])
        return runs[0]._replace(y_true=y_true, scores=np.vstack([run.scores for run in runs]))

    @property
    def inflation(self) -> float:
        """The variance of an estimate, relative to its variance with independent scores."""
        return CV_VARIANCE_INFLATION if self.cross_validated else 1.0

    @property
    def cluster_codes(self) -> IntArray:
        """The independent sampling units: families if they are known, otherwise subjects."""
        return self.subject_codes if self.family_codes is None else self.family_codes

    def compute_effective_size(self, weights: np.ndarray) -> float:
        """Compute Kish's effective sample size for `weights`, with each family as one unit."""
        totals = np.bincount(self.cluster_codes, weights)
        return float(totals.sum() ** 2 / (totals**2).sum())


def compute_weighted_auc(
    y_true: BoolArray, scores: FloatArray, weights: np.ndarray, strata: IntArray | None
) -> FloatArray:
    """Compute each row's AUC over weighted pairs within a stratum. Strata are pooled with Mantel-Haenszel weights."""
    strata = np.zeros(y_true.shape[-1], int) if strata is None else strata
    numerator = denominator = np.zeros(1)
    for stratum in np.unique(strata):
        mask = strata == stratum
        concordant, positives, negatives = _count_pairs(y_true[..., mask], scores[..., mask], weights[..., mask])
        size = np.maximum(positives + negatives, 1e-300)
        numerator = numerator + concordant / size
        denominator = denominator + positives * negatives / size
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _count_pairs(y_true: BoolArray, scores: FloatArray, weights: np.ndarray) -> tuple[FloatArray, ...]:
    """Return per row the total weight of concordant pairs (ties count half), of positives, and of negatives."""
    ranks = rankdata(scores, "dense", axis=-1).astype(int) - 1
    ranks, y_true, weights = np.broadcast_arrays(np.atleast_2d(ranks), y_true, weights)
    bins = (ranks + ranks.shape[1] * np.arange(len(ranks))[:, None]).ravel()
    positives, negatives = (
        np.bincount(bins, (weights * mask).ravel(), ranks.size).reshape(ranks.shape) for mask in (y_true, ~y_true)
    )
    negatives_below = negatives.cumsum(axis=1) - negatives / 2
    return (positives * negatives_below).sum(axis=1), positives.sum(axis=1), negatives.sum(axis=1)


def compute_auc(predictions: Predictions) -> FloatArray:
    """Compute the subject-level AUC of each row of `predictions`."""
    subjects = predictions.aggregate_by_subject()
    return compute_weighted_auc(subjects.y_true, subjects.scores, np.ones(len(subjects.subject_codes)), subjects.strata)


def compute_accuracy(predictions: Predictions) -> FloatArray:
    """Compute the subject-level accuracy of each row of `predictions`."""
    return _is_correct(predictions.aggregate_by_subject()).mean(axis=1)


def _is_correct(predictions: Predictions) -> BoolArray:
    return (predictions.scores > 0) == predictions.y_true


def compute_comparison_weights(y_true: BoolArray, weights: np.ndarray, strata: IntArray | None) -> FloatArray:
    """Compute each subject's contribution to `compute_weighted_auc`, which is 0 in a stratum with a single group."""
    strata = np.zeros(len(y_true), int) if strata is None else strata
    positives, negatives = (np.bincount(strata, weights * mask)[strata] for mask in (y_true, ~y_true))
    return weights * np.where(y_true, negatives, positives) / np.maximum(positives + negatives, 1e-300)


def compute_auc_interval(auc: float, subjects: Predictions, weights: np.ndarray) -> Interval:
    """Compute the confidence interval of a weighted `auc`, from the subject-level predictions `subjects`."""
    if np.isnan(auc):
        return np.nan, np.nan
    y_true = subjects.y_true[0]
    contributions = compute_comparison_weights(y_true, weights, subjects.strata)
    n_positive = subjects.compute_effective_size(contributions * y_true)
    n_negative = subjects.compute_effective_size(contributions * ~y_true)
    return _inflate_interval(auc, compute_newcombe_interval(auc, n_positive, n_negative), subjects.inflation)


def summarize_predictions(predictions: Predictions) -> dict[str, float]:
    """Return the subject count `n`, and each metric with its confidence bounds `_low` and `_high`.

    Repeats are averaged, and do not narrow an interval.
    """
    subjects = predictions.aggregate_by_subject()
    y_true = subjects.y_true
    is_correct = _is_correct(subjects)
    values = {}
    intervals = {}
    for name, mask in {"acc": np.ones_like(y_true), "sen": y_true, "spe": ~y_true}.items():
        value = np.nan
        interval = np.nan, np.nan
        if mask.any():
            value = float(is_correct[mask].mean())
            interval = compute_wilson_interval(value, subjects.compute_effective_size(mask[0]))
        values[name] = value
        intervals[name] = _inflate_interval(value, interval, subjects.inflation)
    n_subjects = len(subjects.subject_codes)
    values["auc"] = float(compute_auc(subjects).mean())
    intervals["auc"] = compute_auc_interval(values["auc"], subjects, np.ones(n_subjects))
    values["balanced_acc"] = (values["sen"] + values["spe"]) / 2
    intervals["balanced_acc"] = _average_intervals(values["sen"], intervals["sen"], values["spe"], intervals["spe"])
    row: dict[str, float] = {"n": n_subjects}
    for name, interval in intervals.items():
        row |= build_interval_columns(name, values[name], interval)
    return row


def build_interval_columns(name: str, value: float, interval: Interval) -> dict[str, float]:
    """Return the table columns `name`, `name`_low and `name`_high."""
    low, high = interval
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def compute_permutation_p(observed: FloatArray | float, null: FloatArray) -> FloatArray:
    """Compute the fraction of permutations (axis 0 of `null`, plus the true labels) that reach `observed`."""
    return ((null >= observed - 1e-12).sum(axis=0) + 1) / (len(null) + 1)


def compute_wilson_interval(proportion: float, sample_size: float) -> Interval:
    """Compute the Wilson score interval, which does not collapse for a `proportion` near 0 or 1."""
    low, high = proportion_confint(proportion * sample_size, sample_size, method="wilson")
    return float(min(low, proportion)), float(max(high, proportion))


def compute_newcombe_interval(auc: float, n_positive: float, n_negative: float) -> Interval:
    """Compute the score interval of an AUC (Newcombe 2006): the values within 1.96 of their own SDs of `auc`."""
    grid = np.linspace(0, 1, 20_001)
    variance_factor = 1 + ((n_positive + n_negative) / 2 - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    accepted = grid[(grid - auc) ** 2 <= Z_95**2 * grid * (1 - grid) * variance_factor / (n_positive * n_negative)]
    return float(accepted[0]), float(accepted[-1])


def _inflate_interval(value: float, interval: Interval, inflation: float) -> Interval:
    """Widen the `interval` of a proportion or an AUC for a variance that is `inflation` times as large."""
    low, high = np.clip(value + np.sqrt(inflation) * np.subtract(interval, value), 0, 1)
    return float(low), float(high)


def _average_intervals(first: float, first_interval: Interval, second: float, second_interval: Interval) -> Interval:
    """Compute the interval of the mean of two proportions, whose margins add in quadrature (Zou and Donner 2008)."""
    below, above = np.hypot(np.subtract(first_interval, first), np.subtract(second_interval, second))
    return float(first + second - below) / 2, float(first + second + above) / 2


class Difference(NamedTuple):
    """A metric of two methods on the same subjects."""

    first: float
    second: float
    error: float  # the standard error of first minus second

    @property
    def value(self) -> float:
        """The first method's metric minus the second's."""
        return self.first - self.second

    @property
    def interval(self) -> Interval:
        """The 95% confidence interval of `value`."""
        return max(self.value - Z_95 * self.error, -1), min(self.value + Z_95 * self.error, 1)

    def to_columns(self, name: str) -> dict[str, float]:
        """Return `value` and `interval` as table columns with the prefix `name`."""
        return build_interval_columns(name, self.value, self.interval)


class Bootstrap(NamedTuple):
    """A metric and its bootstrap distribution over families. Equal seeds give equal resamples, which allows pairing."""

    value: float
    resampled: FloatArray
    n_families: int
    inflation: float

    @classmethod
    def from_predictions(cls, predictions: Predictions, metric: str, seed: int, weights: Any = None) -> Bootstrap:
        """Resample `metric`, which is "auc" or "acc". `weights` has shape (n_subjects,)."""
        subjects = predictions.aggregate_by_subject()
        weights = np.ones(len(subjects.subject_codes)) if weights is None else weights
        families, family_indices = np.unique(subjects.cluster_codes, return_inverse=True)
        counts = _draw_resample_counts(len(families), seed)[:, family_indices]
        resample_metric = {"auc": _resample_auc, "acc": _resample_accuracy}[metric]
        values = resample_metric(subjects, np.vstack([weights, weights * counts]))
        return cls(float(values[0]), values[1:], len(families), subjects.inflation)

    def subtract(self, other: Bootstrap) -> Difference:
        """Return the paired difference from `other`, which must have the same seed."""
        # The second term keeps the variance positive if the methods agree on every subject of the sample.
        variance = np.nanvar(self.resampled - other.resampled) + 1 / self.n_families**2
        return Difference(self.value, other.value, float(np.sqrt(self.inflation * variance)))


@lru_cache(maxsize=16)
def _draw_resample_counts(n_families: int, seed: int) -> IntArray:
    """Return how often each family is drawn, shape (N_RESAMPLES, n_families)."""
    probabilities = np.full(n_families, 1 / n_families)
    return np.random.default_rng(seed).multinomial(n_families, probabilities, N_RESAMPLES).astype(np.uint8)


def compute_paired_difference(
    first: Predictions, second: Predictions, metric: str = "auc", seed: int = 0
) -> Difference:
    """Compute `metric` of `first` minus that of `second`, with a paired bootstrap standard error."""
    return Bootstrap.from_predictions(first, metric, seed).subtract(Bootstrap.from_predictions(second, metric, seed))


def _resample_auc(subjects: Predictions, weights: FloatArray) -> FloatArray:
    repeats = zip(subjects.y_true, subjects.scores, strict=True)
    return np.mean([compute_weighted_auc(y, scores, weights, subjects.strata) for y, scores in repeats], axis=0)


def _resample_accuracy(subjects: Predictions, weights: FloatArray) -> FloatArray:
    return weights @ _is_correct(subjects).mean(axis=0) / weights.sum(axis=1)


def compute_mean_roc(predictions: Predictions) -> tuple[FloatArray, FloatArray]:
    """Compute the subject-level ROC curve averaged over repeats: false and true positive rates, each shape (202,)."""
    subjects = predictions.aggregate_by_subject()
    grid = np.linspace(0, 1, 201)
    curves = map(roc_curve, subjects.y_true, subjects.scores, strict=True)
    sensitivities = [np.interp(grid, fpr, tpr) for fpr, tpr, _ in curves]
    return np.r_[0, grid], np.r_[0, np.mean(sensitivities, axis=0)]


def build_calibration_table(predictions: Predictions) -> pd.DataFrame:
    """Return, per quintile of the first repeat's probabilities, their mean and the observed fraction of positives."""
    subjects = predictions.aggregate_by_subject()
    probabilities = subjects.scores[0]
    rows = []
    for indices in np.array_split(np.argsort(probabilities, kind="stable"), 5):
        fraction = subjects.y_true[0, indices].mean()
        observed = build_interval_columns("observed", fraction, compute_wilson_interval(fraction, len(indices)))
        rows.append({"people": len(indices), "probability": probabilities[indices].mean(), **observed})
    return pd.DataFrame(rows)
