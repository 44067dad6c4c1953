"""Registration of a subject's images to MNI space, and its quality metrics."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.nifti import Image, read_image
from cdonbd_lib.imaging import ants
from cdonbd_lib.imaging.space import (
    compute_signal_mask,
    compute_template_mask,
    create_grid,
    load_template,
    resample,
    sample_or_zero,
    smooth,
)

# A brain that is registered upside down still has a Dice coefficient of 0.9, so the intensities are checked too.
MIN_DICE = 0.7
MIN_BOLD_AGREEMENT = 0.12
MIN_T1W_AGREEMENT = 0.5
_HIGH_PASS_FWHM_MM = 20
_HEAD_HEIGHT_MM = 170  # from the top of the head; the neck would shift the center of mass out of the brain


@dataclass(frozen=True, eq=False)
class T1wRegistration:
    """A T1w image and its mapping from MNI space."""

    brain: Image  # bias-corrected and skull-stripped, in scanner coordinates
    points: FloatArray  # coordinates in `brain` of each voxel of the MNI grid, in millimeters


def register_t1w(t1w: Path, voxel_mm: float) -> T1wRegistration:
    """Register the image at `t1w` to the template with an affine transform and SyN, for a grid of `voxel_mm`."""
    head = _crop_neck(_resample_to_ras(read_image(t1w)))
    head = _correct_bias_field(head)
    with TemporaryDirectory() as directory:
        from_mni, to_mni = _register_to_template(head, directory, iterations="40x20x0")
        mni_points = ants.transform_points(head.compute_points(), to_mni, directory)
        t1w_points = ants.transform_points(create_grid(voxel_mm).compute_points(), from_mni, directory)
    template = load_template()
    mask = template.replace_data(compute_template_mask(template))
    is_brain = sample_or_zero(mask, mni_points) > 0.5
    return T1wRegistration(head.replace_data(head.data * is_brain), t1w_points)


def register_bold(mean_bold: Image, target: Image, t1w_registration: T1wRegistration | None) -> FloatArray:
    """Return the coordinates in `mean_bold` of each voxel of `target`, in millimeters, shape (x, y, z, 3).

    Without `t1w_registration`, the BOLD image is registered directly to the template.
    """
    brain = mean_bold.replace_data(mean_bold.data * compute_signal_mask(mean_bold))
    brain = _correct_bias_field(_resample_to_ras(brain))
    with TemporaryDirectory() as directory:
        if t1w_registration is None:
            from_mni, _ = _register_to_template(brain, directory, iterations="20x5x0")
            return ants.transform_points(target.compute_points(), from_mni, directory)
        rigid_transform = ants.register_linear(t1w_registration.brain, brain, "Rigid", directory)
        return ants.transform_points(t1w_registration.points, [rigid_transform], directory)


def _register_to_template(image: Image, directory: str, iterations: str) -> tuple[list[str], list[str]]:
    template = load_template()
    mask = template.replace_data(ndimage.binary_dilation(compute_template_mask(template), iterations=2))
    # The first stage is unmasked: a masked one can converge on the wrong part of the head.
    coarse_transform = ants.register_linear(template, image, "Affine", directory)
    fine_transform = ants.register_linear(template, image, "Affine", directory, coarse_transform, mask)
    return ants.register_syn(template, image, iterations, directory, fine_transform, mask)


def _resample_to_ras(image: Image) -> Image:
    """Resample `image` to an axis-aligned grid with the template's voxel size."""
    corner_voxels = list(product(*[(0, size - 1) for size in image.shape]))
    corners = apply_affine(image.affine, corner_voxels)
    bounding_box = np.array([corners.min(axis=0), corners.max(axis=0)])
    return resample(image, create_grid(load_template().voxel_mm[0], bounding_box))


def _compute_foreground_mask(image: Image) -> BoolArray:
    mask = ndimage.binary_opening(image.data > image.data.mean())
    if not mask.any():
        raise CdonbdError("Registration failed: the image has no foreground voxels.")
    return mask


def _crop_neck(head: Image) -> Image:
    top_slice = np.flatnonzero(_compute_foreground_mask(head).any(axis=(0, 1)))[-1]
    bottom_slice = max(top_slice - int(_HEAD_HEIGHT_MM / head.voxel_mm[2]), 0)
    affine = head.affine.copy()
    affine[2, 3] += bottom_slice * head.voxel_mm[2]
    return Image(head.data[:, :, bottom_slice:], affine)


def _correct_bias_field(image: Image) -> Image:
    """Apply N4 bias field correction, estimated within the foreground of `image`."""
    return ants.correct_bias_field(image, image.replace_data(_compute_foreground_mask(image)))


@dataclass(frozen=True)
class TemplateFit:
    """Similarity of a scan in MNI space to the template."""

    # The field names are keys of the stored extracted-series record, under "registration". Do not rename them.
    dice: float  # Dice coefficient of the two brain masks
    dice_in_view: float  # the same, within the field of view
    bold_agreement: float  # absolute correlation of the high-pass filtered mean BOLD image and template
    t1w_agreement: float | None  # correlation of the high-pass filtered T1w image and template


def compute_template_fit(mean_bold: Image, mask: BoolArray, in_view: BoolArray, t1w: Image | None) -> TemplateFit:
    """Compare `mean_bold`, its brain `mask` and `t1w`, all on one MNI grid, with the template."""
    template_mask = compute_template_mask(mean_bold)
    return TemplateFit(
        dice=_compute_dice(mask, template_mask),
        dice_in_view=_compute_dice(mask, template_mask & in_view),
        # CSF is hyperintense in BOLD and hypointense in the template, so the sign is ignored.
        bold_agreement=abs(_correlate_with_template(mean_bold, mask & template_mask)),
        t1w_agreement=_correlate_with_template(t1w, template_mask) if t1w else None,
    )


def find_registration_errors(fit: TemplateFit, check_bold: bool) -> list[str]:
    """Return a message for each metric of `fit` that is below its threshold.

    Pass ``check_bold=False`` for the output of other software, which may be too coarse or smooth to correlate.
    """
    checks = [
        ("Dice coefficient of the brain mask", fit.dice_in_view, MIN_DICE),
        ("correlation of the T1w image", fit.t1w_agreement, MIN_T1W_AGREEMENT),
    ]
    if check_bold:
        checks.append(("correlation of the BOLD image", fit.bold_agreement, MIN_BOLD_AGREEMENT))
    return [
        f"Registration failed: the {metric} with the template is {value:.2f}, below {threshold}."
        for metric, value, threshold in checks
        if value is not None and value < threshold
    ]


def _compute_dice(first: BoolArray, second: BoolArray) -> float:
    return float(2 * (first & second).sum() / max(int(first.sum() + second.sum()), 1))


def _correlate_with_template(image: Image, mask: BoolArray) -> float:
    """Correlate `image` with the template after spatial high-pass filtering, within `mask` eroded by 8 mm."""
    interior = ndimage.binary_erosion(mask, iterations=round(8 / image.voxel_mm[0]))
    weights = smooth(image.replace_data(interior), _HIGH_PASS_FWHM_MM).data[interior]

    def apply_high_pass(data: FloatArray) -> FloatArray:
        smoothed = smooth(image.replace_data(data * interior), _HIGH_PASS_FWHM_MM)
        return data[interior] - smoothed.data[interior] / weights

    actual = apply_high_pass(image.data)
    reference = apply_high_pass(resample(load_template(), image).data)
    return float(actual @ reference / (np.linalg.norm(actual) * np.linalg.norm(reference) or 1))
