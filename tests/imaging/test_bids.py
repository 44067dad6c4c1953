import json

import numpy as np
import pytest

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.bids import Scan, find_scans, load_run, read_confounds
from cdonbd_lib.imaging.motion import compute_framewise_displacement
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.temporal import select_nuisance


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_relative_paths(root, scan):
    return [path.relative_to(root).as_posix() for path in scan.files]


@pytest.fixture
def load_test_run(tmp_path, save_image):
    def load_test_run(*sidecars, tr=2.0, unit="sec", user_tr=None):
        bold = save_image(tmp_path / "bold.nii", Image(np.ones((5, 2, 3, 4), np.float32), np.eye(4)), tr, unit)
        paths = tuple(tmp_path / f"{index}.json" for index in range(len(sidecars)))
        for path, content in zip(paths, sidecars, strict=True):
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return load_run(Scan("sub-1", "run", bold, paths), Options(tr=user_tr))

    return load_test_run


def test_scans_are_found_across_sessions_with_inherited_sidecars(tmp_path):
    session_a = [
        "sub-1/ses-a/func/sub-1_ses-a_task-rest_run-1_bold.nii.gz",
        "task-rest_bold.json",
        "sub-1/sub-1_task-rest_bold.json",
        "sub-1/ses-a/func/sub-1_ses-a_task-rest_run-1_bold.json",
        "sub-1/ses-a/anat/sub-1_ses-a_T1w.nii.gz",
    ]
    session_b = [
        "sub-1/ses-b/func/sub-1_ses-b_task-rest_run-2_bold.nii",
        *session_a[1:3],
        "sub-1/ses-b/anat/sub-1_ses-b_T1w.nii",
    ]
    session_c = ["sub-1/ses-c/func/sub-1_ses-c_task-rest_bold.nii", *session_a[1:3], session_a[4]]
    create_files(tmp_path, *session_a, *session_b, *session_c, "task-nback_bold.json", "task-rest_acq-fast_bold.json")
    create_files(tmp_path, "sub-10/func/sub-10_task-rest_bold.nii", "sub-10/func/._sub-10_task-rest_bold.nii")
    create_files(tmp_path, "sub-10/func/sub-10_task-rest_part-phase_bold.nii", "sub-2/func/sub-2_task-nback_bold.nii")
    scans = find_scans(tmp_path, [], None)
    assert [list_relative_paths(tmp_path, scan) for scan in scans["sub-1"]] == [session_a, session_b, session_c]
    assert [(scan.t1w, scan.error) for scan in scans["sub-10"]] == [(None, "")]
    assert scans["sub-2"] == []
    assert list(find_scans(tmp_path, ["1", "sub-2"], "nback")) == ["sub-1", "sub-2"]
    for labels, task, message in [(["3"], None, "no subject sub-3"), ([], "movie", "nback, rest")]:
        with pytest.raises(CdonbdError, match=message):
            find_scans(tmp_path, labels, task)


@pytest.mark.parametrize(
    ("expected", "ignored"),
    [
        (
            "bold_space-MNI152NLin2009cAsym_preproc.nii.gz bold_confounds.tsv "
            "bold_space-MNI152NLin2009cAsym_brainmask.nii.gz",
            "bold_space-T1w_preproc.nii.gz bold_space-T1w_brainmask.nii.gz "
            "bold_space-MNI152NLin2009cAsym_variant-smoothAROMAnonaggr_preproc.nii.gz",
        ),
        (
            "space-MNI152NLin6Asym_desc-preproc_bold.nii.gz desc-confounds_regressors.tsv",
            "space-MNI152NLin6Asym_desc-smoothAROMAnonaggr_bold.nii.gz desc-brain_mask.nii.gz",
        ),
        (
            "space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii.gz "
            "space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.json desc-confounds_timeseries.tsv "
            "space-MNI152NLin2009cAsym_res-2_desc-brain_mask.nii.gz",
            "space-MNI152Lin_desc-preproc_bold.nii.gz desc-preproc_bold.nii.gz "
            "space-MNI152NLin2009cAsym_res-3_desc-brain_mask.nii.gz space-fsLR_den-91k_bold.dtseries.nii",
        ),
    ],
)
def test_current_and_legacy_fmriprep_names_are_recognized(tmp_path, expected, ignored):
    expected = [f"sub-1/func/sub-1_task-rest_{suffix}" for suffix in expected.split()]
    ignored = [f"sub-1/func/sub-1_task-rest_{suffix}" for suffix in ignored.split()]
    create_files(tmp_path, *expected, *ignored)
    (scan,) = find_scans(tmp_path, [], None)["sub-1"]
    assert (scan.name, scan.normalized_by, list_relative_paths(tmp_path, scan)) == (
        "sub-1_task-rest",
        "fMRIPrep",
        expected,
    )


@pytest.mark.parametrize(
    ("names", "error"),
    [
        (["sub-1_task-rest_echo-1_bold.nii", "sub-1_task-rest_echo-2_bold.nii"], "multiple echoes"),
        (["sub-1_task-rest_bold.nii", "sub-1_task-rest_bold.nii.gz"], "multiple images"),
        (["sub-1_task-rest_space-T1w_desc-preproc_bold.nii"], "MNI152 space"),
        (["sub-2_task-rest_bold.nii"], "directory of sub-1"),
    ],
)
def test_unsupported_run_has_an_error(tmp_path, names, error):
    create_files(tmp_path / "sub-1/func", *names)
    (scan,) = find_scans(tmp_path, [], None)["sub-1"]
    assert error in scan.error


def test_tr_is_read_from_the_sidecar_or_the_header(load_test_run):
    assert load_test_run({"RepetitionTime": 3}, {"RepetitionTime": 2}).tr == 2
    assert load_test_run({"RepetitionTime": 0.72}, tr=720, unit="msec").tr == 0.72
    assert load_test_run({"RepetitionTime": 2.5}, tr=1, unit="unknown").tr == 2.5
    assert load_test_run(tr=0.72).tr == 0.72
    with pytest.raises(CdonbdError, match="pass --tr with --participant-label"):
        load_test_run(tr=1, unit="unknown")


@pytest.mark.parametrize(
    ("sidecar_tr", "header_tr", "user_tr", "expected_tr", "warning"),
    [
        (2, 2, 2.0, 2, ""),
        (2.5, 1, None, 2.5, "The TR is 2.5 s from the sidecar, not 1.0 from the header."),
        (0.8, 0.8, 2.0, 0.8, "The TR is 0.8 s from the sidecar, not 2.0 from --tr."),
        (0.8, 0, 2.0, 0.8, "The TR is 0.8 s from the sidecar, not 2.0 from --tr."),
        (3, 2, 2.0, 2, "The TR is 2 s from --tr, not 3 from the sidecar."),
        (2000, 0, 2.0, 2, "The TR is 2 s from --tr, not 2000 from the sidecar."),
        (None, 0.8, 2.0, 2, "The TR is 2 s from --tr, not 0.8 from the header."),
        (None, 0, 2.0, 2, ""),
    ],
)
def test_unused_tr_is_reported(load_test_run, sidecar_tr, header_tr, user_tr, expected_tr, warning):
    run = load_test_run({"RepetitionTime": sidecar_tr} if sidecar_tr else {}, tr=header_tr, user_tr=user_tr)
    assert (run.tr, " ".join(run.warnings)) == (expected_tr, warning)


def test_ignored_t1w_is_reported(tmp_path, save_image):
    bold = save_image(tmp_path / "bold.nii", Image(np.ones((5, 2, 3, 4), np.float32), np.eye(4)))
    run = load_run(Scan("sub-1", "run", bold, t1w=tmp_path / "T1w.nii"), Options(tr=2.0, ignore_t1w=True))
    assert (run.t1w, run.warnings) == (None, ("T1w.nii is not used, because of --ignore-t1w.",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"/annex/objects/MD5E-s25--0a.nii.gz\n", "git-annex pointer.*datalad get"),
        (b"../../.git/annex/objects/Xk/2p/MD5E-s25--0a.nii.gz", "git-annex pointer"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (b"", "is empty"),
        (bytes(500), "is empty"),
    ],
    ids=["annex", "link as text", "lfs", "empty", "zeros"],
)
def test_placeholder_is_named(tmp_path, content, message):
    (tmp_path / "bold.nii").write_bytes(content)
    with pytest.raises(CdonbdError, match=message):
        Scan("sub-1", "run", tmp_path / "bold.nii").check_files()


def test_slice_timing_follows_the_encoding_direction(load_test_run):
    assert load_test_run({}).slice_timing is None
    assert load_test_run({"SliceTiming": [0, 1, 0.5, 1.5]}).slice_timing.axis == 2
    slice_timing = load_test_run({"SliceTiming": [0, 0.5, 1], "SliceEncodingDirection": "j-"}).slice_timing
    assert (slice_timing.axis, slice_timing.seconds) == (1, (1, 0.5, 0))


@pytest.mark.parametrize(
    ("sidecar", "message"),
    [
        ({"RepetitionTime": 2000}, "must be a number of seconds"),
        ({"RepetitionTime": "2"}, "must be a number of seconds"),
        ({"VolumeTiming": [0, 2, 7]}, "evenly spaced"),
        ({"SliceTiming": [0, 1]}, "each of the 4 slices"),
        ({"SliceTiming": [0, 500, 1000, 1500]}, "must be in seconds"),
        ({"SliceTiming": [0, 1], "SliceEncodingDirection": "z"}, "must be one of i, j, k"),
        ("{", "as JSON"),
        ("[]", "JSON object"),
    ],
)
def test_invalid_sidecar_is_rejected(load_test_run, sidecar, message):
    with pytest.raises(CdonbdError, match=message):
        load_test_run(sidecar)


def test_legacy_confound_names_and_motion24_select_the_expected_regressors(tmp_path):
    path = tmp_path / "confounds.tsv"
    rows = [
        "WhiteMatter FramewiseDisplacement aCompCor00 X Y Z RotX RotY RotZ",
        "7 n/a 1 2 0 0 0 0 4",
        "8 0.5 n/a 3 0 0 0 0 5",
    ]
    path.write_text("\n".join(rows).replace(" ", "\t"))
    confounds = read_confounds(path, 2)
    assert select_nuisance(confounds, ("white_matter", "framewise_displacement")).tolist() == [[7, 0.5], [8, 0.5]]
    assert select_nuisance(confounds, ("motion24",))[1, ::6].tolist() == [3, 2, 9, 4]
    for name, message in [("csf", "no nuisance signal 'csf'"), ("a_comp_cor_00", "missing values")]:
        with pytest.raises(CdonbdError, match=message):
            select_nuisance(confounds, (name,))
    with pytest.raises(CdonbdError, match="2 rows, but the image has 3"):
        read_confounds(path, 3)


@pytest.mark.parametrize("header", ["cosine00\tnon_steady_state_outlier00", "Cosine00\tNonSteadyStateOutlier00"])
def test_confound_names_without_an_underscore_before_the_index_are_recognized(tmp_path, header):
    (tmp_path / "confounds.tsv").write_text(f"{header}\n0.5\t1\n0.25\t0\n")
    confounds = read_confounds(tmp_path / "confounds.tsv", 2)
    assert select_nuisance(confounds, ("cosine00", "non_steady_state_outlier00")).tolist() == [[0.5, 1], [0.25, 0]]


def test_confound_family_selects_all_of_its_columns(tmp_path):
    header = "Cosine00 Cosine01 a_comp_cor_10 a_comp_cor_100 csf csf_derivative1"
    (tmp_path / "confounds.tsv").write_text(f"{header}\n1 2 3 4 5 6\n0 0 0 0 0 0\n".replace(" ", "\t"))
    confounds = read_confounds(tmp_path / "confounds.tsv", 2)
    expected = {"cosine": {1, 2}, "aCompCor": {3, 4}, "a_comp_cor_10": {3}, "csf": {5}, "motion_outlier": set()}
    assert {name: set(select_nuisance(confounds, (name,))[0]) - {0} for name in expected} == expected
    with pytest.raises(CdonbdError, match="no nuisance signal 't_comp_cor'"):
        select_nuisance(confounds, ("t_comp_cor",))


def test_surface_only_output_is_rejected(tmp_path):
    create_files(tmp_path, "sub-1/func/sub-1_task-rest_space-fsLR_den-91k_bold.dtseries.nii")
    with pytest.raises(CdonbdError, match="only surface data.*--output-spaces"):
        find_scans(tmp_path, [], None)


def test_framewise_displacement_matches_fmriprep(samples):
    confounds = read_confounds(samples / "ds000030/sub-10159_task-rest_desc-confounds_timeseries.tsv", 152)
    actual = compute_framewise_displacement(select_nuisance(confounds, ("motion",)))
    np.testing.assert_allclose(actual, confounds["framewise_displacement"], atol=1e-5)
