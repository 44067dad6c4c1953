import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cdonbd_lib import TemplateClassifier
from cdonbd_lib._utils.arrays import Split
from cdonbd_lib.app.saved_model import PortableTemplates
from cdonbd_lib.model.fast.templates import compute_gram_distances, score_svm, score_templates
from cdonbd_lib.model.matrices import compute_gram_matrix


def build_split(labels, train, test, subject_codes=None):
    subject_codes = np.arange(labels.shape[1]) if subject_codes is None else subject_codes
    return Split(
        repeat=0, train=train, test=test, labels=labels, subject_codes=subject_codes, family_codes=subject_codes
    )


@pytest.mark.parametrize("n_train", [6, 23, 150, 700])
@pytest.mark.parametrize(("effect", "shared"), [(0, 0), (0, 30), (1.5, 1), (9, 0)])
@pytest.mark.parametrize(("C", "gamma"), [(1, 0.5), (10, 1)])
def test_svm_matches_scikit_learn(n_train, effect, shared, C, gamma):
    rng = np.random.default_rng(n_train)
    labels = np.array([np.r_[rng.permutation(n_train) < 0.35 * n_train, rng.random(20) < 0.5] for _ in range(3)])
    distances = rng.standard_t(4, (*labels.shape, 2)) + shared * rng.normal(size=(*labels.shape, 1))
    distances[..., 0] += effect * labels
    split = build_split(labels, np.arange(n_train), np.arange(n_train, n_train + 20))
    scores = score_svm(0.1 + distances.swapaxes(1, 2) / 1000, split, C, gamma)
    for points, y, actual in zip(distances, labels, scores, strict=True):
        oracle = make_pipeline(StandardScaler(), SVC(C=C, gamma=gamma, class_weight="balanced", tol=1e-7)).fit(
            points[:n_train], y[:n_train]
        )
        assert np.abs(actual - oracle.decision_function(points[n_train:])).max() < 0.01 * np.sqrt(C)


def test_svm_handles_ties_a_single_class_and_nan():
    labels = np.array([np.arange(12) % 2 == 0, np.arange(12) > 9])
    split = build_split(labels, np.arange(10), np.arange(10, 12))
    assert np.abs(score_svm(np.ones((2, 2, 12)), split)).max() < 1e-3
    two_points = np.stack([labels, labels], axis=1).astype(float)
    assert np.allclose(score_svm(two_points, split), [[1, -1], [0, 0]], atol=1e-3)
    with pytest.raises(ValueError, match="NaN"):
        score_svm(two_points * np.nan, split)


def test_gram_distances_equal_cosine_distances():
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (30, 9))
    labels = rng.random((4, 30)) < 0.5
    members = np.arange(5, 25)
    distances = compute_gram_distances(compute_gram_matrix(X), labels, np.isin(np.arange(30), members) * 1.0)
    for y, actual in zip(labels[:, members], distances, strict=True):
        assert np.allclose(actual.T, cdist(X, [X[members][~y].mean(0), X[members][y].mean(0)], "cosine"))


def test_batched_scores_match_the_estimator_with_repeated_scans():
    rng = np.random.default_rng(1)
    subject_codes = np.r_[np.repeat(np.arange(30), rng.integers(1, 5, 30)), 30:40]
    X = rng.normal(1, 1, (len(subject_codes), 6, 4))
    labels = (rng.random((103, 40)) < 0.4)[:, subject_codes]
    train = np.flatnonzero(subject_codes < 30)
    test = np.flatnonzero(subject_codes >= 30)
    scores = score_templates(compute_gram_matrix(X), build_split(labels, train, test, subject_codes))
    for index in (0, 50, 102):
        model = TemplateClassifier().fit(X[train], labels[index, train], groups=subject_codes[train])
        assert np.abs(scores[index] - model.decision_function(X[test])).max() < 0.01


def test_subject_with_sixty_scans_counts_once():
    rng = np.random.default_rng(2)
    X = rng.normal(1, 1, (50, 6, 4))
    y = np.arange(50) % 3 == 0
    rows = np.r_[np.zeros(59, int), 0:50]
    once = TemplateClassifier().fit(X[:40], y[:40]).decision_function(X[40:])
    repeated = TemplateClassifier().fit(X[rows[:-10]], y[rows[:-10]], groups=rows[:-10].astype(str))
    batched = score_templates(
        compute_gram_matrix(X[rows]), build_split(y[None, rows], np.arange(99), np.arange(99, 109), rows)
    )
    assert np.allclose(repeated.decision_function(X[40:]), once, atol=0.01)
    assert np.allclose(batched[0], once, atol=0.01)
    ungrouped = TemplateClassifier().fit(X[rows[:-10]], y[rows[:-10]])
    assert not np.allclose(ungrouped.decision_function(X[40:]), once, rtol=0, atol=0.1)


@pytest.mark.parametrize("settings", [{}, {"C": 30, "gamma": 4}])
def test_portable_templates_match_the_model_and_store_no_subject_data(tmp_path, settings):
    rng = np.random.default_rng(3)
    X = rng.normal(2, 1, (300, 6, 4))
    y = np.where(rng.random(300) < 0.4, "SZ", "HC")
    X[[0, -1]] -= 4  # outliers: one training scan and one test scan
    model = TemplateClassifier(**settings).fit(X[:99], y[:99])
    np.savez(tmp_path / "model.npz", allow_pickle=False, **PortableTemplates.from_classifier(model)._asdict())
    with np.load(tmp_path / "model.npz") as arrays:
        portable = PortableTemplates(**arrays)
    X[-2] -= 99
    assert np.abs(portable.decision_function(X) - model.decision_function(X)).max() < 1e-3
    subject_values = np.r_[model.distances(X[:99]).ravel(), model.svm_.support_vectors_.ravel()]
    assert not any(np.isin(subject_values, array).any() for array in portable[1:])
