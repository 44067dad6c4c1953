"""Serialization of a fitted classifier as an .npz file of plain arrays, without pickle.

A model is personal data, so only its owner can read the file: with the scan of a training subject, the model's score
reveals that subject's group.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import RectBivariateSpline
from sklearn.utils.validation import check_is_fitted

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib._utils.storage import write_atomically
from cdonbd_lib.app.model_file import FORMAT_NAME, FORMAT_VERSION, open_model_file
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.evaluation.registry import CDON_BD, FUSED, SPECTRAL
from cdonbd_lib.methods.fused import FusedCDONClassifier
from cdonbd_lib.methods.spectral import SpectralCDONClassifier
from cdonbd_lib.model.base import BinaryClassifier, ConnectomeInputMixin, check_connectomes
from cdonbd_lib.model.cdonbd import CDONBD
from cdonbd_lib.model.matrices import flatten
from cdonbd_lib.model.settings import DEFAULTS, check_settings
from cdonbd_lib.model.templates import TemplateClassifier, compute_template_distances, is_default_classifier
from cdonbd_lib.model.training_summary import TrainingSetSummary

# A file lists these only if they are set. Their defaults disable them, and are part of the format.
OPTIONAL_SETTINGS = ("initial_scale", "subsample", "vector_order")
RESEARCH_USE_NOTICE = "For research only, not for diagnosis."
PERSONAL_DATA_NOTICE = (
    "The models are personal data, so their files are private: with a training subject's scan, a model reveals that "
    "subject's group."
)

# The grid of `PortableTemplates`, in widths of the SVM's kernel:
GRID_STEP = 0.25
GRID_MARGIN = 6  # at this distance from every support vector, the decision function is constant
GRID_MULTIPLE = 8  # the extent is rounded up to a multiple of this, so that it does not reveal the outermost subject


class PortableTemplates(NamedTuple):
    """A fitted `TemplateClassifier` whose SVM is replaced by a lookup table of its decision function.

    The support vectors are the template distances of individual subjects, so they must not be stored. The order of the
    fields is part of the file format: see `PARTS`.
    """

    classes: np.ndarray
    templates: FloatArray  # (2, n_regions, n_dimensions)
    mean: FloatArray  # (2,), of the distances to the two templates
    scale: FloatArray  # (2,)
    grid: FloatArray  # (n_points,), standardized distances, the same along both axes
    scores: FloatArray  # (n_points, n_points)

    @classmethod
    def from_classifier(cls, model: TemplateClassifier) -> Self:
        """Tabulate the decision function of a fitted `model`, which must have the default steps."""
        if not is_default_classifier(model):
            raise CdonbdError("A classifier with custom steps cannot be stored as plain arrays.")
        svm = model.svm_
        width = 1 / np.sqrt(2 * svm.gamma)
        min_extent = np.abs(svm.support_vectors_).max() / width + GRID_MARGIN
        extent = GRID_MULTIPLE * np.ceil(min_extent / GRID_MULTIPLE)
        grid = width * np.arange(-extent, extent + GRID_STEP, GRID_STEP)
        # The kernel is a product of one Gaussian per axis.
        row_kernel, column_kernel = (
            np.exp(-svm.gamma * (grid[:, None] - coordinates) ** 2) for coordinates in svm.support_vectors_.T
        )
        scores = (row_kernel * svm.dual_coef_) @ column_kernel.T + svm.intercept_
        # More digits would change no prediction, and would help to reconstruct the support vectors.
        return cls(model.classes_, model.templates_, model.scaler_.mean_, model.scaler_.scale_, grid, scores.round(4))

    def decision_function(self, representations: FloatArray) -> FloatArray:
        """Interpolate the SVM's scores to within 0.001, shape (n_scans,). Above 0 is `classes[1]`."""
        expected_shape = self.templates.shape[1:]
        if (shape := representations.shape[1:]) != expected_shape:
            raise CdonbdError(f"Each of `representations` must have shape {expected_shape}, got {shape}.")
        distances = compute_template_distances(flatten(representations), flatten(self.templates))
        standardized = (distances - self.mean) / self.scale
        spline = RectBivariateSpline(self.grid, self.grid, self.scores, kx=5, ky=5)
        return spline.ev(*standardized.clip(self.grid[0], self.grid[-1]).T)


@dataclass(eq=False, repr=False)
class CDONBDClassifier(ConnectomeInputMixin, BinaryClassifier):
    """`CDONBD` followed by `TemplateClassifier`, as one estimator that `save_model` can store.

    Parameters
    ----------
    settings : dict, optional
        Parameters of `CDONBD` that differ from their defaults.
    random_state : int, default=0
        Random seed of `CDONBD`.
    n_jobs : int or str, default=1
        The number of cores (-1 for all), or the address of a Dask scheduler.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted class labels.
    templates_ : PortableTemplates
        The class templates and the tabulated decision function of the SVM.
    training_ : TrainingSetSummary
        The summary with which out-of-distribution scans and training scans are detected.
    n_features_in_ : int
        The number of regions.

    Examples
    --------
    >>> from cdonbd_lib import CDONBDClassifier, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 5, "HC": 5})
    >>> X, y = cohort.connectomes[:, :12, :12], cohort.participants["group"]
    >>> model = CDONBDClassifier({"cdon_epochs": 10, "walks_per_node": 2}).fit(X, y)
    >>> model.classes_.tolist(), model.decision_function(X[:3]).shape
    (['HC', 'SZ'], (3,))
    """

    settings: dict[str, Any] | None = None
    random_state: int = 0
    n_jobs: Jobs = 1

    def fit(self, X: Any, y: Any, groups: Any = None, representations: FloatArray | None = None) -> Self:
        """Fit the class templates and the SVM.

        Parameters
        ----------
        X : array-like of shape (n_scans, n_regions, n_regions)
            Connectomes, as Fisher z.
        y : array-like of shape (n_scans,)
            Labels of two classes.
        groups : array-like of shape (n_scans,), optional
            The subject id of each scan.
        representations : ndarray of shape (n_scans, n_regions, n_dimensions), optional
            The output of `CDONBD` for `X`, if it is already computed.

        Returns
        -------
        self : CDONBDClassifier
        """
        X = check_connectomes(self, X, reset=True)
        if representations is None:
            representations = self._compute_representations(X)
        self.templates_ = PortableTemplates.from_classifier(TemplateClassifier().fit(representations, y, groups))
        self.classes_ = self.templates_.classes
        self.training_ = TrainingSetSummary.from_connectomes(X, groups)
        return self

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the SVM's decision score of each scan.

        Parameters
        ----------
        X : array-like of shape (n_scans, n_regions, n_regions)
            Connectomes, as Fisher z.

        Returns
        -------
        scores : ndarray of shape (n_scans,)
            Above 0 is `classes_[1]`.
        """
        check_is_fitted(self)
        X = check_connectomes(self, X, reset=False)
        return self.templates_.decision_function(self._compute_representations(X))

    def _compute_representations(self, X: FloatArray) -> FloatArray:
        return CDONBD(**self.settings or {}, random_state=self.random_state, n_jobs=self.n_jobs).fit_transform(X)


Model = SpectralCDONClassifier | FusedCDONClassifier | CDONBDClassifier
METHOD_BY_MODEL_TYPE = {SpectralCDONClassifier: SPECTRAL, FusedCDONClassifier: FUSED, CDONBDClassifier: CDON_BD}
# Fitted attributes that are stored under their own names. Renaming one changes the file format.
FITTED = {
    SPECTRAL: ("classes_", "coef_", "intercept_", "prior_", "scale_weights_", "region_importance_"),
    FUSED: (
        "classes_", "coef_", "intercept_", "prior_", "views_", "view_weights_", "view_sizes_", "view_intercepts_",
        "measures_", "measure_centres_", "measure_spreads_",
    ),
    CDON_BD: ("classes_",),
}  # fmt: skip
# Attributes that are named tuples, each with its type and the stored key of each field, in order.
PARTS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "training_": (
        TrainingSetSummary,
        ("mean_edges", "least_likeness", "least_strength", "greatest_distance", "scan_checksums", "id_checksums"),
    ),
    "templates_": (PortableTemplates, ("classes", "templates", "centre", "spread", "grid", "scores")),
}


def save_model(path: str | Path, model: Model, atlas: Atlas, positive: str = "") -> None:
    """Write a fitted model atomically to a file that only its owner can read.

    The file is personal data. It holds plain arrays, including the mean of the training scans and checksums of their
    ids and edges, and no pickle.

    Parameters
    ----------
    path : str or Path
        The output file, usually with the suffix .npz.
    model : SpectralCDONClassifier, FusedCDONClassifier or CDONBDClassifier
        A fitted model.
    atlas : Atlas
        The atlas of the training cohort, `cohort.atlas`.
    positive : str, optional
        The positive class, to which `validate` refers sensitivity. A loaded model keeps its own by default.

    Raises
    ------
    CdonbdError
        If `model` has another type, or another number of regions than `atlas`.

    Examples
    --------
    >>> from cdonbd_lib import SpectralCDONClassifier, load_model, save_model, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas, positive="SZ")
    >>> load_model("model.npz")[0].positive_
    'SZ'
    """
    if (method := METHOD_BY_MODEL_TYPE.get(type(model))) is None:
        type_names = ", ".join(model_type.__name__ for model_type in METHOD_BY_MODEL_TYPE)
        raise CdonbdError(f"`model` must be one of {type_names}, got {type(model).__name__}.")
    check_is_fitted(model)
    if len(atlas.regions) != model.n_features_in_:
        raise CdonbdError(f"`model` has {model.n_features_in_} regions, but `atlas` has {len(atlas.regions)}.")
    arrays: dict[str, Any] = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "notice": RESEARCH_USE_NOTICE,
        "method": method,
        "atlas": atlas.name,
        "regions": atlas.regions,
        "full": atlas.full,
        "first_column": atlas.first_column,
        "positive": positive or getattr(model, "positive_", ""),
        **{name: getattr(model, name) for name in FITTED[method]},
    }
    for part, (_, keys) in PARTS.items():
        if hasattr(model, part):
            arrays |= {part + key: values for key, values in zip(keys, getattr(model, part), strict=True)}
    if isinstance(model, SpectralCDONClassifier):
        arrays["scales"] = model.scales
    if isinstance(model, CDONBDClassifier):  # store the defaults too, since a later release may change them
        defaults = {name: value for name, value in DEFAULTS.items() if name not in OPTIONAL_SETTINGS}
        arrays |= {"settings": json.dumps(defaults | check_settings(model.settings)), "seed": model.random_state}
    for name, values in arrays.items():
        if np.asarray(values).dtype == object:  # an object array would need pickle
            arrays[name] = values.tolist()
    with write_atomically(Path(path).expanduser()) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_model(path: str | Path) -> tuple[Model, Atlas]:
    """Read a model file of format 1 or 2. Nothing is unpickled.

    Parameters
    ----------
    path : str or Path
        A model file from `analyze` or `save_model`.

    Returns
    -------
    model : SpectralCDONClassifier, FusedCDONClassifier or CDONBDClassifier
        The fitted model. Its attribute `positive_` is the saved positive class, or "".
    atlas : Atlas
        The regions that the model's input must have, in order.

    Raises
    ------
    CdonbdError
        If the file is missing, is corrupt, is not a model, or has a newer format.

    Examples
    --------
    >>> from cdonbd_lib import SpectralCDONClassifier, load_model, save_model, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas)
    >>> loaded, atlas = load_model("model.npz")
    >>> atlas.name, loaded.predict_proba(cohort.connectomes).shape
    ('aal90', (20, 2))
    """
    with open_model_file(path) as arrays:
        return _restore_model(arrays)


def _restore_model(arrays: Mapping[str, Any]) -> tuple[Model, Atlas]:
    """Build the model and its atlas from the `arrays` of a format 2 file."""
    regions, all_regions = (tuple(arrays[name].tolist()) for name in ("regions", "full"))
    model = _create_unfitted_model(arrays)
    for name in FITTED[arrays["method"]]:
        setattr(model, name, arrays[name])
    for part, (part_type, keys) in PARTS.items():
        if any(name.startswith(part) for name in arrays):
            setattr(model, part, part_type(*(arrays[part + key] for key in keys)))
    model.n_features_in_ = len(regions)
    model.positive_ = str(arrays["positive"])
    if len(model.classes_) != 2 or not _has_consistent_shapes(model):
        raise ValueError("inconsistent shapes")
    return model, Atlas(str(arrays["atlas"]), regions, full=all_regions, first_column=int(arrays["first_column"]))


def _create_unfitted_model(arrays: Mapping[str, Any]) -> Model:
    if arrays["method"] == SPECTRAL:
        return SpectralCDONClassifier(tuple(arrays["scales"].tolist()))
    if arrays["method"] == CDON_BD:
        return CDONBDClassifier(check_settings(json.loads(arrays["settings"])), int(arrays["seed"]))
    return FusedCDONClassifier()


def _has_consistent_shapes(model: Model) -> bool:
    n_regions = model.n_features_in_
    n_edges = n_regions * (n_regions - 1) // 2
    if hasattr(model, "training_") and model.training_.mean_edges.shape != (n_edges,):
        return False
    if isinstance(model, SpectralCDONClassifier):
        return model.coef_.shape == (len(model.scales), n_edges)
    if isinstance(model, CDONBDClassifier):
        return model.templates_.templates.shape[:2] == (2, n_regions)
    return model.coef_.shape == (model.view_sizes_.sum(),)
