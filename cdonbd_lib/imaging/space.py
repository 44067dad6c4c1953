"""Voxel grids, spatial interpolation, and the template, tissue masks and region masks in MNI space."""

from functools import cache

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, from_matvec
from nibabel.processing import fwhm2sigma
from nilearn.datasets import load_mni152_template, load_mni152_wm_template
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.atlas import Atlas, read_labels
from cdonbd_lib.datasets.nifti import Image

MNI_BOX = np.array([[-90.0, -126, -72], [90, 90, 108]])  # DPABI's bounding box
TISSUES = ("white_matter", "csf", "global_signal")


def create_grid(voxel_mm: float, bounding_box: FloatArray = MNI_BOX) -> Image:
    """Create a zero image with RAS axes that fills `bounding_box`, of shape (2, 3) in millimeters."""
    lower, upper = bounding_box
    shape = ((upper - lower) // voxel_mm).astype(int) + 1
    return Image(np.zeros(shape, np.float32), from_matvec(np.eye(3) * voxel_mm, lower))


def convert_to_voxels(image: Image, points: FloatArray) -> FloatArray:
    """Convert `points` of shape (..., 3) from millimeters to the voxel coordinates of `image`."""
    return apply_affine(np.linalg.inv(image.affine), points)


def sample(image: Image, points: FloatArray, order: int = 1) -> FloatArray:
    """Interpolate a 3-D `image` at `points` of shape (..., 3) in millimeters, with a spline of `order`."""
    voxels = np.moveaxis(convert_to_voxels(image, points), -1, 0)
    return ndimage.map_coordinates(image.data, voxels, np.float32, order, mode="mirror")


def is_in_view(image: Image, points: FloatArray) -> BoolArray:
    """Return whether each of `points` is inside the field of view of `image`."""
    voxels = convert_to_voxels(image, points)
    return ((voxels >= -0.5) & (voxels <= np.array(image.shape) - 0.5)).all(axis=-1)


def sample_or_zero(image: Image, points: FloatArray, order: int = 1) -> FloatArray:
    """Interpolate like `sample`, with 0 outside the field of view."""
    return sample(image, points, order) * is_in_view(image, points)


def smooth(image: Image, fwhm_mm: float | FloatArray) -> Image:
    """Smooth the spatial axes of `image` with a Gaussian kernel of width `fwhm_mm`."""
    sigma = fwhm2sigma(fwhm_mm) / image.voxel_mm
    return image.replace_data(ndimage.gaussian_filter(image.data, sigma, axes=(-3, -2, -1), mode="nearest"))


def resample(image: Image, target: Image) -> Image:
    """Resample a 3-D `image` to the grid of `target`, with anti-aliasing along the axes that are downsampled."""
    fwhm_mm = np.sqrt(np.maximum(target.voxel_mm.min() ** 2 - image.voxel_mm**2, 0))
    return target.replace_data(sample_or_zero(smooth(image, fwhm_mm), target.compute_points()))


@cache
def load_template() -> Image:
    """Load nilearn's skull-stripped ICBM 2009a T1w template, at 2 mm."""
    return _resample_to_2_mm(load_mni152_template())


@cache
def _load_white_matter_template() -> Image:
    return _resample_to_2_mm(load_mni152_wm_template())


def _resample_to_2_mm(image: Nifti1Image) -> Image:
    return resample(Image(np.asarray(image.dataobj, np.float32), image.affine), create_grid(2))


def compute_template_mask(target: Image) -> BoolArray:
    """Compute the template's brain mask on the grid of `target`, at nilearn's threshold."""
    return ndimage.binary_fill_holes(sample_or_zero(load_template(), target.compute_points()) > 0.2)


def compute_tissue_mask(tissue: str, target: Image) -> BoolArray:
    """Compute the template's mask of one of `TISSUES`. The white matter and CSF masks keep a margin to gray matter."""
    if tissue == "global_signal":
        return compute_template_mask(target)
    if tissue == "white_matter":
        return resample(_load_white_matter_template(), target).data > 0.95
    depth_mm = ndimage.distance_transform_edt(compute_template_mask(target), target.voxel_mm)
    near_lateral_ventricles = (depth_mm > 25) & (target.compute_points()[..., 2] > 10)
    return near_lateral_ventricles & (resample(load_template(), target).data < 0.4)


def compute_signal_mask(mean_bold: Image) -> BoolArray:
    """Compute the brain mask of `mean_bold`: the largest component above a third of the median tissue intensity."""
    intensities = mean_bold.data
    tissue_intensities = intensities[intensities > intensities.mean()]
    if not tissue_intensities.size:
        return np.zeros(mean_bold.shape, bool)
    foreground = intensities > np.median(tissue_intensities) / 3
    # The opening disconnects the scalp and the eyes from the brain.
    components, _ = ndimage.label(ndimage.binary_opening(foreground, iterations=2))
    sizes = np.bincount(components[components > 0], minlength=2)
    largest_label = sizes[1:].argmax() + 1
    return ndimage.binary_fill_holes(components == largest_label)


def build_region_masks(atlas: Atlas, target: Image) -> csr_array:
    """Build the binary masks of `atlas` on the grid of `target`, shape (n_regions, n_voxels).

    A label image is resampled by nearest neighbor.
    """
    points = target.compute_points().reshape(-1, 3)
    if atlas.image:
        volume, affine = read_labels(atlas.image)
        labels = sample_or_zero(Image(volume.astype(np.float32), affine), points, order=0)
        voxel_indices = [np.flatnonzero(labels == label) for label in atlas.labels]
    else:
        spheres = np.array(atlas.spheres)
        voxel_indices = KDTree(points).query_ball_point(spheres[:, :3], spheres[:, 3])
    sizes = [len(indices) for indices in voxel_indices]
    if empty_regions := [name for name, size in zip(atlas.regions, sizes, strict=True) if not size]:
        raise CdonbdError(
            f"Regions of {atlas.name} have no voxel at {target.voxel_mm[0]:g} mm: {format_list(empty_regions)}. "
            "Check that the atlas is in MNI space, or decrease --voxel-mm."
        )
    row_offsets = np.cumsum([0, *sizes])
    return csr_array((np.ones(sum(sizes)), np.concatenate(voxel_indices), row_offsets), (len(sizes), len(points)))
