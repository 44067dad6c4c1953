"""Slice-timing correction, nuisance regression and band-pass filtering. Time is axis 0 of every array."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import fft

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError

MOTION_COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
_LEGACY_CONFOUND_NAMES = {"X": "trans_x", "Y": "trans_y", "Z": "trans_z", "CSF": "csf"}
_MIN_DEGREES_OF_FREEDOM = 10  # number of volumes minus number of regressors


@dataclass(frozen=True)
class SliceTiming:
    """Acquisition times of the slices of a volume."""

    axis: int  # slice axis of a 3-D volume
    seconds: tuple[float, ...]  # from the start of the volume, in order of slice index

    @property
    def reference_time(self) -> float:
        """Acquisition time in seconds of the middle slice of the acquisition order."""
        return sorted(self.seconds)[(len(self.seconds) - 1) // 2]

    def correct(self, volumes: FloatArray, tr: float) -> FloatArray:
        """Interpolate each slice of `volumes`, shape (n_volumes, x, y, z), to `reference_time`."""
        corrected = np.empty_like(volumes)
        acquired_slices = np.moveaxis(volumes, self.axis + 1, 0)
        corrected_slices = np.moveaxis(corrected, self.axis + 1, 0)  # a view
        for index, seconds in enumerate(self.seconds):
            corrected_slices[index] = _advance_series(acquired_slices[index], (self.reference_time - seconds) / tr)
        return corrected


def _advance_series(series: FloatArray, n_samples: float) -> FloatArray:
    """Advance `series` by a fractional `n_samples` with sinc interpolation. Mirror padding prevents wraparound."""
    spectrum = fft.rfft(np.concatenate([series, series[::-1]]), axis=0)
    spectrum.T[...] *= np.exp(2j * np.pi * n_samples * fft.rfftfreq(2 * len(series)))
    return fft.irfft(spectrum, axis=0)[: len(series)]


def normalize_confound_name(name: str) -> str:
    """Return fMRIPrep's current name of a column: white_matter for WhiteMatter, a_comp_cor_00 for aCompCor00."""
    if re.fullmatch(r"cosine_?\d+|nonsteadystateoutlier\d+", name, re.IGNORECASE):  # no underscore before the number
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("_", "")).lower()
    if name.islower() or "_" in name:
        return name
    return _LEGACY_CONFOUND_NAMES.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z\d])", "_", name).lower()


def select_nuisance(confounds: pd.DataFrame, names: tuple[str, ...]) -> FloatArray:
    """Return the regressors, shape (n_volumes, n_regressors).

    Each of `names` is "motion", "motion24", a column, or a family of numbered columns such as "cosine".
    """
    return np.hstack([_build_regressors(confounds, name) for name in names])


def _build_regressors(confounds: pd.DataFrame, name: str) -> FloatArray:
    if name in ("motion", "motion24"):
        columns = MOTION_COLUMNS
    else:
        column_pattern = re.escape(normalize_confound_name(name)) + r"((?<!\d)_?\d+)?"
        columns = [column for column in confounds.columns if column == name or re.fullmatch(column_pattern, column)]
    if not columns or not set(columns) <= set(confounds):
        raise CdonbdError(f"The scan has no nuisance signal '{name}': check --nuisance.")
    values = confounds[columns].to_numpy(float, copy=True)
    values[0] = np.where(np.isnan(values[0]), values[1], values[0])  # a temporal difference starts with NaN
    if not np.isfinite(values).all():
        raise CdonbdError(f"The nuisance signal '{name}' has missing values.")
    if name != "motion24":
        return values
    lagged = np.vstack([values[:1], values[:-1]])  # Friston et al. 1996
    return np.hstack([values, lagged, values**2, lagged**2])


def regress_out(series: FloatArray, confounds: FloatArray | None = None) -> FloatArray:
    """Return the residuals of a joint fit of a linear trend and `confounds`, shape (n_volumes, n_regressors)."""
    n_volumes = len(series)
    design = np.vander(np.linspace(-1, 1, n_volumes), 2)
    if confounds is not None:
        nonconstant = confounds[:, np.ptp(confounds, axis=0) > 0]  # the design already has an intercept
        # Standardize, since squared rotations and tissue signals differ by ten orders of magnitude.
        design = np.hstack([design, (nonconstant - nonconstant.mean(axis=0)) / nonconstant.std(axis=0)])
    n_regressors = design.shape[1]
    if n_volumes < n_regressors + _MIN_DEGREES_OF_FREEDOM:
        raise CdonbdError(f"{n_volumes} volumes are too few for {n_regressors} regressors.")
    return series - design @ np.linalg.lstsq(design, series)[0]


def apply_ideal_filter(series: FloatArray, tr: float, band_hz: tuple[float, float]) -> FloatArray:
    """Apply DPABI's ideal band-pass filter to `series`, shape (n_volumes, n_regions).

    The series are demeaned and zero-padded to a power of two N. Bins ceil(low N TR) to floor(high N TR) pass.
    If high is 0, there is no upper limit.
    """
    low_hz, high_hz = band_hz
    n_fft = 2 ** (len(series) - 1).bit_length()
    bins = np.arange(n_fft // 2 + 1)
    in_passband = (bins >= low_hz * n_fft * tr) & (bins <= (high_hz or np.inf) * n_fft * tr)
    if not in_passband[1:].any():
        raise CdonbdError(f"At a TR of {tr:g} s, the run has no frequency bin within --band-hz {low_hz} {high_hz}.")
    spectrum = fft.rfft(series - series.mean(axis=0), n_fft, axis=0)
    spectrum[~in_passband] = 0
    return fft.irfft(spectrum, axis=0)[: len(series)]
