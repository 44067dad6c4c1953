import json
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import load_cohort
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.preprocess import extracted
from cdonbd_lib.app.preprocess.dataset import record_statuses
from cdonbd_lib.app.preprocess.extracted import ExtractionStatus, write_tsv
from cdonbd_lib.datasets.atlas import load_aal90
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.bids import read_tsv
from cdonbd_lib.imaging.space import create_grid

SERIES_FILE = "sub-01/sub-01_task-rest_timeseries.tsv"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_record(output_directory):
    return json.loads((output_directory / SERIES_FILE).with_suffix(".json").read_text())


def list_skipped_steps(output_directory):
    return [step["step"] for step in read_record(output_directory)["steps"] if not step["applied"]]


def test_raw_bids_run_recovers_planted_signals_and_motion(
    tmp_path, output_directory, phantom, save_image, preprocess, no_ants, no_figures
):
    """The slice times are in reverse order, in an inherited sidecar."""
    bids_directory = tmp_path / "bids"
    save_image(bids_directory / "sub-01/func/sub-01_task-rest_bold.nii", phantom.run.bold)
    sidecar = {
        "RepetitionTime": 2,
        "SliceTiming": phantom.run.slice_timing.seconds[::-1],
        "SliceEncodingDirection": "k-",
    }
    (bids_directory / "task-rest_bold.json").write_text(json.dumps(sidecar))
    assert preprocess() == 0
    assert (
        list_skipped_steps(output_directory) == ["nuisance regression"] and read_record(output_directory)["format"] == 1
    )
    series = pd.read_csv(output_directory / SERIES_FILE, sep="\t")
    assert tuple(series) == load_aal90().regions
    assert np.diagonal(np.corrcoef(series, phantom.signals[10:], rowvar=False), 90).mean() > 0.93
    expected_mean_fd = (np.abs(np.diff(phantom.motion[10:], axis=0)) @ [1, 1, 1, 50, 50, 50]).mean()
    assert float(read_tsv(output_directory / "participants.tsv")["mean_fd"][0]) == pytest.approx(
        expected_mean_fd, abs=0.06
    )


def test_record_keys_are_stable(output_directory, add_derivative, preprocess, no_figures):
    """Users store these records, so a renamed field of Options, TemplateFit or Step must not change a key."""
    add_derivative("sub-01_task-rest")
    assert preprocess("--tr", "2", "--ignore-t1w", "--accept-registration", "--min-coverage", "0.2") == 0
    stored = read_record(output_directory)
    assert list(stored) == [
        "generator",
        "format",
        "version",
        "inputs",
        "method",
        "remedies",
        "tr",
        "volumes",
        "steps",
        "mean_fd",
        "registration",
        "cautions",
        "coverage",
        "series_md5",
    ]
    assert list(stored["method"]) == ["atlas", "drop", "voxel_mm", "fwhm_mm", "band_hz", "nuisance", "revision"]
    assert list(stored["remedies"]) == ["tr", "ignore_t1w", "accept_registration", "min_coverage"]
    assert list(stored["registration"]) == ["dice", "dice_in_view", "bold_agreement", "t1w_agreement"]
    assert {tuple(entry) for entry in stored["inputs"]} == {("file", "md5")}
    assert {tuple(step) for step in stored["steps"]} == {("step", "applied", "detail")}
    assert tuple(stored["coverage"]) == load_aal90().regions
    assert (stored["generator"], stored["format"], stored["method"]["revision"]) == ("cdonbd", 1, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX file modes")
def test_per_subject_files_have_mode_0600(output_directory, phantom, add_derivative, preprocess, no_figures):
    bold = phantom.run.bold
    add_derivative("sub-01_task-rest")
    add_derivative("sub-02_task-rest", bold.replace_data(bold.data * 0))
    original_umask = os.umask(0o022)  # a stricter umask would hide a missing restriction
    try:
        assert preprocess() == 1
    finally:
        os.umask(original_umask)
    paths = [*output_directory.glob("sub-*/*"), *output_directory.glob("*.tsv")]
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths} == {
        "sub-01_task-rest_timeseries.tsv": 0o600,
        "sub-01_task-rest_timeseries.json": 0o600,
        "sub-01_task-rest_quality.html": 0o600,
        "sub-02_task-rest_quality_failed.html": 0o600,
        "participants.tsv": 0o600,
        "left_out.tsv": 0o600,
    }


def test_failed_scans_do_not_stop_other_scans(
    tmp_path, output_directory, phantom, add_derivative, preprocess, no_figures
):
    bold = phantom.run.bold
    noise = np.random.default_rng(0).normal(0, 4, bold.data.shape)
    add_derivative("sub-01_task-rest").with_suffix(".json").write_text('{"RepetitionTime": 2000}')
    add_derivative("sub-02_task-rest")
    add_derivative("sub-03_task-rest", bold.replace_data(bold.data * (bold.compute_points()[..., 1] > -60)))
    shifted = bold.affine.copy()
    shifted[1, 3] += 50
    add_derivative("sub-04_task-rest", Image(bold.data, shifted))
    truncated_path = add_derivative("sub-05_task-rest")
    truncated_path.write_bytes(truncated_path.read_bytes()[:5000])
    add_derivative("sub-06_task-rest", bold.replace_data(np.random.default_rng(0).permutation(bold.data + noise)))
    add_derivative("sub-07_task-rest", bold.replace_data(bold.data * 0))
    rows = "".join(f"sub-0{n}\t{'SZ' if n > 4 else 'HC'}\t{20 + n}\tF\n" for n in range(1, 8))
    (tmp_path / "bids/participants.tsv").write_text("participant_id\tdiagnosis\tage\tgender\n" + rows)

    assert preprocess() == 1
    errors = read_tsv(output_directory / "left_out.tsv")["problem"]
    expected = [
        "pass --tr with --participant-label",
        r"Occipital\w+ \(0%\)",
        "Registration failed",
        "damaged",
        "is 0.00",
    ]
    assert all(re.search(pattern, error) for pattern, error in zip(expected, errors, strict=True))
    assert len(list(output_directory.glob("*/*.tsv"))) == 2 and len(list(output_directory.glob("*/*_failed.html"))) == 3
    cohort = load_cohort(output_directory / "participants.tsv", atlas="aal90", min_group_size=1)
    assert cohort.connectomes.shape == (2, 90, 90)
    participants = cohort.participants[["participant_id", "group", "age", "mean_fd"]]
    assert participants.to_numpy().tolist() == [["sub-02", "HC", 22, 0.25], ["sub-06", "SZ", 26, 0.25]]

    assert preprocess("--participant-label", "01", "--tr", "2") == 0
    assert list(read_tsv(output_directory / "participants.tsv")["participant_id"]) == ["sub-01", "sub-02", "sub-06"]
    assert list_skipped_steps(output_directory) == [
        "slice timing",
        "motion correction",
        "registration to MNI",
        "nuisance regression",
    ]


def test_legacy_fmriprep_mask_and_confounds_are_used(
    tmp_path, output_directory, phantom, save_image, preprocess, no_figures
):
    prefix = tmp_path / "bids/sub-01/func/sub-01_task-rest_bold"
    mean = phantom.run.bold.mean()
    save_image(Path(f"{prefix}_space-MNI152NLin2009cAsym_preproc.nii"), phantom.run.bold)
    mask = (mean.data > 300) & (mean.compute_points()[..., 0] > -55)
    save_image(Path(f"{prefix}_space-MNI152NLin2009cAsym_brainmask.nii"), mean.replace_data(mask))
    signal = phantom.signals[:, 0]
    write_tsv(pd.DataFrame({"WhiteMatter": signal, "FramewiseDisplacement": 0.6}), Path(f"{prefix}_confounds.tsv"))
    assert preprocess("--nuisance", "white_matter") == 0
    assert (
        read_record(output_directory)["coverage"]["SupraMarginal_L"]
        < 0.5
        < 0.9
        < read_record(output_directory)["coverage"]["SupraMarginal_R"]
    )
    assert re.search(
        "SupraMarginal_L.*mean FD is 0.60.*header's TR of 2 s", " ".join(read_record(output_directory)["cautions"])
    )
    assert (
        abs(np.corrcoef(pd.read_csv(output_directory / SERIES_FILE, sep="\t")["Precentral_L"], signal[10:])[0, 1]) < 0.1
    )


def test_tr_option_does_not_change_a_scan_with_a_sidecar(output_directory, add_derivative, preprocess, no_figures):
    add_derivative("sub-01_task-rest", tr=1)
    add_derivative("sub-02_task-rest", tr=0).with_suffix(".json").unlink()
    assert preprocess() == 1
    original_bytes = (output_directory / SERIES_FILE).read_bytes()
    assert preprocess("--tr", "0.8") == 0
    assert (output_directory / SERIES_FILE).read_bytes() == original_bytes
    assert [json.loads(path.read_text())["tr"] for path in sorted(output_directory.glob("*/*.json"))] == [2, 0.8]


def test_confound_families_and_high_pass_filter(output_directory, phantom, add_derivative, preprocess, no_figures):
    (path,) = add_derivative("sub-01_task-rest").parent.glob("*.tsv")
    write_tsv(read_tsv(path).assign(cosine00=phantom.signals[:, 0], cosine01=phantom.signals[:, 1]), path)
    assert preprocess("--nuisance", "cosine", "motion_outlier", "--band-hz", "0.01", "0") == 0
    series = np.loadtxt(output_directory / SERIES_FILE, skiprows=1)
    assert np.abs(np.corrcoef(series[:, :2], phantom.signals[10:, :2], rowvar=False)[:2, 2:]).max() < 0.1
    assert read_record(output_directory)["cautions"] == [
        "The nuisance signal 'motion_outlier' is absent or constant, so it has no effect."
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="requires symbolic links")
@pytest.mark.parametrize("pattern", ["*.nii", "*.json", "*.tsv"])
def test_dangling_link_is_named(add_derivative, preprocess, capsys, pattern):
    (path,) = add_derivative("sub-01_task-rest").parent.glob(pattern)
    path.unlink()
    path.symlink_to("../../.git/annex/objects/missing")
    assert preprocess() == 1
    assert f"{path.name} is a dangling link: fetch it with `datalad get`" in capsys.readouterr().err


def test_bids_columns_reach_the_cohort(
    tmp_path, output_directory, phantom, add_derivative, preprocess, no_figures, capsys
):
    bold = phantom.run.bold
    for seed, name in enumerate(["sub-01_ses-a", "sub-01_ses-b", "sub-02_ses-a"]):
        generator = np.random.default_rng(seed)
        volumes = generator.permutation(bold.data + generator.normal(0, 4, bold.data.shape))
        add_derivative(f"{name}_task-rest", bold.replace_data(volumes))
    rows = ["participant_id group famid problem path FD", "sub-01 SZ 007 none a 9", "sub-02 HC 008 n/a b 9"]
    (tmp_path / "bids/participants.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    sessions_path = tmp_path / "bids/sub-01/sub-01_sessions.tsv"
    sessions_path.write_text("session_id\tage\nses-a\t30\nses-b\t32\n")
    assert preprocess() == 0
    participants = load_cohort(output_directory / "participants.tsv", atlas="aal90", min_group_size=1).participants
    assert participants[["family_id", "age", "mean_fd", "bids_path"]].fillna(0).to_numpy().tolist() == [
        ["007", 30, 0.25, "a"],
        ["007", 32, 0.25, "a"],
        ["008", 0, 0.25, "b"],
    ]
    assert "overrides" not in capsys.readouterr().err
    sessions_path.write_text("session_id\tage\nses-a\t31\nses-c\t33\n")
    assert preprocess() == 0
    assert "no row for sub-01_ses-b.\nThe table overrides the age in BIDS_DIR for sub-01." in capsys.readouterr().err


def test_accept_registration_converts_the_error_to_a_warning(
    output_directory, add_derivative, preprocess, no_figures, monkeypatch
):
    monkeypatch.setattr("cdonbd_lib.imaging.registration.MIN_DICE", 0.999)
    add_derivative("sub-01_task-rest")
    assert (preprocess(), preprocess("--accept-registration")) == (1, 0)
    assert read_record(output_directory)["cautions"][0].startswith("Accepted: Registration failed")
    assert not list(output_directory.glob("*/*_failed.html"))


def test_scan_is_recomputed_only_if_files_or_options_change(
    output_directory, phantom, add_derivative, preprocess, no_figures, capsys
):
    def is_recomputed(*options):
        assert preprocess(*options) == 0
        return "already done" not in capsys.readouterr().err

    add_derivative("sub-01_task-rest")
    assert is_recomputed() and not is_recomputed()
    original_bytes = (output_directory / SERIES_FILE).read_bytes()
    (output_directory / SERIES_FILE).write_bytes(original_bytes[:2000])
    assert is_recomputed() and (output_directory / SERIES_FILE).read_bytes() == original_bytes
    add_derivative("sub-01_task-rest", phantom.run.bold.replace_data(phantom.run.bold.data * 2))
    assert is_recomputed() and (output_directory / SERIES_FILE).read_bytes() != original_bytes
    assert is_recomputed("--nuisance", "motion")
    series = pd.read_csv(output_directory / SERIES_FILE, sep="\t")
    assert series.corrwith(pd.Series(phantom.motion[10:, 2])).abs().max() < 0.1


def test_user_edits_persist_through_reruns_and_failures(
    output_directory, add_derivative, preprocess, no_figures, capsys
):
    def read_rows():
        return read_tsv(output_directory / "participants.tsv")[["participant_id", "group", "note"]].to_numpy().tolist()

    add_derivative("sub-01_task-rest")
    add_derivative("sub-02_task-rest")
    preprocess("--participant-label", "01")
    assert "fill in the table's group column for sub-01" in capsys.readouterr().err
    write_tsv(
        read_tsv(output_directory / "participants.tsv").assign(group="NA", note="é"),
        output_directory / "participants.tsv",
    )
    preprocess("--participant-label", "sub-02")
    assert read_rows() == [["sub-01", "NA", "é"], ["sub-02", "", ""]]

    assert preprocess("--participant-label", "01", "--nuisance", "typo") == 1
    assert read_rows() == [] and "different options" in read_tsv(output_directory / "left_out.tsv")["problem"][1]
    capsys.readouterr()
    add_derivative("sub-01_task-rest_run-2")
    assert preprocess() == 0
    assert capsys.readouterr().err.count("already done") == 2
    assert read_rows() == [["sub-01", "NA", ""], ["sub-01", "NA", "é"], ["sub-02", "", ""]]
    assert not (output_directory / "left_out.tsv").exists()


def test_concurrent_jobs_lose_no_row(tmp_path):
    def record_status(index):
        record_statuses(tmp_path, [ExtractionStatus(f"sub-{index}", "rest")], {})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record_status, range(16)))
    assert len(read_tsv(tmp_path / "participants.tsv")) == 16


def test_interrupted_write_is_completed_by_the_next_run(
    output_directory, add_derivative, preprocess, no_figures, monkeypatch
):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    add_derivative("sub-01_task-rest")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extracted, "_serialize_result", raise_interrupt)  # after the series is written, before the record
        preprocess()
    assert (output_directory / SERIES_FILE).exists() and read_tsv(output_directory / "participants.tsv").empty
    assert preprocess() == 0


@pytest.mark.parametrize(
    "name",
    [
        "participants.tsv",
        "dataset_description.json",
        SERIES_FILE,
        SERIES_FILE[:-3] + "json",
        "sub-01/sub-01_task-rest_quality.html",
    ],
)
def test_files_of_other_programs_are_not_overwritten(output_directory, add_derivative, preprocess, name, capsys):
    add_derivative("sub-01_task-rest")
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("user content")
    if "/" in name:
        assert preprocess() == 1 and "not written by cdonbd" in capsys.readouterr().err
    else:
        with pytest.raises(CdonbdError, match="not written by cdonbd"):
            preprocess()
    assert (output_directory / name).read_text() == "user content"


def test_custom_atlas_names_are_escaped_in_the_quality_page(
    tmp_path, output_directory, save_image, add_derivative, preprocess
):
    target = create_grid(4)
    centers = [(-40, -20, 30), (40, -20, 30)]
    labels = sum(
        n * (np.linalg.norm(target.compute_points() - center, axis=-1) < 12) for n, center in enumerate(centers, 1)
    )
    atlas = save_image(tmp_path / "<b>é $x_$.nii.gz", target.replace_data(labels))
    (tmp_path / "<b>é $x_$.txt").write_text("<script>alert(1)</script>\nright & more\n")
    add_derivative("sub-01_task-rest")
    assert preprocess("--atlas", str(atlas)) == 0
    assert list(read_tsv(output_directory / SERIES_FILE)) == ["<script>alert(1)</script>", "right & more"]
    page = (output_directory / "sub-01/sub-01_task-rest_quality.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and "&lt;b&gt;é" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3 and page.count("base64,iVBOR") == 2

    labels = np.zeros(create_grid(2).shape)
    labels[40:44, 40:44, 40:44] = 1
    labels[1, 1, 1] = 2
    with pytest.raises(CdonbdError, match="no voxel at 4 mm: label 2"):
        preprocess("--atlas", str(save_image(tmp_path / "fine.nii", create_grid(2).replace_data(labels))))


def test_power264_columns_follow_the_coordinate_order(
    output_directory, phantom, add_derivative, preprocess, no_figures
):
    """A signal planted at the first coordinate of the atlas is recovered in the first column."""
    bold = phantom.run.bold
    marker = np.random.default_rng(0).normal(size=30)
    sphere_mask = np.linalg.norm(bold.compute_points() - [-25, -98, -12], axis=-1) < 6
    add_derivative("sub-01_task-rest", bold.replace_data(bold.data + 300 * sphere_mask * marker[:, None, None, None]))
    assert preprocess("--atlas", "power264") == 0
    correlations = pd.read_csv(output_directory / SERIES_FILE, sep="\t").corrwith(pd.Series(marker[10:]))
    assert (len(correlations), correlations.idxmax()) == (264, "Power_001") and correlations.max() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "not a BIDS directory"),
        (["--band-hz", "0.2", "0.1"], "0 <= LOW < HIGH"),
        (["--tr", "2000"], "from 0.05 to 15 seconds"),
        (["--voxel-mm", "nan"], "from 1 to 8"),
    ],
)
def test_invalid_arguments_are_rejected(preprocess, options, message):
    with pytest.raises(CdonbdError, match=message):
        preprocess(*options)


def test_help_does_not_import_numpy():
    code = (
        "import argparse, sys; from cdonbd_lib.app.preprocess.command import add_arguments;"
        "parser = argparse.ArgumentParser(); add_arguments(parser); assert '--atlas' in parser.format_help();"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
