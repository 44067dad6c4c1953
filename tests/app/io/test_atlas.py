import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.atlas import load_atlas
from cdonbd_lib.datasets.atlas import Atlas, compute_region_centers


def save_labels(path, values=(3, 7)):
    volume = np.zeros((6, 6, 6), np.float32)
    volume[0:2, 0, 0], volume[4, 2:5, 5] = values
    nib.save(nib.Nifti1Image(volume, np.diag([-2.0, 2, 2, 1])), path)
    return path


def test_aal90_left_regions_have_negative_x():
    atlas = load_atlas("aal90")
    centers = compute_region_centers(atlas)
    assert (atlas.regions[0], atlas.regions[-1]) == ("Precentral_L", "Temporal_Inf_R")
    assert (centers[0::2, 0] < 0).all() and (centers[1::2, 0] > 0).all()
    assert centers[0] == pytest.approx([-38.7, -5.7, 50.9], abs=1.5)


def test_power264_matches_nilearn_coordinates():
    from nilearn.datasets import fetch_coords_power_2011

    expected = fetch_coords_power_2011().rois[["x", "y", "z"]].to_numpy()
    np.testing.assert_array_equal(compute_region_centers(load_atlas("power264")), expected)


def test_label_image_without_names_uses_its_labels(tmp_path):
    atlas = load_atlas(save_labels(tmp_path / "custom.nii.gz"))
    assert (atlas.regions, atlas.labels) == (("label 3", "label 7"), (3, 7))
    np.testing.assert_allclose(compute_region_centers(atlas), [[-1, 0, 0], [-8, 6, 10]])
    assert compute_region_centers(Atlas("", ("a", "b"))) is None


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".tsv", "index\tcolor\tname\n7\tred\tPôle B\n0\tblack\tnone\n3\tblue\tArea A\n"),
        (".tsv", "name\tindex\nPôle B\t7\nArea A\t3\n"),
        (".csv", "3,Area A\n5,unused\n7,Pôle B\n"),
        (".txt", "7 Pôle B\n3 Area A\n"),
        (".txt", "Area A\nPôle B\n"),
        (".txt", "Background\nArea A\nPôle B\n"),
    ],
)
def test_region_names_are_matched_by_label(tmp_path, suffix, text):
    (tmp_path / f"v1.2{suffix}").write_text(text, "utf-8")
    assert load_atlas(save_labels(tmp_path / "v1.2.nii.gz")).regions == ("Area A", "Pôle B")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A\nB\nC\n", "exactly 2 names"),
        ("1 A\n2 B\n", "no name for label 3"),
        ("3 A\n3 B\n7 C\n", "duplicate label"),
    ],
)
def test_mismatched_region_names_are_rejected(tmp_path, text, message):
    (tmp_path / "custom.txt").write_text(text)
    with pytest.raises(CdonbdError, match=message):
        load_atlas(save_labels(tmp_path / "custom.nii"))


def test_invalid_atlas_files_are_rejected(tmp_path):
    (tmp_path / "text.nii").write_text("not an image")
    nib.save(nib.Nifti1Image(np.ones((3, 3, 3)), None), tmp_path / "unoriented.nii")
    for source, message in [
        ("aal", "No atlas 'aal'"),
        (tmp_path / "text.nii", "cannot be read"),
        (tmp_path / "unoriented.nii", "ambiguous left-right orientation"),
        (save_labels(tmp_path / "fractions.nii", (0.4, 0.9)), "not a label image"),
    ]:
        with pytest.raises(CdonbdError, match=message):
            load_atlas(source)


def test_builtin_atlases_import_no_imaging_library():
    code = (
        "import sys; from cdonbd_lib.app.io.atlas import load_atlas;"
        "load_atlas('aal90'), load_atlas('power264');"
        "assert not {'nibabel', 'nilearn', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_centers_follow_atlas_order_with_large_labels(tmp_path):
    volume = np.zeros((4, 4, 4), np.int32)
    volume[0, 1, :2], volume[1, 1, 1], volume[3, 2, 3] = 7, 9, 2**30
    nib.save(nib.Nifti1Image(volume, np.eye(4)), tmp_path / "labels.nii")
    atlas = load_atlas(tmp_path / "labels.nii").select_regions([2, 0])
    assert compute_region_centers(atlas).tolist() == [[3, 2, 3], [0, 1, 0.5]]
