"""`cdonbd analyze`: evaluate a cohort, and write its figures, tables and models."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cdonbd_lib._utils.parallel import Jobs, check_workers, limit_blas_threads, submit_to_thread
from cdonbd_lib.app.analysis import Analysis
from cdonbd_lib.app.conclusions import (
    write_summary,
)
from cdonbd_lib.app.io.load import load_cohort
from cdonbd_lib.app.questions import check_load_options, check_permutations, collect_analysis_questions
from cdonbd_lib.datasets.atlas import compute_region_centers
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.evaluation.design import build_tasks, check_integer
from cdonbd_lib.evaluation.estimators import resolve_methods
from cdonbd_lib.evaluation.evaluate import (
    DEFAULT_METHODS,
    evaluate_tasks,
    get_default_n_permutations,
)
from cdonbd_lib.evaluation.regions import (
    get_region_permutations,
)
from cdonbd_lib.evaluation.task import N_FOLDS, BinaryTask, hash_cohort
from cdonbd_lib.report.output import record_run, stage_report
from cdonbd_lib.report.page import Page


@limit_blas_threads()
def analyze(
    table: str | Path | Cohort,
    out: str | Path | None = None,
    *,
    groups: Sequence[str] | None = (),
    positive: str = "",
    covariates: Sequence[str] | None = None,
    leave_site_out: bool = False,
    classifiers: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    permutations: int | None = None,
    quick: bool = False,
    seed: int = 0,
    jobs: Jobs = -1,
    **load_options: Any,
) -> Analysis:
    """Cross-validate the default methods on a cohort, adjust for covariates, and optionally write a report.

    Parameters
    ----------
    table : str, Path or Cohort
        A participants table, the name of a built-in cohort, a pattern such as "scans/{group}/{id}.npy", or a loaded
        cohort.
    out : str or Path, optional
        Output directory. Its previous report is replaced atomically, and only the owner can read the files. By
        default nothing is written.
    groups : sequence of str, optional
        The groups to compare, in pairs; "SZ=strict+schizoaffective" merges two. By default, all.
    positive : str, optional
        The positive class, to which sensitivity refers. By default it is inferred from the group names.
    covariates : sequence of str, optional
        The columns to adjust for, or [] for none. By default: age, sex, head motion, site, volumes and TR, where the
        table has them.
    leave_site_out : bool, default=False
        Use leave-one-site-out instead of 10-fold cross-validation.
    classifiers : mapping of str to estimator, optional
        Additional scikit-learn classifiers of connectomes, by name.
    settings : mapping, optional
        Parameters of `CDONBD` that differ from their defaults.
    permutations : int, optional
        The number of label permutations in the test of each classifier, at least 20 * n_pairs - 1 so that a corrected
        p-value can reach 0.05. By default max(199, 40 * n_pairs - 1), or the minimum with `quick`.
    quick : bool, default=False
        Use one repeat and few permutations. Not for publication.
    seed : int, default=0
        Random seed of the folds, the permutations and CDON-BD.
    jobs : int or str, default=-1
        The number of cores (-1 for all), or the address of a Dask scheduler.
    **load_options
        The options of `load_cohort`, listed below. They are rejected if `table` is a loaded cohort.

    Other Parameters
    ----------------
    atlas : str, Path or Atlas, optional
        "aal90", "power264", a file of region names, or a label image.
    exclude_bad : bool, default=False
        Exclude invalid scans, and list them, instead of raising.
    exclude_incomplete : bool, default=False
        Exclude scans with a missing or constant region, instead of dropping that region for all subjects.
    files : str, optional
        A pattern such as "series/*{id}.npy", for a table without a file column.
    id_column, group_column : str, optional
        The headers of the id and group columns, if they are not detected.
    layout : {"auto", "time-by-regions", "regions-by-time"}, default="auto"
        The orientation of the time series.
    values : {"auto", "series", "r", "z"}, default="auto"
        Whether the files hold time series, correlations or Fisher z.
    variable : sequence of str, optional
        The array to read from a .mat, .npz or .h5 file that has several.
    features : str, Path, DataFrame or sequence of tables, optional
        Additional measures for Fused CDON, with a row per subject.

    Returns
    -------
    analysis : Analysis

    Raises
    ------
    CdonbdError
        If the input is invalid or ambiguous, or `out` holds the output of another command. One error lists all
        questions about the table and the options, before any scan is read.

    Examples
    --------
    >>> from cdonbd_lib import analyze, make_cohort, simulate_cohort
    >>> simulated = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> cohort = make_cohort(simulated.participants, [scan[:, :12] for scan in simulated.series])
    >>> analysis = analyze(cohort, covariates=[], quick=True, jobs=1)
    >>> row = analysis.result.table.set_index("method").loc["Spectral CDON"]
    >>> print(row["task"], row["n"])
    SZ vs HC 20
    """
    start_time = time.perf_counter()
    check_load_options(load_options, is_loaded=isinstance(table, Cohort))
    if permutations is not None:
        check_integer("permutations", permutations, 1)
    design: dict[str, Any] = {
        "groups": groups,
        "positive": positive,
        "covariates": covariates,
        "leave_site_out": leave_site_out,
    }
    options = {"table": table, "out": out, "permutations": permutations, "settings": settings}
    collect_analysis_questions(options | design | load_options).raise_if_any()
    check_workers(jobs)
    methods = DEFAULT_METHODS + (resolve_methods(classifiers) if classifiers else [])
    if isinstance(table, Cohort):
        cohort = table
    else:
        cohort = load_cohort(table, min_group_size=0 if groups else N_FOLDS, **load_options)
    parameters = {"table": cohort.name if table is cohort else table, **load_options, **design}
    design |= {"repeats": 1 if quick else None, "random_state": seed, "n_jobs": jobs, "settings": settings}
    tasks = build_tasks(cohort, **design)
    min_permutations = check_permutations(permutations, len(tasks))
    n_permutations = permutations or (min_permutations if quick else get_default_n_permutations(len(tasks)))
    if not out:
        return Analysis(cohort, design, evaluate_tasks(tasks, methods, n_permutations), quick, None)
    out = Path(out).expanduser()
    with stage_report(out, "analyze") as directory:
        wait_for_map_inputs = submit_to_thread(partial(_prepare_region_maps, tasks, quick), jobs)
        analysis = Analysis(cohort, design, evaluate_tasks(tasks, methods, n_permutations), quick, out)
        wait_for_map_inputs()
        page = Page(directory, blocks=[])
        analysis.show(page)
        analysis.save_data_files(page)
        settings = tasks[0].settings
        write_summary(page, f"Analysis of {cohort.name}", quick=quick, settings=settings)
        parameters |= {"settings": settings, "permutations": n_permutations, "quick": quick, "seed": seed, "jobs": jobs}
        timings = {"total": time.perf_counter() - start_time}
        # `validate` resolves a relative `table` against the key `working_folder` of run.json.
        record_run(directory, parameters, {cohort.name: hash_cohort(cohort)}, timings, working_folder=Path.cwd())
    return analysis


def _prepare_region_maps(tasks: Sequence[BinaryTask], quick: bool) -> None:
    """Cache the inputs of the region maps. Each takes one core, so they overlap with the evaluation."""
    compute_region_centers(tasks[0].cohort.atlas)
    for task in tasks:
        if not task.adjustment.non_identifiability_reason:
            get_region_permutations(task, quick)
