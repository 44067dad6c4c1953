"""Ambiguous inputs: either the file resolves them, or an error gives advice that does."""

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy.io import savemat
from sklearn.covariance import EmpiricalCovariance

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io.load import load_for_model
from cdonbd_lib.evaluation.design import build_tasks

N_SUBJECTS = 24
IDS = [f"{7301 + index:06}" for index in range(N_SUBJECTS)]
GROUPS = ["patient", "control"] * (N_SUBJECTS // 2)
AGES = [20 + (7 * index) % 31 for index in range(N_SUBJECTS)]


@pytest.fixture(scope="module")
def scans(simulate_scans):
    return simulate_scans(N_SUBJECTS, n_regions=12)


@pytest.fixture
def load_table(tmp_path, scans):
    """A function that loads a cohort from a table with `columns`, whose scan files are named by id."""
    for subject_id, scan in zip(IDS, scans, strict=True):
        np.save(tmp_path / f"{subject_id}.npy", scan)

    def load_columns(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
        return load_cohort(tmp_path / "t.csv", files="{id}.npy", **options)

    return load_columns


def test_ambiguous_covariate_header_requires_covariates(load_table):
    cohort = load_table(
        {"id": IDS, "group": GROUPS, "motion_sickness": 1, "meanRMS": np.divide(AGES, 99), "age_at_mri": AGES}
    )
    with pytest.raises(CdonbdError, match=r"""(?s)age_at_mri resembles 'age'.*Otherwise:\s+covariates=\["meanRMS"\]"""):
        build_tasks(cohort)
    assert build_tasks(cohort, covariates=["meanRMS", "age_at_mri"])[0].adjustment.headers == ["meanRMS", "age_at_mri"]


def test_codes_are_categorical_and_a_counter_is_rejected_as_covariate(load_table):
    codes = np.arange(N_SUBJECTS) // 4
    cohort = load_table(
        {"id": IDS, "group": GROUPS, "code": codes, "text": [f"P{code}" for code in codes], "n": range(N_SUBJECTS)}
    )
    as_codes, as_text = (build_tasks(cohort, covariates=[name])[0].adjustment.design for name in ("code", "text"))
    assert np.array_equal(as_codes, as_text)
    with pytest.raises(CdonbdError, match="is a row number"):
        build_tasks(cohort, covariates=["n"])


def test_control_indicator_column_requires_positive(load_table):
    cohort = load_table({"id": IDS, "isControl": [group == "control" for group in GROUPS]}, group_column="isControl")
    with pytest.raises(CdonbdError, match="mark the controls.*`positive`"):
        build_tasks(cohort)
    assert build_tasks(cohort, positive="False")[0].y_true.tolist() == [group == "patient" for group in GROUPS]


def test_diagnostic_codes_error_suggests_the_group_column(load_table):
    table = {"id": IDS, "Diagnosis": 295 + np.arange(N_SUBJECTS) % 9 / 10, "Subject_Type": GROUPS}
    with pytest.raises(CdonbdError, match=r"\(Subject_Type\), give `group_column`"):
        load_table(table)
    assert load_table(table, group_column="Subject_Type").participants["group"].tolist() == GROUPS


def test_unnamed_first_column_is_the_id_unless_it_numbers_the_rows(load_table):
    assert load_table({"": IDS, "group": GROUPS}).participants["participant_id"].tolist() == IDS
    with pytest.raises(CdonbdError, match="no column participant_id"):
        load_table({"": range(1, N_SUBJECTS + 1), "group": GROUPS})


def test_visit_rows_are_merged(load_table):
    first = pd.DataFrame({"id": IDS, "event": "baseline", "group": GROUPS, "age": AGES})
    later = pd.DataFrame({"id": IDS, "event": "follow-up", "rating": AGES})
    for rows in ([first, later], [later, first]):
        participants = load_table(pd.concat(rows)).participants
        assert participants[["group", "age", "rating"]].to_numpy().T.tolist() == [GROUPS, AGES, AGES]
    with pytest.raises(CdonbdError, match="several rows for 007301.*keep only the rows of the scans"):
        load_table(pd.concat([first, later.assign(age=60)]))


def test_row_of_units_sets_the_age_unit(load_table):
    participants = load_table(
        {"id": ["", *IDS], "group": ["", *GROUPS], "age": ["months", *(12 * age for age in AGES)]}
    ).participants
    assert participants["age"].tolist() == AGES


@pytest.mark.parametrize("cells", [["2,774", "1.080", "0,25"], ["2.774", "1,080", "0.25"], ["2,774", "1 080", "0,25"]])
def test_decimal_mark_is_detected_across_columns(load_table, cells):
    participants = load_table({"id": IDS, "group": GROUPS, **dict(zip("abc", cells, strict=True))}).participants
    assert participants.loc[0, ["a", "b", "c"]].tolist() == [2.774, 1080, 0.25]


def test_one_sheet_per_group_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("Controls")):
        sheet.append(["id", "age"])
        sheet.append([1, 30])
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(CdonbdError, match=r"\(Sheet and Controls\).*one sheet with a column group"):
        load_cohort(tmp_path / "t.xlsx", files="{id}.npy")


@pytest.mark.parametrize(("first", "ids"), [(0, [1, 2, 3, 4]), (1, [1, 2, 4, 5]), (0, [1, 2, 3])])
def test_positional_file_numbers_are_not_matched_to_ids(tmp_path, scans, oracle, first, ids):
    files = [f"subject{first + index:05}.npy" for index in range(4)]
    for file, scan in zip(files, scans, strict=False):
        np.save(tmp_path / file, scan)
    table = pd.DataFrame({"id": ids, "group": "A"})
    table.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(CdonbdError, match=f"numbered consecutively from {first}.*in a column file"):
        load_cohort(tmp_path / "t.csv", files="subject{id}.npy")
    table.assign(file=files[: len(ids)]).to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_allclose(load_cohort(tmp_path / "t.csv").connectomes, oracle(scans[: len(ids)]))


def test_feature_tables_exclude_counters_ids_and_codes(load_table, tmp_path):
    left, right, total = np.random.default_rng(0).normal(3, 1, (3, N_SUBJECTS)).round(3)
    non_features = {
        "X": 3 * np.arange(N_SUBJECTS),
        "scan_id": np.random.default_rng(0).permutation(999)[:N_SUBJECTS],
        "label": [0, 1] * 12,
    }
    pd.DataFrame({"id": IDS, **non_features, "left": left, "total": total}).to_csv(tmp_path / "lh.csv")
    directories = [f"FS_North_{subject_id}" for subject_id in IDS]
    pd.DataFrame({"rh.aparc": directories, "right": right, "total": total})[::-1].to_csv(
        tmp_path / "rh.csv", index=False
    )
    tables = [tmp_path / "lh.csv", tmp_path / "rh.csv"]
    cohort = load_table({"id": IDS, "group": GROUPS}, features=tables)
    assert cohort.features.to_dict("list") == {"left": list(left), "total": list(total), "right": list(right)}
    assert any(note.endswith("X, scan_id and label.") for note in cohort.notes)
    assert "label" in load_for_model(tmp_path / "t.csv", cohort.atlas, files="{id}.npy", features=tables).features
    pd.DataFrame({"id": IDS, "total": left}).to_csv(tables[1], index=False)
    with pytest.raises(CdonbdError, match="named total, and their values differ"):
        load_table({"id": IDS, "group": GROUPS}, features=tables)


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values


@pytest.mark.parametrize(
    ("name", "save"),
    [("{}.mat", savemat), ("{}.h5", save_hdf5), ("{}.npz", lambda path, arrays: np.savez(path, **arrays))],
)
def test_file_with_several_arrays_requires_variable(write_cohort, scans, oracle, name, save):
    counts = np.add.outer(np.arange(12.0), np.arange(12)) * (1 - np.eye(12))
    table = write_cohort(
        scans[:3],
        lambda path, scan: save(path, {"raw": scan**3, "clean": scan, "tracts": counts, "lengths": counts**2}),
        name,
    )
    pd.read_csv(table).assign(structural_file=lambda rows: rows["file"]).to_csv(table, index=False)
    with pytest.raises(CdonbdError, match="several matrices .*clean.*pass `variable`"):
        load_cohort(table, exclude_bad=True)
    cohort = load_cohort(table, variable=["clean", "tracts"])
    np.testing.assert_allclose(cohort.connectomes, oracle(scans[:3]))
    np.testing.assert_array_equal(cohort.structural, [counts] * 3)


def test_structural_mat_and_dsi_studio_files_are_parsed(write_cohort, scans, tmp_path):
    counts = np.add.outer(np.arange(12), np.arange(12) ** 2)
    counts = (counts + counts.T) * (1 - np.eye(12, dtype=int))
    names = [f"area_{letter}" for letter in "abcdefghijkl"]
    savemat(tmp_path / "s.mat", {"tracts": counts, "centres": np.ones((12, 3))})
    rows = [["data", "data", *range(900, 912)], ["data", "data", *names]]
    rows += [[900 + index, names[index], *counts[index]] for index in range(12)]
    (tmp_path / "s.txt").write_text("".join("\t".join(map(str, row)) + "\t\n" for row in rows))
    table = write_cohort(scans[:2])
    pd.read_csv(table).assign(structural_file=["s.mat", "s.txt"]).to_csv(table, index=False)
    np.testing.assert_array_equal(load_cohort(table).structural, [counts] * 2)


def test_edge_vectors_are_rejected_and_square_matrices_are_accepted(tmp_path, scans, oracle):
    pd.DataFrame({"id": IDS, "group": GROUPS, "file": "all.npy"}).to_csv(tmp_path / "t.csv", index=False)

    def save(**options):
        np.save(
            tmp_path / "all.npy",
            ConnectivityMeasure(EmpiricalCovariance(), "correlation", **options).fit_transform(scans),
        )

    save(vectorize=True)
    with pytest.raises(CdonbdError, match="edge vectors.*vectorize=False"):
        load_cohort(tmp_path / "t.csv")
    save(vectorize=False)
    np.testing.assert_allclose(load_cohort(tmp_path / "t.csv").connectomes, oracle(scans), atol=1e-8)


def test_conn_signals_without_a_center_are_nuisance(write_cohort, scans, oracle):
    def save(path, scan):
        cells = np.empty((3, 1, 13), object)
        cells[0, 0] = [*(f"atlas.{letter}" for letter in "abcdefghijkl"), "QC_dvars"]
        for index in range(13):
            cells[1, 0, index] = scan[:, [index]] if index < 12 else scan[:, :1] ** 2
            cells[2, 0, index] = np.full(3, index if index < 12 else np.nan)
        savemat(path, dict(zip(("names", "data", "xyz"), cells, strict=True)))

    cohort = load_cohort(write_cohort(scans[:3], save, "{}.mat"))
    np.testing.assert_allclose(cohort.connectomes, oracle(scans[:3]))
    assert "Nuisance columns dropped: QC_dvars." in cohort.notes


@pytest.mark.parametrize("is_censored", [False, True])
def test_xcpd_outliers_are_dropped_once(write_cohort, scans, oracle, is_censored):
    flags = np.arange(60) % 7 == 3

    def save(path, scan):
        np.savetxt(path, scan[~flags] if is_censored else scan, delimiter="\t")
        sidecar = path.with_name(path.name.split("seg-")[0] + "outliers.tsv")
        pd.DataFrame({"framewise_displacement": flags * 1}).to_csv(sidecar, sep="\t", index=False)

    cohort = load_cohort(write_cohort(scans[:3], save, "sub-{}_task-rest_seg-A_stat-mean_timeseries.tsv"))
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[~flags] for scan in scans[:3]]))


def test_afni_labels_are_detected_next_to_large_values(write_cohort, scans, oracle):
    integer_scans = [np.rint(5000 + 30 * scan) for scan in scans[:3]]

    def save(path, scan):
        np.savetxt(path, np.column_stack([10 + np.arange(12) ** 2, scan.T]), ["%d"] + ["%.3e"] * 60, "\t")

    np.testing.assert_allclose(
        load_cohort(write_cohort(integer_scans, save, "{}.netts")).connectomes, oracle(integer_scans)
    )


def test_columns_for_unused_labels_are_dropped(write_cohort, scans, oracle, tmp_path):
    labels = [*range(1, 9), *range(11, 15)]
    (tmp_path / "atlas.tsv").write_text("".join(f"{label}\tarea {'abcdefghijklmno'[label]}\n" for label in labels))
    table = write_cohort([np.insert(scan, [8, 8], np.nan, axis=1) for scan in scans[:3]])
    np.testing.assert_allclose(load_cohort(table, tmp_path / "atlas.tsv").connectomes, oracle(scans[:3]))


def test_padded_header_is_parsed(write_cohort, scans, oracle):
    def save(path, scan):
        np.savetxt(
            path,
            scan[:, ::-1],
            delimiter=",",
            header=",".join(f"Mean_{12 - index}  " for index in range(12)),
            comments="#",
        )

    cohort = load_cohort(write_cohort(scans[:3], save, "{}.1D"))
    np.testing.assert_allclose(cohort.connectomes, oracle(scans[:3]))
    assert cohort.regions[0] == "Mean_1"
