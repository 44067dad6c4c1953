"""Custom functions that replace a step of CDONBD or of TemplateClassifier."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cdonbd_lib import CDONBD, CdonbdError, TemplateClassifier
from cdonbd_lib.app.saved_model import PortableTemplates
from cdonbd_lib.model.cdonbd import STEPS
from cdonbd_lib.model.templates import compute_class_means, compute_template_distances
from cdonbd_lib.model.variants import shared_stages

SMALL_SETTINGS = {"cdon_epochs": 20, "walks_per_node": 2, "walk_length": 20, "dimensions": 8}
CUSTOM_STEPS = {
    "autoencoder": lambda samples, start, model: model.train_autoencoder(samples**2, start),
    "pool": lambda weights: np.corrcoef(weights),
    "walk": lambda network, seed, model: model.draw_walks(network, seed + 1),
    "embed": lambda walks, start, seed, model: model.train_vectors(walks[::2], start, seed),
}


@pytest.fixture(scope="module")
def X(small):
    return small.connectomes[:3, :14, :14]


def list_outputs(stages):
    return [stages.autoencoder.encoder, *stages[1:]]


@pytest.mark.parametrize("step", STEPS)
def test_custom_step_changes_only_its_own_and_later_stages(X, step):
    model = CDONBD(**SMALL_SETTINGS)
    step_index = STEPS.index(step)
    stages = model.stages(X[0])
    seed = model.seed(X[0])
    expected = {
        "autoencoder": CUSTOM_STEPS["autoencoder"](model.samples(X[0]), model.start_autoencoder(X[0]), model).encoder,
        "pool": CUSTOM_STEPS["pool"](stages.autoencoder.encoder),
        "walk": CUSTOM_STEPS["walk"](stages.network, seed, model),
        "embed": CUSTOM_STEPS["embed"](stages.walks, model.start_vectors(X[0]), seed, model),
    }
    actual = list_outputs(replace(model, **{step: CUSTOM_STEPS[step]}).stages(X[0]))
    assert np.allclose(actual[step_index], expected[step], atol=1e-6)
    is_unchanged = [np.allclose(*pair, atol=1e-4) for pair in zip(actual, list_outputs(stages), strict=True)]
    assert is_unchanged == [True] * step_index + [False] * (len(STEPS) - step_index)


@pytest.mark.parametrize("step", STEPS)
def test_custom_step_is_used_in_shared_stages_clones_and_workers(X, step):
    default = CDONBD(**SMALL_SETTINGS)
    custom = CDONBD(**SMALL_SETTINGS, **{step: CUSTOM_STEPS[step]})
    expected = np.array([custom.stages(connectome).representation for connectome in X])
    before, shared, after = (stages.representation for stages in shared_stages(X[0], [default, custom, default]))
    assert np.allclose(shared, expected[0], atol=1e-6)
    assert np.allclose([before, after], default.stages(X[0]).representation, atol=1e-6)
    assert not np.allclose(shared, before, atol=1e-4)
    for jobs in (1, 2):
        assert np.allclose(clone(custom).set_params(n_jobs=jobs).fit_transform(X), expected, atol=1e-6)


@pytest.mark.parametrize("step", STEPS)
def test_non_callable_step_is_rejected(X, step):
    with pytest.raises(CdonbdError, match=f"`{step}` must be callable"):
        CDONBD(**{step: "cosine"}).fit(X)


def compute_class_medians(A, positive):
    return np.array([np.median(A[~positive], axis=0), np.median(A[positive], axis=0)])


CLASSIFIER_STEPS = {
    "average": compute_class_medians,
    "distance": lambda A, templates: cdist(A, templates),
    "svm": LogisticRegression(alpha=0.02),
}


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    y = np.arange(50) % 3 == 0
    return rng.lognormal(0, 0.7, (50, 6, 4)) + y[:, None, None] * rng.normal(0, 0.3, (6, 4)), y


@pytest.mark.parametrize("step", CLASSIFIER_STEPS)
def test_custom_classifier_step_is_used_in_clones_and_workers(dataset, step):
    X, y = dataset
    custom_steps = {step: CLASSIFIER_STEPS[step]}
    default_steps = {
        "average": lambda A, positive: [A[~positive].mean(axis=0), A[positive].mean(axis=0)],
        "distance": lambda A, templates: cdist(A, templates, "cosine"),
        "svm": make_pipeline(StandardScaler(), SVC(class_weight="balanced")),
    }
    average, distance, svm = (default_steps | custom_steps).values()
    flat = X.reshape(50, -1)
    folds = PredefinedSplit(np.arange(50) % 2)
    expected = np.empty(50)
    for train, test in folds.split():
        distances = distance(flat, average(flat[train], y[train]))
        expected[test] = clone(svm).fit(distances[train], y[train]).decision_function(distances[test])

    def predict_scores(model, jobs):
        return cross_val_predict(model, X, y, cv=folds, method="decision_function", n_jobs=jobs)

    for jobs in (1, 2):
        assert predict_scores(TemplateClassifier(**custom_steps), jobs) == pytest.approx(expected, abs=5e-3)
    assert predict_scores(TemplateClassifier(), 1) != pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("step", CLASSIFIER_STEPS)
def test_classifier_with_custom_step_is_not_serializable(dataset, step):
    model = TemplateClassifier(**{step: CLASSIFIER_STEPS[step]}).fit(*dataset)
    with pytest.raises(CdonbdError, match="custom steps cannot be stored"):
        PortableTemplates.from_classifier(model)
    assert not hasattr(CLASSIFIER_STEPS["svm"], "coef_")


def test_classifier_with_explicit_default_steps_is_serializable(dataset):
    model = clone(TemplateClassifier(average=compute_class_means, distance=compute_template_distances))
    assert PortableTemplates.from_classifier(model.fit(*dataset)).templates.shape == (2, 6, 4)
