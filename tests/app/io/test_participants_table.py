import numpy as np
import openpyxl
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError, load_cohort

VALID_CSV = """participant_id,group,file,age,sex,mean_fd,site,score
007,SZ,scans/0.npy,31.5,F,0.12,01,3
010,None,scans/1.npy,,M,0.2,02,
010,None,scans/2.npy,40,M,0.3,02,5
0,0,scans/3.npy,25,,0.125,01,6
"""
EXPECTED_PARTICIPANTS = pd.DataFrame(
    {
        "participant_id": ["007", "010", "010", "0"],
        "group": ["SZ", "None", "None", "0"],
        "age": [31.5, np.nan, 40, 25],
        "sex": ["F", "M", "M", np.nan],
        "mean_fd": [0.12, 0.2, 0.3, 0.125],
        "site": ["01", "02", "02", "01"],
        "score": [3, np.nan, 5, 6],
    }
)


@pytest.fixture
def directory(tmp_path, series):
    (tmp_path / "mes données/scans").mkdir(parents=True)
    for index, scan in enumerate(series):
        np.save(tmp_path / f"mes données/scans/{index}.npy", scan)
    return tmp_path / "mes données"


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n").replace("/", "\\"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        "sep=;\n" + VALID_CSV.replace(",", ";").replace("31.5", "31,5").replace(";0.", ";0,"),
        "Participant group and file list\n,,\n" + VALID_CSV.replace("\n", ",\n\n") + "# checked\n",
        VALID_CSV.replace(
            "participant_id,group,file,age,sex,mean_fd,site", "Subject ID,GROUP,File,Age (years),Gender,meanFD,Scanner"
        ),
        VALID_CSV.replace(",F,", ",female,").replace(",M,", ",m,").replace(",,", ",n/a,"),
        VALID_CSV.replace("None,scans/2", "no ne. ,scans/2"),
        "".join(f"{index},{line}\n" for index, line in zip(["", *"0123"], VALID_CSV.split(), strict=True)),
    ],
    ids=range(10),
)
def test_table_format_variants_are_parsed(directory, series, oracle, text):
    (directory / "table.csv").write_bytes(text.encode())
    cohort = load_cohort(directory / "table.csv")
    pd.testing.assert_frame_equal(cohort.participants.drop(columns="file"), EXPECTED_PARTICIPANTS)
    np.testing.assert_allclose(cohort.connectomes, oracle(series[:4]), atol=1e-10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Témoin", "Zürich", "São Paulo", "contrôle âgé", "Göteborg – Öst", "µ", "Málaga’s"])
def test_excel_encodings_are_decoded(directory, encoding, name):
    (directory / "table.csv").write_bytes(VALID_CSV.replace("SZ", name).replace("\n", "\r\n").encode(encoding))
    assert load_cohort(directory / "table.csv").participants["group"].tolist() == [name, "None", "None", "0"]


def test_workbook_ids_keep_their_number_format(directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    sheet.append(["My study"])
    sheet.append(["participant_id", "group", "file", "age"])
    for index, (subject_id, number_format) in enumerate([(7, "000"), (8, '"sub-"00'), ("009", "@"), (10.0, "General")]):
        sheet.append([subject_id, index % 2, f"scans/{index}.npy", 30.5])
        sheet.cell(sheet.max_row, 1).number_format = number_format
    workbook.save(directory / "table.xlsx")
    cohort = load_cohort(directory / "table.xlsx")
    participants = cohort.participants
    assert "Sheets of table.xlsx that were not read: Sheet." in cohort.notes
    assert participants["participant_id"].tolist() == ["007", "sub-08", "009", "10"]
    assert (participants["group"].tolist(), participants["age"].tolist()) == (["0", "1", "0", "1"], [30.5] * 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace("group", "arm"), "no column group"),
        (VALID_CSV.replace("score", "Group"), "two columns are named group"),
        (VALID_CSV.split()[0], "no rows below the header"),
        ("\n \n", "no column participant_id or group or file"),
        (VALID_CSV.replace("31.5", "31,5"), "line 2 has more cells than the header"),
        (VALID_CSV.replace(",SZ,", ",-9999,"), "line 2 has no group"),
        (VALID_CSV.replace(",SZ,", ",,"), "line 2 has no group"),
        (VALID_CSV.replace("scans/0.npy", ""), "line 2 has no file"),
        (VALID_CSV.replace("scans/0.npy", "scans"), "a directory"),
        (VALID_CSV.replace(",SZ,", ',"SZ,'), "line 2 has an unmatched quotation mark"),
    ],
    ids=range(10),
)
def test_invalid_table_error_names_the_file_and_the_cause(directory, content, message):
    (directory / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(CdonbdError, match=f"(?s)table.csv.*{message}"):
        load_cohort(directory / "table.csv")


@pytest.fixture
def invalid_cohort(write_cohort, tmp_path):
    scans = list(np.random.default_rng(0).normal(size=(13, 40, 12)))
    scans[1][4, 2] = np.nan
    scans[2][:, 5:8] = 0.1
    scans[3] = scans[3][:, :11]
    scans[4] = scans[4][:15]
    scans[6] = scans[5].round(4)
    table = write_cohort(scans)
    (tmp_path / "0.npy").unlink()
    table.write_text(table.read_text().replace("s8,", "S7,") + "\ns9,B,9.npy")
    return table, scans


EXPECTED_PROBLEMS = [
    "s0 (0.npy): the file is missing",
    "s1 (1.npy): NaN or infinite values (1), first in volume 5 of region 3",
    "s2 (2.npy): regions are missing, constant or NaN (region 6, region 7 and region 8), "
    "and the cohort would lose more than 20% of its regions",
    "s3 (3.npy): the scan has 11 regions (shape 40 x 11), expected 12",
    "s4 (4.npy): the scan has 15 volumes, expected at least 20",
    "s5 (5.npy): duplicate of the scan of s6 (6.npy)",
    "s6 (6.npy): duplicate of the scan of s5 (5.npy)",
    "s7 (7.npy): one subject is in the groups B and A",
    "s7 (8.npy): one subject is in the groups B and A",
    "s9 (9.npy): duplicate of the same subject's scan 9.npy",
]


@pytest.mark.parametrize(
    ("min_group_size", "n_problems", "last_line"),
    [
        (2, 10, "Fix these scans, or exclude them with exclude_bad=True."),
        (3, 11, "too few subjects for cross-validation, which needs 3 per group: A has 2 and B has 2"),
    ],
)
def test_all_problems_are_reported_and_exclusion_is_advised_only_if_it_suffices(
    invalid_cohort, min_group_size, n_problems, last_line
):
    with pytest.raises(CdonbdError) as error:
        load_cohort(invalid_cohort[0], min_group_size=min_group_size)
    lines = [line.strip() for line in str(error.value).splitlines()]
    assert lines == [f"table.csv has {n_problems} problems:", *EXPECTED_PROBLEMS, last_line]


def test_thousand_missing_files_are_reported_in_one_line(write_cohort, series):
    table = write_cohort(series)
    table.write_text(table.read_text() + "".join(f"\nx{index},A,missing{index}.npy" for index in range(1012)))
    with pytest.raises(CdonbdError) as error:
        load_cohort(table)
    _, line, _ = str(error.value).splitlines()
    assert line.startswith("  1,012 scans (x0, x1,") and line.endswith("x0 (missing0.npy): the file is missing")
    cohort = load_cohort(table, exclude_bad=True)
    assert len(cohort.excluded) == 1012 and len(" ".join(cohort.notes)) < 200


def test_problems_are_grouped_by_category_not_by_values(write_cohort, simulate_scans):
    scans = simulate_scans(20)
    for index in range(14):
        scans[index] = scans[index][: 5 + index]
    for index in range(14, 16):
        scans[index][index, 3] = np.nan
    with pytest.raises(CdonbdError) as error:
        load_cohort(write_cohort(scans), layout="time-by-regions")
    _, short_scans, *nan_scans, _ = str(error.value).splitlines()
    assert short_scans.startswith("  14 scans (s0, s1,") and "has 5 volumes" in short_scans
    assert ["NaN or infinite" in line for line in nan_scans] == [True, True]


def test_excluded_scans_are_listed_and_the_rest_stay_aligned(invalid_cohort, oracle):
    table, scans = invalid_cohort
    cohort = load_cohort(table, exclude_bad=True, min_group_size=2)
    assert [
        f"{subject_id} ({file}): {message}" for subject_id, file, message, _ in cohort.excluded.to_numpy()
    ] == EXPECTED_PROBLEMS
    assert cohort.participants["participant_id"].tolist() == ["s9", "s10", "s11", "s12"]
    np.testing.assert_allclose(cohort.connectomes, oracle(scans[9:]), atol=1e-10)
    np.testing.assert_allclose(cohort.series, scans[9:], rtol=1e-6)


def test_group_size_counts_subjects_not_scans(directory):
    (directory / "table.csv").write_text(VALID_CSV)
    with pytest.raises(CdonbdError, match="too few subjects .* None has 1"):
        load_cohort(directory / "table.csv", exclude_bad=True, min_group_size=2)


def test_excluding_all_scans_raises(tmp_path):
    (tmp_path / "table.csv").write_text(VALID_CSV)
    with pytest.raises(CdonbdError, match="has 4 problems"):
        load_cohort(tmp_path / "table.csv", exclude_bad=True)


def test_combining_accents_are_normalized(directory):
    (directory / "table.csv").write_text(VALID_CSV.replace("None", "Te\u0301moin"), "utf-8")
    assert load_cohort(directory / "table.csv").participants["group"][1] == "T\u00e9moin"


def load_with_columns(directory, n_rows=4, **columns):
    """Load a cohort from a table with `n_rows` rows and the additional `columns`."""
    table = {"id": range(n_rows), "group": "A", "file": [f"scans/{row}.npy" for row in range(n_rows)]} | columns
    pd.DataFrame(table).to_csv(directory / "table.csv", index=False)
    return load_cohort(directory / "table.csv")


@pytest.mark.parametrize(
    ("header", "cells", "name", "expected"),
    [
        ("age", [999, 27, "89+", -9999], "age", [np.nan, 27, 89, np.nan]),
        ("Age", [99, 21, 30, 35], "age", [np.nan, 21, 30, 35]),
        ("age", [99, 71, 90, 85], "age", [99, 71, 90, 85]),
        ("interview_age", [120, 132, 240, 300], "age", [10, 11, 20, 25]),
        ("age_months", [6, 12, 18, 24], "age", [0.5, 1, 1.5, 2]),
        ("meanRMS", [0.1, 999, -1, 0.2], "mean_fd", [0.1, np.nan, np.nan, 0.2]),
        ("head_motion", [0.1, 0.3, "", 0.2], "mean_fd", [0.1, 0.3, np.nan, 0.2]),
        ("SEX", ["1", "1.0", "2", "-9999"], "sex", ["1", "1", "2", np.nan]),
        ("Gender", ["w", "Male", "F", "2"], "sex", ["F", "M", "F", np.nan]),
        ("sex", ["F", "U", "other", "M"], "sex", ["F", np.nan, "other", "M"]),
        ("site_name", ["1", "1.0", "North", "north"], "site", ["1", "1", "North", "North"]),
        ("Family_ID", ["07", "07", "", "8"], "family_id", ["07", "07", np.nan, "8"]),
        ("FIQ", [103, -9999, 88, 999], "FIQ", [103, np.nan, 88, np.nan]),
        ("volume", [999, 1200, 640, 1500], "volume", [999, 1200, 640, 1500]),
        ("coding", [-1, 0, 1, 1], "coding", [-1, 0, 1, 1]),
        ("handedness", [0.5, -1, 0.9, 0.8], "handedness", [0.5, -1, 0.9, 0.8]),
        ("dose", ["1,5", "2", "1e2", ""], "dose", [1.5, 2, 100, np.nan]),
        ("income", ["1,200.5", "3,400", "800", "52,000"], "income", [1200.5, 3400, 800, 52000]),
        ("income", ["1.200,5", "3.400", "800", "52.000"], "income", [1200.5, 3400, 800, 52000]),
        ("income", ["1,200", "3,400", "800", "52,000"], "income", ["1,200", "3,400", "800", "52,000"]),
        ("drug", ["none", "lithium", "n/a", "-9999"], "drug", ["none", "lithium", np.nan, np.nan]),
        ("age", ["22-25", "26-30", "36+", "22-25"], "age", [23.5, 28, 36, 23.5]),
    ],
)
def test_covariate_is_parsed_by_alias_without_excluding_scans(directory, header, cells, name, expected):
    cohort = load_with_columns(directory, **{header: cells})
    assert cohort.participants[name].tolist() == pytest.approx(expected, nan_ok=True)
    assert cohort.headers.get(name, header) == header
    assert any(header in note for note in cohort.notes[1:]) == (any(pd.isna(expected)) and name != "dose")


@pytest.mark.parametrize("header", ["age_of_onset", "average", "func_perc_fd", "family_history", "max_motion"])
def test_unrecognized_column_keeps_its_name(directory, header):
    cohort = load_with_columns(directory, **{header: [1, 2, 3, 4]})
    assert list(cohort.participants) == ["participant_id", "group", "file", header]


def test_integer_and_float_group_labels_are_merged(directory):
    assert load_with_columns(directory, group=["1", "1.0", "2.0", "2"]).participants["group"].tolist() == [
        "1",
        "1",
        "2",
        "2",
    ]


def test_continuous_group_is_rejected_before_any_file_is_read(directory):
    with pytest.raises(CdonbdError, match="^The column group holds 30 .* continuous targets .* out of scope.$"):
        load_with_columns(directory, 30, group=np.linspace(0, 5, 30))


def test_id_and_group_columns_can_be_overridden(directory):
    (directory / "table.csv").write_text(VALID_CSV)
    cohort = load_cohort(directory / "table.csv", id_column="Mean FD", group_column="site")
    assert cohort.participants["group"].tolist() == ["01", "02", "02", "01"]
    assert cohort.participants["participant_id"].tolist() == ["0.12", "0.2", "0.3", "0.125"]
    assert "site" not in cohort.participants and cohort.headers["group"] == "site"
    with pytest.raises(CdonbdError, match="no column arm .*the header has participant_id, group"):
        load_cohort(directory / "table.csv", group_column="arm")
