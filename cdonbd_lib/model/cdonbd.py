"""The CDON-BD transformer: from a connectome to one vector per region (Eqs. 1-7)."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError, report_missing_dependencies
from cdonbd_lib._utils.parallel import Jobs, parallel_map
from cdonbd_lib.model import cbow, cdon
from cdonbd_lib.model.base import ConnectomeInputMixin, check_connectome, check_connectomes
from cdonbd_lib.model.fast import autoencoder as fast_cdon
from cdonbd_lib.model.fast import cbow as fast_cbow
from cdonbd_lib.model.fast import walks as fast_walks
from cdonbd_lib.model.settings import DEFAULTS, Settings, check_value
from cdonbd_lib.model.walks import compute_edge_weights, sample_walks

STEPS = ("autoencoder", "pool", "walk", "embed")


class Stages(NamedTuple):
    """The output of each step of CDON-BD for one subject.

    Attributes
    ----------
    autoencoder : Autoencoder
        The trained weights (Eqs. 1-3). Its `encoder` has shape (n_regions, n_hidden).
    network : ndarray of shape (n_regions, n_regions)
        The higher-order network B (Eq. 4).
    walks : ndarray of shape (n_regions * walks_per_node, walk_length)
        The region indices of each walk (Eqs. 5-6). A walk from an isolated region is padded with -1.
    representation : ndarray of shape (n_regions, dimensions)
        The embedding of each region (Eq. 7).

    Examples
    --------
    >>> stages = CDONBD(hidden=3).stages(np.ones((8, 8)))
    >>> stages.autoencoder.encoder.shape, stages.network.shape, stages.walks.shape
    ((8, 3), (8, 8), (80, 80))
    """

    autoencoder: cdon.Autoencoder
    network: FloatArray
    walks: IntArray
    representation: FloatArray


@dataclass(eq=False, repr=False, kw_only=True)
class CDONBD(Settings, ConnectomeInputMixin, TransformerMixin, BaseEstimator):
    """Transformer from connectomes to CDON-BD representations, with one vector per region (Eqs. 1-7).

    A subject's representation depends only on its own connectome and the parameters, so `fit` learns nothing.
    docs/methods.md gives the reason for each default.

    `autoencoder`, `pool`, `walk` and `embed` each replace one step with a function. Its `model` argument is a copy
    of this estimator with the default steps.

    Parameters
    ----------
    diagonal : float, default=0.0
        Value that replaces the diagonal of each connectome.
    hidden : int or None, default=None
        Number of hidden units of the autoencoder, 1 to 10,000. None means 40, or 4/9 of `n_regions` if there are
        at most 40 regions.
    activation : {"identity", "sigmoid", "tanh"}, default="identity"
        The function σ of Eqs. 1-2.
    initial_scale : float, default=1.0
        Factor on the autoencoder's initial weights, > 0. At 1 they are PyTorch's.
    cdon_epochs : int, default=200
        Number of full-batch Adam steps of the autoencoder, 1 to 1,000,000.
    cdon_rate : float, default=0.01
        Learning rate of the autoencoder, > 0.
    negative_edges : {"drop", "absolute", "shift"}, default="drop"
        How the network becomes non-negative for Eq. 6: set negative edges to 0, take absolute values, or subtract
        the minimum.
    self_loops : bool, default=False
        Whether a walk can step from a region to itself.
    p : float, default=1.0
        Return parameter of Eq. 5, > 0. A step back to the previous region is weighted by 1/p.
    q : float, default=2.0
        In-out parameter of Eq. 5, > 0. A step to a region that is not adjacent to the previous one is weighted by
        1/q, so q > 1 is breadth-first.
    walks_per_node : int, default=10
        Number of walks that start from each region, 1 to 10,000.
    walk_length : int, default=80
        Number of nodes in each walk, 2 to 10,000.
    dimensions : int, default=60
        Length of each region's embedding, 1 to 1,024.
    window : int, default=5
        Maximum distance in a walk between a node and its CBOW context, 1 to 10,000.
    negatives : int, default=5
        Number of negative samples per token, 1 to 31.
    cbow_epochs : int, default=5
        Number of CBOW passes over the walks, 1 to 1,000,000.
    cbow_rate : float, default=0.025
        Initial learning rate of CBOW, > 0. It decays linearly to 0.0001.
    subsample : float, default=0.0
        gensim's `sample`, >= 0 and < 1: the frequency above which CBOW discards a node's tokens at random. 0 keeps all.
    vector_order : {"region", "frequency"}, default="region"
        Whether the initial embeddings are assigned by region index or, as gensim does, by rank of frequency in the
        subject's walks.
    shared_seed : bool, default=True
        Whether all subjects use the same seed, and thus the same initial weights, which makes their
        representations comparable. If False, each subject's seed is a hash of `random_state` and its connectome.
    engine : {"fast", "reference"}, default="fast"
        "fast" runs numba kernels, and "reference" runs torch, pecanpy and gensim. They draw different random
        numbers, so they agree as closely as two seeds do.
    autoencoder : callable, default=None
        Replaces Eqs. 1-3: ``autoencoder(samples, start, model)`` returns `start` with trained weights.
    pool : callable, default=None
        Replaces Eq. 4: ``pool(weights)`` returns the network, shape (n_regions, n_regions).
    walk : callable, default=None
        Replaces Eqs. 5-6: ``walk(network, seed, model)`` returns one row of region indices per walk.
    embed : callable, default=None
        Replaces Eq. 7: ``embed(walks, start, seed, model)`` returns one vector per region.
    n_jobs : int, str or None, default=1
        Number of workers in `transform` (-1 for all cores, None for 1), or the address of a Dask scheduler.
    random_state : int, default=0
        Seed of the initial weights, the walks and CBOW's sampling, 0 to 2**31 - 1.

    Attributes
    ----------
    n_features_in_ : int
        The number of regions in `fit`.

    Examples
    --------
    >>> series = np.random.default_rng(0).normal(size=(3, 12, 50))
    >>> connectomes = np.array([np.corrcoef(subject_series) for subject_series in series])
    >>> CDONBD(dimensions=16).fit_transform(connectomes).shape
    (3, 12, 16)
    >>> CDONBD(pool=np.corrcoef).fit_transform(connectomes).shape
    (3, 12, 60)
    """

    autoencoder: Callable[..., cdon.Autoencoder] | None = None
    pool: Callable[[FloatArray], FloatArray] | None = None
    walk: Callable[..., IntArray] | None = None
    embed: Callable[..., FloatArray] | None = None
    n_jobs: Jobs | None = 1
    random_state: int = 0

    def stages(self, connectome: FloatArray) -> Stages:
        """Run every step on one subject. The estimator need not be fitted.

        Parameters
        ----------
        connectome : ndarray of shape (n_regions, n_regions)
            A symmetric matrix. Its diagonal is ignored.

        Returns
        -------
        stages : Stages
            The autoencoder, the network, the walks and the representation.

        Examples
        --------
        >>> CDONBD().stages(np.ones((8, 8))).representation.shape
        (8, 60)
        """
        seed = self.seed(connectome)
        autoencoder = self.train_autoencoder(self.samples(connectome), self.start_autoencoder(connectome))  # Eqs. 1-3
        pool = self.pool or cdon.compute_bilinear_pool
        network = np.asarray(pool(autoencoder.encoder))  # Eq. 4
        walks = self.draw_walks(network, seed)  # Eqs. 5-6
        representation = self.train_vectors(walks, self.start_vectors(connectome, walks), seed)  # Eq. 7
        return Stages(autoencoder, network, walks, representation)

    def samples(self, connectome: FloatArray) -> FloatArray:
        """Return the training samples of the autoencoder: the rows of `connectome`.

        Parameters
        ----------
        connectome : ndarray of shape (n_regions, n_regions)
            A symmetric matrix.

        Returns
        -------
        samples : ndarray of shape (n_regions, n_regions)
            A float32 copy, with the setting `diagonal` on its diagonal.

        Examples
        --------
        >>> CDONBD().samples(np.ones((2, 2))).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        """
        self.check_parameters()
        samples = np.array(check_connectome(connectome), np.float32, order="C")
        np.fill_diagonal(samples, self.diagonal)
        return samples

    def seed(self, connectome: FloatArray) -> int:
        """Return the random seed of one subject.

        Parameters
        ----------
        connectome : ndarray of shape (n_regions, n_regions)
            A symmetric matrix. It is used only if `shared_seed` is False.

        Returns
        -------
        seed : int
            `random_state` if `shared_seed` is True, and otherwise a hash of it and the subject's samples.

        Examples
        --------
        >>> CDONBD(random_state=7).seed(np.ones((8, 8)))
        7
        """
        self.check_parameters()
        if self.shared_seed:
            return self.random_state
        return zlib.crc32(self.samples(connectome).data, self.random_state) >> 1

    def start_autoencoder(self, connectome: FloatArray, inputs: int | None = None) -> cdon.Autoencoder:
        """Draw the initial weights of one subject's autoencoder.

        Parameters
        ----------
        connectome : ndarray of shape (n_regions, n_regions)
            A symmetric matrix, which determines the seed and the default layer sizes.
        inputs : int, default=None
            Number of values per sample. None means `n_regions`.

        Returns
        -------
        start : Autoencoder
            The untrained weights.

        Examples
        --------
        >>> CDONBD().start_autoencoder(np.ones((90, 90))).encoder.shape
        (90, 40)
        """
        seed = self.seed(connectome)
        n_hidden = self.hidden or cdon.get_default_n_hidden(len(connectome))
        return cdon.initialize_autoencoder(
            inputs or len(connectome), n_hidden, seed, self.activation, self.initial_scale
        )

    def start_vectors(self, connectome: FloatArray, walks: IntArray | None = None) -> FloatArray:
        """Draw the initial CBOW embeddings of one subject.

        Parameters
        ----------
        connectome : ndarray of shape (n_regions, n_regions)
            A symmetric matrix, which determines the seed and the number of embeddings.
        walks : ndarray of shape (n_walks, walk_length), default=None
            The subject's walks, which are required if `vector_order` is "frequency".

        Returns
        -------
        start : ndarray of shape (n_regions, dimensions)
            The untrained embeddings.

        Examples
        --------
        >>> CDONBD().start_vectors(np.ones((90, 90))).shape
        (90, 60)
        """
        embeddings = cbow.initialize_embeddings(len(connectome), self.dimensions, self.seed(connectome))
        if self.vector_order == "region":
            return embeddings
        if walks is None:
            raise CdonbdError('`walks` is required if `vector_order` is "frequency".')
        return embeddings[cbow.compute_frequency_ranks(walks, len(embeddings))]

    def train_autoencoder(self, samples: FloatArray, start: cdon.Autoencoder) -> cdon.Autoencoder:
        """Train the autoencoder (Eqs. 1-3), or call the custom step `autoencoder`.

        Parameters
        ----------
        samples : ndarray of shape (n_samples, n_inputs)
            The rows to reconstruct, as from `samples`.
        start : Autoencoder
            The initial weights, as from `start_autoencoder`.

        Returns
        -------
        autoencoder : Autoencoder
            The trained weights.

        Examples
        --------
        >>> model, connectome = CDONBD(hidden=3), np.ones((8, 8))
        >>> model.train_autoencoder(model.samples(connectome), model.start_autoencoder(connectome)).encoder.shape
        (8, 3)
        """
        if self.autoencoder:
            return self.autoencoder(samples, start, self.reset_steps())
        if samples.shape[1:] != (len(start.encoder),):
            raise CdonbdError(f"`samples` must have shape (n_samples, {len(start.encoder)}), got {samples.shape}.")
        train = self._select_engine(fast_cdon.train_cdon, cdon.train_cdon)
        autoencoder = train(samples, start, self.activation, self.cdon_epochs, self.cdon_rate)
        _check_divergence(autoencoder.encoder, "cdon_rate")
        return autoencoder

    @report_missing_dependencies()
    def draw_walks(self, network: FloatArray, seed: int) -> IntArray:
        """Sample second-order random walks on `network` (Eqs. 5-6), or call the custom step `walk`.

        Parameters
        ----------
        network : ndarray of shape (n_regions, n_regions)
            The higher-order network. The settings `negative_edges` and `self_loops` convert it to edge weights.
        seed : int
            The subject's seed, as from `seed`.

        Returns
        -------
        walks : ndarray of shape (n_regions * walks_per_node, walk_length)
            The region indices of each walk. A walk from an isolated region is padded with -1.

        Examples
        --------
        >>> CDONBD(walks_per_node=2, walk_length=5).draw_walks(np.ones((8, 8)), seed=0).shape
        (16, 5)
        """
        if network.shape != (len(network),) * 2 or not np.isfinite(network).all():
            raise CdonbdError("`network` must be a square matrix without NaN or infinity.")
        if self.walk:
            return np.asarray(self.walk(network, seed, self.reset_steps()))
        sample = self._select_engine(fast_walks.sample_walks, sample_walks)
        weights = compute_edge_weights(network, self.negative_edges, self.self_loops)
        if weights[:, ~weights.any(axis=1)].any():
            raise CdonbdError("`network` has sink nodes (incoming but no outgoing edges); pass a symmetric matrix.")
        return sample(weights, self.p, self.q, self.walks_per_node, self.walk_length, seed)

    @report_missing_dependencies()
    def train_vectors(self, walks: IntArray, start: FloatArray, seed: int) -> FloatArray:
        """Train the region embeddings on `walks` by CBOW (Eq. 7), or call the custom step `embed`.

        Parameters
        ----------
        walks : ndarray of shape (n_walks, walk_length)
            Region indices, as from `draw_walks`.
        start : ndarray of shape (n_regions, dimensions)
            The initial embeddings, as from `start_vectors`.
        seed : int
            The subject's seed, as from `seed`.

        Returns
        -------
        representation : ndarray of shape (n_regions, dimensions)
            The trained embeddings. An isolated region keeps its initial embedding.

        Examples
        --------
        >>> model, network = CDONBD(), np.ones((8, 8))
        >>> model.train_vectors(model.draw_walks(network, seed=0), model.start_vectors(network), seed=0).shape
        (8, 60)
        """
        if self.embed:
            return np.asarray(self.embed(walks, start, seed, self.reset_steps()))
        unpadded_walks = walks[walks[:, 1] >= 0]
        if ((unpadded_walks < 0) | (unpadded_walks >= len(start))).any():
            raise CdonbdError(f"`walks` must contain only node indices 0 to {len(start) - 1}, the rows of `start`.")
        train = self._select_engine(fast_cbow.train_cbow, cbow.train_cbow)
        representation = train(
            walks, start, self.window, self.negatives, self.cbow_epochs, self.cbow_rate, seed, self.subsample
        )
        _check_divergence(representation, "cbow_rate")
        return representation

    def fit(self, X: Any, y: Any = None) -> Self:
        """Validate the parameters and `X`, and record the number of regions.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_regions, n_regions)
            Finite, symmetric connectomes.
        y : None
            Ignored.

        Returns
        -------
        self : CDONBD
            The fitted transformer.
        """
        self.check_parameters()
        check_connectomes(self, X, reset=True)
        return self

    def transform(self, X: Any) -> FloatArray:
        """Compute the representation of each subject, independently of the other subjects.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_regions, n_regions)
            Finite, symmetric connectomes with as many regions as in `fit`.

        Returns
        -------
        representations : ndarray of shape (n_subjects, n_regions, dimensions)
            The embedding of each region, as float32.
        """
        check_is_fitted(self)
        X = check_connectomes(self, X, reset=False)
        results = parallel_map(self._compute_representation, X, self.n_jobs or 1, "CDON-BD", threads=self.is_compiled)
        return np.array(list(results), np.float32)

    @property
    def uses_default_steps(self) -> bool:
        """Whether no step is replaced by a custom function."""
        return all(getattr(self, step) is None for step in STEPS)

    @property
    def is_compiled(self) -> bool:
        """Whether only numba kernels run. They are thread-safe and release the GIL."""
        return self.engine == "fast" and self.uses_default_steps

    def reset_steps(self) -> Self:
        """Return a copy with the same settings and the default steps."""
        return replace(self, autoencoder=None, pool=None, walk=None, embed=None)

    def check_parameters(self) -> None:
        """Raise `CdonbdError` if a setting, `random_state` or a custom step is invalid."""
        check_value("random_state", self.random_state)
        for name, default in DEFAULTS.items():
            if (value := getattr(self, name)) is not default:  # every step validates, so this is on the hot path
                check_value(name, value)
        for step in STEPS:
            if (function := getattr(self, step)) is not None and not callable(function):
                raise CdonbdError(f"`{step}` must be callable or None, got {function!r}.")

    def _compute_representation(self, connectome: FloatArray) -> FloatArray:
        return self.stages(connectome).representation

    def _select_engine(self, fast: Any, reference: Any) -> Any:
        """Validate the parameters, and return the implementation of a step that `engine` selects."""
        self.check_parameters()
        return fast if self.engine == "fast" else reference

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _check_divergence(weights: FloatArray, setting_name: str) -> None:
    if not (np.abs(weights) < 1e15).all():  # products of larger weights overflow
        raise CdonbdError(f"Training diverged; decrease the learning rate `{setting_name}`.")
