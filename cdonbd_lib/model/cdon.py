"""The Continuous Dictionary of Nodes (Eqs. 1-3) and bilinear pooling (Eq. 4)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray

ACTIVATIONS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}


class Autoencoder(NamedTuple):
    """The weights of CDON, an autoencoder with one hidden layer (Eqs. 1-2).

    Attributes
    ----------
    encoder : ndarray of shape (n_inputs, n_hidden)
        We, with one row per input.
    encoder_bias : ndarray of shape (n_hidden,)
        be.
    decoder : ndarray of shape (n_inputs, n_hidden)
        Wd, with one row per output.
    decoder_bias : ndarray of shape (n_inputs,)
        bd.
    activation : {"identity", "sigmoid", "tanh"}
        The function σ of both layers.

    Examples
    --------
    >>> autoencoder = initialize_autoencoder(n_inputs=6, n_hidden=2, seed=0)
    >>> autoencoder.encoder.shape, autoencoder.reconstruct(np.ones((3, 6))).shape
    ((6, 2), (3, 6))
    """

    encoder: FloatArray
    encoder_bias: FloatArray
    decoder: FloatArray
    decoder_bias: FloatArray
    activation: str = "identity"

    def reconstruct(self, samples: FloatArray) -> FloatArray:
        """Compute h = σ(Weᵀ x + be), then x̂ = σ(Wd h + bd), for each row x of `samples` (Eqs. 1-2)."""
        sigma = ACTIVATIONS[self.activation]
        hidden = sigma(samples @ self.encoder + self.encoder_bias)
        return sigma(hidden @ self.decoder.T + self.decoder_bias)


def train_cdon(
    samples: FloatArray, initial: Autoencoder, activation: str, n_epochs: int, learning_rate: float
) -> Autoencoder:
    """Minimize the mean squared reconstruction error (Eq. 3) of `samples` (n_samples, n_inputs) by full-batch Adam."""
    import torch  # slow to import, and not needed by the fast engine

    sigma = {"identity": torch.nn.Identity, "sigmoid": torch.nn.Sigmoid, "tanh": torch.nn.Tanh}[activation]()
    x = torch.tensor(samples, dtype=torch.float32)
    initial_weights = initial.encoder, initial.encoder_bias, initial.decoder, initial.decoder_bias
    We, be, Wd, bd = parameters = [torch.tensor(weights, requires_grad=True) for weights in initial_weights]
    optimizer = torch.optim.Adam(parameters, lr=learning_rate)
    for _ in range(n_epochs):
        hidden = sigma(torch.addmm(be, x, We))  # Eq. 1
        reconstruction = sigma(torch.addmm(bd, hidden, Wd.T))  # Eq. 2
        loss = torch.nn.functional.mse_loss(reconstruction, x)  # Eq. 3
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return Autoencoder(We.detach().numpy(), be.detach().numpy(), Wd.detach().numpy(), bd.detach().numpy(), activation)


def compute_bilinear_pool(weights: FloatArray) -> FloatArray:
    """Compute the higher-order network B = W Wᵀ (Eq. 4): (..., n_regions, n_hidden) to (..., n_regions, n_regions)."""
    return weights @ weights.swapaxes(-1, -2)


def get_default_n_hidden(n_regions: int) -> int:
    """Return the paper's 40 hidden units, or its ratio of 40 to 90 if 40 units would not compress `n_regions`."""
    return 40 if n_regions > 40 else round(4 * n_regions / 9)


def initialize_layer(n_inputs: int, n_outputs: int, rng: np.random.Generator) -> FloatArray:
    """Draw a layer as PyTorch does, uniform within ±1 / √n_inputs: (n_outputs, n_inputs + 1), with the bias last."""
    return (rng.uniform(-1, 1, (n_outputs, n_inputs + 1)) / np.sqrt(n_inputs)).astype(np.float32)


def initialize_autoencoder(
    n_inputs: int, n_hidden: int, seed: int, activation: str = "identity", scale: float = 1
) -> Autoencoder:
    """Draw the initial weights of an autoencoder, and multiply them by `scale`."""
    rng = np.random.default_rng([seed, 0])
    encoder = initialize_layer(n_inputs, n_hidden, rng)
    decoder = initialize_layer(n_hidden, n_inputs, rng)
    return unpack_layers(encoder * np.float32(scale), decoder * np.float32(scale), activation)


def unpack_layers(encoder: FloatArray, decoder: FloatArray, activation: str) -> Autoencoder:
    """Build an `Autoencoder` from two layers in the layout of `initialize_layer`."""
    return Autoencoder(encoder[:, :-1].T, encoder[:, -1], decoder[:, :-1], decoder[:, -1], activation)
