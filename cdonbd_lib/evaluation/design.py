"""Construction of the classification tasks of a cohort."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.groups import select_groups
from cdonbd_lib.evaluation.covariates import resolve_covariates
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.settings import check_settings

MIN_REGIONS = 3
DEFAULT_N_REPEATS = 3
MAX_SCANS_FOR_REPEATS = 500  # in a larger task, the fold assignment hardly affects the result


def build_tasks(
    cohort: Cohort,
    groups: Sequence[str] | None = None,
    positive: str | None = None,
    covariates: Sequence[str] | None = None,
    leave_site_out: bool = False,
    repeats: int | None = None,
    random_state: int = 0,
    n_jobs: Jobs = 1,
    settings: Mapping[str, Any] | None = None,
) -> list[BinaryTask]:
    """Build a task for each pair of groups, and validate all arguments before any model is fitted."""
    if not isinstance(cohort, Cohort):
        raise CdonbdError(f"Expected a cohort from load_cohort or make_cohort, got {type(cohort).__name__}.")
    check_integer("repeats", 1 if repeats is None else repeats, 1)
    check_integer("random_state", random_state, 0)
    cohort, pairs = select_groups(cohort, groups, positive)
    if len(cohort.regions) < MIN_REGIONS:
        raise CdonbdError(f"An analysis requires at least {MIN_REGIONS} regions, got {len(cohort.regions)}.")
    covariate_columns = resolve_covariates(cohort, covariates)
    tasks = []
    for pair in pairs:
        n_scans = cohort.participants["group"].isin(pair).sum()
        task = BinaryTask(
            cohort,
            *pair,
            repeats=repeats or (1 if n_scans > MAX_SCANS_FOR_REPEATS else DEFAULT_N_REPEATS),
            seed=random_state,
            by_site=leave_site_out,
            settings=check_settings(settings),
            jobs=n_jobs or 1,
            covariates=covariate_columns,
        )
        task.folds  # noqa: B018  (raises if the folds cannot be assigned)
        tasks.append(task)
    return tasks


def check_integer(name: str, value: Any, minimum: int) -> None:
    """Raise CdonbdError unless `value`, the argument `name`, is an integer >= `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise CdonbdError(f"`{name}` must be an integer >= {minimum}, got {value!r}.")
