"""Preprocessing of a BIDS directory into one participants.tsv, which concurrent jobs and the user all modify.

Each row is either in participants.tsv or, with the reason for its exclusion, in left_out.tsv. The user's edits
therefore persist through a failed run, and participants.tsv never mixes scans with different method options.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from tqdm import tqdm

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, parallel_map
from cdonbd_lib._utils.storage import write_text
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.atlas import load_atlas
from cdonbd_lib.app.io.participants import read_cells
from cdonbd_lib.app.preprocess.extracted import (
    ExtractionStatus,
    ScanFiles,
    check_overwrite,
    extract_scans,
    has_signature,
    read_record,
    serialize_options,
    write_tsv,
)
from cdonbd_lib.app.preprocess.metadata import (
    PARSED_COLUMNS,
    Metadata,
    ParticipantRecord,
    is_unconverted_age,
    read_metadata,
)
from cdonbd_lib.datasets.built import EXCLUSIONS_FILE, PARTICIPANTS_FILE
from cdonbd_lib.imaging.bids import find_scans
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.space import build_region_masks, create_grid

_COLUMNS = ["participant_id", "group", "file", "mean_fd", "age", "sex", "site"]
_LOCK_FILE = ".participants.lock"

type ParticipantRecords = dict[str, ParticipantRecord]  # keyed by file


def preprocess_dataset(
    root: Path, output_directory: Path, participant_labels: list[str], task: str | None, options: Options, jobs: Jobs
) -> bool:
    """Preprocess the BIDS directory `root`. Return whether every requested scan is now in participants.tsv."""
    if root == output_directory:
        raise CdonbdError("OUT_DIR must differ from BIDS_DIR: use a directory such as BIDS_DIR/derivatives/cdonbd.")
    scans_by_subject = find_scans(root, participant_labels, task)
    metadata = read_metadata(root)
    build_region_masks(load_atlas(options.atlas), create_grid(options.voxel_mm))  # fail once, not once per scan
    ids_without_scans = [subject_id for subject_id, scans in scans_by_subject.items() if not scans]
    if ids_without_scans:
        _log_message(f"No scan of the task for {', '.join(ids_without_scans)}.")
    is_complete = not (ids_without_scans and participant_labels)

    method = serialize_options(options)["method"]
    initialize_output_directory(output_directory)
    _exclude_other_methods(output_directory, method)  # before their files are overwritten
    extract_batch = partial(extract_scans, output_directory=output_directory, options=options)
    batches = [scans for scans in scans_by_subject.values() if scans]
    for statuses in parallel_map(extract_batch, batches, jobs, "participants"):
        for status in statuses:
            _log_message(f"{status.name}: {_format_status(status, output_directory)}")
            if status.error:
                is_complete = False
        record_statuses(output_directory, statuses, metadata)
    rows = _exclude_other_methods(output_directory, method)  # a concurrent job may have added rows
    _print_summary(rows, metadata, output_directory)
    return is_complete


def _format_status(status: ExtractionStatus, directory: Path) -> str:
    if status.error:
        return f"FAILED. {status.error}"
    record = read_record(ScanFiles(directory, status.participant_id, status.name).record)
    if not record:
        raise CdonbdError(f"A worker's output is missing from {directory}: all workers must share that directory.")
    skipped_steps = ", ".join(step["step"] for step in record["steps"] if not step["applied"])
    state = "already done" if status.is_cached else "done"
    return " ".join([f"{state} (skipped: {skipped_steps or 'nothing'}).", *record["cautions"]])


def _print_summary(rows: ParticipantRecords, metadata: Metadata, directory: Path) -> None:
    included_rows = [rows[file] for file in sorted(rows) if not rows[file].get("problem")]
    print(f"Scans in {directory / PARTICIPANTS_FILE}: {len(included_rows)}.")
    if n_excluded := len(rows) - len(included_rows):
        _log_message(f"Scans excluded: {n_excluded}. See {directory / EXCLUSIONS_FILE} for the reasons.")
    groups = {row["participant_id"]: row.get("group") for row in included_rows}
    if unlabeled_ids := [subject_id for subject_id, group in groups.items() if not group]:
        _log_message(f"Before `cdonbd analyze`, fill in the table's group column for {format_list(unlabeled_ids)}.")
    ids_with_sessions = {key.partition("_ses-")[0] for key in metadata if "_ses-" in key}
    session_keys = {_get_session_key(row) for row in included_rows if row["participant_id"] in ids_with_sessions}
    if unlisted_keys := sorted(session_keys - metadata.keys()):
        _log_message(f"The tables in BIDS_DIR list sessions, but have no row for {format_list(unlisted_keys)}.")
    for column in PARSED_COLUMNS:
        overridden_ids = {
            row["participant_id"]
            for row in included_rows
            if row.get(column) and row[column] != _get_defaults(row, metadata).get(column, row[column])
        }
        if overridden_ids:
            _log_message(f"The table overrides the {column} in BIDS_DIR for {format_list(sorted(overridden_ids))}.")


def _log_message(message: str) -> None:
    tqdm.write(message, sys.stderr)  # above the progress bar


def initialize_output_directory(directory: Path) -> None:
    """Write the dataset_description.json that marks `directory` as cdonbd output. Reject another program's tables."""
    description_path = directory / "dataset_description.json"
    # The description is checked last, because a concurrent job writes it before the tables.
    for path in (directory / PARTICIPANTS_FILE, directory / EXCLUSIONS_FILE, description_path):
        if path.exists():
            check_overwrite(path, has_signature(description_path))
            return
    description = {
        "generator": "cdonbd",
        "Name": "Regional time series",
        "BIDSVersion": "1.9.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "cdonbd", "Version": version("cdonbd")}],
    }
    write_text(json.dumps(description, indent=1), description_path)


def record_statuses(directory: Path, statuses: list[ExtractionStatus], metadata: Metadata) -> None:
    """Add or update one row for each of `statuses`. Values from `metadata` fill only empty cells."""
    with _open_rows(directory) as rows:
        for row in rows.values():
            years = _get_defaults(row, metadata).get("age", "")
            if is_unconverted_age(row.get("age", ""), years):
                row["age"] = years
        for status in statuses:
            files = ScanFiles(directory, status.participant_id, status.name)
            file = files.series.relative_to(directory).as_posix()
            row = rows.setdefault(file, {"participant_id": status.participant_id, "file": file})
            _fill_row(row, rows, metadata)
            if not status.error and (mean_fd := read_record(files.record).get("mean_fd")) is not None:
                row["mean_fd"] = f"{mean_fd:.4f}"
            row["problem"] = " ".join(status.error.split())


def _fill_row(row: ParticipantRecord, rows: ParticipantRecords, metadata: Metadata) -> None:
    """Fill the empty cells of `row` from the session's other rows, `metadata`, and last the subject's other rows."""
    subject_rows = [other for other in rows.values() if other["participant_id"] == row["participant_id"]]
    session_rows = [other for other in subject_rows if _get_session_key(other) == _get_session_key(row)]
    candidates = [(column, other.get(column, "")) for other in session_rows for column in PARSED_COLUMNS]
    candidates += _get_defaults(row, metadata).items()
    candidates += [(column, other.get(column, "")) for other in subject_rows for column in ("group", "sex")]
    for column, value in candidates:
        row[column] = row.get(column) or value


def _get_session_key(row: ParticipantRecord) -> str:
    """Return the subject and session of `row`, as in sub-01_ses-2, or the subject alone if it has no sessions."""
    return row["participant_id"] + "".join(re.findall(r"_ses-[^_]+", row["file"]))


def _get_defaults(row: ParticipantRecord, metadata: Metadata) -> ParticipantRecord:
    return metadata.get(row["participant_id"], {}) | metadata.get(_get_session_key(row), {})


def _exclude_other_methods(directory: Path, method: dict[str, Any]) -> ParticipantRecords:
    """Exclude the scans whose recorded options differ from `method`. Return all rows, including the excluded ones."""
    with _open_rows(directory) as rows:
        for file, row in rows.items():
            record_path = (directory / file).with_suffix(".json")
            if not row.get("problem") and read_record(record_path).get("method", method) != method:
                row["problem"] = "Extracted with different options from the latest run: preprocess it again."
    return rows


@contextmanager
def _open_rows(directory: Path) -> Iterator[ParticipantRecords]:
    """Lock both tables and yield their rows by file. Write the rows back if the block completes."""
    with FileLock(directory / _LOCK_FILE):
        rows = _read_rows(directory / EXCLUSIONS_FILE) | _read_rows(directory / PARTICIPANTS_FILE)
        yield rows
        _write_rows(rows, directory)


def _read_rows(path: Path) -> ParticipantRecords:
    """Read the table at `path`, if it exists, into rows that are keyed by the column `file`."""
    if not path.exists():
        return {}
    try:
        parsed = read_cells(path, ("participant_id", "file"), {})
    except CdonbdError as error:
        raise CdonbdError(f"{path} cannot be read: {error}.") from None
    table = parsed.cells
    if parsed.overlong or table.columns.has_duplicates or not {"participant_id", "file"} <= set(table):
        raise CdonbdError(f"{path} must have the columns participant_id and file, and a unique name for each column.")
    table = table.replace("n/a", "")
    if table["file"].eq("").any() or table["file"].duplicated().any():
        raise CdonbdError(f"The values in the column file of {path} must be non-empty and unique.")
    return {row["file"]: dict(row) for _, row in table.iterrows()}


def _write_rows(rows: ParticipantRecords, directory: Path) -> None:
    table = pd.DataFrame([rows[file] for file in sorted(rows)])
    columns = list(dict.fromkeys([*_COLUMNS, *table, "problem"]))
    table = table.reindex(columns=columns).astype(object).fillna("")
    is_included = table["problem"] == ""
    exclusions_path = directory / EXCLUSIONS_FILE
    # All rows are written to left_out.tsv first, so that none is lost if the process is killed between two writes.
    write_tsv(table, exclusions_path)
    write_tsv(table[is_included].drop(columns="problem"), directory / PARTICIPANTS_FILE)
    if is_included.all():
        exclusions_path.unlink()
    else:
        write_tsv(table[~is_included], exclusions_path)
