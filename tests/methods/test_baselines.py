import numpy as np
import pytest
from pyriemann.tangentspace import TangentSpace as PyriemannSpace
from scipy.spatial.distance import pdist
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from cdonbd_lib._utils.arrays import Split
from cdonbd_lib.methods import logistic
from cdonbd_lib.methods.logistic import C_GRID, CURVATURE, compute_leave_one_out_errors, score_logistic
from cdonbd_lib.methods.tangent import TangentSpace, compute_tangent_gram
from cdonbd_lib.model.matrices import Spectrum, invert_fisher_z


def compute_spectra(connectomes):
    return [Spectrum.from_connectome(connectome, np.float32) for connectome in connectomes]


def simulate_features(n_subjects, n_features, effect=1.0, seed=0):
    """Return features with about unit norm, and labels of which a third are positive."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_subjects) < n_subjects // 3
    X = rng.normal(size=(n_subjects, n_features)) + effect * y[:, None] * rng.normal(size=n_features)
    return X / n_features**0.5, y


def score_test_rows(X, labels, subject_codes=None):
    """Score the last 10 rows of `X`. `labels` has one column per training subject."""
    subject_codes = np.arange(len(X)) if subject_codes is None else subject_codes
    train, test = np.split(np.arange(len(X)), [-10])
    scan_labels = np.pad(labels, [(0, 0), (0, 10)])[:, subject_codes]
    return score_logistic(X @ X.T, Split(0, train, test, scan_labels, subject_codes, subject_codes))


@pytest.mark.parametrize("mean", ["kullback_sym", "riemann"])
def test_tangent_space_matches_pyriemann_and_approximates_the_geometric_mean(small, mean):
    X = small.connectomes[:, :30, :30]
    weights = np.linspace(1, 3, 20)
    shrunk = 0.8 * invert_fisher_z(X) + 0.2 * np.eye(30)
    reference = PyriemannSpace({"mean": mean, "map": "riemann"}).fit(shrunk[:20], sample_weight=weights)
    expected = reference.transform(shrunk)
    actual = TangentSpace(compute_spectra(X[:20]), weights, 0.2).project(compute_spectra(X))
    assert np.allclose(pdist(actual), pdist(expected), rtol=0.01)
    assert np.allclose(actual, expected, atol=2e-5) == (mean == "kullback_sym")


def test_tangent_gram_is_finite_for_thresholded_absolute_and_collinear_connectomes(small):
    thresholded = np.where(small.connectomes > 0.5, small.connectomes, 0)
    collinear = np.full((2, 400, 400), 9.0)
    for X in (thresholded[:4], np.abs(small.connectomes[:4] - 0.3), collinear * [[[1]], [[-1]]]):
        scans = np.arange(len(X))
        assert np.isfinite(compute_tangent_gram(compute_spectra(X), scans, scans)).all()


def test_repeated_scans_do_not_change_the_tangent_reference(small):
    X = small.connectomes[:12, :20, :20]
    rows = np.r_[0:12, 0:4]
    expected = compute_tangent_gram(compute_spectra(X), rows[:12], rows[:12])
    with_repeats = compute_tangent_gram(compute_spectra(X[rows]), rows, np.arange(16))
    assert np.allclose(expected, with_repeats[:12, :12], atol=1e-4)


@pytest.mark.parametrize(("shape", "effect"), [((60, 200), 0), ((60, 200), 3), ((150, 5), 0.5), ((40, 2), 20)])
def test_batched_fit_matches_sklearn_logistic_regression(shape, effect):
    X, y = simulate_features(*shape, effect)
    labels = np.array([y, y[::-1], y, np.roll(y, 1), y, ~y, y])
    weights = logistic.fit_duals(X @ X.T, labels, C_GRID) @ X
    for actual, y_true, C in zip(weights, labels, C_GRID, strict=True):
        reference = LogisticRegression(alpha=1 / C, fit_intercept=False, class_weight="balanced", tol=1e-12)
        expected = reference.set_params(solver="newton-cholesky").fit(X, y_true).coef_[0]
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("family_codes", [np.arange(30), np.random.default_rng(0).integers(0, 12, 30)])
def test_leave_one_out_errors_match_ridge_refitted_without_each_family(family_codes):
    X, y = simulate_features(30, 40)
    errors = compute_leave_one_out_errors(X @ X.T, y[None], family_codes)[:, 0]
    for error, C in zip(errors[::3], C_GRID[::3], strict=True):
        predicted = cross_val_predict(
            Ridge(1 / (CURVATURE * C)), X, 1.0 * y, groups=family_codes, cv=LeaveOneGroupOut()
        )
        assert error == pytest.approx(np.mean([np.mean((y - predicted)[mask] ** 2) for mask in (y, ~y)]))


def test_leaving_out_whole_families_prevents_leakage_between_twins():
    X, y = simulate_features(40, 300, effect=0)
    twins = np.repeat(X, 2, axis=0) + 0.2 * simulate_features(80, 300, effect=0, seed=1)[0]
    error_by_subject, error_by_family = (
        compute_leave_one_out_errors(twins @ twins.T, np.repeat(y, 2)[None], family_codes).min()
        for family_codes in (np.arange(80), np.arange(80) // 2)
    )
    assert error_by_subject < 0.05 and error_by_family > 0.22


@pytest.mark.parametrize("max_subjects", [1500, 30])
def test_scores_of_a_labeling_are_independent_of_the_batch(monkeypatch, max_subjects):
    monkeypatch.setattr(logistic, "MAX_TUNING_SUBJECTS", max_subjects)
    X, y = simulate_features(70, 100)
    labels = np.vstack([y[:60], np.random.default_rng(0).permuted(np.tile(y[:60], (20, 1)), axis=1)])
    batched_scores = score_test_rows(X, labels)
    assert np.allclose(batched_scores, [score_test_rows(X, labeling[None])[0] for labeling in labels], atol=1e-4)
    assert np.array_equal(batched_scores[0] > 0, y[60:])


def test_repeated_scans_do_not_change_logistic_scores():
    X, y = simulate_features(50, 100)
    rows = np.r_[0:15, 0:50]
    assert np.allclose(
        score_test_rows(X[rows], y[None, :40], subject_codes=rows), score_test_rows(X, y[None, :40]), atol=1e-4
    )


def test_constant_features_give_zero_scores():
    scores = score_test_rows(np.ones((40, 6)), simulate_features(30, 1)[1][None])
    assert np.allclose(scores, 0, atol=1e-3)
