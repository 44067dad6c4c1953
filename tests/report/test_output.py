import json
from itertools import permutations
from pathlib import Path

import pytest

from cdonbd_lib import CdonbdError
from cdonbd_lib.report.output import MANIFEST_FILE, stage_report


def write_report(out, files, command="validate"):
    with stage_report(out, command) as directory:
        for name, text in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text)


def read_files(out):
    files = (file for file in out.rglob("*") if file.is_file() and ".cdonbd" not in str(file.relative_to(out)))
    return {file.relative_to(out).as_posix(): file.read_text() for file in files}


def test_only_unmodified_report_files_are_replaced_or_removed(tmp_path):
    write_report(tmp_path, {"index.html": "1", "tables/old.csv": "1", "tables/a.csv": "1", "tables/b.csv": "1"})
    for name in ("tables/mine.csv", "tables/a.csv", "tables/b.csv"):
        (tmp_path / name).write_text(f"my {name}")
    write_report(tmp_path, {"index.html": "2", "tables/a.csv": "2"})
    assert sorted(read_files(tmp_path).values()) == [
        "2",
        "2",
        "my tables/a.csv",
        "my tables/b.csv",
        "my tables/mine.csv",
    ]


@pytest.mark.parametrize("name", ["index.html", "figures", "notes.txt"])
def test_user_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CdonbdError, match=name):
        write_report(tmp_path, {"index.html": "1", "figures/a.png": "1", "notes.txt": "1"})
    assert read_files(tmp_path) == {name: "mine"}


def test_manifest_cannot_delete_files_outside_output_directory(tmp_path):
    out = tmp_path / "out"
    outside = tmp_path / "outside"
    write_report(out, {"index.html": "1"})
    outside.write_text("1")
    checksums = json.loads((out / MANIFEST_FILE).read_text())
    checksums |= dict.fromkeys(["../outside", str(outside)], checksums["index.html"])
    (out / MANIFEST_FILE).write_text(json.dumps(checksums))
    write_report(out, {"index.html": "2"})
    assert outside.exists()


@pytest.mark.parametrize("n_moves", range(3))
def test_interrupted_installation_is_completed_by_next_run(tmp_path, monkeypatch, n_moves):
    write_report(tmp_path, {"index.html": "1", "run.json": "1", "stale": "1"})
    replace = Path.replace
    remaining_moves = iter(range(n_moves))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *paths: 1 / 0 if next(remaining_moves, None) is None else replace(*paths))
        write_report(tmp_path, {"index.html": "2", "run.json": "2"})
    with pytest.raises(ZeroDivisionError), stage_report(tmp_path, "validate"):
        raise ZeroDivisionError
    assert read_files(tmp_path) == {"index.html": "2", "run.json": "2"}


def test_output_directory_error_names_the_cause(tmp_path):
    (tmp_path / "file").touch()
    for out, cause in (("file", ".*file is a file"), ("file/inside", ".*file is a file")):
        with (
            pytest.raises(CdonbdError, match=f"Cannot write to the output directory .*: {cause}"),
            stage_report(tmp_path / out, "validate"),
        ):
            pass


COMMAND_FILES = {"analyze": "models/a.npz", "reproduce": "claims.html", "validate": "tables/predictions.csv"}


@pytest.mark.parametrize(("first", "second"), list(permutations(COMMAND_FILES, 2)))
def test_no_command_replaces_the_output_of_another(tmp_path, first, second):
    write_report(tmp_path, {"index.html": "1", COMMAND_FILES[first]: "1"}, first)
    with pytest.raises(CdonbdError, match=f"holds the output of `cdonbd {first}`"):
        write_report(tmp_path, {"index.html": "2"}, second)
    assert read_files(tmp_path) == {"index.html": "1", COMMAND_FILES[first]: "1"}


@pytest.mark.parametrize("command", COMMAND_FILES)
def test_reports_on_a_user_cohort_are_private(tmp_path, command):
    write_report(tmp_path / "out", {"index.html": "1", COMMAND_FILES[command]: "1"}, command)
    (tmp_path / "default").touch()
    expected_mode = (tmp_path / "default").stat().st_mode & 0o777 if command == "reproduce" else 0o600
    assert {(tmp_path / "out" / name).stat().st_mode & 0o777 for name in read_files(tmp_path / "out")} == {
        expected_mode
    }
