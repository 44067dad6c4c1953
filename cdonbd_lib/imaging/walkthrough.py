"""Preprocessing of a single run for notebook 02: the user's image, or a simulated phantom with a ground truth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.atlas import Atlas, load_aal90
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.bids import BoldRun, find_scan_for_image, load_run
from cdonbd_lib.imaging.motion import build_rigid_transform
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.pipeline import PreprocessingResult, preprocess_run
from cdonbd_lib.imaging.space import build_region_masks, compute_template_mask, load_template, resample, sample, smooth
from cdonbd_lib.imaging.temporal import SliceTiming, regress_out

_TR = 2.0
_N_NETWORKS = 5
_FREQUENCIES_HZ = np.linspace(0.02, 0.15, 40)


@dataclass(frozen=True, eq=False, repr=False)
class Phantom:
    """A simulated run and its ground truth."""

    run: BoldRun
    signals: FloatArray  # (n_volumes, 90), at the acquisition time of the middle slice
    motion: FloatArray  # (n_volumes, 6), in the convention of `estimate_motion`

    @property
    def connectome(self) -> FloatArray:
        """Pearson correlations of the detrended `signals` in the retained volumes, shape (90, 90)."""
        return np.asarray(np.corrcoef(regress_out(self.signals[Options.drop :]), rowvar=False))


@dataclass(frozen=True, eq=False, repr=False)
class PreprocessingExample:
    """Input and output of the preprocessing of one run, as returned by `walk_through`.

    Attributes
    ----------
    run : BoldRun
        Input image and metadata.
    options : Options
        Preprocessing options, which are the paper's.
    atlas : Atlas
        The AAL-90 atlas.
    result : PreprocessingResult
        Time series, intermediate results and quality checks.
    phantom : Phantom or None
        Ground truth of the simulated run, or None for the user's image.

    Examples
    --------
    >>> example = walk_through()
    >>> example.result.series.shape, example.phantom.connectome.shape
    ((50, 90), (90, 90))
    """

    run: BoldRun
    options: Options
    atlas: Atlas
    result: PreprocessingResult
    phantom: Phantom | None

    def __repr__(self) -> str:
        n_volumes, n_regions = self.result.series.shape
        return f"{self.run.name}: {n_volumes} volumes of {n_regions} regions"


def walk_through(bold: str = "", t1w: str = "") -> PreprocessingExample:
    """Preprocess one BOLD run with the paper's options (section 3.1) and the AAL-90 atlas.

    Parameters
    ----------
    bold : str, default=""
        Path of a 4-D NIfTI image, raw or from fMRIPrep. Its sidecars and other BIDS files are detected. A raw image
        requires ANTs. If empty, a simulated phantom with known motion and signals is used.
    t1w : str, default=""
        Path of the subject's T1w image. If empty, the T1w image in the BIDS directory of a raw run is used, or else
        the run is registered directly to the template.

    Returns
    -------
    example : PreprocessingExample
        The input run, the result and, for the phantom, the ground truth.

    Raises
    ------
    CdonbdError
        If `t1w` is passed without `bold`, a file cannot be read, or the scan fails a quality check.

    Examples
    --------
    >>> walk_through()
    phantom (simulated): 50 volumes of 90 regions
    """
    if t1w and not bold:
        raise CdonbdError("`t1w` requires `bold`: pass the subject's BOLD image too.")
    options = Options()
    if bold:
        t1w_path = Path(t1w).expanduser() if t1w else None
        scan = find_scan_for_image(Path(bold).expanduser().absolute(), t1w_path)
        scan.check_files()
        phantom = None
        run = load_run(scan, options)
    else:
        phantom = simulate_phantom()
        run = phantom.run
    result = preprocess_run(run, options, load_aal90())
    if result.errors:
        raise CdonbdError(f"{run.name}: {' '.join(result.errors)}")
    return PreprocessingExample(run, options, load_aal90(), result, phantom)


def measures(example: PreprocessingExample) -> pd.Series:
    """Compute the quality metrics of a preprocessed run.

    Parameters
    ----------
    example : PreprocessingExample
        Output of `walk_through`.

    Returns
    -------
    metrics : Series
        Mean framewise displacement (NaN if unavailable), Dice coefficient of the brain mask with the template's,
        minimum region coverage, and mean correlation of left and right homologous regions. For the phantom, also the
        maximum error of the estimated translations, and the correlation of the estimated edges with the true edges.

    Examples
    --------
    >>> metrics = measures(walk_through())
    >>> list(metrics.index[:4])
    ['mean FD (mm)', 'mask Dice', 'lowest coverage', 'mean homologue r']
    >>> bool(metrics["r with the planted connectome"] > 0.95)
    True
    """
    result = example.result
    phantom = example.phantom
    connectome = np.corrcoef(result.series, rowvar=False)
    metrics = {
        "mean FD (mm)": result.mean_fd,
        "mask Dice": result.normalized.fit.dice,
        "lowest coverage": result.coverage.min(),
        "mean homologue r": np.diagonal(connectome, 1)[::2].mean(),
    }
    if phantom:
        translation_errors = result.confounds.iloc[:, :3].to_numpy() - phantom.motion[example.options.drop :, :3]
        edges = np.triu_indices(len(connectome), 1)
        metrics["largest translation error (mm)"] = np.abs(translation_errors).max()
        metrics["r with the planted connectome"] = np.corrcoef(connectome[edges], phantom.connectome[edges])[0, 1]
    return pd.Series(metrics, dtype=float, name=example.run.name)


def simulate_phantom(n_volumes: int = 60, seed: int = 0) -> Phantom:
    """Simulate a run in MNI space with known signals, motion and slice timing. Volumes 0 to 10 have no motion."""
    rng = np.random.default_rng(seed)
    head = _simulate_head()
    n_slices = head.shape[2]
    interleaved_order = np.r_[1:n_slices:2, 0:n_slices:2]
    slice_times = np.argsort(interleaved_order) * _TR / n_slices
    slice_timing = SliceTiming(2, tuple(slice_times.tolist()))
    onsets = np.arange(n_volumes) * _TR
    spectra = _sample_spectra(rng)
    slice_signals = _compute_signals(spectra, np.add.outer(onsets, slice_times))
    data = _add_signals(head, slice_signals)
    gain = 1 + 0.15 * np.exp(-onsets / 4) + 0.03 * onsets / onsets[-1]  # T1 equilibration and linear drift
    motion = _sample_motion(n_volumes, rng)
    data = _apply_motion(head.replace_data(data * gain[:, None, None, None]), motion)
    bold = head.replace_data(np.abs(data + rng.normal(0, 4, data.shape)))
    run = BoldRun("phantom (simulated)", bold, _TR, slice_timing, sidecar={"RepetitionTime": _TR}, is_in_mni_space=True)
    return Phantom(run, _compute_signals(spectra, onsets + slice_timing.reference_time), motion)


def _simulate_head() -> Image:
    """Convert the template to BOLD contrast (bright CSF, dark white matter), on a grid in radiological orientation."""
    affine = from_matvec(np.diag([-5.0, 5, 5]), [85, -120, -76])
    scanner_grid = Image(np.zeros((35, 42, 35), np.float32), affine)
    template = load_template()
    head = template.replace_data(compute_template_mask(template) * (1500 - 700 * template.data))
    return smooth(resample(head, scanner_grid), 5)


def _sample_spectra(rng: np.random.Generator) -> np.ndarray:
    """Sample complex spectra, shape (90, n_frequencies), as sums of region, homologous-pair and network components."""
    shape = (90 + 45 + _N_NETWORKS, len(_FREQUENCIES_HZ))
    components = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    regions, pairs, networks = np.split(components, [90, 135])
    indices = np.arange(90)
    return (regions + pairs[indices // 2] + networks[indices * _N_NETWORKS // 90]) / np.sqrt(3 * shape[1])


def _compute_signals(spectra: np.ndarray, seconds: FloatArray) -> FloatArray:
    return (np.exp(2j * np.pi * seconds[..., None] * _FREQUENCIES_HZ) @ spectra.T).real


def _add_signals(head: Image, signals: FloatArray) -> FloatArray:
    """Modulate `head` by 2% per unit of `signals`, which has shape (n_volumes, n_slices, n_regions)."""
    region_indices, voxel_indices = build_region_masks(load_aal90(), head).nonzero()
    x, y, z = np.unravel_index(voxel_indices, head.shape)
    data = np.repeat(head.data[None], len(signals), axis=0)
    data[:, x, y, z] *= 1 + 0.02 * signals[:, z, region_indices]
    return data


def _sample_motion(n_volumes: int, rng: np.random.Generator) -> FloatArray:
    increments = rng.normal(size=(n_volumes, 6)) * np.repeat([0.04, 0.0006], 3)
    increments[n_volumes * 2 // 3] += [0.3, -0.6, 1.0, 0.015, 0, -0.005]  # one abrupt head movement
    increments[:11] = 0
    return increments.cumsum(axis=0)


def _apply_motion(bold: Image, motion: FloatArray) -> FloatArray:
    first_volume = bold.data[0]
    points = bold.compute_points()
    center = points[first_volume > first_volume.mean() / 2].mean(axis=0)
    mask = ndimage.binary_dilation(first_volume > 1)
    data = np.zeros_like(bold.data)
    for moved_volume, volume, parameters in zip(data, bold.data, motion, strict=True):
        source_points = apply_affine(np.linalg.inv(build_rigid_transform(parameters, center)), points[mask])
        moved_volume[mask] = sample(bold.replace_data(volume), source_points, order=3)
    return data
