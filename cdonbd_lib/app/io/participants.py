"""Reading and parsing of a manually edited participants table."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import lexists
from pathlib import Path
from typing import Any

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list, split_words
from cdonbd_lib.app.io.base import Problem, prefix_errors
from cdonbd_lib.app.io.columns import (
    COVARIATES,
    FILE,
    GROUP,
    HEADER_ALIASES,
    ID,
    STRUCTURAL,
    detect_decimal_mark,
    find_aliased_columns,
    find_named_columns,
    is_mostly_numeric,
    is_observed,
    normalize_header,
    parse_column,
)
from cdonbd_lib.app.io.sheets import (
    SEPARATORS,
    WORKBOOK_SUFFIXES,
    Row,
    count_nonempty,
    read_lines,
    read_sheets,
    split_rows,
    translate_read_errors,
)
from cdonbd_lib.datasets.cohort import create_exclusion_table

ColumnOverrides = Mapping[str, str]  # canonical name -> header from an option such as `id_column`, or ""
HeaderScorer = Callable[[list[str]], tuple[int, bool]]  # see `_score_header`

OPTION_BY_COLUMN = {ID: "`id_column`", GROUP: "`group_column`", FILE: "`files`"}
UNNAMED_COLUMN = "column {}"
ID_TOKEN = re.compile(r"\S*\d\S*")
NUMBER_OR_FILE = r"^[-+]?[\d.,]+$|\.\w+$"
AGE_UNITS = {"years": ("year", "yr", "y"), "months": ("month", "mo"), "weeks": ("week", "wk"), "days": ("day", "d")}
MAX_TITLE_LINES = 100  # number of lines that are searched for the header


@dataclass(frozen=True, eq=False)
class Table:
    """The unparsed cells of a table, with metadata from reading it."""

    cells: pd.DataFrame  # strings, indexed by line number; identified columns have their canonical names
    headers: dict[str, str]  # canonical name -> the user's header
    overlong: frozenset[int] = frozenset()  # numbers of the lines with more cells than the header
    age_description: str = ""  # from a row of descriptions or a sidecar; it may name the unit
    index_unit: str = "line"  # "line", "row" or "file"
    notes: tuple[str, ...] = ()  # on skipped input
    omitted: pd.DataFrame = field(default_factory=create_exclusion_table)  # unmatched subjects and files


def read_table(path: Path, required: Sequence[str], overrides: ColumnOverrides | None = None) -> Table:
    """Read the table at `path`, and identify its columns, of which the `required` ones must exist."""
    overrides = overrides or {}
    with prefix_errors(path):
        return identify_columns(read_cells(path, required, overrides), required, overrides)


def apply_sidecar(table: Table, path: Path) -> Table:
    """Return `table`, which was read from `path`, with the unit of age that its BIDS sidecar declares."""
    sidecar = path.with_suffix(".json")
    if "age" not in table.headers or not lexists(sidecar):
        return table
    with prefix_errors(sidecar), translate_read_errors(sidecar, "a BIDS sidecar"):
        unit = parse_age_unit(json.loads(sidecar.read_bytes()), table.headers["age"])
    return replace(table, age_description=unit or table.age_description)


def parse_age_unit(sidecar: Mapping[str, Any], header: str) -> str:
    """Return the key of `AGE_UNITS` that a BIDS `sidecar` declares for the column `header`, or "" if it has none."""
    description = sidecar.get(header)
    units = description.get("Units") if isinstance(description, dict) else None
    if not units or units == "n/a":
        return ""
    words = {word.removesuffix("s") for word in split_words(str(units))}
    matches = [unit for unit, spellings in AGE_UNITS.items() if words.intersection(spellings)]
    if len(matches) != 1:
        raise CdonbdError(f"{header} is in {units!r}: set Units to year, month, week or day")
    return matches[0]


def read_cells(path: Path, expected: Sequence[str], overrides: ColumnOverrides) -> Table:
    """Read the only table in `path` that has the `expected` columns, under the file's own column names."""
    tables = read_all_tables(path, expected, overrides)
    scores = {title: _score_header(expected, overrides, list(table.cells.columns)) for title, table in tables.items()}
    best_title = max(scores, key=scores.__getitem__)
    tied_titles = [title for title, score in scores.items() if score[0] == scores[best_title][0] > 0]
    if len(tied_titles) > 1:
        raise CdonbdError(
            f"several sheets have the required columns ({format_list(tied_titles)}): keep one, or, if each sheet is "
            "a group, put all rows on one sheet with a column group"
        )
    table = tables.pop(best_title)
    if not tables:
        return table
    return replace(table, notes=(f"Sheets of {path.name} that were not read: {format_list(list(tables))}.",))


def read_all_tables(path: Path, expected: Sequence[str], overrides: ColumnOverrides) -> dict[str, Table]:
    """Read each sheet from the row that best matches the `expected` columns, by title. A text file's title is ""."""
    score_header = partial(_score_header, expected, overrides)
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return {"": _build_table(_read_text_rows(path, score_header, len(expected)))}
    tables = {}
    for title, rows in read_sheets(path).items():
        header = max(rows[:MAX_TITLE_LINES], key=lambda row: score_header(row.cells))
        tables[title] = _build_table(rows[rows.index(header) :])
    return tables or {"": _build_table([])}


def _build_table(rows: list[Row]) -> Table:
    """Build a table whose header is the first of `rows`."""
    header = rows[0].cells if rows else []
    body = [row for row in rows[1:] if not row.cells[0].startswith("#") or any(row.cells[1:])]
    has_id_header = bool(find_aliased_columns(ID, header))
    row_names = {
        first
        for _, (first, *cells) in body
        if len(cells) == len(header) and cells and cells[-1]
        if first.isdecimal() or first in cells or not has_id_header  # otherwise it may be the id of an overlong row
    }
    if len(row_names) == len(body) > 0:  # R writes no header cell for its row names
        header = ["", *header]
    width = max((number for number, cell in enumerate(header, 1) if cell), default=0)
    names = [cell or UNNAMED_COLUMN.format(number) for number, cell in enumerate(header[:width], 1)]
    records = [(row.cells + [""] * width)[:width] for row in body]
    cells = pd.DataFrame(records, index=[row.line for row in body], columns=names, dtype=str)
    selected = [index for index in range(width) if header[index] or not _is_empty_or_counter(cells.iloc[:, index])]
    overlong = frozenset(row.line for row in body if any(row.cells[width:]))
    return Table(cells.iloc[:, selected], {}, overlong)


def _is_empty_or_counter(cells: pd.Series) -> bool:
    """Return whether `cells` are empty, or are row numbers from R or pandas, possibly with rows deleted."""
    numbers = pd.to_numeric(cells.where(cells.str.fullmatch(r"0|[1-9]\d*")))
    return not any(cells) or bool(numbers.notna().all() and numbers.min() < len(numbers))


def _read_text_rows(path: Path, score_header: HeaderScorer, n_expected: int) -> list[Row]:
    """Return the rows from the header onward, using the best-scoring pair of header line and separator."""
    lines = read_lines(path)
    scores = {}
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in SEPARATORS:
            with suppress(CdonbdError):
                for row in split_rows([line[:10_000]], separator):
                    n_matches, is_split = score_header(row.cells)
                    # Spaces rank last, since a title may contain the words "participant", "group" and "file".
                    scores[start, separator] = (n_matches, is_split and separator != " ", is_split)
        if (n_expected, True, True) in scores.values():
            break
    start, separator = max(scores, key=scores.__getitem__, default=(0, ","))
    return split_rows([""] * start + lines[start:], separator)


def _score_header(expected: Sequence[str], overrides: ColumnOverrides, cells: list[str]) -> tuple[int, bool]:
    """Return the number of `expected` columns that `cells` name, and whether there are several cells."""
    n_matches = sum(bool(_find_candidate_columns(name, cells, overrides)) for name in expected)
    return n_matches, any(cells[1:]) and (count_nonempty(cells) > 1 or n_matches > 0)


def _find_candidate_columns(name: str, header: Sequence[str], overrides: ColumnOverrides) -> list[int]:
    """Return the indices of the columns that could have the canonical `name`, best first."""
    if override := overrides.get(name):
        matches = find_named_columns(override, header)
        return [index for index in matches if header[index] == override] or matches
    has_unnamed_id = name == ID and UNNAMED_COLUMN.format(1) in header[:1]
    return find_aliased_columns(name, header) + ([0] if has_unnamed_id else [])


def identify_columns(table: Table, required: Sequence[str], overrides: ColumnOverrides) -> Table:
    """Rename the recognized columns of `table` to their canonical names, and drop a row of descriptions."""
    cells = table.cells
    header = list(cells.columns)
    name_by_index: dict[int, str] = {}
    for name in sorted(HEADER_ALIASES, key=lambda name: not overrides.get(name)):  # overrides take precedence
        must_be_numeric = name in ("age", "mean_fd")
        for index in _find_candidate_columns(name, header, overrides):
            if index not in name_by_index and (not must_be_numeric or is_mostly_numeric(cells.iloc[:, index])):
                name_by_index[index] = name
                break
    _check_header(header, name_by_index, required, overrides)
    if cells.empty:
        raise CdonbdError("the table has no rows below the header")
    # A column that has a canonical name but was not selected for it must not be mistaken for the selected one.
    fallback_names = [f"{cell} (unused)" if cell in HEADER_ALIASES else cell for cell in header]
    cells = cells.set_axis([name_by_index.get(index, name) for index, name in enumerate(fallback_names)], axis=1)
    headers = {name: header[index] for index, name in name_by_index.items()}
    table = replace(table, cells=cells, headers=headers)
    if not _has_description_row(cells):
        return table
    notes = (*table.notes, f"Skipped {table.index_unit} {cells.index[0]}, which describes the columns.")
    return replace(table, cells=cells[1:], age_description=cells.iloc[0].get("age", ""), notes=notes)


def _has_description_row(cells: pd.DataFrame) -> bool:
    """Return whether the first row has units or descriptions: no id, number or file, and no value of another row."""
    if ID not in cells or len(cells) < 2:
        return False
    first_id, second_id = cells[ID][:2]
    has_id = first_id and (ID_TOKEN.fullmatch(first_id) or not ID_TOKEN.fullmatch(second_id))
    first_row = cells.iloc[0]
    is_value = first_row.str.contains(NUMBER_OR_FILE) | (cells[1:] == first_row).any()
    return not has_id and not (is_value & is_observed(first_row)).any()


def _check_header(
    header: list[str], name_by_index: dict[int, str], required: Sequence[str], overrides: ColumnOverrides
) -> None:
    """Raise if a required or overridden column is missing, or if a column name is duplicated."""
    expected = [name for name in OPTION_BY_COLUMN if name in required or overrides.get(name)]
    if missing := [name for name in expected if name not in name_by_index.values()]:
        names = " or ".join(overrides.get(name) or name for name in missing)
        advice = f"; pass {' and '.join(OPTION_BY_COLUMN[name] for name in missing)}" if header else ""
        raise CdonbdError(f"there is no column {names} (the header has {format_list(header, 12) or 'none'}){advice}")
    keys = list(map(normalize_header, header))
    for index, cell in enumerate(header):
        is_ambiguous = index in name_by_index and keys.count(keys[index]) > 1 and cell not in overrides.values()
        if header.count(cell) > 1 or is_ambiguous:
            raise CdonbdError(f"two columns are named {cell}")


def merge_visit_rows(table: Table) -> Table:
    """Drop rows without a file, such as other visits, after using them to fill empty cells of the same subject."""
    cells = table.cells
    subject_ids = cells[ID]
    has_file = is_observed(cells[FILE])
    is_extra = ~has_file & subject_ids.isin(subject_ids[has_file]) & is_observed(subject_ids)
    if not is_extra.any():
        return table
    observed = cells.where(cells.apply(is_observed))
    by_subject = observed.groupby(subject_ids)
    n_unique = by_subject.transform("nunique")
    fill_values = by_subject.transform("first").where(n_unique == 1)
    if GROUP in cells and (conflicts := subject_ids[n_unique[GROUP] > 1].tolist()):
        raise CdonbdError(f"The rows of {conflicts[0]} have different groups: keep only the row of the scan's visit.")
    has_extra_rows = subject_ids.isin(subject_ids[is_extra])
    merged = observed.fillna(fill_values[has_extra_rows]).fillna(cells)
    note = f"Rows without a file, used only to fill empty cells in the same subject's other rows: {is_extra.sum():,}."
    return replace(table, cells=merged[~is_extra], notes=(*table.notes, note))


def find_row_problems(table: Table, participants: pd.DataFrame) -> Iterator[Problem]:
    """Yield a problem for each row that has too many cells, or no id, group or file in the parsed `participants`."""
    keys = participants.filter([ID, GROUP, FILE]).to_dict("records")
    for row, line in enumerate(table.cells.index):
        if line in table.overlong:
            yield Problem(row, f"line {line} has more cells than the header: check for an unquoted comma", "overlong")
        for name, value in keys[row].items():
            if not value:
                yield Problem(row, f"{table.index_unit} {line} has no {name}", category=str(name))


def parse_participants(table: Table) -> pd.DataFrame:
    """Parse `table` into typed columns with one row per scan, and drop covariates that are entirely missing."""
    cells = table.cells.reset_index(drop=True)
    decimal_mark = detect_decimal_mark(cells.to_numpy().flat)
    age_label = f"{table.age_description} {table.headers.get('age')}"
    participants = cells.apply(parse_column, age_label=age_label, decimal_mark=decimal_mark)
    optional = participants.columns.intersection([*COVARIATES, STRUCTURAL])
    return participants.drop(columns=[name for name in optional if participants[name].isna().all()])


def describe_missing_values(table: Table, participants: pd.DataFrame) -> Iterator[str]:
    """Yield notes on the missing values in `participants`, a subset of the rows of `parse_participants(table)`."""
    cells = table.cells.reset_index(drop=True).loc[participants.index]
    is_missing = participants.reindex(columns=cells.columns).isna()
    other_columns = []
    for name in cells.columns[is_missing.any()]:
        missing = cells[name][is_missing[name]]
        discarded = missing[is_observed(missing) | missing.str.contains(r"\d")]
        examples = format_list([cell[:20] for cell in discarded.value_counts().index], 5)
        if name in COVARIATES and (len(discarded) or name in participants):
            detail = f"; values treated as missing: {examples}" if len(discarded) else ""
            yield f"{table.headers[name]} is missing for {len(missing):,} of {len(participants):,} scans{detail}."
        elif name not in HEADER_ALIASES and len(discarded):
            other_columns.append(f"{name} ({examples})")
    if other_columns:
        yield f"Missing-value codes and text annotations are treated as missing in {format_list(other_columns)}."


def convert_to_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert `frame` to the strings that a file would contain, with a 0-based index."""
    frame = pd.DataFrame(frame)
    frame = frame.reset_index(drop=frame.index.name is None or frame.index.name in frame)
    cells = frame.astype(object).where(frame.notna(), "").map(lambda cell: str(cell).strip())
    return cells.astype(str).rename(columns=str)
