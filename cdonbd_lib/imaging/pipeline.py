"""The paper's preprocessing pipeline (section 3.1), from a BOLD run to regional time series."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import MIN_VOLUMES
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging import registration
from cdonbd_lib.imaging.bids import BoldRun
from cdonbd_lib.imaging.motion import compute_framewise_displacement, compute_realigned_mean, estimate_motion
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.registration import T1wRegistration, TemplateFit
from cdonbd_lib.imaging.space import (
    TISSUES,
    build_region_masks,
    compute_signal_mask,
    compute_tissue_mask,
    create_grid,
    is_in_view,
    sample,
    sample_or_zero,
    smooth,
)
from cdonbd_lib.imaging.temporal import MOTION_COLUMNS, apply_ideal_filter, regress_out, select_nuisance

COVERAGE_WARNING_THRESHOLD = 0.5
MEAN_FD_WARNING_THRESHOLD_MM = 0.5

RegisterT1w = Callable[[Path, float], T1wRegistration]


class Step(NamedTuple):
    """A pipeline step, and whether it was applied to a run."""

    # The field names are keys of the stored extracted-series record, under "steps". Do not rename them.
    step: str
    applied: bool
    detail: str


@dataclass(frozen=True, eq=False)
class NormalizedRun:
    """A run resampled to the MNI grid."""

    values: FloatArray  # (n_volumes, n_voxels), for the voxels of `mask`
    mask: BoolArray  # voxels that have brain signal and are in the field of view of every volume
    mean_bold: Image
    t1w: Image | None
    fit: TemplateFit

    def get_volume(self, index: int) -> Image:
        """Return the volume at `index` as a 3-D image, with 0 outside `mask`."""
        data = np.zeros(self.mask.shape, np.float32)
        data[self.mask] = self.values[index]
        return self.mean_bold.replace_data(data)


@dataclass(frozen=True, eq=False, repr=False)
class PreprocessingResult:
    """Regional time series of one run, with intermediate results and quality checks.

    Attributes
    ----------
    name : str
        Name of the run.
    tr : float
        Repetition time in seconds.
    steps : list of Step
        Applied and skipped steps.
    normalized : NormalizedRun
        The run in MNI space, before smoothing.
    confounds : DataFrame of shape (n_volumes, n_confounds)
        Motion parameters and other nuisance signals, without the dropped volumes.
    mean_fd : float or None
        Mean framewise displacement between the retained volumes in millimeters, or None if it is unavailable.
    coverage : Series of shape (n_regions,)
        Fraction of each region's voxels that contribute to its mean.
    region_means : ndarray of shape (n_volumes, n_regions)
        Time series before detrending.
    detrended : ndarray of shape (n_volumes, n_regions)
        Time series after detrending and any nuisance regression.
    series : DataFrame of shape (n_volumes, n_regions)
        Time series after band-pass filtering.
    errors : list of str
        Failed checks that exclude the scan.
    warnings : list of str
        Failed checks that do not exclude the scan.
    """

    name: str
    tr: float
    steps: list[Step]
    normalized: NormalizedRun
    confounds: pd.DataFrame
    mean_fd: float | None
    coverage: pd.Series
    region_means: FloatArray
    detrended: FloatArray
    series: pd.DataFrame
    errors: list[str]
    warnings: list[str]


def preprocess_run(
    run: BoldRun, options: Options, atlas: Atlas, register_t1w: RegisterT1w = registration.register_t1w
) -> PreprocessingResult:
    """Apply all steps to `run` in the paper's order. With a cached `register_t1w`, runs share one T1w registration."""
    bold = _drop_volumes(run.bold, options.drop)
    if run.slice_timing:
        bold = bold.replace_data(run.slice_timing.correct(bold.data, run.tr))

    if run.normalized_by:
        transforms: FloatArray = np.tile(np.eye(4), (len(bold.data), 1, 1))
        confounds = run.confounds.iloc[options.drop :].reset_index(drop=True)
    else:
        transforms, motion = estimate_motion(bold)
        confounds = pd.DataFrame(motion, columns=MOTION_COLUMNS)
        confounds["framewise_displacement"] = compute_framewise_displacement(motion)

    t1w_registration = register_t1w(run.t1w, options.voxel_mm) if run.t1w else None
    normalized = _normalize_to_mni(bold, transforms, run, t1w_registration, create_grid(options.voxel_mm))
    if not run.normalized_by:
        confounds = confounds.assign(**_extract_tissue_signals(normalized, options.nuisance))
    means, coverage = _extract_region_means(normalized, atlas, options.fwhm_mm)

    # Regression and filtering are linear, so they commute with the average over voxels.
    nuisance = select_nuisance(confounds, options.nuisance) if options.nuisance else None
    detrended = regress_out(means, nuisance)
    series = pd.DataFrame(apply_ideal_filter(detrended, run.tr, options.band_hz), columns=coverage.index)

    steps = _describe_steps(run, options, len(coverage))
    mean_fd = _compute_mean_fd(confounds)
    errors, warnings = _check_quality(run, options, normalized.fit, coverage, means, mean_fd)
    for name in options.nuisance:
        if not np.ptp(select_nuisance(confounds, (name,)), axis=0).any():
            warnings.append(f"The nuisance signal '{name}' is absent or constant, so it has no effect.")
    return PreprocessingResult(
        run.name, run.tr, steps, normalized, confounds, mean_fd, coverage, means, detrended, series, errors, warnings
    )


def _drop_volumes(bold: Image, n_dropped: int) -> Image:
    n_volumes = len(bold.data)
    if n_volumes - n_dropped < MIN_VOLUMES:
        raise CdonbdError(f"The run has {n_volumes} volumes, but {MIN_VOLUMES} must remain after dropping {n_dropped}.")
    return bold.replace_data(bold.data[n_dropped:])


def _normalize_to_mni(
    bold: Image, transforms: FloatArray, run: BoldRun, t1w_registration: T1wRegistration | None, target: Image
) -> NormalizedRun:
    """Compose the motion `transforms` with the registration, so that each volume is interpolated only once."""
    mean_bold = bold.mean() if run.normalized_by else compute_realigned_mean(bold, transforms)
    if run.normalized_by or run.is_in_mni_space:
        points = target.compute_points()
    else:
        points = registration.register_bold(mean_bold, target, t1w_registration)
    normalized_mean = target.replace_data(sample_or_zero(mean_bold, points))

    brain_mask = run.mask or mean_bold.replace_data(compute_signal_mask(mean_bold))
    mask = (sample_or_zero(brain_mask, points) > 0.5) & (normalized_mean.data > 0)
    for transform in np.unique(transforms, axis=0):
        mask[mask] = is_in_view(bold, apply_affine(transform, points[mask]))
    values = [
        sample(bold.replace_data(volume), apply_affine(transform, points[mask]), order=3)
        for volume, transform in zip(bold.data, transforms, strict=True)
    ]

    t1w = None
    if t1w_registration:
        t1w = target.replace_data(sample_or_zero(t1w_registration.brain, t1w_registration.points))
    fit = registration.compute_template_fit(normalized_mean, mask, is_in_view(bold, points), t1w)
    return NormalizedRun(np.array(values), mask, normalized_mean, t1w, fit)


def _extract_tissue_signals(run: NormalizedRun, nuisance: tuple[str, ...]) -> dict[str, FloatArray]:
    masks = {name: compute_tissue_mask(name, run.mean_bold)[run.mask] for name in nuisance if name in TISSUES}
    return {name: run.values[:, mask].mean(axis=1, dtype=float) for name, mask in masks.items() if mask.any()}


def _extract_region_means(run: NormalizedRun, atlas: Atlas, fwhm_mm: float) -> tuple[FloatArray, pd.Series]:
    """Return each region's smoothed mean within `run.mask`, and the fraction of its voxels in that mask."""
    region_masks = build_region_masks(atlas, run.mean_bold)
    mask = run.mask.ravel()
    sums = []
    for index in range(len(run.values)):
        smoothed = smooth(run.get_volume(index), fwhm_mm)
        sums.append(region_masks @ (smoothed.data.ravel() * mask))
    voxel_counts = region_masks @ mask
    coverage = pd.Series(voxel_counts / region_masks.sum(axis=1), list(atlas.regions))
    return np.array(sums) / np.maximum(voxel_counts, 1), coverage


def _compute_mean_fd(confounds: pd.DataFrame) -> float | None:
    if "framewise_displacement" not in confounds:
        return None
    displacements = confounds["framewise_displacement"].iloc[1:].dropna()
    return float(displacements.mean()) if len(displacements) else None


def _check_quality(
    run: BoldRun, options: Options, fit: TemplateFit, coverage: pd.Series, means: FloatArray, mean_fd: float | None
) -> tuple[list[str], list[str]]:
    """Return the error messages and the warning messages of a scan."""
    errors = _check_coverage(coverage, options.min_coverage)
    warnings = [] if errors else _check_coverage(coverage, COVERAGE_WARNING_THRESHOLD)

    # After demeaning, rounding error would be indistinguishable from signal.
    is_constant = np.ptp(means, axis=0) < 1e-6 * np.abs(means).max(axis=0)
    if is_constant.any():
        errors.append(f"Regions have constant time series: {format_list(list(coverage.index[is_constant]))}.")

    if mean_fd is None:
        warnings.append("Framewise displacement per volume is unavailable.")
    elif mean_fd > MEAN_FD_WARNING_THRESHOLD_MM:
        warnings.append(f"High head motion: mean FD is {mean_fd:.2f} mm.")
    warnings += run.warnings

    registration_errors = registration.find_registration_errors(fit, check_bold=not run.normalized_by)
    if options.accept_registration:
        return errors, warnings + [f"Accepted: {error}" for error in registration_errors]
    return registration_errors + errors, warnings


def _check_coverage(coverage: pd.Series, threshold: float) -> list[str]:
    """Return one message that lists the regions whose `coverage` is below `threshold`, or an empty list."""
    low_coverage = coverage[coverage < threshold].sort_values(kind="stable")
    regions = [f"{region} ({fraction:.0%})" for region, fraction in low_coverage.items()]
    if not regions:
        return []
    return [f"Regions have signal in less than {threshold:.0%} of their voxels: {format_list(regions)}."]


def _describe_steps(run: BoldRun, options: Options, n_regions: int) -> list[Step]:
    """List the steps that `preprocess_run` applies to `run` or skips, for the record and the quality page."""
    if run.slice_timing:
        timing_detail = f"to the middle slice, acquired at {run.slice_timing.reference_time:.3g} s"
    elif run.sidecar.get("SliceTimingCorrected") is True:
        timing_detail = "already corrected, according to the sidecar"
    elif run.normalized_by:
        timing_detail = f"not possible in MNI space; no sidecar states that {run.normalized_by} corrected it"
    else:
        timing_detail = "no sidecar has SliceTiming"

    motion_detail = "rigid, to the first retained volume"
    if run.normalized_by:
        motion_detail = registration_detail = f"done by {run.normalized_by}"
    elif run.is_in_mni_space:
        registration_detail = "the image is already in MNI space"
    elif run.t1w:
        registration_detail = "rigid to the T1w image, then affine and SyN to the template"
    else:
        registration_detail = "no T1w image: affine and SyN from the BOLD image"

    low_hz, high_hz = options.band_hz
    return [
        Step("drop volumes", options.drop > 0, f"the first {options.drop} of {len(run.bold.data)}"),
        Step("slice timing", run.slice_timing is not None, timing_detail),
        Step("motion correction", not run.normalized_by, motion_detail),
        Step("registration to MNI", not (run.normalized_by or run.is_in_mni_space), registration_detail),
        Step("resampling", True, f"to {options.voxel_mm:g} mm voxels, by cubic spline"),
        Step("smoothing", options.fwhm_mm > 0, f"Gaussian, {options.fwhm_mm:g} mm FWHM"),
        Step("region means", True, f"{n_regions} regions of {Path(options.atlas).name}"),
        Step("detrending", True, "linear"),
        Step("nuisance regression", bool(options.nuisance), ", ".join(options.nuisance) or "none requested"),
        Step("filter", True, f"ideal, {low_hz:g} to {high_hz or 0.5 / run.tr:g} Hz, at a TR of {run.tr:g} s"),
    ]
