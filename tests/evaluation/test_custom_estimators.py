"""User-supplied classifiers receive the right inputs, and their scores agree with their own predictions."""

from dataclasses import replace

import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    PredefinedSplit,
    TunedThresholdClassifierCV,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from cdonbd_lib import CdonbdError, Edges, check_leakage, evaluate, make_cohort, simulate_cohort
from cdonbd_lib.evaluation.estimators import _set_inner_folds

SINGLE_RUN = {"repeats": 1, "permutations": 0}


@pytest.fixture(scope="module")
def cohort():
    simulated = simulate_cohort(1, {"SZ": 15, "HC": 15})
    series = [scan[: 100 + row, :12] for row, scan in enumerate(simulated.series)]
    return make_cohort(simulated.participants[["participant_id", "group"]], series)


@pytest.mark.parametrize(
    "classifier",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.4),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.4, pos_label=0),
        FixedThresholdClassifier(SVC(), threshold=-0.2),
        FixedThresholdClassifier(KNeighborsClassifier(5), threshold=0.4),
        TunedThresholdClassifierCV(LogisticRegression(), cv=3, thresholds=10),
        GridSearchCV(FixedThresholdClassifier(LogisticRegression()), {"threshold": [0.35, 0.4]}, cv=2),
    ],
)
def test_custom_decision_threshold_is_applied(cohort, classifier):
    pipeline = make_pipeline(Edges(), classifier)
    result = evaluate(cohort, [("custom", pipeline)], **SINGLE_RUN)
    (task,) = result.tasks
    folds = PredefinedSplit(task.folds[0])
    expected = cross_val_predict(pipeline, task.connectomes, task.y_true.astype(int), cv=folds)
    assert (result.predictions["predicted"] == "SZ").tolist() == expected.astype(bool).tolist()


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(3)])
def test_inner_search_keeps_the_scans_of_a_subject_together(cv):
    subject_codes = np.repeat(np.arange(20), 2)
    search = make_pipeline(Edges(), GridSearchCV(SVC(), {"C": [1]}, cv=cv))
    folds = _set_inner_folds(search, subject_codes % 2 == 0, subject_codes)[-1].cv
    assert len(folds) == (3 if cv else 5)
    assert not any(set(subject_codes[train]) & set(subject_codes[test]) for train, test in folds)


def test_search_with_group_folds_runs(cohort):
    search = GridSearchCV(make_pipeline(Edges(), SVC()), {"svc__C": [1, 3]}, cv=GroupKFold(3))
    assert len(evaluate(cohort, [("custom", search)], **SINGLE_RUN).predictions) == 30


def test_connectivity_measure_receives_time_series(cohort):
    pipeline = make_pipeline(ConnectivityMeasure(kind="tangent", vectorize=True), LogisticRegression())
    result = evaluate(cohort, [("implied", pipeline), ("stated", pipeline, "series")], **SINGLE_RUN)
    (task,) = result.tasks
    series = [cohort.series[row] for row in task.rows]
    folds = PredefinedSplit(task.folds[0])
    expected = cross_val_predict(pipeline, series, task.y_true, cv=folds, method="decision_function")
    assert np.allclose(result.predictions["score"], np.tile(expected, 2), atol=1e-6)
    with pytest.raises(CdonbdError, match="needs time series"):
        evaluate(replace(cohort, series=None), [("custom", pipeline)])
    with pytest.raises(CdonbdError, match="must be 'connectomes' or 'series'"):
        evaluate(cohort, [("custom", pipeline, "signals")])


def test_six_groups_can_reach_significance():
    groups = np.repeat(list("abcdef"), 16)
    noise = np.random.default_rng(0).normal(0, 0.02, (96, 4, 4))
    noise[np.arange(96), *np.repeat(np.triu_indices(4, 1), 16, axis=1)] += 0.5
    upper = np.triu(noise, 1)
    participants = {"participant_id": np.arange(96), "group": groups}
    result = evaluate(make_cohort(participants, connectomes=upper + upper.swapaxes(1, 2)), "Spectral CDON", repeats=1)
    assert (result.table["p"] <= 0.05).all()


def test_check_leakage_accepts_merged_groups():
    cohort = simulate_cohort(0, {"SZ": 6, "BD": 6, "HC": 12})
    check = check_leakage(lambda X, labels: np.mean(labels == "ill"), cohort, ["ill=SZ+BD", "HC"], 3)
    assert (check.score, check.leaks) == (0.5, False)
