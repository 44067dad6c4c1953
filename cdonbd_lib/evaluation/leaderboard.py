"""The ranking of methods by their leak-free AUC over several tasks."""

from collections import Counter
from typing import Any

import pandas as pd

from cdonbd_lib.evaluation.comparison import Comparison, pool_differences
from cdonbd_lib.evaluation.covariates import CONFOUNDS
from cdonbd_lib.evaluation.metrics import Bootstrap
from cdonbd_lib.evaluation.task import BinaryTask


def get_ranking_metric(task: BinaryTask) -> str:
    """Return the column by which methods are ranked on `task`: the adjusted AUC wherever it exists."""
    return "adjusted_auc" if task.adjustment.is_applicable else "auc"


def build_task_headers(tasks: list[BinaryTask]) -> dict[BinaryTask, str]:
    """Name each task by its cohort, with its groups if the cohort has several tasks, and a number if still needed."""
    n_tasks = Counter(task.cohort.name for task in tasks)
    occurrences: Counter[str] = Counter()
    columns = {}
    for task in tasks:
        name = task.cohort.name if n_tasks[task.cohort.name] == 1 else f"{task.cohort.name}: {task.name}"
        occurrences[name] += 1
        columns[task] = name if occurrences[name] == 1 else f"{name} ({occurrences[name]})"
    return columns


def select_ranked_tasks(tasks: list[BinaryTask]) -> list[BinaryTask]:
    """Select the tasks that count in the ranking: not those whose groups a covariate determines, unless all are so."""
    return [task for task in tasks if not task.adjustment.non_identifiability_reason] or tasks


def build_leaderboard(comparison: Comparison) -> pd.DataFrame:
    """Return a row per method, ranked by its mean difference in AUC from the best method.

    The best method has the highest mean AUC among those that ran on the most tasks. A difference is paired by subject
    and averaged over the tasks that have both methods, so a method does not gain by skipping a hard task. A method that
    lacks one of the best method's tasks has no rank, and is listed last.
    """
    aucs: dict[Any, dict[BinaryTask, Bootstrap]] = {}
    for result in comparison.results:
        if result.method != CONFOUNDS:
            aucs.setdefault(result.method, {})[result.task] = result.compute_bootstrap(get_ranking_metric(result.task))
    ranked_tasks = select_ranked_tasks(comparison.tasks)

    def compute_sort_key(by_task: dict[BinaryTask, Bootstrap]) -> tuple[int, float]:
        values = [by_task[task].value for task in ranked_tasks if task in by_task]
        return len(values), sum(values)

    best = max(aucs.values(), key=compute_sort_key, default={})
    columns = build_task_headers(comparison.tasks)
    rows = []
    for method, by_task in aucs.items():
        differences = {
            task: by_task[task].subtract(best[task]) for task in ranked_tasks if task in by_task and task in best
        }
        row = {
            "method": method,
            **{columns[task]: auc.value for task, auc in by_task.items()},
            "tasks": len(differences),
        }
        if by_task is best:
            row["difference"] = 0.0
        elif differences:
            row |= pool_differences(differences).to_columns("difference")
        rows.append(row)
    names = ["method", *columns.values(), "tasks", "difference", "difference_low", "difference_high"]
    table = pd.DataFrame(rows, columns=names)
    rank = table["difference"].where(table["tasks"] == table["tasks"].max()).rank(method="min", ascending=False)
    table.insert(0, "rank", rank.astype("Int64"))
    table = table.sort_values(["rank", "difference"], ascending=[True, False])
    return table.reset_index(drop=True)
