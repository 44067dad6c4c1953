"""Cross-validation of several methods over cohorts and random seeds, under the three evaluation protocols."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.pipeline import Pipeline

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib._utils.parallel import Jobs, limit_blas_threads
from cdonbd_lib._utils.progress import ProgressBar
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.load import load_builtin_cohort
from cdonbd_lib.datasets.manifest import expand_cohort_names
from cdonbd_lib.evaluation.design import build_tasks
from cdonbd_lib.evaluation.engine import Method, cross_validate
from cdonbd_lib.evaluation.estimators import is_estimator, wrap_estimator
from cdonbd_lib.evaluation.features import extract_features
from cdonbd_lib.evaluation.protocols import FeaturePipeline, add_nested_selection, build_feature_method
from cdonbd_lib.evaluation.registry import CDON_BD, get_method
from cdonbd_lib.evaluation.result import CrossValidationResult
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.cdonbd import CDONBD
from cdonbd_lib.model.templates import TemplateClassifier


@handle_interrupts()
@limit_blas_threads()
def compare_methods(
    methods: MethodSet, tasks: Sequence[BinaryTask], seeds: Sequence[int], jobs: Jobs, choose: bool
) -> list[CrossValidationResult]:
    """Cross-validate `methods` on each of `tasks` with each of `seeds`."""
    extractors = {name: pipeline.extractor for name, pipeline in methods.pipelines.items()}
    results = []
    with ProgressBar(desc="Tasks × seeds", total=len(tasks) * len(seeds)) as progress:
        for cohort, seed in product(dict.fromkeys(task.cohort for task in tasks), seeds):
            cohort_tasks = [task for task in tasks if task.cohort is cohort]
            rows = np.unique(np.concatenate([task.rows for task in cohort_tasks]))
            features = extract_features(extractors, cohort, rows, seed, jobs)
            for task in cohort_tasks:
                indices = np.searchsorted(rows, task.rows)
                feature_methods = (
                    build_feature_method(name, methods.get_pipeline(name), values[indices], seed, choose)
                    for name, values in features.items()
                )
                results += _cross_validate_methods(
                    chain(feature_methods, methods.classifiers), task, seed, jobs, choose
                )
                progress.update()
    return results


class MethodSet(NamedTuple):
    """The methods of a comparison: per-scan feature pipelines by name, and classifiers of a whole training fold."""

    pipelines: dict[Any, FeaturePipeline]
    classifiers: list[Method]
    default_classifier: Any

    @classmethod
    def from_arguments(cls, methods: Any, classifier: Any, choose: bool) -> Self:
        """Validate and convert these arguments of `compare`."""
        classifier = TemplateClassifier() if classifier is None else classifier
        if not isinstance(methods, Mapping) or not methods:
            raise CdonbdError('`methods` must be a non-empty dict, such as {"paper": CDONBD(), "custom": my_function}.')
        if not is_estimator(classifier):
            raise CdonbdError(f"`classifier` must be a scikit-learn classifier, such as SVC(), got {classifier!r}.")
        converted = {name: _convert_method(name, method, classifier) for name, method in methods.items()}
        pipelines = {name: method for name, method in converted.items() if isinstance(method, FeaturePipeline)}
        classifiers = [method for method in converted.values() if isinstance(method, Method)]
        if choose and classifiers:
            raise CdonbdError(
                f"`choose` cannot select {classifiers[0].name}: it takes only CDONBDs, pipelines that start with one, "
                "and functions of one scan."
            )
        return cls(pipelines, classifiers, classifier)

    def get_pipeline(self, name: Any) -> FeaturePipeline:
        """Return the pipeline of the method `name`, which may be a key of the dict that a function returns."""
        return self.pipelines.get(name, FeaturePipeline(None, self.default_classifier))


def _convert_method(name: Any, method: Any, classifier: Any) -> FeaturePipeline | Method:
    if isinstance(method, str):
        method = CDONBD() if get_method(method).name == CDON_BD else get_method(method)
    if isinstance(method, Method):
        return method._replace(name=name, cache_key=(method.name,))
    if isinstance(method, Pipeline) and len(method) > 1 and isinstance(method[0], CDONBD):
        return FeaturePipeline(method[0], method[1:] if len(method) > 2 else method[1], flatten_features=False)
    if isinstance(method, CDONBD):
        return FeaturePipeline(method, classifier)
    estimator, *input_type = method if isinstance(method, tuple) and len(method) == 2 else (method,)
    if is_estimator(estimator):
        return wrap_estimator(name, estimator, *input_type)
    if callable(method) and not isinstance(method, type):
        return FeaturePipeline(method, classifier)
    raise CdonbdError(
        f"Method {name!r} must be a CDONBD, a function of (connectome, seed), a scikit-learn classifier or the name "
        f"of a built-in method, got {method!r}."
    )


def collect_tasks(cohorts: Any, positive: str | None, covariates: Sequence[str] | None, seed: int) -> list[BinaryTask]:
    """Return the tasks of the argument `cohorts` of `compare`, and load the cohorts that it names."""
    tasks = []
    for source in [cohorts] if isinstance(cohorts, str | Cohort | BinaryTask) else cohorts:
        if isinstance(source, BinaryTask):
            tasks.append(source)
            continue
        for cohort in map(load_builtin_cohort, expand_cohort_names([source])) if isinstance(source, str) else [source]:
            tasks += build_tasks(cohort, positive=positive, covariates=covariates, repeats=1, random_state=seed)
    return tasks


def _cross_validate_methods(
    methods: Iterable[Method], task: BinaryTask, seed: int, jobs: Jobs, choose: bool
) -> list[CrossValidationResult]:
    """Cross-validate the `methods` whose inputs `task` has, on the folds of `seed`."""
    seeded_task = replace(task, jobs=jobs, seed=seed)
    results = [cross_validate(method, seeded_task) for method in methods if not method.get_missing_inputs(seeded_task)]
    if choose:
        results = add_nested_selection(results)
    return [replace(result, task=task) for result in results]  # `Comparison` groups the seeds by task identity
