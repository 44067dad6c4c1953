"""The registry of built-in methods."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray, Scorer, Split
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import parallel_map
from cdonbd_lib.evaluation.cache import get_or_compute, hash_values
from cdonbd_lib.evaluation.covariates import CONFOUNDS, score_covariates
from cdonbd_lib.evaluation.engine import Method, ScorerFactory, fit_and_score, get_missing_series
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.methods import handcrafted
from cdonbd_lib.methods.fused import FusedScorer, scale_structural
from cdonbd_lib.methods.logistic import score_logistic
from cdonbd_lib.methods.olfg import OLFG
from cdonbd_lib.methods.spectral import build_spectral_scorer
from cdonbd_lib.methods.tangent import compute_tangent_gram, split_folds_in_half
from cdonbd_lib.model.fast.templates import score_templates
from cdonbd_lib.model.matrices import Spectrum, compute_gram_matrix, extract_edges
from cdonbd_lib.model.templates import TemplateClassifier

CDON_BD = "CDON-BD"
SPECTRAL = "Spectral CDON"
FUSED = "Fused CDON"
PEARSON = "Pearson + logistic"
TANGENT = "Tangent + logistic"

FeatureExtractor = Callable[[BinaryTask], FloatArray]


def _map_scans(function: Callable[[FloatArray], FloatArray], modality: str = "connectomes") -> FeatureExtractor:
    """Return the extractor that applies `function` to each scan. It cannot leak, so it runs outside the folds."""
    return lambda task: np.array([function(getattr(task.cohort, modality)[row]) for row in task.rows], np.float32)


def _get_regression_connectivity(task: BinaryTask) -> FloatArray:
    """Return MVRC's features. They are cached, since they cost more than all ten fits and do not depend on the seed."""
    extract = _map_scans(handcrafted.compute_regression_connectivity)
    return get_or_compute(("MVRC", hash_values(task.connectomes)), lambda: {"edges": extract(task)})["edges"]


def stack_modalities(task: BinaryTask) -> FloatArray:
    """Stack the functional and the scaled structural connectomes, shape (n_scans, 2, n_regions, n_regions)."""
    structural = _map_scans(scale_structural, modality="structural")(task)
    return np.stack([task.connectomes, structural], axis=1, dtype=np.float32)


def _get_missing_dti(task: BinaryTask) -> str:
    structural = task.cohort.structural
    return "structural connectomes" if structural is None or np.isnan(structural[task.rows, 0, 1]).any() else ""


def _wrap_estimator(estimator: Any, extract: FeatureExtractor) -> ScorerFactory:
    return lambda task: partial(fit_and_score, estimator, extract(task))


def _wrap_network(module: str, class_name: str, extract: FeatureExtractor) -> ScorerFactory:
    def build_scorer(task: BinaryTask) -> Scorer:
        # Imported lazily, since importing torch takes seconds.
        network = getattr(import_module(f"cdonbd_lib.methods.{module}"), class_name)(random_state=task.seed)
        if "regions" in network.get_params():
            network.set_params(regions=task.cohort.atlas.regions)
        return partial(fit_and_score, network, extract(task))

    return build_scorer


def _wrap_svm(kernel: str, *views: FeatureExtractor, C: float = 1.0) -> ScorerFactory:
    return lambda task: partial(handcrafted.score_mean_kernel, [view(task) for view in views], kernel, C)


def _build_multi_kernel_scorer(task: BinaryTask) -> Scorer:
    if _get_missing_dti(task):
        views = map(_map_scans, (handcrafted.compute_strength, handcrafted.compute_clustering, extract_edges))
        return _wrap_svm("rbf", *views, C=10)(task)
    functional, structural = extract_edges(stack_modalities(task)).swapaxes(0, 1)
    return partial(handcrafted.score_two_kernels, functional, structural)


def _build_tangent_scorer(task: BinaryTask) -> Scorer:
    """Build the scorer. A fold's reference point comes from the other half of the folds, which are all training data.

    Five folds therefore share their matrix logarithms, which dominate the run time.
    """
    spectra = [Spectrum.from_connectome(task.cohort.connectomes[row], np.float32) for row in task.rows]
    compute_gram = partial(compute_tangent_gram, spectra, task.subject_codes)
    references = [half for folds in task.folds for half in split_folds_in_half(folds)]
    grams = list(parallel_map(compute_gram, references, task.jobs, f"{task.title}: tangent spaces", threads=True))
    return partial(_score_tangent, references, grams)


def _score_tangent(references: list[IntArray], grams: list[FloatArray], split: Split) -> FloatArray:
    for index in (2 * split.repeat, 2 * split.repeat + 1):
        if np.isin(references[index], split.train).all():
            return score_logistic(grams[index], split)
    raise ValueError("`split` is not a fold of the task for which the tangent spaces were computed.")


_MEASURED_METHODS = [
    Method(
        CDON_BD,
        "the paper's method",
        _wrap_estimator(TemplateClassifier(), lambda task: task.representations),
        build_batched_scorer=lambda task: partial(score_templates, compute_gram_matrix(task.representations)),
        has_templates=True,
    ),
    Method(
        SPECTRAL,
        "proposed here: the autoencoder's pooled weights in closed form, with a Bayesian linear readout",
        lambda task: build_spectral_scorer([task.cohort.connectomes[row] for row in task.rows]),
    ),
    Method(
        FUSED,
        "proposed here: that readout on each available view, weighted by its evidence in the training fold",
        lambda task: FusedScorer(task.cohort, task.rows),
    ),
    Method(
        TANGENT,
        "tangent vectors at three shrinkages, concatenated; L2 logistic regression, with C chosen by leave-one-out in "
        "the training fold",
        _build_tangent_scorer,
    ),
    Method(
        PEARSON,
        "Fisher z edges; L2 logistic regression, with C chosen by leave-one-out in the training fold",
        lambda task: partial(score_logistic, compute_gram_matrix(_map_scans(extract_edges)(task)).astype(np.float32)),
    ),
    Method(
        CONFOUNDS,
        "logistic regression on the covariates, with no brain data",
        lambda task: partial(score_covariates, task.adjustment.table),
        lambda task: "" if task.adjustment.names else "covariates",
    ),
]
_ADAPTED_METHODS = [
    Method(
        "Autoencoder",
        "sparse autoencoder (100, 50) with a class-scatter term on the edges' principal components; linear SVM",
        _wrap_network("neural", "DiscriminantAutoencoder", _map_scans(extract_edges)),
    ),
    Method(
        "Function Entropy SVM",
        "entropy of the histogram of correlations, per region and overall; RBF-SVM",
        _wrap_svm("rbf", _map_scans(handcrafted.compute_function_entropy)),
    ),
    Method(
        "H-FCN",
        "networks on regions' connectivity profiles, their neighborhoods and the subject, each with a loss; pruned",
        _wrap_network("hfcn", "HFCN", lambda task: task.connectomes.astype(np.float32)),
    ),
    Method(
        "nSEAL",
        "spectral node embedding, aligned to the training fold's; template distances and RBF-SVM",
        _wrap_estimator(handcrafted.AlignedTemplates(), _map_scans(handcrafted.embed_nodes)),
    ),
    Method(
        "DCNs",
        "temporal and spatial variability per region over 20-volume windows; RBF-SVM",
        _wrap_svm("rbf", _map_scans(handcrafted.compute_variability, modality="series")),
        get_missing_series,
    ),
    Method(
        "DNN",
        "three tanh layers of 50 on the edges, each with an L1 weight that adapts towards a target Hoyer sparsity",
        _wrap_network("neural", "SparseDNN", _map_scans(extract_edges)),
    ),
    Method(
        "MVRC",
        "elastic net of each region on the rest, symmetrized; linear SVM",
        _wrap_svm("linear", _get_regression_connectivity),
    ),
    Method(
        "Multi-kernel SVM",
        "with DTI, RBF kernels on functional and on structural edges, weighted in the training fold; "
        "without DTI, a stand-in with RBF kernels on edges, strength and clustering",
        _build_multi_kernel_scorer,
    ),
    Method(
        "HebrainGNN",
        "functional profiles, passed along tracts within and between hemispheres; contrastive pretraining in the fold",
        _wrap_network("graph_networks", "HebrainGNN", stack_modalities),
        _get_missing_dti,
    ),
    Method(
        "MME-GCN",
        "the tracts that best separate the training groups adjust the functional edges; two graph convolutions",
        _wrap_network("graph_networks", "MMEGCN", stack_modalities),
        _get_missing_dti,
    ),
    Method(
        "OLFG",
        "weighted edges of both modalities, projected orthogonally into 3 latent dimensions, learned with a graph "
        "and a linear readout",
        _wrap_estimator(OLFG(), lambda task: extract_edges(stack_modalities(task))),
        _get_missing_dti,
    ),
]
METHODS = {method.name: method for method in _MEASURED_METHODS}
METHODS |= {method.name: method._replace(status="adapted") for method in _ADAPTED_METHODS}


def get_method(name: str) -> Method:
    """Return the built-in method called `name`, ignoring case."""
    for method in METHODS.values():
        if method.name.casefold() == name.casefold():
            return method
    raise CdonbdError(f"Unknown method '{name}'. Built-in methods: {', '.join(METHODS)}.")
