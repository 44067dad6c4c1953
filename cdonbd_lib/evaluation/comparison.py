"""The results of several methods over cohorts and random seeds, and their paired differences."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from cdonbd_lib.datasets.manifest import COHORTS, read_manifest
from cdonbd_lib.evaluation.adjustment import ADJUSTED_AUC_COLUMNS
from cdonbd_lib.evaluation.evaluate import summarize_view_shares
from cdonbd_lib.evaluation.metrics import Difference
from cdonbd_lib.evaluation.registry import FUSED
from cdonbd_lib.evaluation.result import SEED_COLUMNS, CrossValidationResult, Differences
from cdonbd_lib.evaluation.task import BinaryTask

POOLED = "pooled"


@dataclass(frozen=True, eq=False)
class Comparison:
    """One result per task, method and random seed. `Benchmark`, the result of `compare`, documents the attributes."""

    per_seed_results: list[CrossValidationResult]

    def __add__(self, other: Comparison) -> Self:
        return type(self)(self.per_seed_results + other.per_seed_results)

    def __repr__(self) -> str:
        """Format the table, with the adjusted AUC first if a task has covariates, and list those covariates."""
        adjusted_tasks = [task for task in self.tasks if task.adjustment.names]
        adjusted_columns = ADJUSTED_AUC_COLUMNS if adjusted_tasks else []
        key_columns = ["cohort", "task", "method", "templates", "labels", "n"]
        table = self.table[[*key_columns, *adjusted_columns, "acc", "acc_min", "acc_max", "auc"]]
        if adjusted_tasks:
            table = table.rename(columns={"acc": "raw_acc", "auc": "raw_auc"})
        lines = [table.to_string(index=False, float_format="{:.3f}".format, na_rep="")]
        for task in adjusted_tasks:
            if reason := task.adjustment.non_identifiability_reason:
                lines.append(f"{task.title}: {reason}, so the raw metrics are not evidence of a group difference.")
            else:
                lines.append(f"{task.title}: adjusted for {', '.join(task.adjustment.headers)}.")
        return "\n".join(lines)

    @cached_property
    def results(self) -> list[CrossValidationResult]:
        """One result per task and method, with the seeds as additional repeats."""
        grouped: dict[Any, list[CrossValidationResult]] = {}
        for result in self.per_seed_results:
            grouped.setdefault((result.task, result.method), []).append(result)
        return list(map(CrossValidationResult.stack, grouped.values()))

    @property
    def tasks(self) -> list[BinaryTask]:
        """The distinct tasks, in order of evaluation."""
        return list(dict.fromkeys(result.task for result in self.results))

    @property
    def methods(self) -> list[Any]:
        """The distinct method names, in order of evaluation."""
        return list(dict.fromkeys(result.method for result in self.results))

    def select(self, *methods: Any) -> Self:
        """Return the comparison restricted to the method names `methods`."""
        return type(self)([result for result in self.per_seed_results if result.method in methods])

    def get_result(self, method: Any, task: BinaryTask | None) -> CrossValidationResult | None:
        """Return the result of `method` on `task`, or None if there is none."""
        return next((result for result in self.results if result.method == method and result.task is task), None)

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per task, method and protocol, averaged over the seeds."""
        return pd.DataFrame(row for result in self.results for row in result.to_rows())

    @cached_property
    def by_seed(self) -> pd.DataFrame:
        """One row per task, method, protocol and seed."""
        rows = (row | {"seed": result.seeds[0]} for result in self.per_seed_results for row in result.to_rows())
        return pd.DataFrame(rows).drop(columns=SEED_COLUMNS)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The leak-free metrics of each method minus those of each later one, paired by subject."""
        return self._build_difference_table(combinations(self.methods, 2))

    def compute_differences(self, method: Any) -> pd.DataFrame:
        """Return the table `differences` for `method` minus every other method."""
        return self._build_difference_table((method, other) for other in self.methods if other != method)

    def _build_difference_table(self, pairs: Iterable[tuple[Any, Any]]) -> pd.DataFrame:
        rows = []
        for method, other in pairs:
            for task_columns, differences in self._iter_differences(method, other):
                row = {**task_columns, "method": method, "against": other}
                for metric in ("acc", "auc"):
                    difference = differences[metric]
                    row |= {metric: difference.first, f"their_{metric}": difference.second}
                    row |= difference.to_columns(f"{metric}_difference")
                rows.append(row | differences["adjusted_auc"].to_columns("adjusted_difference"))
        return pd.DataFrame(rows)

    def _iter_differences(self, method: Any, other: Any) -> Iterator[tuple[dict[str, object], Differences]]:
        """Yield the key columns and the differences for each task that has both methods, then for their mean."""
        by_task = {}
        for task in self.tasks:
            if (first := self.get_result(method, task)) and (second := self.get_result(other, task)):
                by_task[task] = differences = first.subtract(second)
                if not task.adjustment.names:
                    differences["adjusted_auc"] = differences["auc"]
                yield task.columns, differences
        if len(by_task) > 1:
            means = {name: pool_differences({task: by_task[task][name] for task in by_task}) for name in differences}
            yield {"cohort": POOLED, "task": ""}, means

    @property
    def views(self) -> pd.DataFrame:
        """The share of each view in Fused CDON, per task."""
        tables = [summarize_view_shares(fused.task, fused.details) for fused in self.results if fused.method == FUSED]
        return pd.concat(tables, ignore_index=True)


def pool_differences(differences: Mapping[BinaryTask, Difference]) -> Difference:
    """Average `differences` over tasks. Tasks of one study may share subjects, so their errors add linearly."""
    study_errors: dict[str, float] = {}
    for task, difference in differences.items():
        name = task.cohort.name
        study = read_manifest(name).study if name in COHORTS else name
        study_errors[study] = study_errors.get(study, 0) + difference.error
    firsts, seconds, _ = zip(*differences.values(), strict=True)
    error = np.linalg.norm(list(study_errors.values())) / len(differences)
    return Difference(float(np.mean(firsts)), float(np.mean(seconds)), float(error))
