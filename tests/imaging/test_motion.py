import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.motion import compute_framewise_displacement, estimate_motion


def test_injected_motion_is_recovered_on_an_oblique_slab():
    """The head is a sum of Gaussians, so the ground truth needs no interpolation. It exceeds the field of view."""
    rng = np.random.default_rng(0)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("x", 15, degrees=True).as_matrix() @ np.diag([-3, 3, 4])
    affine[:3, 3] = -affine[:3, :3] @ [20, 22, 9]
    points = Image(np.zeros((40, 44, 18)), affine).compute_points()
    gaussian_centers = rng.uniform(-35, 35, (40, 3))
    translations = np.array([[0, 0, 0], [0.2, 0, -0.1], [1.5, -2, 1], [-3, 1, 2.5]])
    rotations = Rotation.from_euler("xyz", [[0, 0, 0], [0, 0.1, 0], [2, -1, 0.5], [-1, 2, 3]], degrees=True)
    volumes = []
    for translation, rotation, gain in zip(translations, rotations.as_matrix(), [1, 1.02, 0.9, 1.1], strict=True):
        source_points = (points - translation) @ rotation
        volumes.append(
            gain * sum(np.exp(-((source_points - center) ** 2).sum(-1) / 128) for center in gaussian_centers)
        )

    transforms, parameters = estimate_motion(Image(np.array(volumes, np.float32), affine))
    np.testing.assert_allclose(transforms[:, :3, 3], translations, atol=0.05)
    np.testing.assert_allclose(np.degrees(parameters[:, 3:]), rotations.as_rotvec(degrees=True), atol=0.05)


def test_framewise_displacement_matches_powers_definition():
    parameters = np.array([[1, 1, 1, 0, 0, 0], [1.1, 0.8, 1, 0.01, 0, -0.002]])
    np.testing.assert_allclose(compute_framewise_displacement(parameters), [np.nan, 0.1 + 0.2 + 0.5 + 0.1])


def test_constant_or_inverted_volume_is_rejected(phantom):
    bold = phantom.run.bold
    for second_volume, message in [
        (bold.data[0] * 0, "Volume 2 .* constant intensity"),
        (-bold.data[0], "cannot be aligned"),
    ]:
        with pytest.raises(CdonbdError, match=message):
            estimate_motion(bold.replace_data(np.stack([bold.data[0], second_volume])))
