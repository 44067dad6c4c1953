"""Evaluation of built-in and user-supplied methods with the same folds, intervals, adjustment and tests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import multipletests

from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib._utils.parallel import limit_blas_threads, submit_to_thread
from cdonbd_lib.evaluation.cache import Arrays
from cdonbd_lib.evaluation.covariates import CONFOUNDS
from cdonbd_lib.evaluation.engine import Method, PermutationSet, cross_validate
from cdonbd_lib.evaluation.metrics import Predictions, summarize_predictions
from cdonbd_lib.evaluation.registry import CDON_BD, FUSED, METHODS, PEARSON, SPECTRAL, TANGENT
from cdonbd_lib.evaluation.result import SEED_COLUMNS, CrossValidationResult
from cdonbd_lib.evaluation.task import BinaryTask

CALIBRATED_METHODS = (SPECTRAL, FUSED)  # their scores are log-likelihood ratios
DEFAULT_METHODS = [METHODS[name] for name in (CDON_BD, SPECTRAL, FUSED, TANGENT, PEARSON, CONFOUNDS)]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Parameters
    ----------
    results : sequence of CrossValidationResult
        The out-of-fold scores of each task and method.
    permutations : int
        Number of label permutations of each test, or 0 if no test was run.
    caveat : str, default=""
        A clause about the subjects, which the summary appends to the sample size.

    Attributes
    ----------
    table : DataFrame
        One row per task and method, with the columns of classification.csv: accuracy, sensitivity, specificity, AUC
        and adjusted AUC with 95% confidence intervals, `p` and `adjusted_p`. Each method's p-values are Holm-corrected
        over the tasks, and `p_floor` is the smallest attainable one.
    predictions : DataFrame
        One row per task, method, repeat and scan, with `fold`, `score`, `predicted` and, for Spectral and Fused CDON
        in cross-validation, `probability`.
    differences : DataFrame
        For each pair of methods, the difference in AUC and in adjusted AUC, with paired 95% confidence intervals.
    sites : DataFrame
        The metrics of each held-out site. Empty unless `leave_site_out` was set.
    tasks : list of BinaryTask
        The pairs of groups that were classified.

    Examples
    --------
    >>> from cdonbd_lib import evaluate, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> result = evaluate(cohort, ["Spectral CDON"], repeats=1, permutations=0)
    >>> result.table[["task", "method", "n"]].to_numpy().tolist()
    [['SZ vs HC', 'Spectral CDON', 20]]
    >>> len(result.predictions)
    20
    """

    results: Sequence[CrossValidationResult]
    permutations: int
    caveat: str = ""

    def __repr__(self) -> str:
        table = self.table[["task", "method", "n", "adjusted_auc", "adjusted_p", "auc", "p", "balanced_acc"]]
        return table.dropna(axis=1, how="all").to_string(index=False, float_format="{:.3f}".format)

    @property
    def tasks(self) -> list[BinaryTask]:
        """The distinct tasks, in order of evaluation."""
        return list(dict.fromkeys(result.task for result in self.results))

    def get_predictions(self, task: BinaryTask) -> dict[str, Predictions]:
        """Return the out-of-fold predictions on `task`, by method name."""
        return {result.method: result.predictions for result in self.results if result.task is task}

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per task and method. Each method's p-values are Holm-corrected over the tasks."""
        table = pd.DataFrame(map(_build_row, self.results)).drop(columns=SEED_COLUMNS)
        for column, next_column in (("p", "adjusted_auc"), ("adjusted_p", "scans")):
            table.insert(list(table).index(next_column), column, table.pop(column))
            table[column] = table.groupby("method")[column].transform(_apply_holm_correction)
        n_tests = table.groupby("method")["p"].transform("count")
        return table.assign(p_floor=(n_tests / (self.permutations + 1)).clip(upper=1).where(n_tests > 0))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The out-of-fold scores, one row per task, method, repeat and scan."""
        tables = []
        for result in self.results:
            task = result.task
            scans = task.participants.filter(["participant_id", "group", "file"]).assign(task=task.name)
            if result.method in CALIBRATED_METHODS and not task.held_out:
                probabilities = task.compute_probabilities(result.predictions).scores
            else:
                probabilities = np.nan * result.predictions.scores
            for repeat, scores in enumerate(result.predictions.scores):
                table = scans.assign(method=result.method, repeat=repeat + 1, fold=task.folds[repeat] + 1, score=scores)
                predicted = np.where(scores > 0, task.positive, task.negative)
                tables.append(table.assign(predicted=predicted, probability=probabilities[repeat]))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The AUC of each method minus that of each later one, raw and adjusted, with paired confidence intervals."""
        rows = []
        for first, second in combinations(self.results, 2):
            if first.task is second.task:
                differences = first.subtract(second)
                auc = differences["auc"]
                row = {**first.task.columns, "method": first.method, "against": second.method}
                row |= {"auc": auc.first, "their_auc": auc.second, **auc.to_columns("difference")}
                rows.append(row | differences["adjusted_auc"].to_columns("adjusted_difference"))
        columns = [name + suffix for name in ("difference", "adjusted_difference") for suffix in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=["cohort", "task", "method", "against", "auc", "their_auc", *columns])

    @cached_property
    def sites(self) -> pd.DataFrame:
        """One row per held-out site in leave-one-site-out evaluation. A site with a single group has no AUC."""
        return pd.DataFrame(
            {
                **result.task.columns,
                "method": result.method,
                "site": site,
                **_summarize_site(result, np.asarray(rows)),
            }
            for result in self.results
            if result.task.by_site
            for site, rows in result.task.participants.groupby("site").indices.items()
        )


def _build_row(result: CrossValidationResult) -> dict[str, Any]:
    (row,) = result.to_rows()
    adjusted_p = result.p_values.get("adjusted_p", np.nan) if result.is_adjusted else np.nan
    return row | {"p": result.p_values.get("p", np.nan), "adjusted_p": adjusted_p}


def summarize_view_shares(task: BinaryTask, details: Arrays) -> pd.DataFrame:
    """Return each view's mean, minimum and maximum share of Fused CDON over the folds, and how many scans lack it."""
    by_view = pd.DataFrame({**task.columns, **details}).groupby(["cohort", "task", "view"], sort=False)
    table = by_view["share"].agg(share="mean", least="min", greatest="max")
    return table.assign(lacking=by_view["lacking"].max()).reset_index()


def _apply_holm_correction(p_values: pd.Series) -> pd.Series:
    tested = p_values.dropna()
    if len(tested) < 2:
        return p_values
    return pd.Series(multipletests(tested, method="holm")[1], tested.index).reindex(p_values.index)


def _summarize_site(result: CrossValidationResult, rows: np.ndarray) -> dict[str, float]:
    """Summarize the scans `rows` of one held-out site, which are an independent test set for their model."""
    y_true, scores, subject_codes, *_ = result.predictions
    family_codes = result.task.family_codes[rows]
    return summarize_predictions(
        Predictions(y_true[:, rows], scores[:, rows], subject_codes[rows], family_codes, cross_validated=False)
    )


def get_default_n_permutations(n_tasks: int) -> int:
    """Return enough permutations for a p-value to reach 0.05 after its correction over `n_tasks` tasks."""
    return max(199, 40 * n_tasks - 1)


@handle_interrupts()
@limit_blas_threads()
def evaluate_tasks(tasks: Iterable[BinaryTask], methods: Sequence[Method], permutations: int) -> Evaluation:
    """Cross-validate each of `methods` on every task that has the method's inputs."""
    results = []
    for task in tasks:
        permutation_set = PermutationSet(task.exchangeable, permutations) if permutations else None
        runnable = [method for method in methods if not method.get_missing_inputs(task)]
        completed = {}
        if METHODS[CDON_BD] in runnable and task.model.is_compiled:
            # The compiled kernels use the cores that are idle while the other methods build their scorers.
            wait_for_representations = submit_to_thread(partial(getattr, task, "representations"), task.jobs)
            for method in runnable:
                if method.name != CDON_BD:
                    completed[method.name] = cross_validate(method, task, permutation_set)
            wait_for_representations()
        results += [completed.get(method.name) or cross_validate(method, task, permutation_set) for method in runnable]
    return Evaluation(results, permutations)
