"""Matching of scan files to subjects by a pattern such as series/*{id}.npy, tolerating variants of an id."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.base import prefix_errors
from cdonbd_lib.app.io.columns import FILE, GROUP, ID, is_observed, normalize_header, normalize_spelling
from cdonbd_lib.app.io.participants import ColumnOverrides, Table, identify_columns
from cdonbd_lib.datasets.cohort import create_exclusion_table

Key = tuple[str, ...]  # a row's value for each field of a pattern, with the most specific first
FilesByKey = dict[Key, list[str]]

FIELD = re.compile(r"\{([^{}/]+)\}")
TOKEN = re.compile(r"(\{[^{}/]+\}|\*\*/|\*\*?|\?|\[[^]]+\])")
# Next to a wildcard, a value must not end inside a number or a word: 1 does not match 21.
BOUNDARY = r"(?!(?<=\d)\d)(?!(?<=[^\W\d_])[^\W\d_])"
SESSION_OR_RUN = re.compile(r"(?i)(?<![a-z])(?:(?:ses|run)-[a-z0-9]+|(?:ses|session|run|visit|rest|scan)[-_]?\d+)")
SCAN_KEY_COLUMNS = r"(?i)^(?:participant_id|group|ses|session|run|visit)$"
REGEX_BY_WILDCARD = {"**/": "(?:.*/)?", "**": "[^/]*?", "*": "[^/]*?", "?": "[^/]"}


def is_pattern(source: str | Path) -> bool:
    """Return whether `source` has a {field} and is not an existing path."""
    return bool(FIELD.search(str(source))) and not Path(source).exists()


def normalize_id(subject_id: str) -> str:
    """Remove case, a "sub-" prefix and leading zeros, so that sub-007, 007 and 7 are equal."""
    unprefixed = re.sub(r"^sub[-_]?(?=\d)|^sub-", "", subject_id.casefold())
    return re.sub(r"(?<!\d)0+(?=\d)", "", unprefixed)


def build_table_from_pattern(pattern: str, required: tuple[str, ...], overrides: ColumnOverrides) -> Table:
    """Build a table with one row per matching file and one column per {field}. Without {id}, the path is the id."""
    pattern = _normalize_pattern(pattern)
    fields: list[str] = []
    regex = ""
    for token in TOKEN.split(pattern):
        field = token[1:-1]
        if not FIELD.fullmatch(token):
            regex += _convert_glob_token(token)
        elif field in fields:  # a repeated field is a backreference
            regex += f"(?:\\{fields.index(field) + 1})"
        else:
            fields.append(field)
            regex += "([^/]+?)"
    rows = [[*match.groups(), file] for file in _list_files(pattern, Path()) if (match := re.fullmatch(regex, file))]
    if not rows:
        raise CdonbdError(f"No file matches {pattern}.")
    cells = pd.DataFrame(rows, columns=[*fields, FILE], dtype=str)
    with prefix_errors(pattern):
        table = identify_columns(Table(cells, {}, index_unit="file"), (), overrides)
    if GROUP in required and GROUP not in table.cells:
        raise CdonbdError(f"The pattern {pattern} requires a {{group}} field, as in {{group}}/{{id}}.npy.")
    if ID not in table.cells:
        table.cells[ID] = table.cells[FILE]
    _check_repeated_scans(table.cells.filter(regex=SCAN_KEY_COLUMNS), table.cells[FILE])
    return table


def _check_repeated_scans(keys: pd.DataFrame, files: pd.Series) -> None:
    """Raise if two `files` with equal rows of `keys` do not differ in session or run."""
    file_by_scan: dict[Key, str] = {}
    for key, file in zip(keys.to_numpy(), files, strict=True):
        other = file_by_scan.setdefault((*key, *SESSION_OR_RUN.findall(file)), file)
        if other != file:
            raise CdonbdError(
                f"{other} and {file} belong to one subject and differ in no session or run. If they are versions of "
                "one scan, make the pattern match only one. If they are repeated scans, list each in the column file "
                "of a table."
            )


def match_scan_files(table: Table, pattern: str, directory: Path) -> Table:
    """Expand `table` to one row per file that matches `pattern`, and record the unmatched subjects and files."""
    pattern = _normalize_pattern(pattern)
    column_by_field = _map_fields_to_columns(pattern, table)
    cells = table.cells.rename(columns={FILE: f"{FILE} (unused)"})
    headers = {name: header for name, header in table.headers.items() if name != FILE}
    cells[ID] = normalize_spelling(cells[ID])
    key_columns = list(column_by_field.values())
    keys = list(map(tuple, cells[key_columns].to_numpy()))
    complete_keys = set(compress(keys, cells[key_columns].apply(is_observed).all(axis=1)))
    files = _list_files(pattern, directory)
    files_by_key = _assign_files(complete_keys, list(column_by_field), pattern, files)
    if not files_by_key:
        raise CdonbdError(
            f"No file of {pattern} matches an id of the table (first id: {keys[0][0]}; first file: {files[0]})."
        )
    _check_not_positional(pattern, files, files_by_key, len(complete_keys))
    cells[FILE] = pd.Series([files_by_key.get(key, []) for key in keys], cells.index)
    matched = cells.explode(FILE).dropna(subset=FILE).astype({FILE: str})
    _check_repeated_scans(matched[key_columns], matched[FILE])
    is_repeated = matched.duplicated(FILE)
    if is_repeated.any():  # one row per visit, of which one has the scan
        identified = matched[list(headers)]
        n_unique = identified.where(identified.apply(is_observed)).groupby(matched[FILE].to_numpy()).nunique()
        repeated_ids = matched[ID][is_repeated]
        if (n_unique > 1).any(axis=None) or repeated_ids.index.has_duplicates:
            raise CdonbdError(
                f"The table has several rows for {format_list(list(repeated_ids.unique()))}, which `files` cannot "
                "distinguish: keep only the rows of the scans, or add a column to the pattern, as in {id}_{session}."
            )
        matched[FILE] = matched[FILE].mask(is_repeated, "")
    unmatched_subjects = cells[~cells[ID].isin(matched[ID])].drop_duplicates(ID).assign(file="")
    unmatched_files = sorted(set(files) - set(matched[FILE]))
    omitted = [
        create_exclusion_table(unmatched_subjects, "no file matches this subject"),
        create_exclusion_table(pd.DataFrame({FILE: unmatched_files}), "no row of the table matches this file"),
    ]
    multi_scan_ids = list(matched[ID][matched.index.duplicated()].unique())
    summaries = {
        "Subjects without a matching file, omitted": list(unmatched_subjects[ID]),
        "Files without a matching table row, omitted": unmatched_files,
        "Subjects with several files, read as repeated scans": multi_scan_ids,
    }
    notes = [f"{label}: {len(names):,} ({format_list(names, 3)})." for label, names in summaries.items() if names]
    return replace(table, cells=matched, headers=headers, notes=(*table.notes, *notes), omitted=pd.concat(omitted))


def _check_not_positional(pattern: str, files: list[str], files_by_key: FilesByKey, n_keys: int) -> None:
    """Raise if `files` are numbered by list position, as by dual_regression and CONN.

    Numeric ids would otherwise be matched to the scans of other subjects.
    """
    if len(FIELD.findall(pattern)) > 1 or not (unmatched := set(files).difference(*files_by_key.values())):
        return
    n_files = len(files)
    files_by_position = match_ids(map(str, range(n_files + 1)), pattern, files)
    is_consecutive = len(files_by_position) == n_files and not {"0", str(n_files)} <= files_by_position.keys()
    if is_consecutive and (len(files_by_key) < n_keys or unmatched.intersection(files_by_position.get("0", []))):
        raise CdonbdError(
            f"The files of {pattern} are numbered consecutively from {min(files_by_position)}, but the ids of the "
            "table are not. If these numbers are list positions, name each scan in a column file, and omit `files`."
        )


def match_ids(ids: Iterable[str], pattern: str, names: list[str]) -> dict[str, list[str]]:
    """Map each of `ids` to the `names` that match `pattern` with that id in its only field."""
    matches = _assign_files(zip(ids), FIELD.findall(pattern), pattern, names)
    return {key[0]: files for key, files in matches.items()}


def _normalize_pattern(pattern: str) -> str:
    return Path(pattern.replace("\\", "/")).expanduser().as_posix()


def _list_files(pattern: str, directory: Path) -> list[str]:
    """List the files that match `pattern` with each {field} as a wildcard."""
    glob_pattern = re.sub(r"\**(\{[^{}/]+\}\**)+", "*", pattern)
    paths = glob.glob(glob_pattern, root_dir=directory, recursive=True)  # noqa: PTH207  (the pattern may be absolute)
    # With ** twice in the pattern, glob can return duplicates. A dangling link is listed, so that it is reported.
    files = sorted({Path(path).as_posix() for path in paths if not (directory / path).is_dir()})
    if not files:
        raise CdonbdError(f"No file matches {pattern} in {directory.absolute()}.")
    return files


def _convert_glob_token(token: str) -> str:
    """Convert a wildcard or literal `token` to a regular expression."""
    if token.startswith("["):
        return token.replace("[!", "[^")
    return REGEX_BY_WILDCARD.get(token, re.escape(token))


def _map_fields_to_columns(pattern: str, table: Table) -> dict[str, str]:
    """Map each {field} of `pattern` to a column of `table`, starting with the column of the most distinct values."""
    column_by_key = {normalize_header(name): name for name in table.cells.columns}
    column_by_key |= {normalize_header(header): name for name, header in table.headers.items()}
    column_by_key["id"] = ID
    columns = {}
    for field in FIELD.findall(pattern):
        if normalize_header(field) not in column_by_key:
            raise CdonbdError(f"`files` has the field {{{field}}}, but the table has no such column.")
        columns[field] = column_by_key[normalize_header(field)]
    if not columns:
        raise CdonbdError("`files` requires a field that names a column of the table, as in series/{id}.npy.")
    return dict(sorted(columns.items(), key=lambda item: -table.cells[item[1]].nunique()))


def _assign_files(keys: Iterable[Key], fields: list[str], pattern: str, files: list[str]) -> FilesByKey:
    """Assign `files` to `keys`. If several keys match, an id that occurs verbatim wins, and then the longest id."""
    matches_by_file = defaultdict(list)
    for key in keys:
        subject_id = key[0]
        number = max(re.findall(r"[1-9]\d*", subject_id), key=len, default="")
        if candidates := [file for file in files if number in file]:  # much faster than the regular expression
            regex = _compile_pattern(pattern, dict(zip(fields, key, strict=True)))
            for file in filter(regex.fullmatch, candidates):
                rank = (subject_id.casefold() in file.casefold(), len(subject_id))
                matches_by_file[file].append((rank, key))
    files_by_key = defaultdict(list)
    for file, matches in sorted(matches_by_file.items()):
        best_rank, _ = max(matches)
        best_key, *tied_keys = sorted(key for rank, key in matches if rank == best_rank)
        if tied_keys:
            raise CdonbdError(f"{file} matches both {best_key[0]} and {tied_keys[0][0]}, so its subject is ambiguous.")
        files_by_key[best_key].append(file)
    return files_by_key


def _compile_pattern(pattern: str, values: dict[str, str]) -> re.Pattern[str]:
    """Compile `pattern` with `values` in its fields, each with an optional "sub-" prefix and leading zeros."""
    regex = ""
    for token in TOKEN.split(pattern):
        if not FIELD.fullmatch(token):
            regex += _convert_glob_token(token)
            continue
        value = re.sub(r"\d+", r"0*\g<0>", re.escape(normalize_id(values[token[1:-1]])))
        start = BOUNDARY if f"*{token}" in pattern else ""
        end = BOUNDARY if f"{token}*" in pattern else ""
        regex += f"{start}(?i:(?:sub[-_]?)?{value}){end}"
    return re.compile(regex)
