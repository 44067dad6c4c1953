"""Scoring of precomputed features under the three protocols.

This module and `leakage` are the only ones in which class templates can include test scans.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import Pipeline

from cdonbd_lib._utils.arrays import FloatArray, FoldScores, IntArray, Scorer, Split
from cdonbd_lib.evaluation.engine import Method, clone_with_seed, fit_and_score
from cdonbd_lib.evaluation.result import NESTED_SELECTION, CrossValidationResult, EvaluationProtocol
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.fast.templates import compute_gram_distances, score_svm
from cdonbd_lib.model.matrices import compute_gram_matrix, compute_scan_weights, flatten
from cdonbd_lib.model.templates import TemplateClassifier, is_default_classifier

N_INNER_FOLDS = 5


class FeaturePipeline(NamedTuple):
    """A per-scan feature extractor, and the classifier of its output."""

    extractor: Any  # a CDONBD, or a function of (connectome, seed)
    classifier: Any
    flatten_features: bool = True  # False for the later steps of a pipeline, which receive CDONBD's output unchanged


class GramMatrix(NamedTuple):
    """Inner products of all scans, from which the default `TemplateClassifier`'s distances follow exactly."""

    values: FloatArray

    def compute_distances(self, split: Split, leak_free: bool) -> FloatArray:
        """Compute the distances (n_labelings, 2, n_scans) to templates of the training scans, or of all scans."""
        is_averaged = np.isin(np.arange(len(self.values)), split.train) if leak_free else True
        return compute_gram_distances(
            self.values, split.labels, compute_scan_weights(split.subject_codes) * is_averaged
        )


def build_feature_method(
    name: Any, pipeline: FeaturePipeline, features: FloatArray, seed: int, run_inner_cv: bool
) -> Method:
    """Return the method that classifies `features`, under all three protocols if its classifier has templates."""
    classifier = clone_with_seed(pipeline.classifier, seed)
    final_step = classifier[-1] if isinstance(classifier, Pipeline) else classifier
    has_templates = isinstance(final_step, TemplateClassifier)
    protocols = tuple(EvaluationProtocol) if has_templates else (EvaluationProtocol.LEAK_FREE,)
    features = flatten(features) if pipeline.flatten_features else features
    is_builtin = is_default_classifier(classifier)

    def build_scorer(task: BinaryTask) -> Scorer:
        inputs = GramMatrix(compute_gram_matrix(features)) if is_builtin else features
        return partial(_score_protocols, classifier, protocols, run_inner_cv, inputs)

    return Method(
        name,
        "",
        build_scorer,
        is_builtin=is_builtin,
        has_templates=has_templates,
        protocols=protocols,
        cache_key=(classifier, features, run_inner_cv),
    )


def _score_protocols(
    classifier: Any, protocols: Sequence[EvaluationProtocol], run_inner_cv: bool, features: Any, split: Split
) -> FoldScores:
    """Score one fold under each of `protocols`, for which `split.labels` has one row each."""
    scores = []
    details = {}
    for protocol, y in zip(protocols, split.labels, strict=True):
        fold = split._replace(labels=y[None])
        leak_free = protocol is EvaluationProtocol.LEAK_FREE
        if protocol is not EvaluationProtocol.ALL_SUBJECTS:  # it reuses the preceding leak-free fit, on the same labels
            final_step, X = _apply_transformers(classifier, features, fold)
        scores.append(_score_split(final_step, X, fold, leak_free))
        if leak_free and run_inner_cv:
            details = {"inner_cv_auc": np.array([_compute_inner_cv_auc(final_step, X, fold)])}
    return FoldScores(np.array(scores), details)


def _apply_transformers(classifier: Any, X: Any, split: Split) -> tuple[Any, Any]:
    """Return a pipeline's final `TemplateClassifier`, and `X` transformed by the earlier steps, fitted on the fold."""
    if not isinstance(classifier, Pipeline) or not isinstance(classifier[-1], TemplateClassifier):
        return classifier, X
    if len(classifier) > 1:
        transformer = clone(classifier[:-1]).fit(X[split.train], split.labels[0, split.train].astype(int))
        order = np.concatenate([split.train, split.test])
        X = transformer.transform(X[order])[np.argsort(order)]
    return classifier[-1], X


def _score_split(classifier: Any, X: Any, split: Split, leak_free: bool) -> FloatArray:
    """Score one labeling. Unless `leak_free`, the templates average all scans, as Eqs. 8-9 do if taken literally."""
    (y,) = split.labels
    if leak_free and not isinstance(X, GramMatrix):
        return fit_and_score(classifier, X, split)[0]
    model = clone(classifier)
    if isinstance(X, GramMatrix):
        H = X.compute_distances(split, leak_free)[0].T
    else:
        model.templates_ = model.compute_templates(X, y, split.subject_codes)
        H = model.distances(X)
    model.fit_svm(H[split.train], y[split.train], split.subject_codes[split.train])
    return model.score_distances(H[split.test])


def _compute_inner_cv_auc(classifier: Any, X: Any, split: Split) -> float:
    """Compute the AUC of `classifier` by cross-validation within the training fold."""
    y_true = split.labels[0, split.train]
    scores = np.empty(len(y_true))
    for train, test in _split_inner_folds(tuple(y_true), tuple(split.family_codes[split.train])):
        inner_split = split._replace(train=split.train[train], test=split.train[test])
        if isinstance(X, GramMatrix):  # scikit-learn's input validation takes ten times as long as such a fit
            distances = X.compute_distances(inner_split, leak_free=True)
            scores[test] = score_svm(distances, inner_split, classifier.C, classifier.kernel_coefficient)[0]
        else:
            scores[test] = _score_split(classifier, X, inner_split, leak_free=True)
    return float(roc_auc_score(y_true, scores))


@lru_cache(maxsize=128)  # splitting takes longer than fitting, and all methods share the folds
def _split_inner_folds(y_true: tuple[bool, ...], family_codes: tuple[int, ...]) -> list[tuple[IntArray, IntArray]]:
    return list(StratifiedGroupKFold(N_INNER_FOLDS).split(y_true, y_true, family_codes))


def add_nested_selection(results: Sequence[CrossValidationResult]) -> list[CrossValidationResult]:
    """Append a result that scores each fold by the method with the best inner cross-validation AUC."""
    task = results[0].task
    best = np.argmax([result.details["inner_cv_auc"] for result in results], axis=0).reshape(len(task.folds), -1)
    chosen = np.take_along_axis(best, task.folds, axis=1)  # (n_repeats, n_scans)
    scores = np.array([result.predictions.scores for result in results])
    predictions = task.build_predictions(np.take_along_axis(scores, chosen[None], axis=0)[0])
    nested = CrossValidationResult(
        task, NESTED_SELECTION, (task.seed,), {EvaluationProtocol.LEAK_FREE: predictions}, {}
    )
    return [*(replace(result, details={"chosen": chosen == index}) for index, result in enumerate(results)), nested]
