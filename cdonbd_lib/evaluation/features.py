"""Features that depend on a single scan. They cannot leak, so they are computed once, outside the folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, parallel_map
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.cache import Key, hash_values, lock_cache_entry, read_cache, write_cache
from cdonbd_lib.model.cdon import get_default_n_hidden
from cdonbd_lib.model.cdonbd import CDONBD
from cdonbd_lib.model.variants import shared_stages

Features = dict[Any, FloatArray]


def extract_features(methods: Mapping[Any, Any], cohort: Cohort, rows: IntArray, seed: int, jobs: Jobs) -> Features:
    """Compute each method's features for the scans `rows` of `cohort`. `seed` replaces a model's `random_state`.

    A method is a `CDONBD` or a function of (connectome, seed). A function that returns a dict defines several methods,
    named by its keys.
    """
    connectomes = [cohort.connectomes[row] for row in rows]
    title = f"{get_cohort_label(cohort.name)}, seed {seed}"
    default_n_hidden = get_default_n_hidden(len(cohort.regions))  # the same cache key as if it were explicit
    models = {
        name: replace(method, random_state=seed, n_jobs=1, hidden=method.hidden or default_n_hidden)
        for name, method in methods.items()
        if type(method) is CDONBD and method.uses_default_steps
    }
    representations = _get_representations(models, cohort, rows, jobs, title) if models else {}
    features: Features = {}
    for name, method in methods.items():
        if name in models:
            features[name] = representations[name]
            continue
        # User code runs in processes, since it may hold the GIL or seed a global generator.
        extract_scan = partial(_extract_scan_features, name, method, seed)
        results = list(parallel_map(extract_scan, connectomes, jobs, f"{title}: {name}"))
        for key in list(results[0]):
            if key in features or (key != name and key in methods):
                raise CdonbdError(f"Duplicate method name {key!r}.")
            features[key] = _stack_features(key, [result.pop(key, None) for result in results])
    return features


def _extract_scan_features(
    name: Any, method: CDONBD | Callable[..., Any], seed: int, connectome: FloatArray
) -> dict[Any, Any]:
    if isinstance(method, CDONBD):
        return {name: replace(method, random_state=seed).stages(connectome).representation}
    result = method(connectome.copy(), seed)  # the function may modify its argument
    return dict(result) if isinstance(result, Mapping) else {name: result}


def _stack_features(name: Any, results: list[Any]) -> FloatArray:
    try:
        features = np.array([np.atleast_1d(result) for result in results])
    except ValueError:
        raise CdonbdError(f"Method {name!r} must return an array of the same shape for every scan.") from None
    if features.dtype.kind not in "fiub" or not features.size or not np.isfinite(features).all():
        raise CdonbdError(f"Method {name!r} must return a non-empty array of finite numbers for every scan.")
    return features


def _get_representations(
    models: Mapping[Any, CDONBD], cohort: Cohort, rows: IntArray, jobs: Jobs, title: str
) -> Features:
    """Read or compute each model's representations of the scans `rows`.

    A cache entry holds one model's representations of the cohort's scans that any call has requested. Its key ignores
    covariates and the order of scans.
    """
    hashes = list(map(hash_values, cohort.connectomes))
    cohort_hash = hash_values(sorted(set(hashes)))
    keys = {name: (cohort_hash, sorted(model.get_params().items())) for name, model in models.items()}
    with lock_cache_entry(tuple(keys.values())):
        vectors = {name: _read_representations(key) for name, key in keys.items()}
        distinct_rows = {hashes[row]: row for row in rows}.values()
        missing = {row: [name for name in models if hashes[row] not in vectors[name]] for row in distinct_rows}
        missing = {row: names for row, names in missing.items() if names}
        if missing:
            scans = [(cohort.connectomes[row], [models[name] for name in names]) for row, names in missing.items()]
            use_threads = all(model.is_compiled for model in models.values())
            results = parallel_map(_compute_representations, scans, jobs, f"{title}: CDON-BD", use_threads)
            for (row, names), scan_vectors in zip(missing.items(), results, strict=True):
                for name, values in zip(names, scan_vectors, strict=True):
                    vectors[name][hashes[row]] = values
        for name in {name for names in missing.values() for name in names}:
            write_cache(keys[name], {"hashes": list(vectors[name]), "vectors": np.array([*vectors[name].values()])})
    return {name: np.array([vectors[name][hashes[row]] for row in rows]) for name in models}


def _read_representations(key: Key) -> dict[str, FloatArray]:
    """Return the representations that are cached under `key`, by the hash of their connectome."""
    entry = read_cache(key)
    return dict(zip(entry["hashes"].tolist(), entry["vectors"], strict=True)) if entry else {}


def _compute_representations(scan: tuple[FloatArray, Sequence[CDONBD]]) -> list[FloatArray]:
    connectome, models = scan
    return [stages.representation for stages in shared_stages(connectome, models)]
