import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from cdonbd_lib import SpectralCDONClassifier
from cdonbd_lib._utils.arrays import Split
from cdonbd_lib.datasets.simulated import simulate_cohort
from cdonbd_lib.methods import banded, ridge, spectral
from cdonbd_lib.methods.fused import FusedScorer
from cdonbd_lib.methods.ridge import PENALTIES, Ridge, calibrate
from cdonbd_lib.methods.spectral import build_spectral_scorer, compute_spectral_edges
from cdonbd_lib.model.matrices import extract_edges, invert_fisher_z, multiply_by_transpose


def compute_pooled_weights(correlation, noise):
    """Compute W Wᵀ = C (C + λI)⁻¹ of the optimal tied linear autoencoder under noise of variance λ."""
    return correlation @ np.linalg.inv(correlation + noise * np.eye(len(correlation)))


@pytest.mark.parametrize("noise", [1.0, 8.0])
def test_closed_form_matches_a_trained_autoencoder(small, noise):
    connectome = small.connectomes[0, :12, :12]
    rng = np.random.default_rng(0)
    clean = rng.multivariate_normal(np.zeros(12), invert_fisher_z(connectome), 200_000)
    noisy = clean + noise**0.5 * rng.normal(size=clean.shape)
    inputs, targets = noisy.T @ noisy / len(clean), noisy.T @ clean / len(clean)

    def compute_squared_error(weights):
        pooled = weights.reshape(12, 12) @ weights.reshape(12, 12).T
        return np.sum(pooled * (inputs @ pooled - 2 * targets))

    weights = minimize(compute_squared_error, rng.normal(0, 0.1, 144), method="L-BFGS-B").x.reshape(12, 12)
    expected = compute_pooled_weights(invert_fisher_z(connectome), noise)
    misspecified = compute_pooled_weights(invert_fisher_z(connectome), 2 * noise)
    errors = [
        np.linalg.norm(weights @ weights.T - pooled) / np.linalg.norm(expected) for pooled in (expected, misspecified)
    ]
    assert errors[0] < 0.04 < errors[1] / 4
    norms = np.sqrt(np.diag(expected))
    assert np.allclose(
        compute_spectral_edges([connectome], [noise]), extract_edges(expected / np.outer(norms, norms)), atol=1e-6
    )


@pytest.fixture(
    params=[(50, None), (6, None), (50, 3), (6, 4), (50, 32)],
    ids=["wide", "narrow", "band", "rank-deficient band", "one block"],
)
def regression(request, monkeypatch):
    n_features, block_size = request.param
    rng = np.random.default_rng(0)
    X, t = rng.normal(size=(20, n_features)), rng.normal(size=20)
    X = (X - X.mean(axis=0)) / np.sqrt(X.var(axis=0).sum())
    if block_size:
        monkeypatch.setattr(banded, "BLOCK_SIZE", block_size)
        return X, t - t.mean(), ridge.BandRidge(X @ X.T)
    return X, t - t.mean(), Ridge.from_kernel(X @ X.T) if n_features > 20 else Ridge.from_features(X)


@pytest.mark.parametrize("penalty_index", [0, 9])
def test_ridge_coefficients_and_leave_one_out_scores_match_sklearn(regression, penalty_index):
    X, t, model = regression
    reference = SklearnRidge(PENALTIES[penalty_index])
    weights = np.eye(len(PENALTIES))[[penalty_index]]
    assert np.allclose(model.solve_dual(t[None], weights) @ X, reference.fit(X, t).coef_)
    assert np.allclose(
        model.predict_leave_one_out(t[None], weights) - t / 19, cross_val_predict(reference, X, t, cv=LeaveOneOut())
    )


def test_evidence_matches_the_likelihood_integrated_over_the_noise(regression):
    X, t, model = regression
    basis = null_space(np.ones((1, 20)))

    def integrate_likelihood(covariance):
        covariance = basis.T @ covariance @ basis
        return sum(multivariate_normal.pdf(t @ basis, cov=noise * covariance) for noise in np.logspace(-4, 2, 90))

    expected = [
        integrate_likelihood(np.eye(20) + X @ X.T / alpha) / integrate_likelihood(np.eye(20))
        for alpha in PENALTIES[::7]
    ]
    assert np.allclose(model.compute_log_evidence(t[None])[0, ::7], np.log(expected), atol=1e-4)


def test_calibration_recovers_the_likelihood_ratio_with_a_non_negative_slope():
    is_positive = np.arange(40_000) % 4 == 0
    scores = np.random.default_rng(0).normal(5 + is_positive, 2)
    slope, midpoint = calibrate(np.array([scores, -scores]), np.array([is_positive, is_positive]))
    assert (slope[0, 0], midpoint[0, 0]) == pytest.approx((1 / 4, 5.5), abs=0.02)
    assert 0 <= slope[1, 0] < 1e-3


@pytest.fixture(scope="module")
def fold(small):
    y_true = (small.participants["group"] == "SZ").to_numpy()
    test = np.arange(0, 30, 5)
    labels = np.vstack([y_true, np.random.default_rng(0).permuted(np.tile(y_true, (3, 1)), axis=1)])
    split = Split(0, np.setdiff1d(np.arange(30), test), test, labels, np.arange(30), np.arange(30))
    return build_spectral_scorer(small.connectomes), split


def test_batched_labelings_match_separate_fits(small, fold):
    scorer, split = fold
    for labels, scores in zip(split.labels, scorer(split).scores, strict=True):
        model = SpectralCDONClassifier().fit(small.connectomes[split.train], labels[split.train])
        prior_log_odds = np.log(model.prior_ / (1 - model.prior_))
        assert np.allclose(model.decision_function(small.connectomes[split.test]), scores + prior_log_odds, atol=2e-3)


def test_bands_are_weighted_by_their_evidence(small, fold):
    _, split = fold
    grams = multiply_by_transpose(compute_spectral_edges(small.connectomes))
    readout = spectral.Readout(grams, 5, split.subject_codes, split.train)
    targets = split.labels[:1, split.train] - split.labels[0, split.train].mean()
    bands = softmax([model.compute_log_evidence(targets) for model in readout.ridges]).sum(axis=(1, 2))
    assert np.allclose(readout.solve(split.labels).scale_weights[0], np.convolve(bands, np.ones(3) / 3), atol=1e-4)


def test_float32_scores_match_float64_and_the_fitted_detail(fold, monkeypatch):
    scorer, split = fold
    float32_scores, details = scorer(split)
    assert np.ptp(details["fitted"][0, split.test] - float32_scores[0]) < 1e-3
    monkeypatch.setattr(ridge, "decompose_symmetric", lambda kernel: np.linalg.eigh(kernel.astype(float)))
    float64_scores = scorer(split).scores
    assert np.allclose(float32_scores, float64_scores, rtol=2e-3, atol=2e-3)
    assert not np.array_equal(float32_scores, float64_scores)


def test_band_reduction_gives_the_scores_of_the_eigendecomposition(small, fold, monkeypatch):
    spectral_scorer, split = fold
    scorers = spectral_scorer, FusedScorer(small, np.arange(30))
    expected = np.array([scorer(split).scores for scorer in scorers])
    monkeypatch.setattr(ridge, "MIN_BAND_SUBJECTS", 0)
    monkeypatch.setattr(banded, "BLOCK_SIZE", 5)
    actual = np.array([scorer(split).scores for scorer in scorers])
    assert np.allclose(actual, expected, rtol=2e-3, atol=2e-3)
    assert not np.array_equal(actual, expected)


def test_band_reduction_accepts_constant_features_and_zero_weights(monkeypatch):
    monkeypatch.setattr(banded, "BLOCK_SIZE", 4)
    targets = np.resize([0.5, -0.5], (2, 10))
    weights = np.outer([1, 0], np.full(len(PENALTIES), 1 / len(PENALTIES)))
    actual, expected = (build(np.zeros((10, 10), np.float32)) for build in (ridge.BandRidge, Ridge.from_kernel))
    assert np.allclose(actual.compute_log_evidence(targets), 0, atol=1e-5)
    for name in ("solve_dual", "predict_leave_one_out"):
        assert np.allclose(
            getattr(actual, name)(targets, weights), getattr(expected, name)(targets, weights), atol=1e-5
        )


def test_probabilities_are_calibrated_and_importance_finds_planted_regions():
    train, test = (simulate_cohort(0.8, {"SZ": 60 * k, "HC": 120 * k}, seed=k) for k in (1, 3))
    model = SpectralCDONClassifier().fit(train.connectomes, train.participants["group"])
    y_true = test.participants["group"] == "SZ"
    scores = model.decision_function(test.connectomes)
    recalibration = LogisticRegression(alpha=1e-6).fit(scores[:, None], y_true)
    assert recalibration.coef_.item() == pytest.approx(1, abs=0.3)
    assert model.predict_proba(test.connectomes)[:, 1].mean() == pytest.approx(1 / 3, abs=0.05)
    top_regions = np.array(train.regions)[np.argsort(model.region_importance_)[-8:]]
    assert len(set(top_regions) & set(train.planted["SZ"])) >= 7
    assert model.region_importance_.sum() == pytest.approx(1)


def test_probabilities_stay_near_the_prior_without_an_effect():
    cohort = simulate_cohort(0, {"SZ": 60, "HC": 60})
    model = SpectralCDONClassifier().fit(cohort.connectomes[::2], cohort.participants["group"][::2])
    assert np.abs(model.predict_proba(cohort.connectomes[1::2]) - 0.5).mean() < 0.12


def test_repeated_scans_do_not_change_spectral_scores(small):
    X, y = small.connectomes, small.participants["group"].to_numpy()
    rows = np.r_[0:30, 0:12]
    expected = SpectralCDONClassifier().fit(X, y).decision_function(X)
    model = SpectralCDONClassifier().fit(X[rows], y[rows], groups=rows)
    assert np.allclose(model.decision_function(X), expected, rtol=1e-3)
