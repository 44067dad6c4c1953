"""File patterns, additional modalities, and cohorts built from arrays."""

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io.load import make_cohort


@pytest.fixture
def save_scans(tmp_path, simulate_scans):
    """A function that saves a simulated scan under each name and returns the scans."""

    def save(*names):
        for name, scan in zip(names, scans := simulate_scans(len(names)), strict=True):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / name, scan)
        return scans

    return save


@pytest.mark.parametrize(
    ("pattern", "ids", "names"),
    [
        ("*{id}_aal.npy", ["1", "21", "121"], ["NYU_0001_aal.npy", "NYU_0021_aal.npy", "UM_1_0121_aal.npy"]),
        ("*{id}*.npy", ["1", "11", "A"], ["s1x.npy", "s11.npy", "AB_a.npy"]),
        ("sub-{id}/**/*.npy", ["sub-07", "8"], ["sub-07/func/a.npy", "sub-008/ses-1/func/b.npy"]),
        ("**/{id}/**/*.npy", ["1", "2"], ["x/1/a/b/c.npy", "2/d.npy"]),
        ("{id}.npy", ["07", "7"], ["07.npy", "7.npy"]),
        ("{id}.npy", ["7.0", "a+b (2)"], ["sub-07.npy", "a+b (2).npy"]),
        ("A5{id}.npy", ["12", "5"], ["A512.npy", "A55.npy"]),
        ("*{id}.npy", ["B_1", "1"], ["xx_B_1.npy", "xx_1.npy"]),
    ],
)
def test_files_are_matched_to_their_subjects(tmp_path, save_scans, oracle, pattern, ids, names):
    scans = save_scans(*names)
    pd.DataFrame({"subject": ids, "dx": "A"}).to_csv(tmp_path / "t.csv", index=False)
    cohort = load_cohort(tmp_path / "t.csv", files=pattern)
    assert cohort.participants["file"].tolist() == names
    np.testing.assert_allclose(cohort.connectomes, oracle(scans))


def test_unmatched_subjects_and_files_are_counted(tmp_path, save_scans):
    save_scans("1_run-1.npy", "1_run-2.npy", "2_a.npy", "5000_a.npy")
    pd.DataFrame({"id": range(1, 1015), "group": ["A", "A", *[""] * 1012]}).to_csv(tmp_path / "t.csv", index=False)
    cohort = load_cohort(tmp_path / "t.csv", files="{id}_*.npy")
    assert cohort.participants["participant_id"].tolist() == ["1", "1", "2"]
    assert cohort.notes[1:] == (
        "Subjects without a matching file, omitted: 1,012 (3, 4, 5 and 1009 more).",
        "Files without a matching table row, omitted: 1 (5000_a.npy).",
        "Subjects with several files, read as repeated scans: 1 (1).",
    )


def test_sessions_are_distinguished_by_a_column(tmp_path, save_scans):
    save_scans("1_ses-2.npy", "1_ses-1.npy")
    (tmp_path / "t.csv").write_text("id,group,session,age\n1,A,2,31\n1,A,1,30\n")
    participants = load_cohort(tmp_path / "t.csv", files="{id}_ses-{session}.npy").participants
    assert participants[["file", "age"]].to_numpy().tolist() == [["1_ses-2.npy", 31], ["1_ses-1.npy", 30]]
    for pattern, message in [
        ("{id}_*.npy", "several rows for 1"),
        ("*.npy", "requires a field"),
        ("{id}_{run}.npy", "no such column"),
        ("{id}.mat", "No file matches"),
        ("1_{id}.npy", "No file of .* matches an id of the table"),
        ("", "no column file.*`files`"),
    ]:
        with pytest.raises(CdonbdError, match=message):
            load_cohort(tmp_path / "t.csv", files=pattern)


def test_pattern_builds_a_cohort_without_a_table(tmp_path, save_scans, oracle):
    scans = save_scans("health/s1/north_s1.npy", "health/s2/south_s2.npy", "patient/s3/north_s3.npy")
    cohort = load_cohort(f"{tmp_path}/{{group}}/{{id}}/{{site}}_{{id}}.npy")
    assert cohort.participants[["participant_id", "group", "site"]].to_numpy().tolist() == [
        ["s1", "health", "north"],
        ["s2", "health", "south"],
        ["s3", "patient", "north"],
    ]
    np.testing.assert_allclose(cohort.connectomes, oracle(scans))
    with pytest.raises(CdonbdError, match="requires a {group} field"):
        load_cohort(f"{tmp_path}/*/{{id}}/*.npy")


def test_ids_that_repeat_across_group_directories_are_rejected(tmp_path, save_scans):
    save_scans("NC/1.npy", "SZ/1.npy")
    with pytest.raises(CdonbdError, match=r"replace {id} with \*"):
        load_cohort(f"{tmp_path}/{{group}}/{{id}}.npy")
    assert load_cohort(f"{tmp_path}/{{group}}/*.npy").participants["participant_id"].nunique() == 2


def test_features_are_joined_by_id_and_exclude_the_group(write_cohort, simulate_scans, tmp_path):
    table = write_cohort(simulate_scans(4))
    (tmp_path / "f.csv").write_text(
        "ID;Group;age;size;depth;note\nS003;1;30;3;0,5;x\ns0;0;31;-9999;2;y\ns9;0;9;9;9;z\n"
    )
    cohort = load_cohort(table, features=tmp_path / "f.csv")
    expected = pd.DataFrame({"size": [np.nan] * 3 + [3], "depth": [2, np.nan, np.nan, 0.5]})
    pd.testing.assert_frame_equal(cohort.features, expected)
    assert "retained without any feature: 2 (s1 and s2)" in cohort.notes[1]
    (tmp_path / "f.csv").write_text("lh.aparc.thickness\tinsula\ns1\t2.5\n")  # as FreeSurfer writes
    assert load_cohort(table, features=tmp_path / "f.csv").features["insula"][1] == 2.5
    for text, message in [("id,a\ns1,1\ns1,2", "several rows for s1"), ("id,a\nx,1", "do not match the cohort's")]:
        (tmp_path / "f.csv").write_text(text)
        with pytest.raises(CdonbdError, match=f"f.csv: .*{message}"):
            load_cohort(table, features=tmp_path / "f.csv")


def test_structural_matrices_are_restricted_to_the_selected_regions(write_cohort, simulate_scans, tmp_path):
    scans = simulate_scans(3)
    counts = np.triu(np.random.default_rng(0).integers(0, 500, (15, 15)))
    scans[1][:, 4] = np.nan
    table = write_cohort(scans)
    np.savetxt(tmp_path / "mrtrix.csv", counts, "%d", ",", header="command_history: tck2connectome")
    np.save(tmp_path / "directed.npy", 2 * counts + counts.T)
    pd.read_csv(table).assign(structural_file=["mrtrix.csv", "", "directed.npy"]).to_csv(table, index=False)
    cohort = load_cohort(table)
    expected = np.delete(np.delete(np.triu(counts, 1) + np.triu(counts, 1).T, 4, 0), 4, 1)
    np.testing.assert_array_equal(cohort.structural, [expected, np.full((14, 14), np.nan), 1.5 * expected])
    assert cohort.notes[-1] == "Read 2 structural connectomes; subjects retained without one: 1 (s1)."
    for invalid, message in [
        (-counts, "negative weights"),
        (counts[1:, 1:], "14 regions"),
        (scans[0], "not a region-by-region matrix"),
    ]:
        np.save(tmp_path / "directed.npy", invalid)
        with pytest.raises(CdonbdError, match=f"s2 .*invalid structural connectome.*{message}"):
            load_cohort(table)


PARTICIPANTS = pd.DataFrame(
    {"subject": range(6), "dx": [0, 1] * 3, "Age": [20, 999, 22, 23, 24, 25.5]}, index=list("uvwxyz")
)


def test_arrays_are_validated_like_files(simulate_scans, oracle):
    scans = simulate_scans()
    scans[0][:, 2], scans[1][3, 3] = 0, np.nan
    with pytest.raises(CdonbdError, match="1: NaN or infinite"):
        make_cohort(PARTICIPANTS, scans)
    weights = [None, *np.abs(oracle(simulate_scans(5)))]
    features = np.arange(12.0).reshape(6, 2)
    cohort = make_cohort(PARTICIPANTS, scans, structural=weights, features=features, exclude_bad=True)
    np.testing.assert_allclose(cohort.connectomes, oracle([np.delete(scans[index], 2, 1) for index in (0, 2, 3, 4, 5)]))
    assert cohort.participants.to_numpy().tolist()[-1] == ["5", "1", 25.5]
    np.testing.assert_array_equal(cohort.features, np.delete(features, 1, 0))
    assert np.isnan(cohort.structural[0]).all() and cohort.structural[1, 0, 1] == weights[2][0, 1]
    rebuilt = make_cohort(cohort.participants, connectomes=cohort.connectomes, atlas=cohort.atlas)
    np.testing.assert_array_equal(rebuilt.connectomes, cohort.connectomes)
    assert rebuilt.atlas == cohort.atlas


def test_make_cohort_accepts_region_names_and_joins_features_by_id(simulate_scans):
    names = [f"area {letter}" for letter in "abcdefghijklmno"]
    features = pd.DataFrame({"id": [5, 0], "a": [1, 2]})
    cohort = make_cohort(PARTICIPANTS, np.array(simulate_scans()), atlas=names, features=features.set_index("id"))
    assert cohort.regions == names and cohort.features["a"][[0, 5]].tolist() == [2, 1]
    assert make_cohort(PARTICIPANTS, [pd.DataFrame(scan, columns=names) for scan in simulate_scans()]).regions == names


def test_make_cohort_rejects_invalid_arrays(simulate_scans, oracle):
    scans = simulate_scans(n_regions=30)
    for arguments, message in [
        ({}, "exactly one of `series` and `connectomes`"),
        ({"series": scans[:5]}, "each of the 6 rows"),
        ({"series": [scan.T for scan in scans]}, r"\(n_volumes, n_regions\)"),
        ({"series": oracle(scans)}, "pass it as `connectomes`"),
        ({"connectomes": scans}, "expected a square connectome"),
        ({"connectomes": np.tanh(oracle(scans)) + np.eye(30)}, "np.arctanh"),
        ({"series": [*scans[:5], scans[0][4:]]}, "duplicate of the scan of 5"),
        ({"series": [["a"]] * 6}, "expected real numbers"),
    ]:
        with pytest.raises(CdonbdError, match=message):
            make_cohort(PARTICIPANTS, **arguments)
    with pytest.raises(CdonbdError, match="no column group"):
        make_cohort(PARTICIPANTS.drop(columns="dx"), scans)
