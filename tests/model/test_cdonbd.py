"""The CDONBD transformer: agreement of its engines, independence of subjects and input validation."""

import numpy as np
import pytest

from cdonbd_lib import CDONBD
from cdonbd_lib.model import cbow, cdon, walks
from cdonbd_lib.model.fast import autoencoder
from cdonbd_lib.model.matrices import extract_edges
from cdonbd_lib.model.variants import shared_stages


@pytest.mark.parametrize("activation", cdon.ACTIVATIONS)
@pytest.mark.parametrize("shape", [(90, 90), (45, 180), (1, 300)])
def test_fast_autoencoder_matches_torch(small, activation, shape):
    samples = small.connectomes[0].ravel()[: shape[0] * shape[1]].reshape(shape)
    start = cdon.initialize_autoencoder(shape[1], 40, 0)
    n_epochs = 200 if shape == (90, 90) else 30
    fast, reference = (engine.train_cdon(samples, start, activation, n_epochs, 0.01) for engine in (autoencoder, cdon))
    for layer, expected, initial in zip(fast[:4], reference[:4], start[:4], strict=True):
        assert np.linalg.norm(layer - expected) < 0.01 * np.linalg.norm(expected - initial)


def test_engines_agree_as_well_as_two_seeds_of_the_reference(small):
    """Both reference seeds use the same network, which is stricter than also reinitializing the autoencoder."""
    connectome = small.connectomes[0]
    fast, reference = (CDONBD(engine=engine).stages(connectome) for engine in ("fast", "reference"))
    reseeded_walks = walks.sample_walks(np.maximum(reference.network, 0) * (1 - np.eye(90)), 1, 2, 10, 80, 99)
    start = np.random.default_rng(99).uniform(-1, 1, (90, 60)) / 60
    reseeded = cbow.train_cbow(reseeded_walks, start, 5, 5, 5, 0.025, 99)
    vectors = [reference.representation, fast.representation, reseeded]
    agreement = np.corrcoef([extract_edges(np.corrcoef(representation)) for representation in vectors])[0]
    assert agreement[2] > 0.7
    assert agreement[1] > agreement[2] - 0.03
    assert np.linalg.norm(vectors[1]) == pytest.approx(np.linalg.norm(vectors[0]), rel=0.05)


def test_reference_engine_preserves_global_random_state():
    np.random.seed(5)  # noqa: NPY002
    walks.sample_walks(1 - np.eye(3), 1, 1, 1, 3, 0)
    assert np.random.random() == np.random.RandomState(5).random()  # noqa: NPY002


@pytest.mark.parametrize("shared_seed", [True, False])
def test_representation_is_independent_of_other_subjects(small, shared_seed):
    X = small.connectomes[:5]
    batch_result = CDONBD(shared_seed=shared_seed).fit_transform(X)
    assert batch_result.shape == (5, 90, 60)
    assert np.array_equal(CDONBD(shared_seed=shared_seed, n_jobs=2).fit_transform(X[::-1])[::-1], batch_result)
    assert np.array_equal(
        CDONBD(shared_seed=shared_seed).fit(X).transform(np.asfortranarray(X[3:4]))[0], batch_result[3]
    )
    assert not np.allclose(CDONBD(shared_seed=shared_seed, random_state=1).fit_transform(X[:1])[0], batch_result[0])


@pytest.mark.parametrize(
    "overrides",
    [
        {"diagonal": 1}, {"hidden": 5}, {"activation": "tanh"}, {"cdon_epochs": 9}, {"cdon_rate": 0.1},
        {"negative_edges": "shift"}, {"self_loops": True}, {"p": 9}, {"q": 9}, {"walks_per_node": 2},
        {"walk_length": 2}, {"window": 1}, {"negatives": 1}, {"cbow_epochs": 1}, {"cbow_rate": 0.1},
    ],
)  # fmt: skip
def test_every_parameter_takes_effect(small, overrides):
    X = small.connectomes[:1, :20, :20]
    assert not np.allclose(CDONBD(**overrides).fit_transform(X), CDONBD().fit_transform(X))


@pytest.mark.parametrize("n_regions", [2, 3, 14, 41])
def test_output_is_finite_for_any_region_count_and_zero_connectomes(small, n_regions):
    X = np.stack([small.connectomes[0, :n_regions, :n_regions], np.zeros((n_regions, n_regions))])
    result = CDONBD().fit_transform(X)
    assert result.shape == (2, n_regions, 60)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("overrides", [{"engine": "x"}, {"p": 0}, {"q": -0.5}, {"hidden": 0}, {"walk_length": 1}])
def test_error_names_the_invalid_parameter(small, overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        CDONBD(**overrides).fit(small.connectomes)
    with pytest.raises(ValueError, match=next(iter(overrides))):
        CDONBD(**overrides).stages(small.connectomes[0])


def test_invalid_connectomes_are_rejected(small):
    X = small.connectomes[:2]
    for invalid_input, message in [(X[0], "shape"), (np.triu(X), "symmetric"), (X * np.nan, "NaN")]:
        with pytest.raises(ValueError, match=message):
            CDONBD().fit(invalid_input)
        with pytest.raises(ValueError, match=message):
            CDONBD().stages(invalid_input[0])


@pytest.mark.parametrize(("shape", "n_hidden"), [((7, 7), 3), ((14, 14), 50), ((120, 33), 41), ((2, 2), 1)])
def test_linear_kernel_matches_torch_at_any_size(shape, n_hidden):
    samples = np.random.default_rng(n_hidden).normal(0.4, 0.3, shape).astype(np.float32)
    start = cdon.initialize_autoencoder(shape[1], n_hidden, 0)
    fast, reference = (engine.train_cdon(samples, start, "identity", 40, 0.01) for engine in (autoencoder, cdon))
    for layer, expected in zip(fast[:4], reference[:4], strict=True):
        assert np.allclose(layer, expected, atol=1e-4)


@pytest.mark.parametrize("activation", cdon.ACTIVATIONS)
def test_reconstruction_uses_the_activation(small, activation):
    samples = np.abs(small.connectomes[0]).clip(0, 1)  # within the range of a sigmoid
    reconstruction = CDONBD(activation=activation).stages(samples).autoencoder.reconstruct(samples)
    assert 1 - ((reconstruction - samples) ** 2).sum() / ((samples - samples.mean(axis=0)) ** 2).sum() > 0.5


def test_shared_stages_match_separate_runs_and_are_computed_once(small):
    connectome = small.connectomes[0, :20, :20]
    model_overrides = [{}, {"q": 0.5}, {"dimensions": 61}, {"hidden": 9}, {"hidden": 4}, {"shared_seed": False}]
    models = [CDONBD(**overrides) for overrides in model_overrides]
    shared = list(shared_stages(connectome, models))
    for stages, model in zip(shared, models, strict=True):
        assert np.array_equal(stages.representation, model.stages(connectome).representation)
    assert [stages.autoencoder is shared[0].autoencoder for stages in shared] == [1, 1, 1, 1, 0, 0]
    assert [stages.walks is shared[0].walks for stages in shared] == [1, 0, 1, 1, 0, 0]


def test_divergence_error_names_the_learning_rate(small):
    with pytest.raises(ValueError, match="cdon_rate"):
        CDONBD(cdon_rate=1e20).stages(small.connectomes[0])


def test_steps_reject_incompatible_inputs(small):
    model = CDONBD()
    connectome = small.connectomes[0, :9, :9]
    with pytest.raises(ValueError, match=r"shape \(n_samples, 9\)"):
        model.train_autoencoder(connectome[:, :8], model.start_autoencoder(connectome))
    with pytest.raises(ValueError, match="square"):
        model.draw_walks(connectome[:8], 0)
    for walk in ([0, 9, 1], [0, 1, -1]):
        with pytest.raises(ValueError, match="node indices 0 to 8"):
            model.train_vectors(np.array([walk]), model.start_vectors(connectome), 0)
