"""Out-of-fold scores of a method, and permutation tests that refit it for each label permutation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import clone, config_context
from sklearn.utils.validation import has_fit_parameter

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, FoldScores, IntArray, Scorer, Split
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, limit_blas_threads, parallel_map
from cdonbd_lib.evaluation.cache import Arrays, Key, get_or_compute
from cdonbd_lib.evaluation.metrics import Predictions, compute_auc, compute_permutation_p, compute_weighted_auc
from cdonbd_lib.evaluation.result import CrossValidationResult, EvaluationProtocol
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.base import compute_decision_scores
from cdonbd_lib.model.matrices import select_balanced_scans

ScorerFactory = Callable[[BinaryTask], Scorer]


class Method(NamedTuple):
    """A classifier, in the form that `cross_validate` runs."""

    name: Any
    description: str
    build_scorer: ScorerFactory  # precomputes the features that depend on a single scan
    get_missing_inputs: Callable[[BinaryTask], str] = lambda task: ""
    status: str = "measured"  # or "adapted", if little more than an abstract describes the original
    build_batched_scorer: ScorerFactory | None = None  # faster on many label permutations
    is_builtin: bool = True  # implies that it is thread-safe and that its results can be cached
    has_templates: bool = False
    protocols: tuple[EvaluationProtocol, ...] = (EvaluationProtocol.LEAK_FREE,)  # its scorer receives labels for each
    cache_key: Key = ()  # identifies the method if its name does not


def get_missing_series(task: BinaryTask) -> str:
    """Return "time series" if the cohort of `task` has none, otherwise ""."""
    return "time series" if task.cohort.series is None else ""


def cross_validate(
    method: Method, task: BinaryTask, permutations: PermutationSet | None = None
) -> CrossValidationResult:
    """Score `method` on the folds of `task`. `permutations` adds p-values for a method that is only leak-free."""
    labels = np.tile(task.y_true, (len(task.folds), len(method.protocols), 1))  # (n_repeats, n_protocols, n_scans)
    if EvaluationProtocol.SHUFFLED in method.protocols:
        permuted = [task.permute_labels(repeat, 1)[0] for repeat in range(len(task.folds))]
        labels[:, method.protocols.index(EvaluationProtocol.SHUFFLED)] = permuted

    p_values = {}
    if permutations and permutations.task is task and not method.build_batched_scorer:
        # The first repeat fits the true and the permuted labels together, since they share most of the computation.
        details = _predict_with_cache(method, method.build_scorer, task, [permutations.labels, *labels[1:]])
        first_repeat, later_repeats = np.split(details.pop("scores"), [len(permutations.labels)])
        scores = np.vstack([first_repeat[:1], later_repeats])
        p_values = permutations.compute_p_values(first_repeat)
    else:
        details = _predict_with_cache(method, method.build_scorer, task, list(labels))
        scores = details.pop("scores")
        if permutations:
            build_scorer = method.build_batched_scorer or method.build_scorer
            permuted_details = _predict_with_cache(method, build_scorer, permutations.task, [permutations.labels])
            p_values = permutations.compute_p_values(permuted_details["scores"])

    scores = scores.reshape(labels.shape)
    predictions = {
        protocol: task.build_predictions(scores[:, index], labels[:, index])
        for index, protocol in enumerate(method.protocols)
    }
    return CrossValidationResult(
        task, method.name, (task.seed,), predictions, details, method.has_templates, method.description, p_values
    )


def _predict_with_cache(
    method: Method, build_scorer: ScorerFactory, task: BinaryTask, labels: list[BoolArray]
) -> Arrays:
    """Return the result of `predict_out_of_fold`, which is cached for built-in methods."""

    def compute_scores() -> Arrays:
        with limit_blas_threads():
            scorer = build_scorer(task)
        return predict_out_of_fold(scorer, task, labels, method.name, task.jobs, method.is_builtin)

    if not method.is_builtin:
        return compute_scores()
    method_key = method.cache_key or (method.name,)
    settings = sorted(task.settings.items()) if method.has_templates else []  # only CDON-BD depends on them
    return get_or_compute((*method_key, task.key, settings, *labels), compute_scores)


def iter_splits(task: BinaryTask, labels: Sequence[BoolArray]) -> Iterator[Split]:
    """Yield the splits of the first `len(labels)` repeats. `labels[repeat]` has shape (n_labelings, n_scans).

    Test scans are in random order: the rounding of matrix products depends on the row index, and the order of ids can
    correlate with the group.
    """
    rng = np.random.default_rng(task.seed)
    for repeat, folds in enumerate(task.folds[: len(labels)]):
        for fold in np.unique(folds):
            train = np.flatnonzero(folds != fold)
            test = rng.permutation(np.flatnonzero(folds == fold))
            yield Split(repeat, train, test, labels[repeat], task.subject_codes, task.family_codes)


def predict_out_of_fold(
    scorer: Scorer, task: BinaryTask, labels: Sequence[BoolArray], name: str, jobs: Jobs, is_builtin: bool
) -> Arrays:
    """Return "scores", with a row for each labeling of each repeat, and the details of the fits under other keys."""
    scores = [np.empty(repeat_labels.shape) for repeat_labels in labels]
    splits = list(iter_splits(task, labels))
    score_split = partial(score_fold, scorer, is_builtin)
    results = list(parallel_map(score_split, splits, jobs, f"{task.title}: {name}", threads=is_builtin))
    for result, split in zip(results, splits, strict=True):
        if not np.isfinite(result.scores).all():
            raise CdonbdError(f"{task.name}: {name} returned scores that are NaN or infinite.")
        scores[split.repeat][:, split.test] = result.scores
    details = {key: np.concatenate([result.details[key] for result in results]) for key in results[0].details}
    return {"scores": np.vstack(scores), **details}


def score_fold(scorer: Scorer, is_builtin: bool, split: Split) -> FoldScores:
    """Apply `scorer` to `split`, and return its result as `FoldScores`."""
    with config_context(skip_parameter_validation=is_builtin):  # validation takes a third of the time of a small fit
        result = scorer(split)
    return result if isinstance(result, FoldScores) else FoldScores(result, {})


def select_training_rows(estimator: Any, split: Split) -> IntArray:
    """Return the training scans: equally many per subject, unless `estimator.fit` accepts `groups`."""
    if has_fit_parameter(estimator, "groups"):
        return split.train
    return split.train[select_balanced_scans(split.subject_codes[split.train])]


def fit_and_score(estimator: Any, features: np.ndarray, split: Split) -> FloatArray:
    """Fit a clone of `estimator` to each labeling, and return the scores, shape (n_labelings, n_test_scans)."""
    train = select_training_rows(estimator, split)
    fit_params = {"groups": split.subject_codes[train]} if has_fit_parameter(estimator, "groups") else {}
    models = (clone(estimator).fit(features[train], y[train].astype(int), **fit_params) for y in split.labels)
    return np.array([compute_decision_scores(model, features[split.test]) for model in models])


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Clone `estimator`, and set every `random_state` parameter that is None to `seed`."""
    unset = [name for name, value in estimator.get_params().items() if value is None and "random_state" in name]
    return clone(estimator).set_params(**dict.fromkeys(unset, seed))


@dataclass(frozen=True, eq=False)
class PermutationSet:
    """The label permutations on which every method reruns the first repeat of a task."""

    task: BinaryTask
    n_permutations: int

    @cached_property
    def labels(self) -> BoolArray:
        """The true labels, their permutations and, with covariates, as many conditional ones: (n_rows, n_scans)."""
        task = self.task
        rows = [task.y_true, task.permute_labels(0, self.n_permutations)]
        if task.adjustment.is_applicable:
            conditional = task.adjustment.permute_labels(self.n_permutations, task.subject_folds[0])
            rows.append(conditional[:, task.subject_codes])
        return np.vstack(rows)

    @property
    def _conditional_rows(self) -> list[int]:
        return [0, *range(self.n_permutations + 1, len(self.labels))]

    @cached_property
    def _weights(self) -> FloatArray:
        labels = self.labels[self._conditional_rows][:, self.task.first_scan_indices]
        return self.task.adjustment.compute_weights(labels, self.task.adjustment.design)

    def compute_p_values(self, scores: FloatArray) -> dict[str, float]:
        """Compute "p" and "adjusted_p" from the out-of-fold `scores` under each row of `labels`."""
        unconditional = slice(self.n_permutations + 1)
        p = _test_auc(self.task.build_predictions(scores[unconditional], self.labels[unconditional]), compute_auc)
        adjustment = self.task.adjustment
        if not adjustment.is_applicable:  # covariates that are constant over these scans need no adjustment
            return {"p": p, "adjusted_p": np.nan if adjustment.non_identifiability_reason else p}

        def compute_adjusted_auc(predictions: Predictions) -> FloatArray:
            by_subject = predictions.aggregate_by_subject()
            return compute_weighted_auc(by_subject.y_true, by_subject.scores, self._weights, adjustment.strata)

        rows = self._conditional_rows
        conditional = self.task.build_predictions(self._center_by_fold(scores[rows]), self.labels[rows])
        return {"p": p, "adjusted_p": _test_auc(conditional, compute_adjusted_auc)}

    def _center_by_fold(self, scores: FloatArray) -> FloatArray:
        """Subtract each fold's mean score.

        Permutations within small sites unbalance the folds, so an intercept would bias the null distribution downward.
        """
        return scores - pd.DataFrame(scores.T).groupby(self.task.folds[0]).transform("mean").to_numpy().T


def _test_auc(predictions: Predictions, compute_auc: Callable[[Predictions], FloatArray]) -> float:
    """Return the larger of two p-values for the first row's AUC: with scores refitted per permutation, and fixed.

    A model that selects a constant under most permutations has a null distribution that is concentrated at 0.5, which
    any AUC above 0.5 exceeds. The fixed scores' null distribution has the sampling error of the observed AUC.
    """
    refitted = compute_auc(predictions)
    fixed = compute_auc(predictions._replace(scores=predictions.scores[:1]))
    return float(max(compute_permutation_p(refitted[0], null[1:]) for null in (refitted, fixed)))
