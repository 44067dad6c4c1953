"""`cdonbd validate`: test a saved model on an external cohort."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib._utils.parallel import Jobs, limit_blas_threads, submit_to_thread
from cdonbd_lib.app.conclusions import (
    format_terminal_lines,
    show_conclusions,
    show_input_summary,
    show_results,
    write_summary,
)
from cdonbd_lib.app.external import SHARED_ID_ADVICE, find_shared_ids, match_training_subjects, wrap_precomputed_scores
from cdonbd_lib.app.io.load import align_regions, load_for_model
from cdonbd_lib.app.io.patterns import is_pattern
from cdonbd_lib.app.methods_text import format_validation_text
from cdonbd_lib.app.predict import (
    build_score_table,
    compute_balanced_scores,
    reject_out_of_distribution_scans,
    reject_scans,
)
from cdonbd_lib.app.questions import check_load_options, collect_validation_questions, map_groups_to_classes
from cdonbd_lib.app.saved_model import METHOD_BY_MODEL_TYPE, CDONBDClassifier, Model, load_model
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.groups import MIN_TEST_GROUP_SIZE, select_groups
from cdonbd_lib.datasets.manifest import COHORTS
from cdonbd_lib.evaluation.covariates import resolve_covariates
from cdonbd_lib.evaluation.engine import PermutationSet, cross_validate
from cdonbd_lib.evaluation.evaluate import Evaluation
from cdonbd_lib.evaluation.metrics import Predictions, build_calibration_table
from cdonbd_lib.evaluation.registry import METHODS
from cdonbd_lib.evaluation.task import BinaryTask, hash_cohort
from cdonbd_lib.report import plots
from cdonbd_lib.report.output import record_run, stage_report
from cdonbd_lib.report.page import Page
from cdonbd_lib.report.tables import read_csv, to_csv

RECORDED_LOAD_OPTIONS = ("files", "id_column", "group_column", "layout", "values", "variable")  # keys of run.json
N_PERMUTATIONS = 999  # cheap, because nothing is refitted


@dataclass(frozen=True, eq=False)
class Validation:
    """The result of `validate`. Its repr is the summary that the command prints.

    Attributes
    ----------
    result : Evaluation
        The model's raw and adjusted AUC, rates and p-values on the test cohort.
    predictions : DataFrame
        A row per scan, with the predicted class and the probabilities or score, as from `predict`.
    probabilities : Predictions or None
        Each subject's probability of the positive class, or None if the model is not probabilistic.
    overlap : str
        A sentence on whether overlap with the training cohort was checked.
    cross_validation_summary : str
        A sentence with the method's cross-validated AUC in the training cohort, or "" if that is not available.
    out : Path or None
        The output directory, or None if no report was written.

    Examples
    --------
    >>> import numpy as np
    >>> from cdonbd_lib import SpectralCDONClassifier, save_model, simulate_cohort, validate
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas)
    >>> test = simulate_cohort(sizes={"SZ": 5, "HC": 5}, seed=1)
    >>> for index, (group, series) in enumerate(zip(test.participants["group"], test.series)):
    ...     np.save(f"test_{group}_{index}.npy", series)
    >>> validation = validate("model.npz", "test_{group}_{id}.npy", training=cohort, covariates=[], jobs=1)
    >>> len(validation.predictions), validation.probabilities.scores.size, validation.out
    (10, 10, None)
    """

    result: Evaluation
    predictions: pd.DataFrame
    probabilities: Predictions | None
    overlap: str
    cross_validation_summary: str = ""
    out: Path | None = None

    def __repr__(self) -> str:
        method = self.result.results[0].method
        lines = [*format_terminal_lines(self.result, method), *self._list_remarks(), *self._list_input_notes()]
        if self.out:
            lines.append(f"Report: {self.out / 'index.html'}")
        return "\n".join(lines)

    @plots.apply_theme()
    def show(self, page: Page) -> None:
        """Show the conclusion, tables and figure of the validation.

        Parameters
        ----------
        page : Page
            The destination, which also saves the outputs if it has a directory.
        """
        (result,) = self.result.results
        task = result.task
        method = result.method
        show_conclusions(page, self.result, method)
        for remark in self._list_remarks():
            page.say(remark)
        positive = task.format_group(task.positive)
        figure = plots.plot_roc_and_calibration(task.title, {method: result.predictions}, positive, self.probabilities)
        page.figure("roc", figure, f"{method} on the {len(task.first_scan_indices)} subjects of {task.title}.")
        show_results(page, self.result, method, "The saved model is tested without refitting.")
        if self.probabilities:
            caption = f"Predicted probability of {positive}, by quintile, against its observed proportion."
            page.table("calibration", build_calibration_table(self.probabilities), caption, fold=True)
        page.show_section("Input data", "An excluded scan does not contribute to any result above.")
        show_input_summary(page, [task], self._list_input_notes())

    def _list_input_notes(self) -> list[str]:
        cohort = self.result.tasks[0].cohort
        notes = list(cohort.notes)
        if len(cohort.excluded):
            notes.append(f"Scans excluded in total: {len(cohort.excluded)}.")
        return notes

    def _list_remarks(self) -> list[str]:
        """List the sentences on the cross-validated AUC, the overlap check and the calibration."""
        remarks = list(filter(None, [self.cross_validation_summary, self.overlap]))
        if self.probabilities:
            (task,) = self.result.tasks
            y_true = self.probabilities.y_true
            y_prob = self.probabilities.scores
            remarks.append(
                f"The mean predicted probability of {task.format_group(task.positive)} is {y_prob.mean():.0%}, and "
                f"its prevalence among these subjects is {y_true.mean():.0%}. The Brier score, the mean squared error "
                f"of the probabilities, is {np.mean((y_prob - y_true) ** 2):.3f}; always predicting the prevalence "
                f"would score {y_true.var():.3f}."
            )
        return remarks


@handle_interrupts()
@limit_blas_threads()
def validate(
    model: str | Path,
    table: str | Path,
    out: str | Path | None = None,
    *,
    groups: Sequence[str] = (),
    positive: str = "",
    covariates: Sequence[str] | None = None,
    training: str | Path | Cohort = "",
    seed: int = 0,
    jobs: Jobs = -1,
    atlas: str = "",
    exclude_bad: bool = False,
    independent_ids: bool = False,
    **load_options: Any,
) -> Validation:
    """Test a saved model on an external cohort, without refitting, and optionally write a report.

    Parameters
    ----------
    model : str or Path
        A model file from `analyze` or `save_model`.
    table : str or Path
        The test cohort: a participants table, the name of a built-in cohort, or a pattern such as
        "scans/{group}/{id}.npy". Each group needs at least 2 subjects.
    out : str or Path, optional
        Output directory, which must not be that of an analysis. Its previous report is replaced atomically. By default
        nothing is written.
    groups : sequence of str, optional
        Maps the model's classes to the cohort's groups where their names differ, as in ["SZ=patient", "HC=control"].
    positive : str, optional
        The positive class, to which sensitivity refers. By default, the one that was saved with the model.
    covariates : sequence of str, optional
        The columns to adjust for, or [] for none. By default: age, sex, head motion, site, volumes and TR, where the
        table has them.
    training : str, Path or Cohort, optional
        The model's training cohort or its analysis directory, for the overlap check. By default, the analysis
        directory that holds `model`. If no training cohort is found, the result states that overlap is unchecked.
    seed : int, default=0
        Random seed of the permutations.
    jobs : int or str, default=-1
        The number of cores (-1 for all), or the address of a Dask scheduler.
    atlas : str, optional
        The atlas of the scans, as for `load_cohort`. It must have the regions of the model's atlas.
    exclude_bad : bool, default=False
        Exclude invalid scans, out-of-distribution scans and training subjects, and list them, instead of raising.
    independent_ids : bool, default=False
        Accept subject or family ids that occur in both cohorts, because they were assigned independently.
    **load_options
        The options of `load_cohort`, listed below.

    Other Parameters
    ----------------
    exclude_incomplete : bool, default=False
        Exclude scans with a missing or constant region, and list them, instead of raising.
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
    validation : Validation

    Raises
    ------
    CdonbdError
        If the input is invalid, is outside the training distribution or overlaps with the training cohort, or if `out`
        holds the output of another command.

    Examples
    --------
    >>> import numpy as np
    >>> from cdonbd_lib import SpectralCDONClassifier, save_model, simulate_cohort, validate
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas)
    >>> test = simulate_cohort(sizes={"SZ": 5, "HC": 5}, seed=1)
    >>> for index, (group, series) in enumerate(zip(test.participants["group"], test.series)):
    ...     np.save(f"test_{group}_{index}.npy", series)
    >>> validation = validate("model.npz", "test_{group}_{id}.npy", training=cohort, covariates=[], jobs=1)
    >>> validation.result.table[["task", "method", "n"]].to_dict("records")
    [{'task': 'SZ vs HC', 'method': 'Spectral CDON', 'n': 10}]
    """
    check_load_options(load_options)
    start_time = time.perf_counter()
    options = {"model": model, "table": table, "out": out, "atlas": atlas}
    design = {"groups": groups, "positive": positive, "covariates": covariates}
    collect_validation_questions(options | design | load_options).raise_if_any()
    classifier, model_atlas = load_model(model)
    if isinstance(classifier, CDONBDClassifier):
        classifier.n_jobs = jobs
    analysis_directory = Path(model).expanduser().absolute().parents[1]
    if not isinstance(training, Cohort) and training and Path(training).expanduser().is_dir():
        analysis_directory = Path(training).expanduser()
        training = ""
    training_cohort = _load_training_cohort(classifier, model_atlas, analysis_directory, training)
    cohort = load_for_model(table, model_atlas, user_atlas=atlas, exclude_bad=exclude_bad, **load_options)
    validation = validate_model(
        classifier, cohort, groups, positive, covariates, exclude_bad, seed, training_cohort, jobs, independent_ids
    )
    summary = _describe_cross_validation(analysis_directory, validation.result)
    validation = replace(validation, cross_validation_summary=summary)
    if not out:
        return validation
    out = Path(out).expanduser()
    with stage_report(out, "validate") as directory:
        page = Page(directory, blocks=[])
        validation.show(page)
        page.save("tables/predictions.csv", to_csv(validation.predictions))
        page.save("methods.md", format_validation_text(validation.result, classifier, validation.overlap))
        write_summary(page, f"{Path(model).name} on {cohort.name}")
        parameters = {
            "model": model,
            "table": table,
            "groups": groups,
            "covariates": covariates,
            "seed": seed,
            "exclude_bad": exclude_bad,
            "independent_ids": independent_ids,
            **load_options,
        }
        timings = {"total": time.perf_counter() - start_time}
        record_run(directory, parameters, {cohort.name: hash_cohort(cohort)}, timings)
    return replace(validation, out=out)


def validate_model(
    model: Model,
    cohort: Cohort,
    groups: Sequence[str] = (),
    positive: str = "",
    covariates: Sequence[str] | None = None,
    exclude_bad: bool = False,
    seed: int = 0,
    training: Cohort | None = None,
    jobs: Jobs = 1,
    independent_ids: bool = False,
) -> Validation:
    """Test a fitted `model` on a loaded `cohort`. The other parameters are as for `validate`."""
    classes = list(map(str, model.classes_))
    cohort, positive = map_groups_to_classes(cohort, classes, groups, positive or getattr(model, "positive_", ""))
    cohort = reject_out_of_distribution_scans(model, cohort, exclude_bad)
    cohort = _reject_training_subjects(model, cohort, training, exclude_bad)
    if not independent_ids:
        cohort = _reject_shared_ids(model, cohort, training, exclude_bad)
    cohort, (pair,) = select_groups(cohort, classes, positive, MIN_TEST_GROUP_SIZE)
    task = BinaryTask(cohort, *pair, seed=seed, covariates=resolve_covariates(cohort, covariates), held_out=True)

    permutations = PermutationSet(task.exchangeable, N_PERMUTATIONS)
    wait_for_permutations = submit_to_thread(lambda: permutations.labels, jobs)
    scores = compute_balanced_scores(model, cohort)
    wait_for_permutations()
    sign = 1 if task.positive == classes[1] else -1
    method = wrap_precomputed_scores(METHODS[METHOD_BY_MODEL_TYPE[type(model)]], task, sign * scores[task.rows])
    result = cross_validate(method, task, permutations)
    probabilities = None
    if hasattr(model, "prior_"):
        by_subject = result.predictions.aggregate_by_subject()
        probabilities = by_subject._replace(scores=expit(by_subject.scores + sign * logit(model.prior_)))

    if training:
        caveat = ""
        overlap = (
            f"Each scan was compared with the {len(training.connectomes)} training scans, and no included scan "
            "matches one."
        )
    else:
        caveat = ", whose overlap with the training cohort is unchecked"
        overlap = (
            "The training cohort was not found, so this cohort could contain its subjects, trimmed or reprocessed. "
            "Pass it with --training before you report this as an external validation."
        )
    evaluation = Evaluation([result], N_PERMUTATIONS, caveat)
    return Validation(evaluation, build_score_table(model, cohort, scores), probabilities, overlap)


def _load_training_cohort(
    model: Model, atlas: Atlas, analysis_directory: Path, user_source: str | Path | Cohort
) -> Cohort | None:
    """Load the training scans of `model` from `user_source`, or else from the table of its analysis.

    An unusable `user_source` raises, whereas an unusable recorded table gives None.
    """
    record = _read_run_record(analysis_directory)
    parameters = record.get("parameters", {})
    source = user_source or parameters.get("table", "")
    if not user_source and source not in COHORTS:
        source = Path(record.get("working_folder", analysis_directory.parent), Path(str(source)).expanduser())
    try:
        if isinstance(source, Cohort):
            cohort = source if source.regions == list(atlas.regions) else align_regions(source, atlas)
        else:
            reuse_options = not user_source or not (source in COHORTS or is_pattern(source))
            options = {name: parameters[name] for name in RECORDED_LOAD_OPTIONS if name in parameters and reuse_options}
            cohort = load_for_model(source, atlas, user_atlas=parameters.get("atlas", ""), exclude_bad=True, **options)
        if not hasattr(model, "training_"):
            return cohort
        if not model.training_.is_subset_of(cohort.connectomes):
            raise CdonbdError(f"{cohort.name} lacks scans that the model was fitted on, so it cannot be `training`.")
    except CdonbdError:
        if user_source:
            raise
        return None
    return cohort.select(np.flatnonzero(model.training_.has_scans(cohort.connectomes)))


def _read_run_record(analysis_directory: Path) -> dict[str, Any]:
    """Return the content of run.json, or {} if it is missing or invalid."""
    try:
        return dict(json.loads((analysis_directory / "run.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _describe_cross_validation(analysis_directory: Path, result: Evaluation) -> str:
    """Return a sentence that compares the AUC in `result` with the cross-validated AUC of the analysis, or ""."""
    (task,) = result.tasks
    path = analysis_directory / "tables/classification.csv"
    if "table" not in _read_run_record(analysis_directory).get("parameters", {}) or not path.is_file():
        return ""
    table = read_csv(path)
    task_names = task.name, f"{task.negative} vs {task.positive}"
    rows = table[(table["method"] == result.results[0].method) & table["task"].isin(task_names)]
    return "".join(
        f"In its training cohort of {row.n} subjects, its unadjusted AUC was {row.auc:.2f} in cross-validation (95% "
        f"confidence interval {row.auc_low:.2f} to {row.auc_high:.2f}). Here it is {result.table['auc'].item():.2f}."
        for row in rows.itertuples()
    )


def _reject_training_subjects(model: Model, cohort: Cohort, training: Cohort | None, exclude_bad: bool) -> Cohort:
    """Reject all scans of each subject who has a scan that matches a training scan, by fingerprint or checksum."""
    ids = cohort.participants["participant_id"]
    reason_by_id = {}
    if training:
        for subject_id, training_id in zip(ids, match_training_subjects(training, cohort), strict=True):
            if training_id:
                reason_by_id[subject_id] = f"a scan of this subject matches that of {training_id}"
    if hasattr(model, "training_"):
        duplicate_ids = ids[model.training_.has_scans(cohort.connectomes)]
        reason_by_id |= dict.fromkeys(duplicate_ids, "a scan of this subject has the checksum of a training scan")
    reasons = [reason_by_id.get(subject_id, "") for subject_id in ids]
    advice = "Performance on the training set is strongly optimistic."
    return reject_scans(cohort, reasons, "of subjects in the model's training set", advice, exclude_bad)


def _reject_shared_ids(model: Model, cohort: Cohort, training: Cohort | None, exclude_bad: bool) -> Cohort:
    """Reject scans whose subject or family id is in `training` or, without that, among the model's id checksums."""
    if training:
        reasons = find_shared_ids(training, cohort)
    elif hasattr(model, "training_"):
        is_shared = model.training_.has_ids(cohort.participants["participant_id"])
        reasons = np.where(is_shared, "its participant_id is in the training cohort", "").tolist()
    else:
        return cohort
    return reject_scans(cohort, reasons, "identified by an id of the training cohort", SHARED_ID_ADVICE, exclude_bad)
