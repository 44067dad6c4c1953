import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import LinearConstraint, minimize
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import pdist, sqeuclidean, squareform
from scipy.special import expit
from scipy.stats import entropy, zscore
from sklearn.linear_model import ElasticNet
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cdonbd_lib._utils.arrays import Split
from cdonbd_lib.methods import handcrafted
from cdonbd_lib.methods.graph_networks import MMEGCN, HebrainGNN, find_interhemispheric_edges
from cdonbd_lib.methods.hfcn import HFCN
from cdonbd_lib.methods.neural import (
    PrincipalSubspace,
    SparseDNN,
    _build_variance_form,
    compute_balanced_log_loss,
    compute_hoyer_sparsity,
    to_tensor,
)
from cdonbd_lib.methods.olfg import OLFG, SCAN_NORM, project_onto_simplex
from cdonbd_lib.model.matrices import align_procrustes, extract_edges


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_principal_subspace_preserves_training_distances(shape):
    X = np.random.default_rng(0).normal(size=shape)
    subspace = PrincipalSubspace(X)
    assert np.allclose(pdist(subspace.training_coordinates), pdist(X) / np.sqrt(X.var(axis=0).sum()))
    assert np.allclose(subspace.project(X), subspace.training_coordinates)


def test_regression_weights_match_sklearn_elastic_net(small):
    series = zscore(small.series[0].astype(float))
    reference = ElasticNet(0.3, l1_ratio=0.05 / 0.3, tol=1e-8).fit(series[:, 1:], series[:, 0])
    assert np.allclose(handcrafted.fit_regression_weights(small.connectomes[0])[1:, 0], reference.coef_, atol=2e-3)


def test_function_entropy_matches_histogram_entropy(small):
    r = np.tanh(small.connectomes[0])
    expected = [entropy(np.histogram(values, 20, (-1, 1))[0]) for values in (r[0, 1:], extract_edges(r))]
    assert np.allclose(handcrafted.compute_function_entropy(small.connectomes[0])[[0, -1]], expected)


def test_variability_is_one_minus_the_mean_correlation(small):
    series = small.series[0][:100, :8].astype(float)
    profiles = np.array([np.corrcoef(window.T)[0, 1:] for window in np.split(series, 5)])
    expected = [1 - extract_edges(np.corrcoef(rows)).mean() for rows in (profiles, profiles.T)]
    assert np.allclose(handcrafted.compute_variability(series)[[0, 8]], expected)


def test_procrustes_matches_scipy():
    points, target = np.random.default_rng(0).normal(size=(2, 12, 4))
    assert np.allclose(align_procrustes(points[None], target)[0], points @ orthogonal_procrustes(points, target)[0])


@pytest.fixture(scope="module")
def two_modalities():
    """40 subjects and 20 regions, with an effect only in the structural edges among the first five regions."""
    rng = np.random.default_rng(0)
    y = np.arange(40) % 2 == 0
    X = np.triu(rng.lognormal(0, 0.3, (40, 2, 20, 20)), 1)
    X[y, 1, :5, :5] *= 2
    return (X + X.swapaxes(2, 3)).astype(np.float32), y


def make_split(labels, n_test):
    """Return a split with one training subject per label, followed by `n_test` test subjects."""
    codes = np.arange(len(labels) + n_test)
    return Split(0, codes[:-n_test], codes[-n_test:], np.pad(labels, (0, n_test))[None], codes, codes)


@pytest.mark.parametrize("kind", ["linear", "rbf"])
def test_shared_kernel_svm_matches_sklearn_pipeline(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(3, np.arange(1, 9), (50, 8))
    y = rng.random(40) < 0.3
    reference = make_pipeline(StandardScaler(), SVC(kernel=kind, class_weight="balanced")).fit(X[:40], y)
    (actual,) = handcrafted.score_mean_kernel([X], kind, 1, make_split(y, 10))
    assert np.allclose(actual, reference.decision_function(X[40:]), atol=1e-3)


def test_multi_kernel_svm_selects_the_modality_with_the_effect(two_modalities):
    X, y = two_modalities
    functional, structural = extract_edges(np.vstack([X, 1.1 * X[:6]])).swapaxes(0, 1)
    split = make_split(y, 6)
    expected = handcrafted.score_mean_kernel([structural], "pooled", 10, split)
    assert np.allclose(handcrafted.score_two_kernels(functional, structural, split), expected)
    assert np.allclose(handcrafted.score_two_kernels(structural, functional, split), expected)


def test_simplex_projection_matches_a_constrained_solver():
    rows = np.random.default_rng(0).normal(0, [[0.01], [0.3], [3]], (3, 8))
    for row, actual in zip(rows, project_onto_simplex(rows), strict=True):
        constraints = {"bounds": [(0, 1)] * 8, "constraints": LinearConstraint(np.ones(8), 1, 1)}
        assert np.allclose(actual, minimize(sqeuclidean, np.zeros(8), (row,), tol=1e-12, **constraints).x, atol=1e-5)


def test_olfg_satisfies_its_constraints_and_weights_planted_edges_highest(two_modalities):
    X, y = two_modalities
    model = OLFG().fit(extract_edges(X), y)
    for modality in model.modalities_:
        assert np.allclose(modality.axes.value @ modality.axes.value.T, np.eye(3))
    for rows in (model.graph_, *(modality.weights.value for modality in model.modalities_)):
        assert rows.min() >= 0 and np.allclose(rows.sum(axis=-1), 1)
    planted = np.flatnonzero(np.triu_indices(20, 1)[1] < 5)
    assert set(np.argsort(model.modalities_[1].weights.value)[-10:]) == set(planted)


def test_olfg_decreases_the_published_objective_until_convergence(two_modalities):
    X, y = extract_edges(two_modalities[0]).astype(float), two_modalities[1]
    model = OLFG(tol=1e-8).fit(X, y)
    assert len(model.losses_) > 20 and (np.diff(model.losses_) < 1e-9).all()
    assert OLFG().fit(X, y).losses_[-1] == pytest.approx(model.losses_[-1], abs=0.02)

    readout, latent, graph = model.readout_, model.latent_, model.graph_
    objective = np.sum((readout @ latent + model.intercept_ - [~y, y]) ** 2) / 2 + 0.01 * np.sum(readout**2) / 2
    similarities = 0
    for scans, modality in zip(X.swapaxes(0, 1), model.modalities_, strict=True):
        normalized = (scans - scans.mean(axis=0)) / np.sqrt(scans.var(axis=0).sum())
        projection = modality.axes.value @ np.diag(modality.weights.value) @ (SCAN_NORM * 190 * normalized).T
        objective += np.sum((projection - latent) ** 2) / 2 + np.trace(
            projection @ laplacian((graph + graph.T) / 2) @ projection.T
        )
        similarities += squareform(np.exp(-pdist(normalized, "sqeuclidean"))) / 2
    assert model.losses_[-1] == pytest.approx(objective + 100 * np.sum((graph - similarities) ** 2), abs=1e-6)


def test_olfg_fits_with_a_constant_modality(two_modalities):
    X, y = two_modalities
    X = extract_edges(X) * [[0], [1]]
    assert np.array_equal(OLFG().fit(X, y).predict(X), y)


def test_balanced_log_loss_matches_sklearn():
    scores = np.random.default_rng(0).normal(0, 3, (2, 30))
    y = np.arange(30) < 10
    weights = np.where(y, 2, 1)
    expected = [log_loss(y, expit(row), sample_weight=weights) * weights.mean() for row in scores]
    assert np.allclose(compute_balanced_log_loss(to_tensor(scores), to_tensor(y)), expected)


def test_hoyer_sparsity_ranges_from_zero_to_one():
    weights = np.array([[1, -1, 1, -1], [0, 0, -3, 0], [3, 0, 0, 4]])
    assert [compute_hoyer_sparsity(row) for row in weights] == pytest.approx([0, 1, 0.6])


@pytest.mark.parametrize("sparsities", [(0.7, 0.5, 0.5), (0.4, 0.7, 0.3)])
def test_dnn_reaches_target_sparsities_and_weights_planted_edges_highest(two_modalities, sparsities):
    X, y = two_modalities
    model = SparseDNN(sparsities).fit(extract_edges(X[:, 1]), y)
    hidden = [weights.numpy() for weights, _ in model.layers_[:3]]
    assert [compute_hoyer_sparsity(weights) for weights in hidden] == pytest.approx(sparsities, abs=0.07)
    assert model.losses_[-1] < 0.05 * model.losses_[0]
    planted = np.flatnonzero(np.triu_indices(20, 1)[1] < 5)
    assert set(np.argsort(np.abs(hidden[0]).sum(axis=0))[-10:]) == set(planted)


def test_hfcn_retains_planted_regions_and_fits_every_level(small):
    X, y = small.connectomes, (small.participants["group"] == "SZ").to_numpy()
    model = HFCN().fit(X, y)
    assert set(small.planted["SZ"]) <= {small.regions[patch] for patch in model.patches_}
    assert len(model.patches_) <= 60 and len(model.members_) == 23
    for scores in model._score_levels(model._extract_profiles(X)):
        assert compute_balanced_log_loss(scores, to_tensor(y)).mean() < 0.3
    masked = np.where(np.isin(np.arange(90), model.patches_)[:, None], X, 0)
    assert np.array_equal(model.decision_function(masked), model.decision_function(X))


def test_hfcn_pruning_preserves_the_retained_subnetworks(small):
    X, y = small.connectomes, small.participants["group"]
    model = HFCN(retained_fraction=1, n_pruned_epochs=0).fit(X, y)
    unpruned_scores = model._score_levels(model._extract_profiles(X))
    model._prune(-np.arange(90))  # retains all neighborhoods, in reverse order
    assert np.allclose(model.decision_function(X), unpruned_scores[2][0], atol=1e-5)
    model.set_params(retained_fraction=0.1)._prune(np.arange(90))
    patch_scores, neighborhood_scores, _ = model._score_levels(model._extract_profiles(X))
    assert np.allclose(patch_scores, unpruned_scores[0][model.patches_], atol=1e-5)
    assert np.allclose(neighborhood_scores, unpruned_scores[1].numpy()[:-10:-1], atol=1e-5)


@pytest.mark.parametrize("n_regions", [3, 14, 300])
def test_hfcn_generalizes_for_any_number_of_regions(n_regions):
    y = np.arange(80) % 2 == 0
    X = np.random.default_rng(0).normal(size=(80, n_regions, n_regions))
    X[y, : 1 + n_regions // 10] += 3
    X = np.triu(X, 1) + np.triu(X, 1).swapaxes(1, 2)
    assert HFCN().fit(X[:40], y[:40]).score(X[40:], y[40:]) > 0.9


@pytest.mark.parametrize("network", [HebrainGNN(), MMEGCN()], ids=["HebrainGNN", "MME-GCN"])
def test_graph_networks_fit_the_training_set_and_depend_on_edges(two_modalities, network):
    X, y = two_modalities
    losses = network.fit(X, y).losses_
    assert losses[-1] < 0.1 * losses[0] and losses[-2] - losses[-1] < 0.01 * losses[0]
    assert np.array_equal(network.predict(X), y)
    graphs = network._build_graphs(X)
    assert not np.allclose(
        network._score_graphs(graphs), network._score_graphs(graphs._replace(edges=0 * graphs.edges)), atol=1e-3
    )


def test_hebraingnn_pretraining_ignores_labels_and_edge_types_are_disjoint(two_modalities):
    X, y = two_modalities
    X = np.stack([X[:, 0], X[:, 1] * (X[:, 1] > 1.4)], axis=1)  # sparse, like a real structural connectome
    network = HebrainGNN(regions=("Left a",) * 10 + ("Right a",) * 10)
    first, second = (network.fit(X, labels).pretraining_losses_ for labels in (y, np.sort(y)))
    assert first == second and first[-1] < first[0] - 0.02
    intrahemispheric, interhemispheric = network._build_graphs(X).edges
    assert not intrahemispheric[:, :10, 10:].any()
    assert not interhemispheric[:, :10, :10].any() and interhemispheric.any()


def test_mme_gcn_selects_the_planted_tracts(two_modalities):
    assert extract_edges(MMEGCN(n_epochs=1).fit(*two_modalities).edge_mask_[:5, :5]).all()


@pytest.mark.parametrize(
    "names",
    [
        ("Insula_L", "Insula_R", "Vermis_3", "Rolandic_Oper_L"),
        ("ctx-lh-insula", "Right-Putamen", "Brain-Stem", "lh_lateraloccipital"),
        ("Left Frontal Pole", "7Networks_RH_Vis_1", "Corpus callosum", "L_V1_ROI"),
    ],
)
def test_hemispheres_are_parsed_from_region_names(names):
    assert np.argwhere(np.triu(find_interhemispheric_edges(names, np.ones((4, 4))))).tolist() == [[0, 1], [1, 3]]


def test_hemispheres_fall_back_to_spectral_bisection():
    rng = np.random.default_rng(0)
    is_left = rng.permutation(30) < 15
    is_crossing = is_left[:, None] != is_left
    tracts = np.triu(rng.random((30, 30)) < np.where(is_crossing, 0.05, 0.9), 1)
    tracts[0] = False
    actual = find_interhemispheric_edges([f"region {number}" for number in range(30)], 1.0 * (tracts | tracts.T))
    assert np.array_equal(actual[1:, 1:], is_crossing[1:, 1:])


def test_variance_form_gives_the_sample_variance():
    values = np.random.default_rng(0).normal(2, 3, 20)
    mask = np.arange(20) % 3 == 0
    assert values @ _build_variance_form(mask).numpy() @ values == pytest.approx(values[mask].var(ddof=1), rel=1e-5)
