"""Resolution of the `methods` argument: built-in method names and user-supplied scikit-learn classifiers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from sklearn import clone
from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import Pipeline

from cdonbd_lib._utils.arrays import FloatArray, Scorer, Split
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.evaluation.engine import (
    Method,
    clone_with_seed,
    fit_and_score,
    get_missing_series,
    select_training_rows,
)
from cdonbd_lib.evaluation.features import extract_features
from cdonbd_lib.evaluation.registry import CDON_BD, METHODS, get_method
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.base import Edges
from cdonbd_lib.model.cdonbd import CDONBD
from cdonbd_lib.model.matrices import extract_edges


def resolve_methods(methods: Any) -> list[Method]:
    """Convert the `methods` argument of `evaluate`: a list of methods, a single one, or a dict of estimators."""
    if isinstance(methods, Mapping):
        methods = list(methods.items())
    elif not isinstance(methods, list | tuple) or _is_named_estimator(methods):
        methods = [methods]
    resolved = list(map(_resolve_method, methods))
    names = [method.name for method in resolved]
    if not names or len(set(names)) < len(names):
        raise CdonbdError(f"`methods` must be non-empty and have unique names, got {names}.")
    return resolved


def _resolve_method(method: Any) -> Method:
    if isinstance(method, str):
        return get_method(method)
    name, estimator, *input_type = method if _is_named_estimator(method) else (type(method).__name__, method)
    if not is_estimator(estimator):
        raise CdonbdError(f"A method must be a built-in name or (name, scikit-learn classifier), got {method!r}.")
    if name in METHODS:
        raise CdonbdError(f"'{name}' is the name of a built-in method. Use another name for the estimator.")
    return wrap_estimator(name, estimator, *input_type)


def is_estimator(value: Any) -> bool:
    """Return whether `value` is an instance with scikit-learn's estimator interface."""
    return not isinstance(value, type) and hasattr(value, "fit") and hasattr(value, "get_params")


def _is_named_estimator(method: Any) -> bool:
    is_short_tuple = isinstance(method, tuple) and len(method) in (2, 3)
    return is_short_tuple and isinstance(method[0], str) and hasattr(method[1], "fit")


def wrap_estimator(name: str, estimator: Any, input_type: str = "") -> Method:
    """Wrap `estimator`, which is fitted on labels 1 (positive) and 0. nilearn's ConnectivityMeasure implies series."""
    if input_type not in ("", "connectomes", "series"):
        raise CdonbdError(f"The input type of {name} must be 'connectomes' or 'series', got {input_type!r}.")
    if not any(hasattr(estimator, method) for method in ("decision_function", "predict_proba", "predict")):
        raise CdonbdError(f"Method {name!r} must end in a classifier, but it cannot predict.")
    description = " ".join(repr(estimator).split())
    parameter_types = (type(value).__name__ for value in estimator.get_params().values())
    if input_type == "series" or (not input_type and "ConnectivityMeasure" in parameter_types):
        return Method(name, description, partial(_build_series_scorer, estimator), get_missing_series, is_builtin=False)
    return Method(name, description, partial(_build_connectome_scorer, estimator), is_builtin=False)


def _build_series_scorer(estimator: Any, task: BinaryTask) -> Scorer:
    assert task.cohort.series
    series = np.fromiter((task.cohort.series[row] for row in task.rows), np.object_)  # their lengths may differ
    return partial(_score_split, clone_with_seed(estimator, task.seed), series)


def _build_connectome_scorer(estimator: Any, task: BinaryTask) -> Scorer:
    """Build the scorer. A stateless first pipeline step is applied once, outside the folds."""
    estimator = clone_with_seed(estimator, task.seed)
    first_step = estimator[0] if isinstance(estimator, Pipeline) and len(estimator) > 1 else None
    if type(first_step) is Edges:
        return partial(_score_split, estimator[1:], extract_edges(task.connectomes))
    if type(first_step) is CDONBD:
        features = extract_features({CDON_BD: first_step}, task.cohort, task.rows, first_step.random_state, task.jobs)
        return partial(_score_split, estimator[1:], features[CDON_BD])
    return partial(_score_split, estimator, task.connectomes)


def _score_split(estimator: Any, features: np.ndarray, split: Split) -> FloatArray:
    train = select_training_rows(estimator, split)
    scores = []
    for y in split.labels:
        grouped_estimator = _set_inner_folds(estimator, y[train], split.family_codes[train])
        try:
            scores.append(fit_and_score(grouped_estimator, features, split._replace(labels=y[None]))[0])
        except ValueError as error:
            if "Found array with dim 3" not in str(error):  # scikit-learn's estimators have no tag for this limit
                raise
            raise CdonbdError(
                f"{type(estimator).__name__} needs one row of features per scan, but receives matrices. Put Edges() "
                "before it, as in make_pipeline(Edges(), SVC())."
            ) from None
    return np.array(scores)


def _set_inner_folds(estimator: Any, y: np.ndarray, family_codes: np.ndarray) -> Any:
    """Return `estimator` with `cv` parameters that keep the scans of a subject or family in one inner fold."""
    cv_params = {name: cv for name, cv in estimator.get_params().items() if name.rpartition("__")[2] == "cv"}
    has_related_scans = len(set(family_codes)) < len(family_codes)
    folds = {}
    for name, cv in cv_params.items():
        if any(other != name and name.startswith(other.removesuffix("cv")) for other in cv_params):
            continue  # nested in another cross-validation, so it receives only a subset of these rows
        if has_related_scans and (cv is None or isinstance(cv, int | KFold | StratifiedKFold)):
            cv = StratifiedGroupKFold(getattr(cv, "n_splits", cv or 5))
        if "Group" in type(cv).__name__:
            folds[name] = list(cv.split(y, y, family_codes))
    return clone(estimator).set_params(**folds) if folds else estimator
