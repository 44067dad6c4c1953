import numpy as np
import pytest
import statsmodels.api as sm
from scipy.signal import detrend

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.imaging.temporal import SliceTiming, apply_ideal_filter, regress_out


def compute_signal(seconds):
    return 100 + 0.05 * seconds + np.sin(2 * np.pi * 0.05 * seconds) + np.cos(2 * np.pi * 0.13 * seconds + 1)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slice_timing_correction_recovers_the_signal(axis):
    seconds = np.array([1.0, 0, 4 / 3, 1 / 3, 5 / 3, 2 / 3])
    onsets = np.arange(100) * 2.0
    slice_signals = compute_signal(onsets[:, None] + seconds)
    acquired = np.moveaxis(slice_signals[..., None, None] * np.ones((2, 3)), 1, axis + 1)
    corrected = SliceTiming(axis, tuple(seconds)).correct(acquired, 2.0)
    expected = compute_signal(onsets + 2 / 3)[:, None, None, None]  # the third of six slices
    assert np.abs(acquired - expected).max() > 1
    assert np.abs(corrected - expected)[4:-4].max() < 0.02


@pytest.mark.parametrize(
    ("tr", "band", "first_bin", "last_bin"),
    [
        (2.0, (0.01, 0.25), 6, 128),
        (2.0, (0.01, 0.08), 6, 40),
        (0.72, (0.01, 0.25), 2, 46),
        (3.0, (0.01, 0.25), 8, 128),
        (0.72, (0.01, 0), 2, 128),
    ],
)
def test_filter_passes_exactly_the_dpabi_bins(tr, band, first_bin, last_bin):
    sinusoids = np.cos(2 * np.pi * np.outer(np.arange(256), np.arange(129)) / 256)
    in_passband = (np.arange(129) >= first_bin) & (np.arange(129) <= last_bin)
    np.testing.assert_allclose(apply_ideal_filter(sinusoids, tr, band), sinusoids * in_passband, atol=1e-10)


def test_filter_pads_to_the_next_power_of_two():
    series = np.random.default_rng(0).normal(500, 1, (142, 3))
    lags = np.subtract.outer(np.arange(142), np.arange(142))
    kernel = sum(2 * np.cos(2 * np.pi * k * lags / 256) for k in range(6, 128)) + np.cos(np.pi * lags)
    expected = kernel @ (series - series.mean(axis=0)) / 256
    np.testing.assert_allclose(apply_ideal_filter(series, 2.0, (0.01, 0.25)), expected, atol=1e-10)
    with pytest.raises(CdonbdError, match="no frequency bin"):
        apply_ideal_filter(series, 2.0, (0.3, 0.4))


def test_detrending_and_regression_match_scipy_and_statsmodels():
    rng = np.random.default_rng(0)
    series, confounds = rng.normal(size=(60, 2)).cumsum(axis=0), rng.normal(size=(60, 3))
    np.testing.assert_allclose(regress_out(series), detrend(series, axis=0), atol=1e-10)
    expected = sm.OLS(series[:, 0], np.column_stack([np.ones(60), np.arange(60), confounds])).fit().resid
    ill_conditioned = np.column_stack([confounds * [1e-12, 1, 1e6], np.zeros(60)])
    np.testing.assert_allclose(regress_out(series, ill_conditioned)[:, 0], expected, atol=1e-8)
    with pytest.raises(CdonbdError, match="too few"):
        regress_out(series, rng.normal(size=(60, 55)))


def test_constant_nuisance_signal_is_ignored():
    """The mean of 60 copies of 0.6 can have a rounding error, so their computed standard deviation need not be 0."""
    rng = np.random.default_rng(0)
    series, confounds = rng.normal(500, 1, (60, 2)), rng.normal(size=(60, 3))
    constant = np.full((60, 1), 0.6)
    np.testing.assert_allclose(regress_out(series, constant), regress_out(series), atol=1e-9)
    actual = regress_out(series, np.hstack([confounds, constant]))
    np.testing.assert_allclose(actual, regress_out(series, confounds), atol=1e-9)
    min_volumes = 2 + 3 + 10  # linear trend, nonconstant confounds, and residual degrees of freedom
    assert regress_out(series[:min_volumes], np.hstack([confounds, constant])[:min_volumes]).shape == (min_volumes, 2)
