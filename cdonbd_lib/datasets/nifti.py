"""The Image type, and NIfTI input that requires an unambiguous orientation."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError

_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError)


@dataclass(frozen=True, eq=False)
class Image:
    """A volume or a time series of volumes, with its affine."""

    data: FloatArray = field(repr=False)  # (x, y, z), or (n_volumes, x, y, z) so that each volume is contiguous
    affine: FloatArray  # voxel indices to RAS millimeters

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape (x, y, z)."""
        return self.data.shape[-3:]

    @property
    def voxel_mm(self) -> FloatArray:
        """The voxel size along each axis, in millimeters."""
        return nib.affines.voxel_sizes(self.affine)

    def replace_data(self, data: np.ndarray) -> Image:
        """Return an image of `data`, as float32, with the same affine."""
        return Image(data.astype(np.float32, copy=False), self.affine)

    def mean(self) -> Image:
        """Average the volumes over time."""
        return self.replace_data(self.data.mean(axis=0))

    def compute_points(self) -> FloatArray:
        """Compute the coordinates of each voxel in millimeters, shape (x, y, z, 3)."""
        return nib.affines.apply_affine(self.affine, np.moveaxis(np.indices(self.shape), 0, -1))


def open_nifti(path: Path) -> nib.Nifti1Pair:
    """Open a NIfTI file and check that its header defines left and right. The voxel data are not loaded."""
    try:
        image = nib.load(path)
    except _READ_ERRORS as error:
        raise CdonbdError(f"{path} cannot be read as a NIfTI image: {error}") from None
    if not isinstance(image, nib.Nifti1Pair):
        raise CdonbdError(f"{path} is not a NIfTI image.")
    affines = [affine for affine, code in (image.get_sform(coded=True), image.get_qform(coded=True)) if code]
    handedness = {np.sign(np.linalg.det(affine)) for affine in affines}
    if handedness not in ({1}, {-1}):
        raise CdonbdError(f"{path} has an ambiguous left-right orientation: its sform and qform are unset or disagree.")
    return image


def read_image(path: Path, dimensions: int = 3) -> Image:
    """Read a volume, or a time series with `dimensions=4`. Non-finite values become 0, which means no signal."""
    image = open_nifti(path)
    shape = image.shape[:3] + tuple(size for size in image.shape[3:] if size > 1)
    if len(shape) != dimensions or min(shape) < 2:
        raise CdonbdError(f"{path} has shape {image.shape}, but a {dimensions}-D image is required.")
    try:
        data = np.asarray(image.dataobj, dtype=np.float32).reshape(shape)
    except (*_READ_ERRORS, TypeError) as error:
        raise CdonbdError(f"{path} is corrupt: {error}") from None
    data[~np.isfinite(data)] = 0
    return Image(np.moveaxis(data, 3, 0) if dimensions == 4 else data, image.affine)
