"""Metrics and confidence intervals, compared with reference implementations and analytic results."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as oracle
from statsmodels.stats.proportion import proportion_confint

from cdonbd_lib.evaluation.comparison import pool_differences
from cdonbd_lib.evaluation.metrics import (
    CV_VARIANCE_INFLATION,
    Predictions,
    compute_newcombe_interval,
    compute_paired_difference,
    compute_weighted_auc,
    summarize_predictions,
)
from cdonbd_lib.evaluation.task import BinaryTask


def compute_plain_auc(y_true, scores):
    return compute_weighted_auc(y_true, scores, np.ones(y_true.shape[-1]), None)


def build_predictions(y_true, scores, subject_codes=None, **options):
    subject_codes = np.arange(len(y_true)) if subject_codes is None else subject_codes
    return Predictions(np.atleast_2d(y_true), np.atleast_2d(scores), subject_codes, **options)


@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_scikit_learn_and_statsmodels(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.random(80) < 0.3
    scores = (rng.normal(size=80) + y_true).round(1)
    row = summarize_predictions(Predictions(np.tile(y_true, (3, 1)), np.tile(scores, (3, 1)), np.arange(80)))
    assert row["acc"] == pytest.approx(oracle.accuracy_score(y_true, scores > 0))
    assert row["balanced_acc"] == pytest.approx(oracle.balanced_accuracy_score(y_true, scores > 0))
    assert [row["spe"], row["sen"]] == pytest.approx(oracle.recall_score(y_true, scores > 0, average=None))
    assert row["auc"] == pytest.approx(oracle.roc_auc_score(y_true, scores))
    independent = np.subtract(proportion_confint(row["acc"] * 80, 80, method="wilson"), row["acc"])
    assert [row["acc_low"], row["acc_high"]] == pytest.approx(row["acc"] + np.sqrt(CV_VARIANCE_INFLATION) * independent)


@pytest.mark.parametrize("seed", range(4))
def test_weighted_auc_equals_a_sum_over_pairs_within_strata(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.random(40) < 0.4
    scores = rng.normal(size=40).round(0)
    weights = rng.random(40)
    assert compute_weighted_auc(y_true, scores, weights, None) == pytest.approx(
        oracle.roc_auc_score(y_true, scores, sample_weight=weights)
    )
    strata = np.where(
        y_true, rng.integers(3, size=40), rng.integers(2, size=40)
    )  # the third stratum has a single group
    pairs = [
        ((np.sign(scores[i] - scores[j]) + 1) / 2, weights[i] * weights[j] / weights[strata == strata[i]].sum())
        for i, j in product(np.flatnonzero(y_true), np.flatnonzero(~y_true))
        if strata[i] == strata[j]
    ]
    concordance, sizes = np.transpose(pairs)
    assert compute_weighted_auc(y_true, scores, weights, strata) == pytest.approx(
        np.average(concordance, weights=sizes)
    )


def test_majority_class_prediction_is_at_chance():
    row = summarize_predictions(build_predictions(np.arange(60) < 7, -np.ones(60)))
    assert [row["acc"], row["balanced_acc"], row["sen"], row["auc"]] == pytest.approx([53 / 60, 0.5, 0, 0.5])


def test_subjects_count_once_and_relatives_as_one_unit():
    rng = np.random.default_rng(0)
    y_true = np.arange(40) < 20
    first, second = rng.normal(size=(2, 40))
    rows = np.r_[np.zeros(60, int), 1:40]
    once, repeated = (
        [build_predictions(y_true[indices], scores[indices], indices) for scores in (first, second)]
        for indices in (np.arange(40), rows)
    )
    assert summarize_predictions(repeated[0]) == pytest.approx(summarize_predictions(once[0]))
    assert compute_paired_difference(*repeated) == pytest.approx(compute_paired_difference(*once))
    twins = summarize_predictions(
        build_predictions(y_true.repeat(2), first.repeat(2), family_codes=np.arange(40).repeat(2))
    )
    assert twins == pytest.approx(summarize_predictions(once[0]) | {"n": 80})


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_auc_interval_has_nominal_coverage_for_independent_scores(shift):
    y_true = np.tile(np.arange(60) < 25, (600, 1))
    aucs = compute_plain_auc(y_true, np.random.default_rng(0).normal(size=y_true.shape) + shift * y_true)
    lows, highs = np.transpose([compute_newcombe_interval(auc, 25, 35) for auc in aucs])
    true_auc = stats.norm.cdf(shift / np.sqrt(2))
    assert 0.93 < ((lows <= true_auc) & (true_auc <= highs)).mean() < (0.98 if shift < 3 else 1.01)


def score_nearest_mean(train, y_true, test):
    first, second = train[y_true].mean(axis=0), train[~y_true].mean(axis=0)
    return (test - (first + second) / 2) @ (first - second)


@pytest.mark.parametrize("effect", [0, 0.15, 0.4])
def test_only_inflated_intervals_have_nominal_coverage_in_cross_validation(effect):
    """Compare two classifiers, each on half of 100 noisy features, with their metrics on independent subjects."""
    rng = np.random.default_rng(1)
    y_true = np.arange(80) % 2 == 0
    y_test = np.arange(2000) % 2 == 0
    folds = np.arange(80) // 8
    X_test = rng.normal(size=(2000, 100)) + effect * y_test[:, None]
    covered = {True: [], False: []}
    for _ in range(120):
        sample = rng.normal(size=(80, 100)) + effect * y_true[:, None]
        cv_scores = []
        expected = []
        for X, test_half in zip(np.hsplit(sample, 2), np.hsplit(X_test, 2), strict=True):
            fold_scores = [score_nearest_mean(X[folds != k], y_true[folds != k], X[folds == k]) for k in range(10)]
            cv_scores.append(np.concatenate(fold_scores))
            scores = score_nearest_mean(X, y_true, test_half)
            expected.append({"auc": compute_plain_auc(y_test, scores).item(), "acc": ((scores > 0) == y_test).mean()})
        for is_inflated, results in covered.items():
            first, second = (build_predictions(y_true, scores, cross_validated=is_inflated) for scores in cv_scores)
            row = summarize_predictions(first)
            low, high = compute_paired_difference(first, second).interval
            is_covered = [row[f"{name}_low"] <= expected[0][name] <= row[f"{name}_high"] for name in ("auc", "acc")]
            results.append([*is_covered, low <= expected[0]["auc"] - expected[1]["auc"] <= high])
    assert np.mean(covered[True], axis=0).min() >= 0.93
    assert effect or np.mean(covered[False], axis=0)[0] < 0.9


def test_paired_error_matches_independent_aucs_and_decreases_when_pooled(small):
    y_true = np.arange(200) < 100
    first, second = np.random.default_rng(0).normal(size=(2, 200))
    difference = compute_paired_difference(
        *(build_predictions(y_true, scores, cross_validated=False) for scores in (first, second))
    )
    assert difference.value == pytest.approx(oracle.roc_auc_score(y_true, first) - oracle.roc_auc_score(y_true, second))
    assert difference.error == pytest.approx(np.sqrt(2 * 201 / (12 * 100 * 100)), rel=0.12)
    studies = [BinaryTask(replace(small, name=name), "SZ", "HC") for name in "abcd"]
    assert pool_differences(dict.fromkeys(studies, difference)).error == pytest.approx(difference.error / 2)
