import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
import pytest
from nilearn.image import resample_to_img, smooth_img

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.atlas import load_aal90
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging import registration, walkthrough
from cdonbd_lib.imaging.motion import build_rigid_transform
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.pipeline import preprocess_run
from cdonbd_lib.imaging.space import compute_template_mask, compute_tissue_mask, create_grid, load_template, resample
from cdonbd_lib.imaging.temporal import regress_out

NOTEBOOK_PATH = Path(__file__).parents[2] / "notebooks" / "02_preprocessing.ipynb"
FIGURE_NAMES = ("slice_timing", "motion", "registration", "smoothing", "filter", "recovered_connectome")


def preprocess(run, options):
    return preprocess_run(run, options, load_aal90())


@pytest.fixture(scope="module")
def example():
    return walkthrough.walk_through()


@pytest.fixture
def coarse_template(monkeypatch):
    """Register at 3 mm, which is sufficient for the phantom and takes a third of the time."""
    coarse = resample(load_template(), create_grid(3))
    monkeypatch.setattr(registration, "load_template", lambda: coarse)


def correlate_with_planted_signals(result, phantom):
    """Correlate each region's time series with its planted signal."""
    expected = regress_out(phantom.signals[10:])
    return np.diagonal(np.corrcoef(result.series, expected, rowvar=False), 90)


def run_cells(example, *names):
    """Return the notebook's tables and figures with `names`. Each cell receives only `example` and the imports."""
    cells = ["".join(cell["source"]) for cell in json.loads(NOTEBOOK_PATH.read_bytes())["cells"]]
    (setup_cell,) = (cell for cell in cells if "= initialize_notebook(" in cell)
    imports = [line for line in setup_cell.splitlines() if line.startswith(("import ", "from "))]
    outputs = {}

    def store_output(name, content, caption):
        outputs[name] = content

    for name in names:
        (cell,) = (cell for cell in cells if f'page.figure("{name}"' in cell or f'page.table("{name}"' in cell)
        exec(
            "\n".join([*imports, cell]),
            {"example": example, "page": SimpleNamespace(figure=store_output, table=store_output)},
        )
    plt.close("all")
    return outputs


def transform_image(image, degrees, translation=(0, 0, 0)):
    return Image(image.data, build_rigid_transform(np.r_[translation, np.radians(degrees)], np.zeros(3)) @ image.affine)


def test_phantom_motion_signals_and_connectome_are_recovered(example):
    error = np.abs(example.result.confounds.iloc[:, :6].to_numpy() - example.phantom.motion[10:])
    assert error[:, :3].max() < 0.2 and np.degrees(error[:, 3:]).max() < 0.15
    assert correlate_with_planted_signals(example.result, example.phantom).mean() > 0.97
    assert walkthrough.measures(example)["r with the planted connectome"] > 0.97


def test_slice_timing_and_realignment_both_reduce_the_signal_error(example):
    error = 1 - correlate_with_planted_signals(example.result, example.phantom).mean()
    for run in (replace(example.run, slice_timing=None), replace(example.run, normalized_by="other software")):
        assert 1 - correlate_with_planted_signals(preprocess(run, Options()), example.phantom).mean() > 1.25 * error


def test_notebook_labels_the_phantom_and_every_axis(example):
    outputs = run_cells(example, "preprocessing_steps", *FIGURE_NAMES)
    steps = outputs["preprocessing_steps"].set_index("step")["status"]
    assert list(steps.index[steps == "skipped"]) == ["registration to MNI", "nuisance regression"]
    for name in FIGURE_NAMES:
        assert "phantom (simulated)" in outputs[name].get_suptitle()
        assert all(axes.get_ylabel() for axes in outputs[name].axes if axes.axison)


def test_walk_through_accepts_a_user_image(add_derivative):
    example = walkthrough.walk_through(str(add_derivative("sub-01_task-rest")))
    assert walkthrough.measures(example)["mean FD (mm)"] == 0.25
    assert "simulated" not in run_cells(example, "slice_timing")["slice_timing"].get_suptitle()
    with pytest.raises(CdonbdError, match="cannot be read"):
        walkthrough.walk_through("missing.nii.gz")


def test_smoothing_and_means_match_nilearn(example):
    volume = example.result.normalized.get_volume(3)
    mask = example.result.normalized.mask
    assert volume.shape == (46, 55, 46)
    smoothed = smooth_img(nib.Nifti1Image(volume.data, volume.affine), 4)
    labels = resample_to_img(load_aal90().image, smoothed, "nearest").get_fdata()
    expected = [smoothed.get_fdata()[(labels == label) & mask].mean() for label in range(1, 91)]
    np.testing.assert_allclose(example.result.region_means[3], expected, rtol=1e-5)
    np.testing.assert_allclose(example.result.coverage, [mask[labels == label].mean() for label in range(1, 91)])


def test_zero_coverage_is_an_error_and_partial_coverage_preserves_the_signal(phantom):
    def preprocess_cropped(n_slices):
        bold = phantom.run.bold.replace_data(phantom.run.bold.data[..., :n_slices])
        timing = replace(phantom.run.slice_timing, seconds=phantom.run.slice_timing.seconds[:n_slices])
        return preprocess(replace(phantom.run, bold=bold, slice_timing=timing), Options())

    result = preprocess_cropped(30)  # to z = 69 mm
    assert not result.errors and "Paracentral_Lobule" in result.warnings[0]
    assert correlate_with_planted_signals(result, phantom)[result.coverage.argmin()] > 0.8
    assert "Paracentral_Lobule_L (0%)" in preprocess_cropped(24).errors[0]


def test_constant_region_is_an_error(phantom):
    constant_bold = phantom.run.bold.replace_data(np.repeat(phantom.run.bold.data[:1], 30, axis=0))
    result = preprocess(
        replace(phantom.run, bold=constant_bold, slice_timing=None, normalized_by="other software"), Options()
    )
    first_regions = ", ".join(load_aal90().regions[:8])
    assert result.errors == [f"Regions have constant time series: {first_regions} and 82 more."]


def test_nuisance_regression_removes_the_white_matter_signal(phantom):
    nuisance_signal = np.random.default_rng(1).normal(size=30)
    bold = phantom.run.bold.replace_data(phantom.run.bold.data * (1 + 0.1 * nuisance_signal)[:, None, None, None])
    result = preprocess(replace(phantom.run, bold=bold, slice_timing=None), Options(nuisance=("white_matter",)))
    for series, low, high in [(result.region_means, 0.9, 1), (result.detrended, 0, 0.15)]:
        assert low < np.abs(np.corrcoef(nuisance_signal[10:], series, rowvar=False)[0, 1:]).mean() < high


@pytest.mark.parametrize(("tissue", "point"), [("white_matter", (26, -10, 32)), ("csf", (-10, -10, 24))])
def test_tissue_mask_contains_its_tissue_and_little_gray_matter(tissue, point):
    target = create_grid(4)
    mask = compute_tissue_mask(tissue, target)
    labels = resample_to_img(load_aal90().image, nib.Nifti1Image(target.data, target.affine), "nearest").get_fdata()
    assert mask[(target.compute_points() == point).all(axis=-1)].item()
    assert (labels[mask] > 0).mean() < 0.3


def test_registration_via_t1w_preserves_laterality(phantom, save_image, tmp_path, coarse_template):
    t1w = save_image(tmp_path / "t1w.nii", transform_image(load_template(), (-8, 3, 0), (10, -25, 30)))
    bold = transform_image(phantom.run.bold, (12, 0, 6), (-15, 20, 5))
    result = preprocess(replace(phantom.run, bold=bold, t1w=t1w, is_in_mni_space=False), Options())
    assert not result.errors and result.normalized.fit.dice > 0.93
    mirrored = replace(phantom, signals=phantom.signals[:, np.arange(90) ^ 1])
    assert correlate_with_planted_signals(result, phantom).mean() > 0.93
    assert (
        correlate_with_planted_signals(result, phantom) > correlate_with_planted_signals(result, mirrored)
    ).sum() >= 85  # smoothing mixes midline pairs


def test_upside_down_registration_is_rejected_despite_high_dice(phantom, coarse_template):
    run = replace(phantom.run, bold=transform_image(phantom.run.bold, (180, 0, 0)), is_in_mni_space=False)
    result = preprocess(run, Options())
    assert result.normalized.fit.dice > 0.85
    assert result.errors[0].startswith("Registration failed: the correlation of the BOLD image")


def test_t1w_rotated_by_180_degrees_is_rejected():
    correct = resample(load_template(), create_grid(4))
    reversed_t1w = resample(transform_image(load_template(), (0, 0, 180), (0, -36, 0)), correct)
    mask = compute_template_mask(correct)
    assert not registration.find_registration_errors(
        registration.compute_template_fit(correct, mask, mask, correct), check_bold=True
    )
    (error,) = registration.find_registration_errors(
        registration.compute_template_fit(correct, mask, mask, reversed_t1w), check_bold=True
    )
    assert "the correlation of the T1w image" in error


def test_missing_ants_error_names_the_extra_to_install(phantom, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", "/nonexistent")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CdonbdError, match="EXTRAS=imaging"):
        preprocess(replace(phantom.run, is_in_mni_space=False), Options())
