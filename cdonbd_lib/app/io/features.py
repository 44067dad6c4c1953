"""Tabular features as a second modality, with one row per subject."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import numpy as np
import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.base import prefix_errors
from cdonbd_lib.app.io.columns import (
    HEADER_ALIASES,
    ID,
    detect_decimal_mark,
    find_aliased_columns,
    find_named_columns,
    is_observed,
    normalize_header,
    normalize_spelling,
    parse_numbers_or_text,
)
from cdonbd_lib.app.io.participants import Table, convert_to_cells, read_all_tables
from cdonbd_lib.app.io.patterns import match_ids
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.columns import is_coded, is_counter, repeats_ids

FeatureTable = pd.DataFrame | str | Path
Features = FeatureTable | Sequence[FeatureTable] | None

# The group would leak the label, and ids, row numbers and covariates are not brain measures.
RESERVED_HEADERS = {*" ".join(HEADER_ALIASES.values()).split(), "unnamed0", "index"}
NUMBER = re.compile(r"-?\d[\d.,e-]*")
FEATURE_SUMMARY = re.compile(r"Read \S+ features")


def attach_features(cohort: Cohort, features: Features, for_model: bool = False) -> Cohort:
    """Return `cohort` with the columns of one or several `features` tables, joined by subject id."""
    for source in [features] if isinstance(features, FeatureTable) else features or []:
        for label, table in _read_feature_tables(source).items():
            with prefix_errors(label):
                table_ids, cells = _split_id_column(table, cohort)
                rows = _match_rows(list(cohort.participants[ID]), list(table_ids))
                cohort = attach_feature_cells(cohort, cells, rows, for_model)
    return cohort


def _read_feature_tables(source: FeatureTable) -> dict[str, Table]:
    """Read the tables of `source`, keyed by a label for messages. A workbook's sheets of plain text are skipped."""
    if isinstance(source, pd.DataFrame):
        return {"features": Table(convert_to_cells(source), {})}
    if not source:
        return {}
    with prefix_errors(source):
        tables = read_all_tables(Path(source).expanduser(), (ID,), {})
    titles = [title for title, table in tables.items() if any(map(NUMBER.fullmatch, table.cells.to_numpy().flat))]
    return {f"{source} {title}".strip(): tables[title] for title in titles or tables}


def attach_feature_cells(cohort: Cohort, cells: pd.DataFrame, rows: list[int], for_model: bool = False) -> Cohort:
    """Return `cohort` with the numeric columns of `cells` added to its features.

    `rows` has each scan's row index in `cells`, or -1. With `for_model`, counters and codes are included too,
    because a fitted model selects its columns by name.
    """
    reserved = RESERVED_HEADERS.union(map(normalize_header, cohort.headers.values()))
    columns = dict(pd.DataFrame(cohort.features))
    decimal_mark = detect_decimal_mark(cells.to_numpy().flat)
    unused = []
    for name, texts in cells.items():
        values = parse_numbers_or_text(texts, decimal_mark).rename(str(name))
        scan_values = values.reindex(rows).reset_index(drop=True)
        is_numeric = normalize_header(str(name)) not in reserved and values.dtype == float and values.notna().any()
        if not is_numeric or (
            not for_model and (is_counter(values) or is_coded(values) or repeats_ids(scan_values, cohort.participants))
        ):
            unused.append(str(name))
            continue
        previous = columns.get(name, scan_values)  # FreeSurfer repeats totals in each table
        if (previous - scan_values).any():
            raise CdonbdError(f"two feature columns are named {name}, and their values differ")
        columns[name] = previous.fillna(scan_values)
    if len(unused) == cells.shape[1]:
        raise CdonbdError("the table has no numeric column other than ids, codes, groups and covariates")
    features = pd.DataFrame(columns)

    summary = f"Read {features.shape[1]:,} features"
    if missing_ids := list(cohort.participants[ID][features.isna().all(axis=1)].unique()):
        summary += f"; subjects retained without any feature: {len(missing_ids):,} ({format_list(missing_ids, 3)})"
    notes = [*filterfalse(FEATURE_SUMMARY.match, cohort.notes), f"{summary}."]
    if unused:
        notes.append(f"Columns not used as features (text, ids, codes, group or covariates): {format_list(unused)}.")
    return replace(cohort, features=features, notes=tuple(notes))


def find_id_columns(header: list[str], cohort: Cohort) -> list[int]:
    """Return the indices of the columns that are named like the id column of `cohort`, and then of its aliases."""
    return find_named_columns(cohort.headers.get(ID, ID), header) + find_aliased_columns(ID, header)


def _split_id_column(table: Table, cohort: Cohort) -> tuple[pd.Series, pd.DataFrame]:
    """Return the ids and the other columns. The default is column 0, which FreeSurfer names after the measure."""
    cells = table.cells
    if table.overlong:
        raise CdonbdError(f"line {min(table.overlong)} has more cells than the header")
    id_index = next(iter(find_id_columns(list(cells.columns), cohort)), 0)
    if cells.empty or not (has_id := is_observed(cells.iloc[:, id_index])).any():
        raise CdonbdError("the table has no rows with an id below a header")
    cells = cells[has_id].drop_duplicates().reset_index(drop=True)
    ids = normalize_spelling(cells.iloc[:, id_index])
    if repeated := list(ids[ids.duplicated()]):
        raise CdonbdError(f"the column {ids.name} has several rows for {repeated[0]}, expected one row per subject")
    for name, column in cells.items():  # tables pasted side by side; a row counter starts at 0 or 1
        if set(column.tolist()) == set(ids.tolist()) and (column != ids).any() and column[0] not in ("0", "1"):
            raise CdonbdError(f"the columns {ids.name} and {name} have the ids in different orders: use two tables")
    return ids, cells.iloc[:, np.arange(cells.shape[1]) != id_index]


def _match_rows(subject_ids: list[str], table_ids: list[str]) -> list[int]:
    """Return the index in `table_ids` of each of `subject_ids`, or -1. They match as in a file pattern, if unique."""
    unique_ids = set(subject_ids)
    # FreeSurfer's ids are directory names, such as FS_North_007.
    matches = match_ids(unique_ids, "{id}", table_ids) or match_ids(unique_ids, "*{id}", table_ids)
    row_by_id = {subject_id: table_ids.index(names[0]) for subject_id, names in matches.items() if len(names) == 1}
    if not row_by_id:
        raise CdonbdError(f"the ids, such as {table_ids[0]}, do not match the cohort's, such as {subject_ids[0]}")
    return [row_by_id.get(subject_id, -1) for subject_id in subject_ids]
