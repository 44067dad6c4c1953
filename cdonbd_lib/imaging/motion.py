"""Rigid-body head motion, estimated by least squares as in SPM (Friston et al. 1995)."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.space import convert_to_voxels, sample, sample_or_zero, smooth

HEAD_RADIUS_MM = 50  # converts radians to millimeters (Power et al. 2012)
_SMOOTHING_FWHM_MM = 5
_MAX_POINTS = 20_000
_N_MEAN_VOLUMES = 16  # sufficient for registration; more only increase the run time
_MAX_ITERATIONS = 60
_TOLERANCE_MM = 0.002


def estimate_motion(bold: Image) -> tuple[FloatArray, FloatArray]:
    """Estimate the rigid transform from the first volume of `bold` to each volume.

    Returns
    -------
    transforms : ndarray of shape (n_volumes, 4, 4)
    parameters : ndarray of shape (n_volumes, 6)
        Translations in millimeters, then rotations in radians about the center of the head.
    """
    for number, volume in enumerate(bold.data, 1):
        if np.ptp(volume) == 0:
            raise CdonbdError(f"Volume {number} after the dropped volumes has constant intensity.")
    smoothed_volumes = (smooth(bold.replace_data(volume), _SMOOTHING_FWHM_MM) for volume in bold.data)
    points, design = _build_design_matrix(next(smoothed_volumes))
    estimates: list[FloatArray] = [np.eye(4)]
    for smoothed in smoothed_volumes:
        estimates.append(_align_volume(smoothed, points, design, estimates[-1]))
    transforms = np.array(estimates)
    center = points.mean(axis=0)
    rotation_matrices = transforms[:, :3, :3]
    translations = rotation_matrices @ center + transforms[:, :3, 3] - center
    rotations = Rotation.from_matrix(rotation_matrices).as_rotvec()
    return transforms, np.hstack([translations, rotations])


def compute_realigned_mean(bold: Image, transforms: FloatArray) -> Image:
    """Average evenly spaced volumes of `bold`, each realigned to the first volume."""
    points = bold.compute_points()
    indices = np.unique(np.linspace(0, len(transforms) - 1, _N_MEAN_VOLUMES).astype(int))
    volumes = []
    for index in indices:
        volume = bold.replace_data(bold.data[index])
        volumes.append(sample_or_zero(volume, apply_affine(transforms[index], points)))
    return bold.replace_data(np.divide(sum(volumes), len(indices)))


def build_rigid_transform(parameters: FloatArray, center: FloatArray) -> FloatArray:
    """Build the 4 x 4 transform from `parameters`: three translations, then a rotation vector about `center`."""
    rotation = Rotation.from_rotvec(parameters[3:]).as_matrix()
    return from_matvec(rotation, center - rotation @ center + parameters[:3])


def compute_framewise_displacement(parameters: FloatArray) -> FloatArray:
    """Compute Power's framewise displacement in millimeters, shape (n_volumes,). The first value is NaN."""
    return _compute_displacement_mm(np.diff(parameters, axis=0, prepend=np.nan))


def _compute_displacement_mm(parameters: FloatArray) -> FloatArray:
    return np.abs(parameters) @ np.repeat([1.0, HEAD_RADIUS_MM], 3)


def _build_design_matrix(reference: Image) -> tuple[FloatArray, FloatArray]:
    """Sample points in the head, and return them with the design matrix of shape (n_points, 7).

    The columns are the intensity of `reference` and its derivatives with respect to the six motion parameters.
    """
    head_voxels = np.argwhere(reference.data > reference.data.mean() / 2)
    sample_indices = np.random.default_rng(0).permutation(len(head_voxels))[:_MAX_POINTS]
    voxels = tuple(head_voxels[np.sort(sample_indices)].T)
    points = reference.compute_points()[voxels]
    gradient = np.stack(list(np.gradient(reference.data)), axis=-1)[voxels]
    translation_derivatives = gradient @ np.linalg.inv(reference.affine[:3, :3])
    rotation_derivatives = np.cross(points - points.mean(axis=0), translation_derivatives)
    return points, np.column_stack([reference.data[voxels], translation_derivatives, rotation_derivatives])


def _align_volume(volume: Image, points: FloatArray, design: FloatArray, transform: FloatArray) -> FloatArray:
    """Refine `transform` by Gauss-Newton iteration. The first column of `design` fits a global intensity gain."""
    for _ in range(_MAX_ITERATIONS):
        moved_points = apply_affine(transform, points)
        weighted_design = design * _compute_edge_weights(volume, moved_points)[:, None]
        intensities = sample(volume, moved_points, order=2)
        coefficients = np.linalg.lstsq(weighted_design.T @ design, weighted_design.T @ intensities)[0]
        if coefficients[0] <= 0:
            break
        update = coefficients[1:] / coefficients[0]
        transform = transform @ np.linalg.inv(build_rigid_transform(update, points.mean(axis=0)))
        if _compute_displacement_mm(update) < _TOLERANCE_MM:
            return transform
    raise CdonbdError("Motion correction did not converge: a volume cannot be aligned to the first volume.")


def _compute_edge_weights(volume: Image, points: FloatArray) -> FloatArray:
    """Downweight `points` in the outer slices, where tissue enters and leaves the field of view."""
    voxels = convert_to_voxels(volume, points)
    return np.minimum(voxels, np.array(volume.shape) - 1 - voxels).min(axis=1).clip(0, 1)
