"""`compare`, and the leaderboard of its result as a table, a figure and files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib._utils.storage import write_text
from cdonbd_lib.evaluation.compare import MethodSet, collect_tasks, compare_methods
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.design import check_integer
from cdonbd_lib.evaluation.leaderboard import (
    build_leaderboard,
    build_task_headers,
    get_ranking_metric,
    select_ranked_tasks,
)
from cdonbd_lib.evaluation.task import generate_seeds
from cdonbd_lib.report.captions import describe_seeds
from cdonbd_lib.report.latex import to_latex
from cdonbd_lib.report.tables import format_table, to_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Comparison):
    """The result of `compare`. Two results can be joined with ``+``.

    Parameters
    ----------
    per_seed_results : list of CrossValidationResult
        One result for each task, method and random seed.

    Attributes
    ----------
    leaderboard : DataFrame
        One row per method, best first: its `rank`, its leak-free AUC on each task (adjusted for covariates where
        possible), and its `difference` from the best method, averaged over `tasks` tasks, with a paired 95% confidence
        interval. A method that could not run on every task has no rank. "Confounds only" is omitted.
    table : DataFrame
        One row per task, method and protocol, with the columns of classification.csv averaged over the seeds.
        `acc_min` and `acc_max` are the range of the accuracy over the seeds.
    by_seed : DataFrame
        The same metrics, with one row per seed.
    differences : DataFrame
        For each pair of methods, the leak-free `acc_difference`, `auc_difference` and `adjusted_difference` (of the
        covariate-adjusted AUC), with paired 95% confidence intervals: per task, and pooled over the tasks.
    views : DataFrame
        The share of each view in Fused CDON, which must be one of the methods.
    results : list of CrossValidationResult
        The out-of-fold scores of each task and method, with the seeds as additional repeats.
    tasks : list of BinaryTask
        The pairs of groups that were classified.
    methods : list
        The method names.

    Examples
    --------
    >>> from cdonbd_lib import compare, simulate_cohort
    >>> methods = {"first": lambda z, seed: z[0], "second": lambda z, seed: z[1]}
    >>> result = compare(methods, simulate_cohort(sizes={"SZ": 10, "HC": 10}), seeds=1, n_jobs=1)
    >>> result.differences[["method", "against"]].to_numpy().tolist()
    [['first', 'second']]
    >>> result.select("second").methods
    ['second']
    """

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """One row per method, ranked by its mean difference in leak-free AUC from the best method."""
        return build_leaderboard(self)

    def describe_leaderboard(self) -> str:
        """Return the caption of the leaderboard."""
        rows = self.table[self.table["method"].isin(self.leaderboard["method"].tolist())]
        caption = (
            f"Leak-free AUC by 10-fold cross-validation, {describe_seeds(rows)}. The difference from the best method "
            "is averaged over the tasks that both have, with a paired 95% confidence interval."
        )
        if self.leaderboard["rank"].isna().any():
            caption += " A method that did not run on every task has no rank."
        if adjusted := [task.title for task in self.tasks if get_ranking_metric(task) != "auc"]:
            caption += f" Adjusted for covariates: {'; '.join(adjusted)}."
        for task in self.tasks:
            if reason := task.adjustment.non_identifiability_reason:
                ranking = "" if task in select_ranked_tasks(self.tasks) else ", and does not count in the ranking"
                caption += f" In {task.title}, {reason}, so its AUC is confounded{ranking}."
        return caption

    def format_leaderboard(self) -> pd.DataFrame:
        """Return the leaderboard as a table of strings, with the title of each task as its heading."""
        columns = build_task_headers(self.tasks)
        kinds = dict.fromkeys(columns.values(), "score") | {"method": "text", "rank": "text"}
        headings = {name: f"{task.title} (n = {len(task.subject_labels)})" for task, name in columns.items()}
        table = self.leaderboard.drop(columns="tasks").astype({"method": str, "rank": "string"}).fillna({"rank": ""})
        return format_table(table, kinds=kinds, headings=headings | {"difference": "Difference from the best"})

    def plot_leaderboard(self) -> Figure:
        """Plot each method's leak-free AUC on each task, and its difference from the best method.

        Returns
        -------
        figure : matplotlib.figure.Figure
        """
        from cdonbd_lib.report import plots  # matplotlib and seaborn are slow to import

        methods = self.leaderboard["method"].tolist()
        with plots.apply_theme():
            figure, (*panels, summary) = plots.create_subplots(
                len(self.tasks) + 1, "Leak-free AUC, best method first", 0.2 * len(methods) + 1, 4, sharey=True
            )
            for axes, task in zip(panels, self.tasks, strict=True):
                results = [self.get_result(method, task) for method in methods]
                rows = pd.DataFrame(next(result.to_rows()) if result else {} for result in results)
                metric = get_ranking_metric(task)
                plots.plot_intervals(axes, methods, rows.reindex(columns=self.table.columns), metric)
                axes.set_title(f"{task.title}, n = {len(task.subject_labels)}".replace(": ", "\n"), fontsize=9)
                axes.set(
                    xlabel="AUC" if metric == "auc" else "Adjusted AUC", xlim=(0.15, 1.03), xticks=[0.3, 0.5, 0.7, 0.9]
                )
                plots.add_chance_line(axes, vertical=True)
            plots.plot_intervals(summary, methods, self.leaderboard, "difference", color=plots.BLACK, marker="D")
            summary.axvline(0, **plots.REFERENCE_LINE_STYLE)
            summary.set_title("Difference from\nthe best, pooled", fontsize=9)
            summary.set_xlabel("Difference in AUC")
            figure.supxlabel("Lines are 95% confidence intervals.", fontsize=9)
            figure.draw_without_rendering()  # creates the ticks while the theme is active
        return figure

    def save(self, output_directory: str | Path) -> None:
        """Write leaderboard.csv, .tex and .svg, and the long tables classification, by_seed and differences as CSV.

        Parameters
        ----------
        output_directory : str or Path
            It is created if necessary. Files with these names are replaced.

        Raises
        ------
        CdonbdError
            If the directory cannot be written to.
        """
        from cdonbd_lib.report import plots

        with plots.apply_theme():
            images, _ = plots.render_figure(self.plot_leaderboard())
        files = {
            "leaderboard.csv": to_csv(self.leaderboard),
            "leaderboard.tex": to_latex(self.format_leaderboard(), self.describe_leaderboard(), "leaderboard"),
            "leaderboard.svg": images["svg"].decode(),
            "classification.csv": to_csv(self.table),
            "by_seed.csv": to_csv(self.by_seed),
            "differences.csv": to_csv(self.differences),
        }
        try:
            for name, text in files.items():
                write_text(text, Path(output_directory).expanduser() / name, private=False)
        except OSError as error:
            raise CdonbdError(f"Cannot write to the directory {output_directory}: {error.strerror}.") from None


def compare(
    methods: Mapping[Any, Any],
    cohorts: Any,
    seeds: int = 10,
    classifier: Any = None,
    random_state: int = 0,
    n_jobs: Jobs = -1,
    choose: bool = False,
    positive: str | None = None,
    covariates: Sequence[str] | None = None,
) -> Benchmark:
    """Cross-validate each method on each cohort, and rank the methods.

    A method with class templates runs under three protocols: leak-free, with templates from the training fold;
    templates from all subjects; and templates from all subjects with permuted labels. Any other is only leak-free.

    Parameters
    ----------
    methods : dict
        Maps a name to one of these:

        - a `CDONBD`, or a pipeline that starts with one. The seed replaces its `random_state`.
        - a function of (connectome, seed) that returns an array, or a dict of arrays that are compared under their
          keys. Features are computed once per scan and seed.
        - a scikit-learn classifier of connectomes, or (classifier, "series") for one of time series, as in `evaluate`.
        - the name of a built-in method.

        A method is skipped on a cohort that lacks its inputs.
    cohorts : str, Cohort, BinaryTask, or a list of them
        Names of built-in cohorts, "all" for the default real ones, loaded cohorts, or tasks. A cohort gives one task
        per pair of groups.
    seeds : int, default=10
        Number of random seeds. Each seed has its own folds.
    classifier : scikit-learn classifier, optional
        Replaces `TemplateClassifier` after a `CDONBD` or a function. It receives one row of features per scan.
    random_state : int, default=0
        The first random seed, from which the others are derived.
    n_jobs : int, default=-1
        Number of parallel workers; -1 uses all cores.
    choose : bool, default=False
        Whether to add a method that selects one of `methods` by cross-validation within each training fold.
    positive : str, optional
        The group that is the positive class, as in `evaluate`.
    covariates : list of str, optional
        Columns of the participants table to adjust for, as in `evaluate`: None for the default ones, [] for none.

    Returns
    -------
    Benchmark
        The ranking in `leaderboard`, the metrics in `table`, and the paired differences in `differences`.

    Raises
    ------
    CdonbdError
        If an argument is invalid, or a method returns features that are not finite or differ in shape.

    Examples
    --------
    >>> from cdonbd_lib import compare, extract_edges, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> result = compare({"edges": lambda z, seed: extract_edges(z)}, cohort, seeds=2, n_jobs=1)
    >>> result.table[["templates", "labels"]].to_numpy().tolist()
    [['train', 'true'], ['all', 'true'], ['all', 'shuffled']]
    """
    check_integer("seeds", seeds, 1)
    method_set = MethodSet.from_arguments(methods, classifier, choose)
    tasks = collect_tasks(cohorts, positive, covariates, random_state)
    return Benchmark(compare_methods(method_set, tasks, generate_seeds(random_state, seeds), n_jobs, choose))
