"""Localization of group differences: to regions, by CDON-BD's node distances, and to edges."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import fdrcorrection
from statsmodels.stats.weightstats import ttest_ind

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib.evaluation.cache import get_or_compute
from cdonbd_lib.evaluation.metrics import compute_permutation_p
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.matrices import build_subject_averager, extract_edges, flatten
from cdonbd_lib.model.templates import compute_cosine_distance

ALPHA = 0.05
PERMUTATION = "permutation"
T_TEST = "t-test"
TOP_EDGE_FRACTION = 0.05  # the fraction of edges that count as the strongest of a fold
POOLED_NULL_SIZE = 20_000_000  # n_edges * n_permutations, with n_permutations clipped to [99, 399]


class RegionStatistics(NamedTuple):
    """One value per region. `score` ranks regions with tied p-values, which are common at the minimum p-value."""

    score: FloatArray  # in standard deviations of the null distribution
    p: FloatArray


def run_permutation_tests(vectors: FloatArray, y_true: BoolArray, permutations: BoolArray) -> RegionStatistics:
    """Test each region's node distance between the two templates, which are recomputed for each of `permutations`."""
    total = vectors.sum(axis=0)
    batches = np.array_split(np.vstack([y_true, permutations]), 1 + len(permutations) * total.size // 2_000_000)
    positive_sums = (np.tensordot(labels, vectors, 1) for labels in batches)
    distances = np.vstack([compute_cosine_distance(sums, total - sums) for sums in positive_sums])
    observed = distances[0]
    null = distances[1:]
    z_scores = (observed - null.mean(axis=0)) / np.maximum(null.std(axis=0), 1e-12)
    return RegionStatistics(z_scores, compute_permutation_p(observed, null))


def run_t_tests(vectors: FloatArray, y_true: BoolArray, template: FloatArray) -> RegionStatistics:
    """Run a two-sample t-test per region on the two groups' node distances to `template`."""
    distances = compute_cosine_distance(vectors, template)
    t, p, _ = ttest_ind(distances[y_true], distances[~y_true])
    return RegionStatistics(np.nan_to_num(np.abs(t)), np.nan_to_num(p, nan=1))


def get_region_permutations(task: BinaryTask, quick: bool) -> BoolArray:
    """Return the cached label permutations of the region test: enough for a single region to pass the FDR."""
    n_permutations = max(1000 if quick else 5000, 25 * len(task.cohort.regions)) - 1
    task = task.exchangeable
    key = "region permutations", task.key, task.by_site, n_permutations
    return get_or_compute(key, lambda: {"labels": task.adjustment.permute_labels(n_permutations)})["labels"]


def build_region_table(task: BinaryTask, quick: bool = False) -> pd.DataFrame:
    """Run the permutation test, and the t-test against each group's template with true and with permuted labels.

    The permutation test permutes families as units, conditionally on the covariates.
    """
    regions = task.cohort.regions
    permutations = get_region_permutations(task, quick)
    vectors = _average_subject_vectors(task.exchangeable)

    def build_rows(test: str, template: str, labels: str, statistics: RegionStatistics) -> pd.DataFrame:
        columns = {**task.columns, "test": test, "template": template, "labels": labels, "region": regions}
        return pd.DataFrame({**columns, **statistics._asdict(), "p_fdr": fdrcorrection(statistics.p)[1]})

    tables = [
        build_rows(PERMUTATION, "both", "true", run_permutation_tests(vectors, task.subject_labels, permutations))
    ]
    permuted_labels = task.permute_labels(0, 1)[0, task.first_scan_indices]
    for labels, y in ("true", task.subject_labels), ("shuffled", permuted_labels):
        for group, in_group in (task.negative, ~y), (task.positive, y):
            tables.append(build_rows(T_TEST, group, labels, run_t_tests(vectors, y, vectors[in_group].mean(axis=0))))
    return pd.concat(tables, ignore_index=True)


def compute_held_out_distances(task: BinaryTask) -> pd.DataFrame:
    """Compute each subject's node distances to each group's out-of-fold template, with one column per region."""
    vectors = _average_subject_vectors(task.exchangeable)
    folds = task.subject_folds[0]
    subjects = task.participants.iloc[task.first_scan_indices][["participant_id", "group"]]
    tables = []
    for group in (task.positive, task.negative):
        in_group = (subjects["group"] == group).to_numpy()
        distances = np.empty(vectors.shape[:2])
        for fold in np.unique(folds):
            template = vectors[in_group & (folds != fold)].mean(axis=0)
            distances[folds == fold] = compute_cosine_distance(vectors[folds == fold], template)
        keys = subjects.assign(task=task.name, template=group)
        tables.append(pd.concat([keys, pd.DataFrame(distances, keys.index, task.cohort.regions)], axis=1))
    return pd.concat(tables, ignore_index=True)


def _average_subject_vectors(task: BinaryTask) -> FloatArray:
    """Average each subject's representations. Scan counts must be equal, since a mean of more scans is less noisy."""
    averaged = build_subject_averager(task.subject_codes) @ flatten(task.representations)
    return averaged.reshape(-1, *task.representations.shape[1:])


def _average_subject_edges(task: BinaryTask) -> FloatArray:
    return build_subject_averager(task.subject_codes) @ extract_edges(task.cohort.connectomes)[task.rows]


def compute_haufe_pattern(features: FloatArray, scores: FloatArray, design: FloatArray) -> FloatArray:
    """Compute each feature's covariance with the standardized residuals of `scores` regressed on `design`.

    A model's weights also cancel noise, so an uninformative edge can have a large weight. This activation pattern
    (Haufe et al. 2014) shows the edges that covary with the score.
    """
    residuals = scores - design @ np.linalg.lstsq(design, scores)[0]
    return residuals @ features / len(residuals) / max(residuals.std(), 1e-12)


def compute_edge_p_values(task: BinaryTask) -> FloatArray:
    """Compute two-sided p-values for each edge's partial correlation with the group, given the covariates.

    Each statistic is standardized by its own permutations, which respect covariates and families. The null values of
    all edges are then pooled, to resolve the small p-values that a correction over thousands of edges requires.
    """
    adjustment = task.exchangeable.adjustment
    edges = _average_subject_edges(task.exchangeable)
    if adjustment.non_identifiability_reason:
        return np.full(edges.shape[1], np.nan)
    cases = adjustment.complete_cases
    design = adjustment.design[cases]
    n_permutations = int(np.clip(POOLED_NULL_SIZE // edges.shape[1], 99, 399))
    labels = np.vstack([adjustment.y_true, adjustment.permute_labels(n_permutations)])
    edge_residuals, label_residuals = (
        (values - design @ (np.linalg.pinv(design, 1e-10) @ values)).astype(np.float32)
        for values in (edges[cases], labels.T[cases])
    )
    statistics = (label_residuals / np.maximum(np.linalg.norm(label_residuals, axis=0), 1e-6)).T @ edge_residuals
    z_scores = np.abs(statistics - statistics.mean(axis=0)) / np.maximum(statistics.std(axis=0), 1e-12)
    return 1 - np.searchsorted(np.sort(z_scores, axis=None), z_scores[0] - 1e-5) / z_scores.size


def build_edge_table(task: BinaryTask, fitted_scores: FloatArray) -> pd.DataFrame:
    """Return one row per edge, strongest first, with its mean pattern over the first repeat's models and its p-value.

    `fitted_scores` has each fold's model's score of every scan, shape (n_models, n_scans).
    """
    p = compute_edge_p_values(task)
    adjustment = task.adjustment
    edges = _average_subject_edges(task)
    design = adjustment.design if adjustment.is_applicable else np.ones((len(edges), 1))
    cases = adjustment.complete_cases if adjustment.is_applicable else np.arange(len(edges))
    folds = task.subject_folds[0]
    training_sets = [cases[folds[cases] != fold] for fold in np.unique(folds)]
    by_fold = zip(fitted_scores @ build_subject_averager(task.subject_codes).T, training_sets, strict=False)
    patterns = np.array([compute_haufe_pattern(edges[rows], scores[rows], design[rows]) for scores, rows in by_fold])
    mean_pattern = patterns.mean(axis=0)
    has_same_sign = np.sign(patterns) == np.sign(mean_pattern)
    is_top_edge = np.abs(patterns) >= np.quantile(np.abs(patterns), 1 - TOP_EDGE_FRACTION, axis=1, keepdims=True)
    regions = np.array(task.cohort.regions)
    first_indices, second_indices = np.triu_indices(len(regions), 1)
    table = pd.DataFrame(
        {
            "task": task.name,
            "region_1": regions[first_indices],
            "region_2": regions[second_indices],
            "pattern": mean_pattern,
            "stronger_in": np.where(mean_pattern > 0, task.positive, task.negative),
            "same_sign": has_same_sign.mean(axis=0),
            "stability": (has_same_sign & is_top_edge).mean(axis=0),
            "p": p,
            "p_fdr": p if np.isnan(p).any() else fdrcorrection(p)[1],
        }
    )
    return table.iloc[np.argsort(-np.abs(mean_pattern), kind="stable")].reset_index(drop=True)


def build_network_table(edge_table: pd.DataFrame, network_by_region: dict[str, str]) -> pd.DataFrame:
    """Average the patterns of `edge_table` within and between networks."""
    networks = edge_table[["region_1", "region_2"]].map(network_by_region.__getitem__).to_numpy(str)
    first, second = np.sort(networks, axis=1).T
    grouped = edge_table.assign(network_1=first, network_2=second).groupby(["task", "network_1", "network_2"])
    return grouped["pattern"].agg(edges="size", pattern="mean").reset_index()
