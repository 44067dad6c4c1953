"""`evaluate`: cross-validation or an external test of any classifier on a user's cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, limit_blas_threads
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.external import (
    SHARED_ID_ADVICE,
    TrainTestTask,
    find_shared_ids,
    match_training_subjects,
    wrap_precomputed_scores,
)
from cdonbd_lib.app.io.load import align_regions
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.groups import MIN_TEST_GROUP_SIZE, select_groups
from cdonbd_lib.evaluation.covariates import resolve_covariates
from cdonbd_lib.evaluation.design import build_tasks, check_integer
from cdonbd_lib.evaluation.estimators import resolve_methods
from cdonbd_lib.evaluation.evaluate import DEFAULT_METHODS, Evaluation, evaluate_tasks, get_default_n_permutations
from cdonbd_lib.evaluation.result import CrossValidationResult
from cdonbd_lib.evaluation.task import BinaryTask

MIN_PARALLEL_PERMUTATIONS = 100  # below this, starting the workers costs more time than they save


def evaluate(
    cohort: Cohort,
    methods: Any = None,
    groups: Sequence[str] | None = None,
    positive: str | None = None,
    covariates: Sequence[str] | None = None,
    leave_site_out: bool = False,
    repeats: int | None = None,
    permutations: int | None = None,
    random_state: int = 0,
    n_jobs: Jobs | None = None,
    settings: Mapping[str, Any] | None = None,
    test: Cohort | None = None,
    independent_ids: bool = False,
) -> Evaluation:
    """Cross-validate methods on every pair of a cohort's groups, leak-free and adjusted for covariates.

    See docs/your-cohort.md for the statistics.

    Parameters
    ----------
    cohort : Cohort
        From `load_cohort` or `make_cohort`.
    methods : str, tuple or list, optional
        One method or a list. A method is the name of a built-in one, (name, estimator) with a scikit-learn classifier
        of connectomes, or (name, estimator, "series") with a classifier of time series. By default, the methods of
        `analyze`.
    groups : sequence of str, optional
        The groups to compare, in pairs; "SZ=strict+schizoaffective" merges two. By default, all.
    positive : str, optional
        The positive class, to which sensitivity refers. By default it is inferred from the group names.
    covariates : sequence of str, optional
        The columns of the participants table to adjust for, or [] for none. By default: age, sex, head motion, site,
        volumes and TR, where the table has them. With `test`, they are columns of that cohort.
    leave_site_out : bool, default=False
        Use leave-one-site-out instead of 10-fold cross-validation.
    repeats : int, optional
        The number of repeats of the 10 folds. By default 3, or 1 above 500 scans.
    permutations : int, optional
        The number of label permutations; 0 skips the tests. By default max(199, 40 * n_pairs - 1).
    random_state : int, default=0
        Random seed of the folds, the permutations and CDON-BD.
    n_jobs : int or str, optional
        The number of cores (-1 for all), or the address of a Dask scheduler. By default all cores, or one for fewer
        than 100 permutations.
    settings : mapping, optional
        Parameters of `CDONBD` that differ from their defaults.
    test : Cohort, optional
        An external test cohort with the same regions and groups, and other subjects. Each method is then fitted on
        all of `cohort` and tested on `test`.
    independent_ids : bool, default=False
        Accept subject or family ids that occur in both `cohort` and `test`, because they were assigned independently.

    Returns
    -------
    evaluation : Evaluation
        Its `table`, `predictions` and `differences` have the columns of the CSV files of `analyze`.

    Raises
    ------
    CdonbdError
        If an argument is invalid, a cohort lacks an input of one of `methods`, or `test` overlaps with `cohort`.

    Examples
    --------
    >>> from sklearn.linear_model import RidgeClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from cdonbd_lib import Edges, evaluate, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> ridge = make_pipeline(Edges(), RidgeClassifier())
    >>> evaluation = evaluate(cohort, [("ridge", ridge)], covariates=[], repeats=1, permutations=0)
    >>> evaluation.table[["task", "method", "n"]].to_dict("records")
    [{'task': 'SZ vs HC', 'method': 'ridge', 'n': 20}]
    """
    user_methods = [] if methods is None else resolve_methods(methods)
    check_integer("permutations", 0 if permutations is None else permutations, 0)
    n_jobs = n_jobs or (-1 if permutations is None or permutations >= MIN_PARALLEL_PERMUTATIONS else 1)
    tasks = build_tasks(
        cohort, groups, positive, None if test else covariates, leave_site_out, repeats, random_state, n_jobs, settings
    )
    if permutations is None:
        permutations = get_default_n_permutations(len(tasks))
    test_tasks = [] if test is None else _build_test_tasks(tasks, test, groups, covariates, independent_ids)
    for task in tasks + test_tasks:
        for method in user_methods:
            if missing := method.get_missing_inputs(task):
                raise CdonbdError(f"{method.name} needs {missing}, which {task.cohort.name} lacks.")
    methods = user_methods or DEFAULT_METHODS
    if test is None:
        return evaluate_tasks(tasks, methods, permutations)
    results: list[CrossValidationResult] = []
    for training_task, test_task in zip(tasks, test_tasks, strict=True):
        combined = TrainTestTask.from_tasks(training_task, test_task)
        with limit_blas_threads():
            scored_methods = [
                wrap_precomputed_scores(method, test_task, combined.score_test_set(method))
                for method in methods
                if not method.get_missing_inputs(combined)
            ]
        results += evaluate_tasks([test_task], scored_methods, permutations).results
    return Evaluation(results, permutations)


def _build_test_tasks(
    tasks: Sequence[BinaryTask], test: Cohort, groups: Any, covariates: Any, independent_ids: bool
) -> list[BinaryTask]:
    """Return the counterpart of each of `tasks` in the cohort `test`, and raise if the two cohorts overlap."""
    if not isinstance(test, Cohort) or "group" not in test.participants:
        raise CdonbdError("`test` must be a cohort with groups, from load_cohort or make_cohort.")
    training = tasks[0].cohort
    if test.regions != training.regions:
        test = replace(align_regions(test, training.atlas), atlas=training.atlas)
    group_names = training.participants["group"].unique().tolist()
    is_merged = groups is not None and not set(group_names) <= set(test.participants["group"])
    test, _ = select_groups(test, list(groups) if is_merged else group_names, "", MIN_TEST_GROUP_SIZE)
    if matched_ids := list(compress(test.participants["participant_id"], match_training_subjects(training, test))):
        raise CdonbdError(
            f"{len(matched_ids)} scans of {test.name} are of subjects in {training.name}: {format_list(matched_ids)}."
        )
    if not independent_ids and (reasons := list(filter(None, find_shared_ids(training, test)))):
        raise CdonbdError(
            f"{len(reasons)} scans of {test.name} share an id with {training.name}. For the first, {reasons[0]}. "
            + SHARED_ID_ADVICE
        )
    columns = resolve_covariates(test, covariates)
    return [
        BinaryTask(test, task.positive, task.negative, seed=task.seed, covariates=columns, held_out=True)
        for task in tasks
    ]
