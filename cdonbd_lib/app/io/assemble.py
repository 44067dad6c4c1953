"""Joint validation of a participants table and its scans, which yields a cohort or one error with all problems."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.base import AmbiguousInputError, Problem, UnsupportedFileError
from cdonbd_lib.app.io.columns import FILE, GROUP, ID, STRUCTURAL, is_observed
from cdonbd_lib.app.io.formats import Source, VariableSelector, create_sources, has_variable
from cdonbd_lib.app.io.limits import check_cohort_size
from cdonbd_lib.app.io.options import LAYOUTS, VALUES
from cdonbd_lib.app.io.participants import (
    Table,
    describe_missing_values,
    find_row_problems,
    parse_participants,
)
from cdonbd_lib.app.io.scans import MAX_SAMPLE_SCANS, Scans, read_scans
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort, create_exclusion_table
from cdonbd_lib.datasets.groups import check_categorical_groups
from cdonbd_lib.datasets.load import describe_scans, describe_structural_scans

MAX_DROPPED_REGION_FRACTION = 0.2
MAX_UNSUPPORTED_FILE_FRACTION = 0.1  # above this, the file type is systematic, and exclusion is not a fix
MAX_LINES_PER_CATEGORY = 6  # a category with more scans is summarized in one line
MAX_IDS_PER_LINE = 12
INCOMPLETE = "incomplete"  # the category of the scans that `exclude_incomplete` excludes


@dataclass(frozen=True)
class LoadOptions:
    """Options for reading a cohort. See `load_cohort`."""

    atlas: Atlas | None = None
    layout: str = "auto"
    values: str = "auto"
    exclude_bad: bool = False
    exclude_incomplete: bool = False
    min_group_size: int = 0
    variable: Sequence[str] = ()  # the names of the functional and the structural array
    files: str = ""
    id_column: str = ""
    group_column: str = ""
    require_all_regions: bool = False  # for a fitted model: reject a scan with a missing region, and drop no region
    allow_duplicates: bool = False  # for a list of files without subject ids

    @property
    def has_table_options(self) -> bool:
        """Whether an option is set that applies only to a participants table."""
        return bool(self.files or self.id_column or self.group_column)

    def __post_init__(self) -> None:
        for option, value, choices in (("layout", self.layout, LAYOUTS), ("values", self.values, VALUES)):
            if value not in choices:
                raise CdonbdError(f"`{option}` must be one of {', '.join(choices)}, got {value!r}.")


def read_cohort(name: str, table: Table, directory: Path, options: LoadOptions) -> Cohort:
    """Read the files of `table`, whose paths are relative to `directory`, into a cohort."""

    def resolve_paths(cells: pd.Series) -> list[Path]:
        # Unlike Path.expanduser, os.path.expanduser never raises.
        return [directory / os.path.expanduser(cell.replace("\\", "/")) for cell in cells]  # noqa: PTH111

    cells = table.cells
    paths = resolve_paths(cells[FILE])
    variables = [options.variable] if isinstance(options.variable, str) else options.variable
    scan_variable, structural_variable, *_ = (*variables, "", "")
    structural_sources = {}
    if STRUCTURAL in cells and (has_structural := is_observed(cells[STRUCTURAL])).any():
        if len(variables) == 1 and not any(has_variable(path, scan_variable) for path in paths[:MAX_SAMPLE_SCANS]):
            scan_variable, structural_variable = "", scan_variable
        selector = VariableSelector(structural_variable, prefer_square=True)
        structural_paths = resolve_paths(cells[STRUCTURAL][has_structural])
        rows = np.flatnonzero(has_structural).tolist()
        structural_sources = dict(zip(rows, create_sources(structural_paths, selector), strict=True))
    sources = create_sources(paths, VariableSelector(scan_variable))
    return assemble_cohort(name, table, sources, structural_sources, options)[0]


def assemble_cohort(
    name: str,
    table: Table,
    sources: Sequence[Source],
    structural_sources: Mapping[int, Source],
    options: LoadOptions,
) -> tuple[Cohort, IntArray]:
    """Return the cohort and the indices of its rows in `table`, or raise one error that lists all problems."""
    participants = parse_participants(table)
    if GROUP in participants and not options.require_all_regions:
        check_categorical_groups(participants, table.headers)
    scans = read_scans(sources, structural_sources, options.atlas, options.layout, options.values)

    problems = _collect_problems(table, participants, scans, options)
    excluded = _build_problem_table(participants, problems)
    rows = np.setdiff1d(np.arange(len(participants)), excluded.index)
    included = participants.iloc[rows]
    _raise_problems(name, participants, included, problems, scans, options)
    regions = scans.find_shared_regions(rows)
    check_cohort_size(len(rows), len(regions))

    notes = [*_build_scan_notes(included, scans, rows, regions), *table.notes]
    notes += describe_missing_values(table, included)
    if problems:
        notes.append(f"Invalid scans excluded: {len(excluded):,} ({format_list(list(excluded[ID].unique()), 4)}).")
    structural = None
    if structural_sources:
        structural = _select_matrices(scans.structural, rows, regions)
        notes.append(describe_structural_scans(included, structural))
    series = None
    if scans.series.keys() >= set(rows):
        series = [scans.series.pop(row).take(regions, axis=1) for row in rows]
    cohort = Cohort(
        name,
        _select_matrices(scans.connectomes, rows, regions),
        included.reset_index(drop=True),
        scans.atlas.select_regions(regions.tolist()),
        series,
        excluded.reset_index(drop=True),
        structural=structural,
        headers={column: header for column, header in table.headers.items() if column in participants},
        notes=tuple(notes),
        omitted=table.omitted,
    )
    return cohort, rows


def _select_matrices(matrices: FloatArray, rows: IntArray, regions: IntArray) -> FloatArray:
    """Select `rows` and `regions`, without a copy of up to 2 GB if all are selected."""
    is_complete = len(rows) * len(regions) ** 2 == matrices.size
    return matrices if is_complete else matrices[np.ix_(rows, regions, regions)]


# Problems


def _collect_problems(table: Table, participants: pd.DataFrame, scans: Scans, options: LoadOptions) -> list[Problem]:
    """Collect the problems that excluding a scan resolves, which are all except ambiguous inputs."""
    problems = [*find_row_problems(table, participants), *_find_group_conflicts(participants, table)]
    for row, problem in scans.problems.items():
        # `find_row_problems` has already reported an empty file cell.
        has_no_path = FILE in participants and not participants[FILE][row]
        if not has_no_path and problem.error_type is not AmbiguousInputError:
            problems.append(problem)

    def find_valid_rows() -> IntArray:
        return np.setdiff1d(np.arange(len(participants)), [*scans.problems, *(problem.row for problem in problems)])

    problems += _find_incomplete_scans(scans, find_valid_rows(), options)
    if not options.allow_duplicates:
        from cdonbd_lib.app.io.duplicates import find_duplicate_scans  # slow to import, and a table check needs none

        problems += find_duplicate_scans(participants, scans, find_valid_rows())
    return problems


def _find_group_conflicts(participants: pd.DataFrame, table: Table) -> Iterator[Problem]:
    """Yield a problem for each row of a subject with more than one group."""
    if GROUP not in participants:
        return
    advice = "; if these are different subjects, replace {id} with *" if table.index_unit == "file" else ""
    complete = participants[(participants[[ID, GROUP]] != "").all(axis=1)]
    for _, subject_rows in complete[complete.duplicated(ID, keep=False)].groupby(ID):
        groups = subject_rows[GROUP].unique()
        if len(groups) > 1:
            for row in subject_rows.index:
                yield Problem(row, f"one subject is in the groups {' and '.join(groups)}{advice}", "group conflict")


def _find_incomplete_scans(scans: Scans, rows: IntArray, options: LoadOptions) -> Iterator[Problem]:
    """Greedily reject scans among `rows` until the number of regions to drop is within the limit."""
    regions = np.array(scans.atlas.regions)
    missing = np.zeros(scans.has_signal.shape)
    missing[rows] = ~scans.has_signal[rows]
    max_dropped = int(len(regions) * MAX_DROPPED_REGION_FRACTION)
    reason = "the cohort would lose more than 20% of its regions"
    if options.exclude_incomplete:  # no exclusion restores a region that every scan lacks
        max_dropped = min(max_dropped, int(missing[rows].all(axis=0).sum()))
        reason = "complete scans are required"
    if options.require_all_regions:
        max_dropped = 0
        reason = "the model requires them"
    while missing.any(axis=0).sum() > max_dropped:
        costs = missing @ (1 / missing.sum(axis=0).clip(1))  # each region's cost is split among the scans that miss it
        rows_over_limit = np.flatnonzero(missing.sum(axis=1) > max_dropped).tolist()
        for row in rows_over_limit or [int(costs.argmax())]:
            names = format_list(regions[missing[row] > 0].tolist(), 4)
            yield Problem(row, f"regions are missing, constant or NaN ({names}), and {reason}", INCOMPLETE)
            missing[row] = 0


def _describe_small_groups(participants: pd.DataFrame, included: pd.DataFrame, min_size: int) -> Iterator[str]:
    """Yield a message if a group of `participants` has fewer than `min_size` subjects in `included`."""
    if GROUP not in participants or included.empty:
        return
    groups = list(filter(None, participants[GROUP].unique()))
    sizes = included.groupby(GROUP)[ID].nunique().reindex(groups, fill_value=0)
    if small := [f"{group} has {size}" for group, size in sizes.items() if size < min_size]:
        yield f"too few subjects for cross-validation, which needs {min_size} per group: {format_list(small)}"


def _raise_problems(
    name: str,
    participants: pd.DataFrame,
    included: pd.DataFrame,
    problems: list[Problem],
    scans: Scans,
    options: LoadOptions,
) -> None:
    """Raise unless there is no problem, or `exclude_bad` resolves all. It is advised only if a valid cohort remains."""
    ambiguities = [problem for problem in scans.problems.values() if problem.error_type is AmbiguousInputError]
    n_unsupported = sum(problem.error_type is UnsupportedFileError for problem in scans.problems.values())
    max_unsupported = max(1, MAX_UNSUPPORTED_FILE_FRACTION * len(participants))
    group_errors = list(_describe_small_groups(participants, included, options.min_group_size))
    is_fatal = ambiguities or group_errors or included.empty or n_unsupported > max_unsupported
    is_excluded = [options.exclude_incomplete and problem.category == INCOMPLETE for problem in problems]
    if not is_fatal and (options.exclude_bad or all(is_excluded)):
        return
    n_problems = len(participants) - len(included) + len(ambiguities) + len(group_errors)
    message = f"{name} has {n_problems:,} {'problems' if n_problems > 1 else 'problem'}:"
    for line in (
        *_format_problems(participants, problems),
        *_format_problems(participants, ambiguities),
        *group_errors,
    ):
        message += f"\n  {line}"
    if not is_fatal:
        message += "\nFix these scans, or exclude them with exclude_bad=True."
    raise CdonbdError(message)


def _build_problem_table(participants: pd.DataFrame, problems: list[Problem]) -> pd.DataFrame:
    """Build an exclusion table, indexed by row, that joins the messages of each row."""
    messages = pd.DataFrame(sorted(problems), columns=Problem._fields).groupby("row")["message"].agg("; ".join)
    return create_exclusion_table(participants.loc[messages.index], messages.astype(str))


def _format_problems(participants: pd.DataFrame, problems: list[Problem]) -> Iterator[str]:
    """Yield lines grouped by the category of each row's first problem, which bounds the length of the message."""
    category_by_row = {problem.row: problem.category for problem in sorted(problems, reverse=True)}
    entries_by_category = defaultdict(list)
    for row, subject_id, file, message, _ in _build_problem_table(participants, problems).itertuples():
        label = f"{subject_id} ({file})" if file and file != subject_id else subject_id
        entries_by_category[category_by_row[row]].append((subject_id, f"{label}: {shorten(message, 400)}"))
    for entries in entries_by_category.values():
        lines = [line for _, line in entries]
        if len(lines) <= MAX_LINES_PER_CATEGORY:
            yield from lines
        else:
            yield f"{len(lines):,} scans ({format_list(list(dict(entries)), MAX_IDS_PER_LINE)}), such as {lines[0]}"


# Notes


def _build_scan_notes(participants: pd.DataFrame, scans: Scans, rows: IntArray, regions: IntArray) -> Iterator[str]:
    """Yield a summary of the selected `rows` and `regions`, and then a note per type of dropped data."""
    yield describe_scans(participants, len(regions), list(filter(None, scans.volume_counts[rows])))
    if dropped := np.delete(scans.atlas.regions, regions).tolist():
        n_incomplete = (~scans.has_signal[rows].all(axis=1)).sum()
        advice = " To exclude those scans instead, pass exclude_incomplete=True." if n_incomplete < len(rows) else ""
        yield (
            f"Regions dropped for all subjects, because some are missing in {n_incomplete:,} of the scans: "
            f"{len(dropped)} of {len(scans.atlas.regions)} ({format_list(dropped, 60)}).{advice}"
        )
    if overridden_ids := list(participants[ID][scans.is_overridden[rows]]):
        yield f"`values` overrides the scale that these subjects' matrices indicate: {format_list(overridden_ids)}."
    censored_counts = scans.censored_counts[rows]
    if censored_counts.any():
        yield (
            f"Censored volumes dropped: {censored_counts.sum():,} in {np.count_nonzero(censored_counts):,} of the "
            f"scans, at most {censored_counts.max():,} per scan."
        )
    if scans.nuisance_columns:
        yield f"Nuisance columns dropped: {format_list(list(scans.nuisance_columns))}."
    if scans.unlisted_columns:
        yield f"Columns dropped because the atlas does not list them: {format_list(list(scans.unlisted_columns))}."
