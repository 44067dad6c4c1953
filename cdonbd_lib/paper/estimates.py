"""Estimates of the quantities in the paper's claims, with 95% confidence intervals."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

from cdonbd_lib.evaluation.comparison import pool_differences
from cdonbd_lib.evaluation.metrics import (
    Z_95,
    Predictions,
    compute_accuracy,
    compute_auc,
    compute_newcombe_interval,
    compute_paired_difference,
    compute_weighted_auc,
    compute_wilson_interval,
    summarize_predictions,
)
from cdonbd_lib.evaluation.result import CrossValidationResult, EvaluationProtocol
from cdonbd_lib.evaluation.task import BinaryTask

HEMISPHERE_PATTERN = r"_[LR]$|^(?:ctx-)?[lr]h[-_]|^(?:Left|Right)[- ]"  # in the names of the built-in atlases


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval. `Estimate()` denotes an undefined quantity."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    ceiling_margin: float = np.inf  # for a gain: 1 minus the accuracy of the baseline
    seed_error: float = 0.0  # standard error of the mean over seeds, with the subjects fixed

    def shift(self, n_errors: float) -> Estimate:
        """Shift the estimate and its interval by `n_errors` times `seed_error`."""
        offset = n_errors * self.seed_error
        return self._replace(value=self.value + offset, low=self.low + offset, high=self.high + offset)


class Evidence(NamedTuple):
    """Estimates of one quantity under each evaluation protocol, on one task or pooled over several."""

    tasks: Sequence[BinaryTask]
    estimates: Mapping[EvaluationProtocol, Estimate]
    note: str = ""

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one table row per protocol."""
        return [
            {
                "templates": protocol.templates,
                "labels": protocol.labels,
                "gain": estimate.value,
                "gain_low": estimate.low,
                "gain_high": estimate.high,
            }
            for protocol, estimate in self.estimates.items()
        ]


def _compute_seed_error(values: Sequence[np.ndarray]) -> float:
    """Average `values`, shape (n_results, n_seeds), over results and return the standard error over seeds."""
    means = np.mean(values, axis=0)
    return float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else 0.0


def _compute_metric_by_seed(predictions: Predictions, metric: str) -> np.ndarray:
    if metric == "auc":
        return compute_auc(predictions)
    y_true = predictions.y_true
    is_correct = (predictions.scores > 0) == y_true
    return is_correct.mean(axis=1, where={"sen": y_true, "spe": ~y_true}.get(metric, True))


def estimate_metric(samples: Sequence[Predictions], metric: str = "acc") -> Estimate:
    """Average `metric` over subsamples of subjects. They overlap, so the interval is that of one subsample."""
    summaries = list(map(summarize_predictions, samples))
    value, low, high = (
        float(np.mean([summary[metric + suffix] for summary in summaries])) for suffix in ("", "_low", "_high")
    )
    seed_error = _compute_seed_error([_compute_metric_by_seed(predictions, metric) for predictions in samples])
    return Estimate(value, low, high, seed_error=seed_error)


def estimate_paired_gain(pairs: Mapping[BinaryTask, tuple[Sequence[Predictions], Sequence[Predictions]]]) -> Estimate:
    """Estimate the mean accuracy of candidates minus that of baselines, paired by subject and pooled over tasks.

    `pairs` maps each task to the predictions of (candidates, baselines).
    """
    differences = {
        task: compute_paired_difference(Predictions.stack(candidates), Predictions.stack(baselines), "acc")
        for task, (candidates, baselines) in pairs.items()
    }
    pooled = pool_differences(differences)
    seed_errors = [
        _compute_seed_error([compute_accuracy(predictions) for methods in side for predictions in methods])
        for side in zip(*pairs.values(), strict=True)
    ]
    return Estimate(pooled.value, *pooled.interval, 1 - pooled.second, float(np.linalg.norm(seed_errors)))


def estimate_minimum_gain(gains: Sequence[Estimate]) -> Estimate:
    """Estimate the minimum of `gains`, which is the gain over the best of several baselines.

    The minimum is above a value only if every gain is, so the lower bounds need no correction. It is below a value
    if any gain is, which among many happens by chance, so the upper bounds get a Bonferroni correction.
    """
    inflation = norm.isf(0.025 / len(gains)) / Z_95
    values, lows, highs, ceiling_margins, seed_errors = np.transpose(gains)
    high = (values + inflation * (highs - values)).min()
    return Estimate(values.min(), lows.min(), high, ceiling_margins.min(), seed_errors[values.argmin()])


def estimate_unpaired_gain(first: Estimate, second: Estimate) -> Estimate:
    """Estimate `first` minus `second`, two accuracies on different subjects, by Newcombe's square-and-add method."""
    value = first.value - second.value
    lower_error = np.hypot(first.value - first.low, second.high - second.value)
    upper_error = np.hypot(first.high - first.value, second.value - second.low)
    seed_error = np.hypot(first.seed_error, second.seed_error)
    return Estimate(value, value - lower_error, value + upper_error, 1 - second.value, seed_error)


def estimate_proportion(count: int, total: int) -> Estimate:
    """Estimate `count` / `total` with a Wilson interval. The estimate is undefined if `total` is 0."""
    return Estimate(count / total, *compute_wilson_interval(count / total, total)) if total else Estimate()


def estimate_clustered_proportion(outcomes: pd.Series, clusters: pd.Series) -> Estimate:
    """Estimate the proportion of true `outcomes`, which are correlated within `clusters` of equal size.

    The Wilson interval uses the effective sample size, which lies between the number of clusters and of outcomes.
    """
    proportion = float(outcomes.mean())
    cluster_means = outcomes.groupby(clusters).mean()
    n_clusters = len(cluster_means)
    effective_size = float(n_clusters)
    if n_clusters > 1 and (variance := cluster_means.var() / n_clusters) > 0:
        effective_size = np.clip(proportion * (1 - proportion) / variance, n_clusters, len(outcomes))
    return Estimate(proportion, *compute_wilson_interval(proportion, effective_size))


def estimate_rank_auc(scores: pd.Series, named_regions: Collection[str]) -> Estimate:
    """Estimate the probability that a named region has a higher score than another. `scores` is indexed by region.

    Homologous regions have similar scores, so each left-right pair is averaged and counts once.
    """
    pairs = scores.index.str.replace(HEMISPHERE_PATTERN, "", regex=True)
    pair_scores = scores.groupby(pairs).mean().to_numpy()
    is_named = pd.Series(scores.index.isin(named_regions)).groupby(pairs).any().to_numpy()
    if is_named.all() or not is_named.any():
        return Estimate()
    auc = compute_weighted_auc(is_named, pair_scores, np.ones(len(is_named)), None).item()
    return Estimate(auc, *compute_newcombe_interval(auc, int(is_named.sum()), int((~is_named).sum())))


def estimate_lower_bound(count: int) -> Estimate:
    """Wrap a `count` of significant regions. The test may have missed others, so there is no upper bound."""
    return Estimate(count, count)


def collect_metric_evidence(results: Iterable[CrossValidationResult | None], metric: str = "acc") -> Evidence | None:
    """Average `metric` over `results` under each protocol. Return None if there is no result."""
    if not (available := list(filter(None, results))):
        return None
    estimates = {
        protocol: estimate_metric([result.predictions_by_protocol[protocol] for result in available], metric)
        for protocol in EvaluationProtocol
    }
    return Evidence([available[0].task], estimates)


def collect_gain_evidence(
    candidates: Sequence[CrossValidationResult],
    baselines: Sequence[CrossValidationResult],
    tasks: Iterable[BinaryTask | None],
) -> Evidence | None:
    """Estimate the mean accuracy of `candidates` minus that of `baselines`, pooled over their shared `tasks`."""
    evaluated_tasks = {result.task for result in candidates} & {result.task for result in baselines}
    shared_tasks = [task for task in tasks if task and task in evaluated_tasks]
    if not shared_tasks:
        return None
    estimates = {}
    for protocol in EvaluationProtocol:
        pairs = {
            task: (_select_predictions(candidates, task, protocol), _select_predictions(baselines, task, protocol))
            for task in shared_tasks
        }
        estimates[protocol] = estimate_paired_gain(pairs)
    return Evidence(shared_tasks, estimates)


def _select_predictions(
    results: Sequence[CrossValidationResult], task: BinaryTask, protocol: EvaluationProtocol
) -> list[Predictions]:
    """Select the predictions of `results` on `task`. A method without templates is leak-free under every protocol."""
    return [
        result.predictions_by_protocol.get(protocol, result.predictions_by_protocol[EvaluationProtocol.LEAK_FREE])
        for result in results
        if result.task is task
    ]


def select_minimum_evidence(gains: Iterable[Evidence | None]) -> Evidence | None:
    """Estimate the minimum of `gains` on the same subjects under each protocol. Return None if there is no gain."""
    if not (available := list(filter(None, gains))):
        return None
    estimates = {
        protocol: estimate_minimum_gain([gain.estimates[protocol] for gain in available])
        for protocol in EvaluationProtocol
    }
    return Evidence(available[0].tasks, estimates)


def collect_minimum_gain_evidence(
    candidates: Sequence[CrossValidationResult], baselines: Iterable[CrossValidationResult], task: BinaryTask | None
) -> Evidence | None:
    """Estimate the gain of `candidates` over the best of `baselines` on `task`."""
    return select_minimum_evidence(collect_gain_evidence(candidates, [baseline], [task]) for baseline in baselines)
