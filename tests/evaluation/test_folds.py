from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError
from cdonbd_lib.evaluation.permutations import permute_labels
from cdonbd_lib.evaluation.task import BinaryTask, assign_stratified_folds


def build_task(cohort, by_site=False, **columns):
    cohort = replace(cohort, participants=cohort.participants.assign(**columns))
    return BinaryTask(cohort, "SZ", "HC", repeats=3, by_site=by_site)


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_by_group_and_site(seed):
    rng = np.random.default_rng(seed)
    sites = rng.integers(4, size=150)
    y_true = rng.random(150) < 0.2 + 0.2 * sites
    for folds in assign_stratified_folds(y_true, sites, np.arange(150), 2, seed):
        for strata in (y_true, [y_true, sites]):
            counts = pd.crosstab(folds, strata)
            assert (counts.max() - counts.min()).max() <= 1


def test_small_site_is_assigned_to_one_fold():
    sites = np.r_[np.zeros(60, int), 1 + np.arange(40) // 8]
    (folds,) = assign_stratified_folds(np.arange(100) % 2 == 0, sites, np.arange(100), 1, 0)
    assert pd.Series(folds).groupby(sites).nunique().tolist() == [10, 1, 1, 1, 1, 1]


def test_scans_of_a_subject_share_a_fold_and_a_permuted_label(small):
    task = build_task(small.select(np.r_[0:30, 0:30:2]))
    for values in (*task.folds, *task.permute_labels(0, 5)):
        assert np.array_equal(values, values[task.first_scan_indices][task.subject_codes])
    assert not np.array_equal(task.folds[0], task.folds[1])
    assert (task.permute_labels(0, 5)[:, task.first_scan_indices].sum(axis=1) == 14).all()
    assert task.exchangeable.subject_codes.tolist() == list(range(30))


def test_scans_of_a_subject_are_sorted_by_file_or_else_by_row(small):
    repeated = small.select(np.r_[0:30, 0:3])
    by_row = build_task(repeated)
    assert by_row.rows[:7].tolist() == [0, 30, 1, 31, 2, 32, 3]
    by_file = build_task(repeated, file=["b", "a", "b", *"x" * 27, "a", "b", "b"])
    assert by_file.rows[:7].tolist() == [30, 0, 1, 31, 2, 32, 3]


@pytest.mark.parametrize("columns", [{}, {"file": [f"scan{45 - row}.npy" for row in range(45)]}], ids=["table", "file"])
def test_rounding_errors_do_not_affect_scan_order_or_selection(small, columns):
    cohort = small.select(np.r_[0:30, 0:30:2])
    cohort.connectomes[30:] *= 0.9
    before = build_task(cohort, **columns)
    assert len(before.exchangeable.rows) == 30
    for direction in (-np.inf, np.inf):
        perturbed = replace(cohort, connectomes=np.nextafter(cohort.connectomes, direction))
        assert (perturbed.connectomes != cohort.connectomes).all()
        after = build_task(perturbed, **columns)
        assert np.array_equal(after.rows, before.rows)
        assert np.array_equal(after.exchangeable.rows, before.exchangeable.rows)


def test_relatives_share_a_fold_and_are_permuted_together(small):
    task = build_task(small, family_id=[f"f{index // 2}" if index < 26 else None for index in range(30)])
    assert task.family_codes.max() + 1 == 17
    permutations = task.permute_labels(0, 20)
    for values in (*task.folds, *permutations):
        assert np.array_equal(values[:26:2], values[1:26:2])
    assert len(np.unique(permutations, axis=0)) > 10


def test_relatives_in_different_groups_swap_labels():
    permutations = permute_labels(np.arange(20) % 2 == 0, 200, np.random.default_rng(0), np.arange(20) // 2)
    assert (permutations[:, ::2] != permutations[:, 1::2]).all()
    assert permutations.mean(axis=0) == pytest.approx(0.5, abs=0.15)


def test_conditional_permutations_follow_the_exact_distribution():
    log_odds = np.array([-1.0, 0, 0.5, 1.5, 0.2])
    y_true = np.arange(5) < 2
    permutations = permute_labels(y_true, 4000, np.random.default_rng(0), np.arange(5), log_odds=log_odds)
    counts = Counter(tuple(np.flatnonzero(row)) for row in permutations)
    odds = {pair: np.exp(log_odds[list(pair)].sum()) for pair in combinations(range(5), 2)}
    for pair, pair_odds in odds.items():
        assert counts[pair] / 4000 == pytest.approx(pair_odds / sum(odds.values()), abs=0.02)


def test_concordant_twins_are_permuted_like_one_subject():
    log_odds = np.array([-1.0, 0, 0.5, 1.5, 0.2])
    y_true = np.arange(5) < 2
    singletons, twins = (
        permute_labels(y_true[rows], 4000, np.random.default_rng(0), rows, log_odds=log_odds[rows]).mean(axis=0)
        for rows in (np.arange(5), np.arange(5).repeat(2))
    )
    assert twins == pytest.approx(singletons.repeat(2), abs=0.04)


def test_permutations_preserve_strata_and_fold_balance():
    rng = np.random.default_rng(0)
    sites = np.arange(100) % 2
    families = np.arange(100)
    y_true = rng.random(100) < 0.3 + 0.4 * sites
    (folds,) = assign_stratified_folds(y_true, sites, families, 1, 0)
    for labels in permute_labels(y_true, 20, rng, families, folds, sites):
        assert np.array_equal(np.bincount(sites, labels), np.bincount(sites, y_true))
        counts = pd.crosstab(folds, sites, labels, aggfunc="sum")
        assert (counts.max() - counts.min()).max() <= 1


def test_leave_site_out_assigns_one_fold_per_site_and_rejects_invalid_sites(small):
    assert build_task(small, True, site=list("xyz") * 10).folds.tolist() == [[0, 1, 2] * 10]
    for sites, message in (
        (small.participants["group"], "cannot be distinguished"),
        (["y"] * 2 + ["x"] * 28, "without site 'x'"),
        ([None] + ["x"] * 29, "sim-001"),
    ):
        with pytest.raises(CdonbdError, match=message):
            build_task(small, True, site=sites).folds  # noqa: B018
