import json
import sys

import pandas as pd
import pytest

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.preprocess.dataset import record_statuses
from cdonbd_lib.app.preprocess.metadata import read_metadata


def write_table(path, *rows, sidecar=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(rows).replace(" ", "\t"), "utf-8")
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))


def test_tables_of_the_parent_dataset_are_merged(tmp_path):
    write_table(tmp_path / "participants.tsv", "\ufeffparticipant_id Diagnosis gender age iq", "007 None F n/a 099")
    assert read_metadata(tmp_path / "derivatives/fmriprep") == {"sub-007": {"group": "None", "sex": "F", "iq": "099"}}
    write_table(tmp_path / "derivatives/fmriprep/participants.tsv", "participant_id group iq", "sub-007 HC n/a")
    assert read_metadata(tmp_path / "derivatives/fmriprep") == {"sub-007": {"group": "HC", "sex": "F", "iq": "099"}}


def test_age_without_declared_units_follows_its_header(tmp_path):
    write_table(tmp_path / "participants.tsv", "participant_id interview_age site_name", "1 300 01", "2 -9999 02")
    assert read_metadata(tmp_path) == {"sub-1": {"age": "25", "site": "01"}, "sub-2": {"site": "02"}}


@pytest.mark.parametrize(
    ("units", "cell", "expected"),
    [("month", 138, 11.5), ("Weeks", 26, 0.5), ("day", 1461, 4), ("years old", 30, 30), ("yrs", 30, 30)],
)
def test_declared_age_units_are_converted_to_years(tmp_path, units, cell, expected):
    sidecar = {"AgeAtScan": {"Units": units}}
    write_table(tmp_path / "participants.tsv", "participant_id AgeAtScan", f"sub-1 {cell}", sidecar=sidecar)
    assert float(read_metadata(tmp_path)["sub-1"]["age"]) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("units", ["decades", "years and months"])
def test_unknown_age_units_are_rejected(tmp_path, units):
    write_table(tmp_path / "participants.tsv", "participant_id age", "sub-1 3", sidecar={"age": {"Units": units}})
    with pytest.raises(CdonbdError, match="set Units to year, month, week or day"):
        read_metadata(tmp_path)


def test_sessions_tables_inherit_their_sidecar(tmp_path):
    (tmp_path / "sessions.json").write_text(json.dumps({"age": {"Units": "month"}}))
    write_table(tmp_path / "sub-1/sub-1_sessions.tsv", "session_id age", "ses-a 96", "ses-b 99", "ses-c 97.5")
    write_table(tmp_path / "sub-2/sub-2_sessions.tsv", "session_id age", "ses-a 9", sidecar={"age": {"Units": "year"}})
    write_table(tmp_path / "sub-3/sub-3_sessions.tsv", "session_id", "ses-a")
    assert {key: row.get("age") for key, row in read_metadata(tmp_path).items()} == {
        "sub-1_ses-a": "8",
        "sub-1_ses-b": "8.25",
        "sub-1_ses-c": "8.125",
        "sub-2_ses-a": "9",
        "sub-3_ses-a": None,
    }


def test_sessions_tables_share_one_age_unit(tmp_path):
    write_table(tmp_path / "sub-1/sub-1_sessions.tsv", "session_id interview_age", "ses-a 108")
    write_table(tmp_path / "sub-2/sub-2_sessions.tsv", "session_id interview_age", "ses-a 132")
    assert [row["age"] for row in read_metadata(tmp_path).values()] == ["9", "11"]


def test_missing_session_column_is_rejected_without_an_option_of_analyze(tmp_path):
    write_table(tmp_path / "sub-1/sub-1_sessions.tsv", "visit age", "a 30")
    with pytest.raises(CdonbdError, match="no column session_id") as error:
        read_metadata(tmp_path)
    assert "id_column" not in str(error.value)


@pytest.mark.parametrize(("name", "column"), [("participants.tsv", "session"), ("sessions.tsv", "session_id")])
def test_table_may_have_a_row_per_session(tmp_path, name, column):
    write_table(tmp_path / name, f"participant_id {column} age", "sub-1 pre 30", "sub-1 ses-post 31", "sub-2 n/a 40")
    ages = {key: row["age"] for key, row in read_metadata(tmp_path).items()}
    assert ages == {"sub-1_ses-pre": "30", "sub-1_ses-post": "31", "sub-2": "40"}


@pytest.mark.parametrize(
    ("rows", "message"), [(["sub-1 A", "1 B"], "duplicate ID sub-1"), (["sub-1 A B"], "cannot be read")]
)
def test_invalid_table_is_rejected(tmp_path, rows, message):
    write_table(tmp_path / "participants.tsv", "participant_id group", *rows)
    with pytest.raises(CdonbdError, match=message):
        read_metadata(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="requires symbolic links")
@pytest.mark.parametrize("name", ["participants.tsv", "participants.json"])
def test_dangling_link_is_not_treated_as_an_absent_file(tmp_path, name):
    write_table(tmp_path / "participants.tsv", "participant_id age", "sub-1 96", sidecar={"age": {}})
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("missing")
    with pytest.raises(CdonbdError, match=f"{name} is a dangling link"):
        read_metadata(tmp_path)


def test_ages_stored_in_months_are_converted_and_edited_ages_are_kept(tmp_path):
    write_table(
        tmp_path / "bids/participants.tsv", "participant_id age", "1 138", "2 96", sidecar={"age": {"Units": "month"}}
    )
    output_table = tmp_path / "out/participants.tsv"
    write_table(output_table, "participant_id group file age", "sub-1 SZ a.tsv 138", "sub-2 HC b.tsv 8.25")
    record_statuses(output_table.parent, [], read_metadata(tmp_path / "bids"))
    assert pd.read_csv(output_table, sep="\t")["age"].tolist() == [11.5, 8.25]
