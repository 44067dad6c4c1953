"""The evaluation protocols, and the result type that `compare` and `evaluate` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from cdonbd_lib.evaluation.adjustment import UNADJUSTED_SUMMARY
from cdonbd_lib.evaluation.cache import Arrays
from cdonbd_lib.evaluation.covariates import CONFOUNDS
from cdonbd_lib.evaluation.metrics import Bootstrap, Difference, Predictions, compute_accuracy, summarize_predictions
from cdonbd_lib.evaluation.task import BinaryTask

NESTED_SELECTION = "Nested choice among all"
SEED_COLUMNS = ["seeds", "acc_min", "acc_max"]  # they summarize several seeds

Differences = dict[str, Difference]


class EvaluationProtocol(Enum):
    """The subjects that the class templates average, and the labels that are used."""

    LEAK_FREE = "train", "true", "Leak-free", "leak_free_acc"
    ALL_SUBJECTS = "all", "true", "All-subject templates", "all_subject_acc"
    SHUFFLED = "all", "shuffled", "All-subject templates, shuffled labels", "shuffled_acc"

    def __init__(self, templates: str, labels: str, title: str, column: str) -> None:
        self.templates = templates
        self.labels = labels
        self.title = title
        self.column = column  # the name of its accuracy column in a table of all three protocols

    @classmethod
    def from_columns(cls, templates: object, labels: object) -> EvaluationProtocol:
        """Return the protocol of a table row. A method without templates is leak-free."""
        if templates != "all":
            return cls.LEAK_FREE
        return cls.SHUFFLED if labels == "shuffled" else cls.ALL_SUBJECTS

    def select_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of a classification `table` that belong to this protocol."""
        protocols = map(self.from_columns, table["templates"], table["labels"], strict=True)
        return table.loc[[protocol is self for protocol in protocols]]


def add_protocol_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return a classification `table` with the title of each row's protocol in the column `protocol`."""
    protocols = map(EvaluationProtocol.from_columns, table["templates"], table["labels"], strict=True)
    return table.assign(protocol=[protocol.title for protocol in protocols])


@dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """The out-of-fold scores of one method on one task, under each of the method's protocols."""

    task: BinaryTask
    method: Any  # the method name
    seeds: tuple[int, ...]
    predictions_by_protocol: dict[EvaluationProtocol, Predictions]
    details: Arrays  # columns that describe the fits, concatenated over the folds
    has_templates: bool = True
    description: str = ""
    p_values: dict[str, float] = field(default_factory=dict)  # before correction for multiple tasks

    @classmethod
    def stack(cls, results: Sequence[Self]) -> Self:
        """Concatenate the results of several seeds, as additional repeats."""
        first = results[0]
        predictions = {
            protocol: Predictions.stack([result.predictions_by_protocol[protocol] for result in results])
            for protocol in first.predictions_by_protocol
        }
        details = {name: np.concatenate([result.details[name] for result in results]) for name in first.details}
        seeds = tuple(seed for result in results for seed in result.seeds)
        return replace(first, seeds=seeds, predictions_by_protocol=predictions, details=details)

    @property
    def predictions(self) -> Predictions:
        """The leak-free predictions."""
        return self.predictions_by_protocol[EvaluationProtocol.LEAK_FREE]

    @property
    def is_adjusted(self) -> bool:
        """Whether the leak-free AUC has a covariate-adjusted counterpart."""
        return self.task.adjustment.is_applicable and self.method != CONFOUNDS

    def to_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row of the classification table for each protocol."""
        for protocol, predictions in self.predictions_by_protocol.items():
            is_adjusted = self.is_adjusted and protocol is EvaluationProtocol.LEAK_FREE
            accuracy_by_seed = compute_accuracy(predictions).reshape(len(self.seeds), -1).mean(axis=1)
            yield {
                **self.task.columns,
                "method": self.method,
                "templates": protocol.templates if self.has_templates else "",
                "labels": protocol.labels,
                **summarize_predictions(predictions),
                **(self.task.adjustment.summarize(predictions) if is_adjusted else UNADJUSTED_SUMMARY),
                "scans": len(self.task.y_true),
                "seeds": len(self.seeds),
                "acc_min": accuracy_by_seed.min(),
                "acc_max": accuracy_by_seed.max(),
                **({"chosen": self.details["chosen"].mean()} if "chosen" in self.details else {}),
            }

    def subtract(self, other: Self) -> Differences:
        """Return the paired leak-free differences in "acc", "auc" and "adjusted_auc", which is NaN if undefined."""
        metrics = ["acc", "auc", "adjusted_auc"] if self.is_adjusted and other.is_adjusted else ["acc", "auc"]
        differences = {name: self.compute_bootstrap(name).subtract(other.compute_bootstrap(name)) for name in metrics}
        return {"adjusted_auc": Difference(np.nan, np.nan, np.nan)} | differences

    def compute_bootstrap(self, metric: str) -> Bootstrap:
        """Resample the leak-free "acc", "auc" or "adjusted_auc". All results of a task share their resamples."""
        if metric not in self._bootstraps:
            adjustment = self.task.adjustment
            if metric == "adjusted_auc":
                stratified = adjustment.attach_strata(self.predictions)
                bootstrap = Bootstrap.from_predictions(stratified, "auc", self.task.seed, adjustment.weights)
            else:
                bootstrap = Bootstrap.from_predictions(self.predictions, metric, self.task.seed)
            self._bootstraps[metric] = bootstrap
        return self._bootstraps[metric]

    @cached_property
    def _bootstraps(self) -> dict[str, Bootstrap]:
        return {}
