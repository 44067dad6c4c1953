"""Requirements for every registered method. Leave-one-site-out with two sites minimizes the number of fits."""

from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from cdonbd_lib._utils.arrays import FoldScores
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.evaluation.engine import cross_validate, iter_splits, predict_out_of_fold
from cdonbd_lib.evaluation.registry import METHODS, PEARSON, TANGENT
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.methods import handcrafted
from cdonbd_lib.methods.tangent import split_folds_in_half

N_REGIONS = 16
DTI_METHODS = ["HebrainGNN", "MME-GCN", "OLFG"]


@cache
def build_cohort(n_subjects, function=0.0, structure=0.0, seed=0):
    """Build a cohort with every modality.

    Entropy and variability are invariant to rewiring, so patients have more shared signal, and more head motion.
    """
    rng = np.random.default_rng(seed)
    anatomy_rng = np.random.default_rng(99)
    patient = np.arange(n_subjects) % 2 == 0
    loadings = anatomy_rng.normal(0, 0.6, (3, N_REGIONS))
    shared = np.arange(N_REGIONS) < 10
    series = [
        rng.normal(size=(120, 3)) @ loadings
        + rng.normal(size=(120, N_REGIONS))
        + rng.normal(size=(120, 1)) * amplitudes
        for amplitudes in function * np.outer(patient, shared)
    ]
    tracts = anatomy_rng.normal(size=(N_REGIONS, N_REGIONS))
    changed = anatomy_rng.random((N_REGIONS, N_REGIONS)) < 0.15
    log_weights = (
        tracts + rng.normal(0, 0.3, (n_subjects, N_REGIONS, N_REGIONS)) - structure * patient[:, None, None] * changed
    )
    upper = np.triu(np.exp(log_weights) * (tracts > -0.5), 1).astype(np.float32)
    participants = pd.DataFrame(
        {
            "participant_id": [f"p{index:03}" for index in range(n_subjects)],
            "group": np.where(patient, "SZ", "HC"),
            "age": rng.uniform(20, 60, n_subjects),
            "mean_fd": rng.uniform(0.1, 0.3, n_subjects) + 0.15 * function * patient,
            "site": np.where(np.arange(n_subjects) % 4 < 2, "A", "B"),
        }
    )
    atlas = Atlas("", tuple(f"Region{index // 2}_{'LR'[index % 2]}" for index in range(N_REGIONS)))
    modalities = {
        "structural": upper + upper.swapaxes(1, 2),
        "features": pd.DataFrame(rng.normal(size=(n_subjects, 5))),
    }
    return Cohort("simulated", compute_connectomes(series), participants, atlas, series, **modalities)


def build_task(cohort, **options):
    return BinaryTask(cohort, "SZ", "HC", by_site=True, **options)


def predict(task, method):
    return cross_validate(METHODS[method], task).predictions


def score_split(scorer, split):
    result = scorer(split)
    return result.scores if isinstance(result, FoldScores) else result


def compute_auc_and_accuracy(cohort, method):
    task = build_task(cohort)
    scores = predict(task, method).scores[0]
    return roc_auc_score(task.y_true, scores), np.mean((scores > 0) == task.y_true)


@pytest.mark.parametrize("method", METHODS)
def test_method_is_at_chance_without_an_effect(method):
    assert compute_auc_and_accuracy(build_cohort(400), method) == pytest.approx(
        (0.5, 0.5), abs=0.13
    )  # 3 SDs of the AUC


@pytest.mark.parametrize("method", METHODS)
def test_method_detects_a_strong_functional_effect(method):
    auc, accuracy = compute_auc_and_accuracy(build_cohort(48, function=2), method)
    assert auc > 0.9 and accuracy > 0.75


@pytest.mark.parametrize("method", [*DTI_METHODS, "Multi-kernel SVM"])
def test_dti_method_detects_a_structural_effect(method):
    auc, accuracy = compute_auc_and_accuracy(build_cohort(48, structure=1.5), method)
    assert auc > 0.9 and accuracy > 0.75


@pytest.mark.parametrize("method", METHODS)
def test_scores_depend_on_training_labels_but_not_on_test_labels(method):
    task = build_task(build_cohort(32, function=0.7))
    split = next(iter_splits(task, task.y_true[None, None]))
    flipped = [task.y_true ^ np.isin(np.arange(32), rows) for rows in ([], split.test[:5], split.train[:4])]
    scorer = METHODS[method].build_scorer(task)
    scores, test_flipped, train_flipped = (
        score_split(scorer, split._replace(labels=labels[None]))[0] for labels in flipped
    )
    assert np.array_equal(scores, test_flipped)
    assert not np.allclose(scores, train_flipped, atol=1e-3)
    batched = score_split(scorer, split._replace(labels=np.array(flipped[::-2])))
    assert np.allclose(batched, [train_flipped, scores], rtol=1e-3, atol=1e-4)


def replace_subject_data(cohort, row):
    """Return `cohort` with other data for the subject in `row`, in every modality."""
    other = build_cohort(len(cohort.series), function=3, structure=3, seed=1)
    is_replaced = np.arange(len(cohort.series)) == row
    series = list(cohort.series)
    series[row] = other.series[row - 1]  # from the other group, so that a saturated score changes too
    return replace(
        cohort,
        series=series,
        connectomes=compute_connectomes(series),
        structural=np.where(is_replaced[:, None, None], other.structural, cohort.structural),
        features=cohort.features + 9 * is_replaced[:, None],
        participants=cohort.participants.assign(age=lambda table: table["age"] + 30 * is_replaced),
    )


@pytest.mark.parametrize(("method", "by_site"), [*((method, True) for method in METHODS), (TANGENT, False)])
def test_scores_do_not_depend_on_other_test_subjects(method, by_site):
    task = BinaryTask(build_cohort(32, function=0.7), "SZ", "HC", repeats=2, by_site=by_site)
    *_, split = iter_splits(task, np.tile(task.y_true, (2, 1, 1)))
    changed = replace(task, cohort=replace_subject_data(task.cohort, task.rows[split.test[0]]))
    before, after = (score_split(METHODS[method].build_scorer(variant), split)[0] for variant in (task, changed))
    assert before[0] != after[0]
    assert np.allclose(before[1:], after[1:], rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_scores_do_not_depend_on_the_run_subject_order_or_jobs(method, tmp_path, monkeypatch):
    cohort = build_cohort(32, function=0.7)
    scores = []
    for rows, jobs in [(np.arange(32), 1), (np.random.default_rng(0).permutation(32), 2)]:
        monkeypatch.setenv("CDONBD_DATA", str(tmp_path / str(jobs)))
        scores.append(predict(build_task(cohort.select(rows), jobs=jobs), method).scores)
    assert np.array_equal(*scores)


def test_mvrc_features_are_computed_once_for_all_seeds(tmp_path, monkeypatch):
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path))
    regression = Mock(wraps=handcrafted.compute_regression_connectivity)
    monkeypatch.setattr(handcrafted, "compute_regression_connectivity", regression)
    for seed in range(2):
        predict(build_task(build_cohort(32), seed=seed), "MVRC")
    assert regression.call_count == 32


def test_missing_dti_excludes_dti_methods_and_selects_the_multi_kernel_fallback():
    complete = build_cohort(48, structure=1.5)
    incomplete = replace(complete, structural=np.where(np.arange(48)[:, None, None] == 5, np.nan, complete.structural))
    assert [
        name for name, method in METHODS.items() if method.get_missing_inputs(build_task(incomplete))
    ] == DTI_METHODS
    cohorts = incomplete, replace(complete, structural=None)
    assert np.array_equal(*(predict(build_task(cohort), "Multi-kernel SVM").scores for cohort in cohorts))


@pytest.mark.parametrize("sizes", [[4] * 10, [30, 2], [200, 3, 2], [9, 50, 50, 7]])
def test_tangent_reference_has_at_least_half_of_the_training_scans(sizes):
    folds = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    for fold, size in enumerate(sizes):
        (reference,) = (half for half in split_folds_in_half(folds) if fold not in folds[half])
        assert len(reference) >= (len(folds) - size) / 2


@pytest.mark.parametrize("method", [PEARSON, TANGENT])
def test_duplicated_scans_do_not_change_baseline_scores(method):
    cohort = build_cohort(32, function=0.7)
    tasks = build_task(cohort), build_task(cohort.select(np.r_[0:32, 0:9, 0:3]))
    assert np.allclose(*(predict(task, method).scores[0, task.first_scan_indices] for task in tasks), atol=1e-4)


@pytest.mark.parametrize("method", [PEARSON, TANGENT])
def test_true_labels_have_the_median_rank_among_permutations_without_an_effect(method):
    """Any asymmetry between the true and the permuted labels would bias this rank."""
    ranks = []
    for seed in range(16):
        task = build_task(build_cohort(24, seed=seed))
        labels = np.vstack([task.y_true, task.permute_labels(0, 19)])
        scorer = METHODS[method].build_scorer(task)
        scores = predict_out_of_fold(scorer, task, [labels], method, jobs=1, is_builtin=True)["scores"]
        rank_sums = (scores.argsort().argsort() * labels).sum(axis=1)
        ranks.append(np.mean(rank_sums[1:] >= rank_sums[0]))
    assert np.mean(ranks) == pytest.approx(0.5, abs=0.2)
