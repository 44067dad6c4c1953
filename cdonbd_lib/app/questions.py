"""The questions that options and a participants table raise, collected before any scan is read.

The command line calls this module before it imports the analysis, so it must not import a slow dependency.
"""

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.assemble import LoadOptions
from cdonbd_lib.app.io.atlas import resolve_atlas
from cdonbd_lib.app.io.columns import FILE, GROUP, ID
from cdonbd_lib.app.io.features import attach_features
from cdonbd_lib.app.io.load import load_cohort, read_source_table
from cdonbd_lib.app.io.participants import parse_participants
from cdonbd_lib.app.model_file import read_model_classes
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.groups import MIN_TEST_GROUP_SIZE, select_groups
from cdonbd_lib.datasets.manifest import COHORTS
from cdonbd_lib.evaluation.covariates import resolve_covariates
from cdonbd_lib.model.settings import check_settings
from cdonbd_lib.report.output import check_output_directory

MIN_PERMUTATIONS_PER_TASK = 20  # including the true labels, so that a p-value can reach 0.05
LOAD_OPTIONS = [name for name in inspect.signature(load_cohort).parameters if name not in ("source", "min_group_size")]


def check_load_options(options: Mapping[str, Any], is_loaded: bool = False) -> None:
    """Raise for a keyword that `load_cohort` does not take, or that has no effect on a cohort that `is_loaded`."""
    parameters = inspect.signature(load_cohort).parameters
    for name, value in options.items():
        if name not in LOAD_OPTIONS:
            raise CdonbdError(f"Unknown keyword argument {name!r}.")
        if is_loaded and not (isinstance(value, Hashable) and value in ("", None, parameters[name].default)):
            raise CdonbdError(f"`{name}` has no effect on a loaded cohort: pass it to load_cohort or make_cohort.")


class Questions:
    """The messages of independent checks, which are raised as one error."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record a `CdonbdError` of the block, and continue after the block."""
        try:
            yield
        except CdonbdError as error:
            self.messages.append(str(error))

    def raise_if_any(self) -> None:
        """Raise one `CdonbdError` with all recorded messages."""
        if len(self.messages) > 1:
            raise CdonbdError("Resolve all of these:\n" + indent("\n".join(self.messages), "  "))
        if self.messages:
            raise CdonbdError(*self.messages)

    def check_input(self, options: Mapping[str, Any], command: str) -> Cohort | None:
        """Check the output directory, the table and the load options of `command`, and return the table's cohort.

        That cohort has no regions. It is None for a built-in cohort, and for a table that is invalid.
        """
        with self.collect():
            if options["out"]:
                check_output_directory(Path(options["out"]).expanduser(), command)
        with self.collect():
            if options.get("atlas"):
                resolve_atlas(options["atlas"])
        with self.collect():
            LoadOptions(layout=options.get("layout", "auto"), values=options.get("values", "auto"))
        if isinstance(options["table"], Cohort):
            return options["table"]
        cohort = None
        with self.collect():
            if options["table"] not in COHORTS and (cohort := _read_participants(options)):
                attach_features(cohort, options.get("features"), for_model=command == "validate")
        return cohort


def _read_participants(options: Mapping[str, Any]) -> Cohort | None:
    """Read the rows that have an id, a group and a file. The loader reports the others, with the invalid scans."""
    table_options = {name: options.get(name, "") for name in ("files", "id_column", "group_column")}
    name, table, _ = read_source_table(options["table"], LoadOptions(**table_options), (ID, GROUP))
    participants = parse_participants(table)
    is_valid = (participants[[ID, GROUP, FILE]] != "").all(axis=1) & ~table.cells.index.isin(table.overlong)
    if not is_valid.any():
        return None
    connectomes = np.empty((is_valid.sum(), 0, 0))
    return Cohort(
        name, connectomes, participants[is_valid].reset_index(drop=True), Atlas("", ()), headers=table.headers
    )


def collect_analysis_questions(options: Mapping[str, Any]) -> Questions:
    """Check `options`, the arguments of `analyze` by name, against the participants table."""
    questions = Questions()
    cohort = questions.check_input(options, "analyze")
    n_pairs = 1
    if cohort:
        with questions.collect():
            cohort, pairs = select_groups(cohort, options["groups"], options["positive"])
            n_pairs = len(pairs)
        with questions.collect():
            resolve_covariates(cohort, options["covariates"])
        if options["leave_site_out"] and "site" not in cohort.participants:
            questions.messages.append("`leave_site_out` requires a 'site' column in the participants table.")
    with questions.collect():
        check_permutations(options["permutations"], n_pairs)
    with questions.collect():
        check_settings(options.get("settings"))
    return questions


def collect_validation_questions(options: Mapping[str, Any]) -> Questions:
    """Check `options`, the arguments of `validate` by name, against the model's classes and the participants table."""
    questions = Questions()
    cohort = questions.check_input(options, "validate")
    with questions.collect():
        classes, saved_positive = read_model_classes(options["model"])
        if cohort:
            cohort, _ = map_groups_to_classes(cohort, classes, options["groups"], options["positive"] or saved_positive)
    with questions.collect():
        if cohort:
            resolve_covariates(cohort, options["covariates"])
    return questions


def map_groups_to_classes(
    cohort: Cohort, classes: Sequence[str], mappings: Sequence[str], positive: str
) -> tuple[Cohort, str]:
    """Return `cohort` with only the model's two `classes` as its groups, and the positive class.

    Groups match classes by name, in any letter case, unless `mappings` has an entry such as "SZ=patient".
    """
    if "group" not in cohort.participants:
        raise CdonbdError(f"{cohort.name} has no groups to validate against. `cdonbd predict` scores unlabeled scans.")
    group_by_key = {name.casefold(): name for name in cohort.participants["group"].unique()}
    by_class = {name: f"{name}={group_by_key[name.casefold()]}" for name in classes if name.casefold() in group_by_key}
    by_class |= {mapping.partition("=")[0]: mapping for mapping in mappings}
    if set(by_class) != set(classes):
        first, second = classes
        raise CdonbdError(
            f"The model's classes are {first} and {second}, but {cohort.name} has the groups "
            f"{format_list(list(group_by_key.values()))}. Map them with `groups` {first}=NAME {second}=NAME."
        )
    groups = [name if mapping == f"{name}={name}" else mapping for name, mapping in by_class.items()]
    cohort, ((positive, _),) = select_groups(cohort, groups, positive, MIN_TEST_GROUP_SIZE)
    return cohort, positive


def check_permutations(permutations: int | None, n_pairs: int) -> int:
    """Return the minimum number of permutations for `n_pairs` of groups, and raise if `permutations` is below it."""
    minimum = MIN_PERMUTATIONS_PER_TASK * n_pairs - 1
    if permutations is not None and permutations < minimum:
        raise CdonbdError(
            f"`permutations` must be at least {minimum} for {n_pairs} {'pairs' if n_pairs > 1 else 'pair'} of groups, "
            f"or no corrected p-value could reach 0.05; got {permutations}."
        )
    return minimum
