"""Wrappers of the ANTs programs, which run on one thread with a fixed seed so that results are reproducible.

Images must be axis-aligned. ANTs receives RAS coordinates and interprets them as LPS. That is harmless, because
every image and point is converted in the same way, and only points and voxel values are returned.
"""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from uuid import uuid4

import nibabel as nib
import numpy as np

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError, MissingDependencyError
from cdonbd_lib.datasets.nifti import Image, read_image

PROGRAMS = ("antsRegistration", "antsApplyTransformsToPoints", "N4BiasFieldCorrection")
RAS_TO_LPS = np.diag([-1, -1, 1, 1])


def find_programs() -> dict[str, str]:
    """Return the path of each program, from the conda environment of this interpreter or else from PATH."""
    search_path = os.pathsep.join([str(Path(sys.base_prefix, "bin")), *os.get_exec_path()])
    paths = {name: path for name in PROGRAMS if (path := shutil.which(name, path=search_path))}
    if len(paths) < len(PROGRAMS):
        raise MissingDependencyError("ANTs")
    return paths


def correct_bias_field(image: Image, mask: Image) -> Image:
    """Remove the intensity non-uniformity of `image` with N4, estimated within `mask`."""
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "corrected.nii")
        options = {
            "--image-dimensionality": 3,
            "--input-image": _write_image(image, directory),
            "--mask-image": _write_image(mask, directory),
            "--shrink-factor": 4,
            "--convergence": "[30x30x30,1e-6]",
            "--bspline-fitting": "[1x1x1]",
            "--rescale-intensities": 0,
            "--output": output_path.name,
        }
        _run_program("N4BiasFieldCorrection", options, directory)
        return image.replace_data(read_image(output_path).data.copy())  # a copy, since the file is memory-mapped


def register_linear(
    fixed: Image,
    moving: Image,
    kind: Literal["Rigid", "Affine"],
    directory: str,
    initial_transform: str = "",
    mask: Image | None = None,
) -> str:
    """Register `moving` to `fixed` by mutual information, and return the name of the transform in `directory`.

    Without `initial_transform`, the registration starts from aligned centers of mass.
    """
    options = {
        "--transform": f"{kind}[0.25]",
        "--convergence": "500x250x100",
        "--smoothing-sigmas": "3x2x1",
        "--shrink-factors": "6x4x2",
    }
    prefix = _register(fixed, moving, "32,regular,0.2", options, directory, initial_transform, mask)
    return f"{prefix}0GenericAffine.mat"


def register_syn(
    fixed: Image, moving: Image, iterations: str, directory: str, affine_transform: str, mask: Image
) -> tuple[list[str], list[str]]:
    """Refine `affine_transform` with SyN. Return the transforms of points from `fixed` to `moving`, and back."""
    options = {
        "--transform": "SyN[0.2,3,0]",
        "--convergence": f"[{iterations},1e-7,8]",
        "--smoothing-sigmas": "2x1x0",
        "--shrink-factors": "4x2x1",
    }
    prefix = _register(fixed, moving, "32", options, directory, affine_transform, mask)
    affine = f"{prefix}0GenericAffine.mat"
    return [f"{prefix}1Warp.nii.gz", affine], [f"[{affine},1]", f"{prefix}1InverseWarp.nii.gz"]


def transform_points(points: FloatArray, transforms: list[str], directory: str) -> FloatArray:
    """Apply `transforms`, which are files in `directory`, to `points` of shape (..., 3) in millimeters."""
    columns = points.reshape(-1, 3).T.astype(np.float32)
    # A MetaImage is a text header and raw values. ANTs reads it many times as fast as a CSV file.
    header = f"NDims = 2\nDimSize = {columns.shape[1]} 3\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    Path(directory, "points.mha").write_bytes(header.encode() + columns.tobytes())
    options = {"--dimensionality": 3, "--input": "points.mha", "--output": "moved.mha", "--transform": transforms}
    _run_program("antsApplyTransformsToPoints", options, directory)
    _, _, compressed = Path(directory, "moved.mha").read_bytes().partition(b"ElementDataFile = LOCAL\n")
    values = np.frombuffer(zlib.decompress(compressed), np.float32)
    return values.reshape(3, -1).T.reshape(points.shape).astype(float)


def _register(
    fixed: Image,
    moving: Image,
    sampling: str,
    stage_options: dict[str, str],
    directory: str,
    initial_transform: str,
    mask: Image | None,
) -> str:
    """Run one stage of antsRegistration, and return the prefix of its output files."""
    prefix = f"{uuid4().hex}_"
    images = f"{_write_image(fixed, directory)},{_write_image(moving, directory)}"
    options = {
        "--dimensionality": 3,
        "--initial-moving-transform": initial_transform or f"[{images},1]",
        "--metric": f"mattes[{images},1,{sampling}]",
        **stage_options,
        "--masks": f"[{_write_image(mask, directory) if mask else 'NA'},NA]",
        "--use-histogram-matching": 0,
        "--collapse-output-transforms": 1,
        "--float": 1,
        "--random-seed": 1,
        "--output": prefix,
    }
    _run_program("antsRegistration", options, directory)
    return prefix


def _write_image(image: Image, directory: str) -> str:
    name = f"{uuid4().hex}.nii"
    nib.save(nib.Nifti1Image(image.data, RAS_TO_LPS @ image.affine), Path(directory, name))
    return name


def _run_program(name: str, options: dict[str, object], directory: str) -> None:
    """Run a program in `directory`, so that no argument contains a path that ANTs could split at a comma."""
    command = [find_programs()[name]]
    for option, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            command += [option, str(item)]
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        details = " ".join(process.stderr.split())[-300:]
        raise CdonbdError(f"Registration failed: {name} exited with status {process.returncode}. {details}")
