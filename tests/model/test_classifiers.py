"""The estimators implement Eqs. 8-12 and follow scikit-learn's API."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import clone
from sklearn.exceptions import SkipTestWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils import estimator_checks

from cdonbd_lib import CDONBD, CDONBDClassifier, Edges, FusedCDONClassifier, SpectralCDONClassifier, TemplateClassifier
from cdonbd_lib.model import base


def test_template_classifier_implements_equations_8_to_12():
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (50, 6, 4))
    y = rng.random(50) < 0.3
    flat = X.reshape(50, -1)
    distances = cdist(flat, [flat[:40][~y[:40]].mean(0), flat[:40][y[:40]].mean(0)], "cosine")
    reference = make_pipeline(StandardScaler(), SVC(class_weight="balanced")).fit(distances[:40], y[:40])
    model = TemplateClassifier().fit(X[:40], y[:40])
    assert np.allclose(model.distances(X), distances)
    assert np.allclose(model.decision_function(X[40:]), reference.decision_function(distances[40:]), atol=5e-3)


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(check, id=getattr(check, "func", check).__name__)
        for _, check in estimator_checks.estimator_checks_generator(TemplateClassifier())
        if "array_api" not in repr(check)
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # the checks' own NaN labels
def test_template_classifier_passes_scikit_learn_checks(check):
    check(TemplateClassifier())


@pytest.mark.parametrize(
    "estimator", [CDONBD(), CDONBDClassifier(), SpectralCDONClassifier(), FusedCDONClassifier(), Edges()]
)
def test_input_tags_make_scikit_learn_skip_2d_checks(estimator):
    with pytest.warns(SkipTestWarning, match="requires input"):
        results = estimator_checks.check_estimator(estimator, on_fail=None)
    assert {result["status"] for result in results} == {"passed"}


def convert_to_connectomes(X):
    """Convert each row of a 2-D check input to a symmetric matrix. Invalid input remains invalid."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind != "f" or not X.size:
        return X
    matrices = np.zeros((len(X), X.shape[1] + 1, X.shape[1] + 1), X.dtype)
    matrices[:, 0, 1:] = matrices[:, 1:, 0] = np.arcsinh(X) / 9
    return matrices


CHECKS = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_no_attributes_set_in_init",
    "check_get_params_invariance",
    "check_set_params",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_parameters_default_constructible",
    "check_mixin_order",
    "check_valid_tag_types",
    "check_estimators_unfitted",
    "check_estimators_overwrite_params",
    "check_dont_overwrite_parameters",
    "check_estimators_fit_returns_self",
    "check_estimators_pickle",
    "check_dict_unchanged",
    "check_fit_idempotent",
    "check_fit_check_is_fitted",
    "check_estimators_nan_inf",
    "check_pipeline_consistency",
    "check_methods_subset_invariance",
    "check_methods_sample_order_invariance",
    "check_fit_score_takes_y",
]
CLASSIFIER_CHECKS = [
    "check_classifiers_classes",
    "check_classifiers_one_label",
    "check_classifiers_regression_target",
    "check_decision_proba_consistency",
    "check_supervised_y_2d",
    "check_classifier_not_supporting_multiclass",
]


@pytest.mark.parametrize(
    ("estimator", "check"),
    [(CDONBD(cdon_epochs=2, walks_per_node=1), check) for check in CHECKS]
    + [(SpectralCDONClassifier(), check) for check in CHECKS + CLASSIFIER_CHECKS],
    ids=str,
)
def test_connectome_estimators_pass_scikit_learn_checks(estimator, check, monkeypatch):
    validate = base.validate_data
    monkeypatch.setattr(
        base, "validate_data", lambda model, X, **options: validate(model, convert_to_connectomes(X), **options)
    )
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (make_pipeline(CDONBD(), TemplateClassifier()), {"templateclassifier__C": [1, 3]}),
        (make_pipeline(SpectralCDONClassifier()), {"spectralcdonclassifier__scales": [(1,), (1, 4)]}),
    ],
)
def test_cloned_pipeline_supports_grid_search(small, model, grid):
    search = GridSearchCV(clone(model), grid, cv=3, scoring="roc_auc", error_score="raise")
    search.fit(small.connectomes, small.participants["group"])
    assert search.best_score_ > 0.85
    assert set(search.predict(small.connectomes[[0, -1]])) == {"SZ", "HC"}
