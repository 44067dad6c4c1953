"""Several CDON-BD models on one subject, with shared stages computed once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib.model.cdon import get_default_n_hidden
from cdonbd_lib.model.cdonbd import CDONBD, Stages

CBOW_SETTINGS = ("dimensions", "window", "negatives", "cbow_epochs", "cbow_rate", "subsample", "vector_order")
WALK_SETTINGS = ("negative_edges", "self_loops", "p", "q", "walks_per_node", "walk_length")


def shared_stages(connectome: FloatArray, models: Iterable[CDONBD]) -> Iterator[Stages]:
    """Yield `model.stages(connectome)` for each model, computing the stages that models share only once.

    Two models share every stage before the first one whose settings differ. A model with a custom step shares none.

    Parameters
    ----------
    connectome : ndarray of shape (n_regions, n_regions)
        The symmetric connectivity matrix of one subject.
    models : iterable of CDONBD
        The models to run. They need not be fitted.

    Yields
    ------
    stages : Stages
        The results of one model, in the order of `models`. Shared stages are the same objects, not copies.

    Examples
    --------
    >>> import numpy as np
    >>> connectome = np.corrcoef(np.random.default_rng(0).normal(size=(12, 50)))
    >>> first, second = shared_stages(connectome, [CDONBD(q=2), CDONBD(q=0.5)])
    >>> first.autoencoder is second.autoencoder, first.walks is second.walks
    (True, False)
    """
    cache: dict[Any, Any] = {}

    def run_cached(step: Callable[..., Any], downstream_settings: tuple[str, ...], *arguments: Any) -> Any:
        *inputs, model = arguments
        key = step, *(value for name, value in vars(model).items() if name not in downstream_settings)
        if key not in cache:
            cache[key] = step(model, *inputs)
        return cache[key]

    for model in models:
        model.check_parameters()
        if model.uses_default_steps:
            model = replace(
                model,
                hidden=model.hidden or get_default_n_hidden(len(connectome)),
                autoencoder=partial(run_cached, type(model).train_autoencoder, WALK_SETTINGS + CBOW_SETTINGS),
                walk=partial(run_cached, type(model).draw_walks, CBOW_SETTINGS),
                embed=partial(run_cached, type(model).train_vectors, ()),
            )
        yield model.stages(connectome)
