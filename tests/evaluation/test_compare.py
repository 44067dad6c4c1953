import importlib
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cdonbd_lib import (
    CDONBD,
    CdonbdError,
    EvaluationProtocol,
    TemplateClassifier,
    compare,
    evaluate,
    extract_edges,
    simulate_cohort,
)
from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.evaluation.comparison import pool_differences
from cdonbd_lib.evaluation.metrics import Difference
from cdonbd_lib.evaluation.result import NESTED_SELECTION
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.report import captions

LEAK_FREE, ALL_SUBJECTS, SHUFFLED = EvaluationProtocol
FAST_SETTINGS = {"hidden": 10, "cdon_epochs": 15, "walk_length": 10, "dimensions": 8}


def extract_edge_features(connectome, seed):
    return extract_edges(connectome)


def generate_noise(connectome, seed):
    """Return noise that differs by scan and by seed."""
    return np.random.default_rng([seed, int(1e6 * abs(connectome[0, 1]))]).standard_normal(400)


def compute_cosine_pool(weights):
    directions = weights / np.linalg.norm(weights, axis=1, keepdims=True)
    return directions @ directions.T


@pytest.fixture(scope="module")
def task():
    return BinaryTask(simulate_cohort(1, {"SZ": 13, "HC": 16}), "SZ", "HC", repeats=2)


def predict_by_protocol(method, task, n_jobs=1, **options):
    (result,) = compare({"method": method}, task, seeds=1, n_jobs=n_jobs, **options).results
    return result.predictions_by_protocol


def test_readme_example_is_independent_of_n_jobs(small):
    methods = {
        "paper": CDONBD(**FAST_SETTINGS),
        "cosine": CDONBD(**FAST_SETTINGS, pool=compute_cosine_pool),
        "custom": extract_edge_features,
    }
    cohorts = [small, replace(simulate_cohort(3, {"SZ": 10, "HC": 10}, seed=1), name="custom")]
    result = compare(methods, cohorts, seeds=2, n_jobs=2)
    published = pd.read_csv(get_resource_path("reports") / "published/tables/classification.csv")
    assert set(result.table) == {*published, "seeds", "acc_min", "acc_max"}
    assert len(result.table) == 2 * 3 * 3
    midrange = (result.table["acc_min"] + result.table["acc_max"]) / 2
    assert result.table["acc"].tolist() == pytest.approx(midrange.tolist())
    assert result.differences["cohort"].tolist() == ["simulated", "custom", "pooled"] * 3
    assert result.table.equals(compare(methods, cohorts, seeds=2, n_jobs=1).table)


def test_protocol_scores_match_scikit_learn(task):
    predictions = predict_by_protocol(extract_edge_features, task)
    X = extract_edges(task.connectomes)
    svm = make_pipeline(StandardScaler(), SVC(class_weight="balanced"))
    for repeat, folds in enumerate(task.folds):
        options = {"cv": PredefinedSplit(folds), "method": "decision_function"}
        expected = cross_val_predict(TemplateClassifier(), X, task.y_true, **options)
        assert np.allclose(predictions[LEAK_FREE].scores[repeat], expected, atol=0.005)
        for protocol in (ALL_SUBJECTS, SHUFFLED):
            y = predictions[protocol].y_true[repeat]
            H = cdist(X, [X[~y].mean(axis=0), X[y].mean(axis=0)], "cosine")
            assert np.allclose(
                predictions[protocol].scores[repeat], cross_val_predict(svm, H, y, **options), atol=0.005
            )
    assert not np.array_equal(*predictions[SHUFFLED].y_true)
    assert (predictions[SHUFFLED].y_true != task.y_true).any(axis=1).all()


def test_only_all_subject_templates_exceed_chance_on_noise_and_a_true_effect_is_detected():
    table = compare(
        {"noise": generate_noise, "edges": extract_edge_features}, simulate_cohort(3, {"SZ": 40, "HC": 40}), 3, n_jobs=1
    ).table
    leak_free, all_subjects, shuffled, planted = table["acc"][:4]
    assert leak_free == pytest.approx(0.5, abs=0.1)
    assert min(all_subjects, shuffled, planted) > 0.9


def test_features_are_computed_once_per_scan_and_seed_and_folds_differ_by_seed():
    calls = []
    cohort = simulate_cohort(1, {"SZ": 10, "BD": 10, "HC": 10})
    result = compare(
        {"m": lambda z, seed: calls.append(seed) or extract_edges(z)}, cohort, seeds=2, random_state=5, n_jobs=1
    )
    assert calls == [5] * 30 + [1005] * 30
    assert len(result.results) == 3
    assert not np.allclose(*result.results[0].predictions.scores)


def test_subsample_keeps_its_subjects_and_changes_folds_across_seeds(task):
    first, second = task.draw(11, sample=3).expand_seeds(2)
    assert np.array_equal(first.rows, second.rows)
    assert not np.array_equal(first.rows, task.draw(11, sample=4).rows)
    assert not np.array_equal(first.folds, second.folds)
    (stacked,) = compare({"m": extract_edge_features}, first, seeds=2, n_jobs=1).results
    expected = predict_by_protocol(extract_edge_features, second, random_state=second.seed)[LEAK_FREE]
    assert np.array_equal(stacked.predictions.scores[2:], expected.scores)


def test_feature_function_cannot_modify_the_cohort(task):
    before = task.connectomes
    predict_by_protocol(lambda z, seed: np.square(z, out=z), task)
    assert np.array_equal(before, task.connectomes)


def test_function_that_returns_a_dict_defines_several_methods(task):
    result = compare(
        {"both": lambda z, seed: {"a": extract_edge_features(z, seed), "b": generate_noise(z, seed)}}, task, 1, n_jobs=1
    )
    assert result.methods == ["a", "b"]
    assert np.array_equal(
        result.results[1].predictions.scores,
        predict_by_protocol(generate_noise, task)[LEAK_FREE].scores,
    )


def test_only_template_classifiers_run_all_protocols(task):
    (predictions,) = predict_by_protocol(CDONBD(**FAST_SETTINGS), task, classifier=LogisticRegression()).values()
    X = CDONBD(**FAST_SETTINGS).fit_transform(task.connectomes).reshape(29, -1)
    folds = PredefinedSplit(task.folds[0])
    expected = cross_val_predict(LogisticRegression(), X, task.y_true, cv=folds, method="decision_function")
    assert np.allclose(predictions.scores[0], expected, atol=1e-4)
    pipeline = make_pipeline(PCA(5), TemplateClassifier())
    assert list(predict_by_protocol(generate_noise, task, classifier=pipeline)) == list(EvaluationProtocol)
    forests = [
        predict_by_protocol(generate_noise, task, classifier=RandomForestClassifier(2))[LEAK_FREE] for _ in range(2)
    ]
    assert np.array_equal(forests[0].scores, forests[1].scores)


@pytest.mark.parametrize("classifier", [None, make_pipeline(PCA(5), TemplateClassifier())], ids=["alone", "pipeline"])
def test_nested_selection_and_leak_free_scores_ignore_other_test_subjects(task, classifier):
    first, *others = np.flatnonzero(task.folds[0] == 0)
    connectomes = task.cohort.connectomes.copy()
    connectomes[task.rows[others]] *= -1
    altered = replace(task, cohort=replace(task.cohort, connectomes=connectomes), repeats=1)
    before, after = (
        compare(
            {"edges": extract_edge_features, "noise": generate_noise}, variant, 1, classifier, n_jobs=1, choose=True
        ).results
        for variant in (replace(task, repeats=1), altered)
    )
    for original, modified in zip(before, after, strict=True):
        expected = original.predictions.scores[0, first]
        assert modified.predictions.scores[0, first] == pytest.approx(expected, abs=0.005)
    assert before[0].details["chosen"][0, first] == after[0].details["chosen"][0, first]
    original, modified = (results[0].predictions_by_protocol[ALL_SUBJECTS].scores for results in (before, after))
    assert abs(original - modified)[0, first] > 0.01


def test_nested_selection_chooses_the_informative_method(small):
    methods = {
        "noise": generate_noise,
        "effect": extract_edge_features,
        "more noise": lambda z, seed: generate_noise(z, seed + 1),
    }
    result = compare(methods, small, 1, n_jobs=1, choose=True)
    table = LEAK_FREE.select_rows(result.table).set_index("method")
    assert table["chosen"].tolist()[:3] == [0, 1, 0]
    assert table["acc"][NESTED_SELECTION] == table["acc"]["effect"] > 0.9


def test_nested_selection_chooses_per_fold(task):
    methods = {"a": generate_noise, "b": lambda z, seed: generate_noise(z, 9)}
    *candidates, nested = compare(methods, task, 1, n_jobs=1, choose=True).results
    is_first = candidates[0].details["chosen"]
    assert 0 < is_first.mean() < 1
    expected = np.where(is_first, *(result.predictions.scores for result in candidates))
    assert np.array_equal(nested.predictions.scores, expected)


def test_differences_match_methods_with_known_scores(small):
    methods = {"Spectral CDON": "spectral cdon", "noise": generate_noise, "duplicate": "Spectral CDON"}
    result = compare(methods, [small, replace(small, name="copy")], 1, n_jobs=1)
    differences = result.compute_differences("Spectral CDON")
    noise = result.get_result("noise", result.tasks[0]).predictions
    noise_auc = roc_auc_score(noise.y_true[0], noise.scores[0])
    assert differences["cohort"].tolist() == ["simulated", "copy", "pooled"] * 2
    assert differences["auc_difference"].tolist() == pytest.approx([1 - noise_auc] * 3 + [0] * 3)
    assert captions.describe_auc_difference(differences, "noise").startswith("higher than")
    assert captions.describe_auc_difference(differences, "duplicate").startswith("not significantly")
    negative = differences.assign(auc_difference_low=-0.2, auc_difference_high=-0.01)
    assert captions.describe_auc_difference(negative, "noise").startswith("lower than")


def test_cohorts_of_one_study_do_not_narrow_the_pooled_interval(small):
    def compute_pooled_error(*names):
        tasks = [BinaryTask(replace(small, name=name), "SZ", "HC") for name in names]
        return pool_differences(dict.fromkeys(tasks, Difference(1, 0, 0.1))).error

    assert compute_pooled_error("ucla-sz", "ucla-bd") == pytest.approx(0.1)
    assert compute_pooled_error("ucla-sz", "cobre") == pytest.approx(0.1 / np.sqrt(2))


@pytest.mark.parametrize(
    ("name", "method", "tolerance"),
    # For CDON-BD, `compare` derives the distances from a Gram matrix, and the SVM solver stops at a tolerance of 1e-3.
    [("CDON-BD", CDONBD(**FAST_SETTINGS), 5e-3), ("Spectral CDON", "Spectral CDON", 0)],
)
def test_compare_and_evaluate_give_the_same_leak_free_scores(task, name, method, tolerance):
    options = {"random_state": 7, "n_jobs": 1}
    (compared,) = compare({name: method}, task.cohort, seeds=1, **options).results
    (evaluated,) = evaluate(task.cohort, name, repeats=1, permutations=0, settings=FAST_SETTINGS, **options).results
    assert np.array_equal(compared.task.folds, evaluated.task.folds)
    assert np.allclose(compared.predictions.scores, evaluated.predictions.scores, rtol=0, atol=tolerance)


def test_workers_use_a_reloaded_user_module(task, tmp_path, monkeypatch):
    def compute_scores(n_jobs):
        return predict_by_protocol(module.extract_row, task, n_jobs=n_jobs)[LEAK_FREE].scores

    source = "ROW = {row}\n\ndef extract_row(connectome, seed):\n    return connectome[ROW]\n"
    path = tmp_path / "user_features.py"
    path.write_text(source.format(row=1))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("user_features")
    try:
        original = compute_scores(n_jobs=2)
        path.write_text(source.format(row=20))  # a different file size invalidates the bytecode cache
        importlib.reload(module)
        parallel = compute_scores(n_jobs=2)
        assert np.array_equal(parallel, compute_scores(n_jobs=1))
        assert not np.allclose(parallel, original)
    finally:
        del sys.modules["user_features"]


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ([extract_edge_features], {}, "`methods` must be a non-empty dict"),
        ({"m": 3}, {}, "Method 'm' must be a CDONBD"),
        ({"m": SVC()}, {}, r"Put Edges\(\) before it"),
        ({"m": "Spectrall"}, {}, "Unknown method"),
        ({"m": extract_edge_features}, {"seeds": 0}, "`seeds` must be"),
        ({"m": extract_edge_features}, {"classifier": SVC}, "`classifier` must be"),
        ({"m": lambda z, seed: z[z > 0.5]}, {}, "same shape"),
        ({"m": lambda z, seed: z * np.nan}, {}, "finite numbers"),
        ({"m": lambda z, seed: None}, {}, "finite numbers"),
        ({"m": CDONBD(hidden=-1)}, {}, "`hidden` must be"),
    ],
)
def test_invalid_arguments_are_rejected(small, methods, options, message):
    with pytest.raises(CdonbdError, match=message):
        compare(methods, small, **{"seeds": 1, "n_jobs": 1} | options)
