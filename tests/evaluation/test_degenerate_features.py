"""Scores depend neither on the row order nor on amplified rounding errors."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from cdonbd_lib import METHODS, Edges, EvaluationProtocol, TemplateClassifier, compare, evaluate, simulate_cohort
from cdonbd_lib.evaluation.engine import fit_and_score, iter_splits
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.fast.templates import score_templates
from cdonbd_lib.model.matrices import compute_gram_matrix


@pytest.fixture(scope="module")
def null_cohort():
    """A cohort with no group effect, sorted by group."""
    return simulate_cohort(0, {"SZ": 40, "HC": 40})


def generate_features(kind, connectome, seed):
    shared = np.random.default_rng(seed).normal(size=(3, 600))
    rng = np.random.default_rng([seed, int(abs(connectome[0, 1]) * 1e9)])
    return {
        "constant": shared[0],
        "zero": np.zeros(600),
        "noise of 1e-8": shared[0] + 1e-8 * rng.normal(size=600),
        "noise of 1e-5": shared[0] + 1e-5 * rng.normal(size=600),
        "rank 1": rng.lognormal() * shared[0],
        "rank 3": rng.normal(size=3) @ shared,
        "unequal norms": 10.0 ** rng.integers(-8, 8) * rng.normal(size=600),
        "some zero rows": rng.integers(2) * rng.normal(size=600),
    }[kind]


CONSTANT_KINDS = ["constant", "zero", "noise of 1e-8", "rank 1"]
KINDS = [*CONSTANT_KINDS, "noise of 1e-5", "rank 3", "unequal norms", "some zero rows"]


@pytest.mark.parametrize("kind", KINDS)
def test_uninformative_features_score_at_chance(null_cohort, kind):
    result = compare({kind: partial(generate_features, kind)}, null_cohort, seeds=4, n_jobs=1)
    row = EvaluationProtocol.LEAK_FREE.select_rows(result.table).iloc[0]
    assert [row["acc"], row["auc"]] == pytest.approx([0.5, 0.5], abs=1e-9 if kind in CONSTANT_KINDS else 0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_gram_matrix_and_batched_scores_equal_the_estimator(null_cohort, kind):
    task = BinaryTask(null_cohort, "SZ", "HC")
    features = np.array([generate_features(kind, connectome, 0) for connectome in task.connectomes])
    (result,) = compare({kind: partial(generate_features, kind)}, task, seeds=1, n_jobs=1).results
    for split in iter_splits(task, [task.y_true[None]]):
        expected = fit_and_score(TemplateClassifier(), features, split)
        assert np.allclose(result.predictions.scores[:, split.test], expected, atol=0.02)
        assert np.allclose(score_templates(compute_gram_matrix(features), split), expected, atol=0.02)


def test_constant_features_score_zero_with_custom_classifier_steps(null_cohort):
    def compute_distances(rows, templates):
        return 1 - rows @ templates.T / np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(templates, axis=1))

    classifier = TemplateClassifier(distance=compute_distances, svm=make_pipeline(StandardScaler(), SVC()))
    methods = {"constant": partial(generate_features, "constant")}
    (result,) = compare(methods, null_cohort, seeds=2, classifier=classifier, n_jobs=1).results
    assert not any(predictions.scores.any() for predictions in result.predictions_by_protocol.values())


def test_row_order_of_the_cohort_changes_no_result(null_cohort):
    methods = {kind: partial(generate_features, kind) for kind in ("constant", "noise of 1e-5", "rank 3")}
    permuted = null_cohort.select(np.random.default_rng(0).permutation(80))
    expected, actual = (compare(methods, cohort, seeds=1, n_jobs=1).table for cohort in (null_cohort, permuted))
    assert actual.equals(expected)


def test_row_position_does_not_reach_a_user_classifier(null_cohort):
    class PositionClassifier(DummyClassifier):
        def decision_function(self, X):
            return -np.arange(len(X), dtype=float)

    result = evaluate(null_cohort, [("position", PositionClassifier())], permutations=0, repeats=5)
    assert result.table["auc"].item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("noise", [0, 1e-6, 1e-3])
def test_nearly_identical_connectomes_score_at_chance(null_cohort, noise):
    connectomes = null_cohort.connectomes[0] + noise * null_cohort.connectomes
    cohort = replace(null_cohort, connectomes=connectomes, series=None, structural=np.abs(connectomes))
    whitened = make_pipeline(Edges(), FunctionTransformer(np.float32), PCA(5), StandardScaler(), SVC())
    names = [name for name in METHODS if "logistic" in name or "SVM" in name or name.endswith(" CDON")]
    result = evaluate(cohort, [*names, ("whitened", whitened)], covariates=[], permutations=0, repeats=1)
    assert result.table["auc"].between(0.28, 0.66).all(), result
