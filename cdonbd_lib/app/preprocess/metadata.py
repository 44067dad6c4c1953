"""Metadata of subjects and sessions, from the participants.tsv and sessions.tsv tables of a BIDS directory."""

import math
import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.base import prefix_errors
from cdonbd_lib.app.io.columns import UNITS_PER_YEAR
from cdonbd_lib.app.io.participants import ID, Table, convert_to_cells, parse_age_unit, parse_participants, read_table
from cdonbd_lib.imaging.bids import read_sidecars

PARSED_COLUMNS = ["group", "age", "sex", "site"]
_SESSION = "session_id"
# In the output these would describe the extracted series, so a BIDS column of such a name gets the prefix bids_.
_RESERVED_COLUMNS = ("file", "structural_file", "mean_fd", "volumes", "problem")

type ParticipantRecord = dict[str, str]  # one row of a participants table
type Metadata = dict[str, ParticipantRecord]  # keyed by subject, as in sub-01, or by session, as in sub-01_ses-2


def read_metadata(root: Path) -> Metadata:
    """Read the non-empty cells of the tables of `root` and of the data set that it derives from."""
    # fMRIPrep does not copy the tables.
    parent_datasets = [directory.parent for directory in (root, *root.parents[:2]) if directory.name == "derivatives"]
    # The tables of all subjects are parsed together, since a few rows cannot reveal a missing-value code or a unit.
    tables = defaultdict(list)
    for dataset in [*parent_datasets, root]:
        paths = [dataset / "participants.tsv", dataset / "sessions.tsv", *sorted(dataset.glob("sub-*/*_sessions.tsv"))]
        for path in filter(os.path.lexists, paths):
            cells, age_header = _read_cells(path, dataset)
            tables[dataset, path.stem.split("_")[-1], age_header].append(cells)
    metadata: Metadata = defaultdict(dict)
    for (_, _, age_header), frames in tables.items():  # a later value overrides an earlier one
        for key, row in _normalize_cells(pd.concat(frames).fillna(""), age_header).iterrows():
            metadata[str(key)] |= {str(column): cell for column, cell in row.items() if cell not in ("", "n/a")}
    return metadata


def is_unconverted_age(cell: str, years: str) -> bool:
    """Return whether `cell` is the age `years` in months, weeks or days, as releases before 0.5.0 stored it."""
    try:
        ratio = float(cell) / float(years)
    except ValueError, ZeroDivisionError:
        return False
    return any(math.isclose(ratio, units, rel_tol=1e-3) for units in UNITS_PER_YEAR.values() if units > 1)


def _normalize_cells(cells: pd.DataFrame, age_header: str) -> pd.DataFrame:
    """Convert ages to years, and unify the spellings and missing values of `PARSED_COLUMNS`."""
    columns = cells.columns.intersection(PARSED_COLUMNS)
    parsed = convert_to_cells(parse_participants(Table(cells[[ID, *columns]], {"age": age_header})))
    cells[columns] = parsed.reindex(columns=columns, fill_value="").to_numpy()
    return cells.drop(columns=ID).replace({"age": r"\.0$"}, "", regex=True)  # an age of 25.0 is written as 25


def _read_cells(path: Path, dataset: Path) -> tuple[pd.DataFrame, str]:
    """Return the cells of the table at `path`, indexed by the keys of `Metadata`, and the header of its ages."""
    is_subject_table = path.parent != dataset
    try:
        table = read_table(path, (ID,), {ID: _SESSION} if is_subject_table else None)
    except CdonbdError as error:
        raise CdonbdError(str(error).partition("; pass ")[0]) from None  # without options that `preprocess` lacks
    if table.overlong:
        raise CdonbdError(f"{path} cannot be read: line {min(table.overlong)} has more cells than the header.")
    cells = table.cells[table.cells[ID] != ""]
    if _SESSION not in cells:
        cells = cells.rename(columns={"session": _SESSION})
    if is_subject_table:
        cells = cells.assign(session_id=cells[ID], participant_id=path.parent.name)

    keys = "sub-" + cells[ID].str.removeprefix("sub-")
    if _SESSION in cells and (path.stem != "participants" or not keys.is_unique):
        has_session = ~cells[_SESSION].isin(["", "n/a"])
        keys = keys.mask(has_session, keys + "_ses-" + cells[_SESSION].str.removeprefix("ses-"))
    if not keys.is_unique:
        raise CdonbdError(
            f"{path} has the duplicate ID {keys[keys.duplicated()].iloc[0]}: keep one row, or distinguish the rows "
            f"in a column {_SESSION}."
        )
    headers = {name: header for name, header in table.headers.items() if name not in (ID, *PARSED_COLUMNS)}
    headers |= {name: f"bids_{headers.get(name, name)}" for name in _RESERVED_COLUMNS}
    age_header = _resolve_age_header(table.headers["age"], path, dataset) if "age" in cells else ""
    return cells.set_axis(keys).rename(columns=headers), age_header


def _resolve_age_header(header: str, path: Path, dataset: Path) -> str:
    """Return a header with the Units that the sidecars of the table at `path` declare, or else `header` itself."""
    candidates = [dataset / f"{path.stem.split('_')[-1]}.json", path.with_suffix(".json")]
    sidecar = read_sidecars(filter(os.path.lexists, candidates))
    with prefix_errors(f"The sidecar of {path}"):
        unit = parse_age_unit(sidecar, header)
    return f"age {unit}" if unit else header
