"""`cdon.train_cdon` as numba kernels.

A linear autoencoder is trained on the samples' second moments.
With x augmented by a constant 1, A = [We; be] and C the mean of x xᵀ, the gradients of half the squared error are

    for A:   C A Wdᵀ Wd + C [-Wd; bdᵀ Wd]
    for Wd:  Wd Aᵀ C A + bd mᵀ - (C A without its last row m, which is the mean hidden vector)
    for bd:  Wd m + bd - the mean sample

This takes two matrix products of cost n_inputs² · n_hidden, where backpropagation takes five. The right factor of
every product has rows of length n_hidden, which fit in a few registers, so the packing step of a BLAS is avoided.
"""

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib.model.cdon import Autoencoder, unpack_layers
from cdonbd_lib.model.fast import compile_kernel
from cdonbd_lib.model.fast.exponential import compute_negative_exp2
from cdonbd_lib.model.fast.simd import LANES, allocate_aligned, get_pointer, round_up_to_lanes

ACTIVATION_CODES = {"identity": 0, "sigmoid": 1, "tanh": 2}
F32 = np.float32
U64 = np.uint64
BLOCK_WIDTH = round_up_to_lanes(40)  # the paper's 40 units are one block
ROWS_PER_TILE = LANES // 4  # the number of blocks that fit in the registers
BLOCK_DTYPE = np.dtype([("values", F32, (BLOCK_WIDTH,))])


def train_cdon(
    samples: FloatArray, initial: Autoencoder, activation: str, n_epochs: int, learning_rate: float
) -> Autoencoder:
    """Minimize the mean squared reconstruction error (Eq. 3) of `samples` (n_samples, n_inputs) by full-batch Adam."""
    if activation == "identity" and len(samples) >= samples.shape[1]:
        return _train_linear(samples, initial, n_epochs, learning_rate)
    # A layer is one matrix, with its bias as the weight of an input that is always 1.
    encoder = np.column_stack([initial.encoder.T, initial.encoder_bias]).astype(F32, order="C")
    decoder = np.column_stack([initial.decoder, initial.decoder_bias]).astype(F32, order="C")
    inputs = np.ones((samples.shape[1] + 1, len(samples)), F32)
    inputs[:-1] = samples.T
    _train_by_backpropagation(inputs, encoder, decoder, ACTIVATION_CODES[activation], n_epochs, float(learning_rate))
    return unpack_layers(encoder, decoder, activation)


@compile_kernel
def _train_by_backpropagation(
    inputs: FloatArray, encoder: FloatArray, decoder: FloatArray, activation: int, n_epochs: int, learning_rate: float
) -> None:
    """Train `encoder` and `decoder` in place on `inputs`, shape (n_inputs + 1, n_samples), whose last row is 1."""
    n_hidden = len(encoder)
    n_samples = inputs.shape[1]
    hidden = np.ones((n_hidden + 1, n_samples), F32)
    hidden_error = np.empty((n_hidden + 1, n_samples), F32)
    output = np.empty((len(decoder), n_samples), F32)
    error = np.empty((len(decoder), n_samples), F32)
    encoder_gradient = np.empty_like(encoder)
    decoder_gradient = np.empty_like(decoder)
    encoder_moments = np.zeros((2, encoder.size), F32)
    decoder_moments = np.zeros((2, decoder.size), F32)
    transposed_inputs = inputs.T.copy()  # BLAS is slower if the right factor is a transposed view
    flat_target = inputs.ravel()
    flat_output = output.ravel()
    flat_error = error.ravel()
    scale = 2 / error.size  # converts to the gradient of the mean squared error
    for epoch in range(1, n_epochs + 1):
        _apply_activation(np.dot(encoder, inputs, hidden[:n_hidden]).ravel(), activation)
        _apply_activation(np.dot(decoder, hidden, output).ravel(), activation)
        for index in range(len(flat_error)):
            flat_error[index] = flat_output[index] - flat_target[index]
        _multiply_by_derivative(flat_error, flat_output, activation)
        np.dot(error, hidden.T, decoder_gradient)
        np.dot(decoder.T, error, hidden_error)
        _multiply_by_derivative(hidden_error.ravel(), hidden.ravel(), activation)
        np.dot(hidden_error[:n_hidden], transposed_inputs, encoder_gradient)
        _apply_adam_step(encoder.ravel(), encoder_gradient.ravel(), scale, encoder_moments, epoch, learning_rate)
        _apply_adam_step(decoder.ravel(), decoder_gradient.ravel(), scale, decoder_moments, epoch, learning_rate)


@compile_kernel
def _apply_activation(values: FloatArray, activation: int) -> None:
    """Apply the activation with code `activation` to `values`, in place."""
    for index in range(len(values) if activation else 0):
        logistic = F32(1) / (F32(1) + compute_negative_exp2(F32(activation / np.log(2)) * values[index]))
        values[index] = logistic if activation == 1 else F32(2) * logistic - F32(1)  # tanh x = 2σ(2x) - 1


@compile_kernel
def _multiply_by_derivative(errors: FloatArray, activations: FloatArray, activation: int) -> None:
    """Multiply `errors` in place by the derivative of the activation, computed from its output `activations`."""
    for index in range(len(errors) if activation else 0):
        value = activations[index]
        errors[index] *= (value if activation == 1 else F32(1)) - value * value


def _train_linear(samples: FloatArray, initial: Autoencoder, n_epochs: int, learning_rate: float) -> Autoencoder:
    """Train a linear autoencoder on the second moments of `samples`."""
    n_inputs, n_hidden = initial.encoder.shape
    augmented = np.column_stack([samples.astype(float), np.ones(len(samples))])
    second_moments = (augmented.T @ augmented / len(samples)).astype(F32)
    # Units beyond `n_hidden` pad the last block. They are initialized to 0, and their gradient is 0.
    padded_width = -(-n_hidden // BLOCK_WIDTH) * BLOCK_WIDTH
    workspace = allocate_aligned((6, max(n_inputs, n_hidden) + 1, padded_width))
    encoder = workspace[0, :n_inputs, :n_hidden]
    encoder_bias = workspace[0, n_inputs, :n_hidden]
    decoder = workspace[1, :n_inputs, :n_hidden]
    decoder_bias = initial.decoder_bias.astype(F32)
    encoder[:] = initial.encoder
    encoder_bias[:] = initial.encoder_bias
    decoder[:] = initial.decoder
    _train_on_moments(second_moments, workspace, decoder_bias, n_hidden, n_epochs, float(learning_rate))
    return Autoencoder(encoder.copy(), encoder_bias.copy(), decoder.copy(), decoder_bias)


@compile_kernel
def _multiply_add(out: FloatArray, left: FloatArray, right: FloatArray, base: FloatArray, beta: int) -> None:
    """Compute out = left @ right + beta · base, in tiles of `ROWS_PER_TILE` rows by one block."""
    out_blocks = out.ravel().view(BLOCK_DTYPE)
    right_blocks = right.ravel().view(BLOCK_DTYPE)
    base_blocks = base.ravel().view(BLOCK_DTYPE)
    n_blocks = out.shape[1] // BLOCK_WIDTH
    last_row = len(left) - 1
    for block in range(n_blocks):
        for first_row in range(0, len(left), ROWS_PER_TILE):
            row_indices = (
                U64(first_row),
                U64(min(first_row + 1, last_row)),
                U64(min(first_row + 2, last_row)),
                U64(min(first_row + 3, last_row)),
            )
            sum_0 = get_pointer(base_blocks, np.int64(row_indices[0]) * n_blocks + block)[0] * F32(beta)
            sum_1 = get_pointer(base_blocks, np.int64(row_indices[1]) * n_blocks + block)[0] * F32(beta)
            sum_2 = get_pointer(base_blocks, np.int64(row_indices[2]) * n_blocks + block)[0] * F32(beta)
            sum_3 = get_pointer(base_blocks, np.int64(row_indices[3]) * n_blocks + block)[0] * F32(beta)
            for inner in range(left.shape[1]):
                right_row = get_pointer(right_blocks, inner * n_blocks + block)[0]
                sum_0 += right_row * left[row_indices[0], inner]
                sum_1 += right_row * left[row_indices[1], inner]
                sum_2 += right_row * left[row_indices[2], inner]
                sum_3 += right_row * left[row_indices[3], inner]
            get_pointer(out_blocks, np.int64(row_indices[0]) * n_blocks + block)[0] = sum_0
            get_pointer(out_blocks, np.int64(row_indices[1]) * n_blocks + block)[0] = sum_1
            if ROWS_PER_TILE == 4:  # otherwise the compiler eliminates these two sums
                get_pointer(out_blocks, np.int64(row_indices[2]) * n_blocks + block)[0] = sum_2
                get_pointer(out_blocks, np.int64(row_indices[3]) * n_blocks + block)[0] = sum_3


@compile_kernel
def _train_on_moments(
    C: FloatArray, workspace: FloatArray, bd: FloatArray, n_hidden: int, n_epochs: int, learning_rate: float
) -> None:
    """Train A (`workspace[0]`), Wd (`workspace[1]`) and `bd` in place, with the gradients of the module docstring."""
    n_inputs = len(bd)
    A = workspace[0, : n_inputs + 1]
    stacked = workspace[1, : n_inputs + 1]  # [Wd; bdᵀ Wd]
    projected = workspace[2, : n_inputs + 1]  # C A
    gram = workspace[3, :n_hidden]  # Wdᵀ Wd, then Aᵀ C A
    Wd = stacked[:n_inputs]
    encoder_gradient = workspace[4, : n_inputs + 1]
    decoder_gradient = workspace[5, :n_inputs]
    bias_gradient = np.empty(n_inputs, F32)
    signed_moments = C.copy()
    for row in range(n_inputs + 1):
        for column in range(n_inputs):
            signed_moments[row, column] = -C[row, column]
    adam_moments = np.zeros((2, A.size), F32), np.zeros((2, Wd.size), F32), np.zeros((2, n_inputs), F32)
    for epoch in range(1, n_epochs + 1):
        _multiply_add(projected, C, A, projected, 0)

        _multiply_add(gram, Wd.T[:n_hidden], Wd, gram, 0)
        _multiply_add(encoder_gradient, projected[:, :n_hidden], gram, encoder_gradient, 0)
        _multiply_add(stacked[n_inputs:], bd.reshape(1, n_inputs), Wd, projected, 0)
        _multiply_add(encoder_gradient, signed_moments, stacked, encoder_gradient, 1)

        _multiply_add(gram, A.T[:n_hidden], projected, gram, 0)
        _multiply_add(decoder_gradient, bd.reshape(n_inputs, 1), projected[n_inputs:], projected, -1)
        _multiply_add(decoder_gradient, Wd[:, :n_hidden], gram, decoder_gradient, 1)

        np.dot(Wd, projected[n_inputs], bias_gradient)
        for row in range(n_inputs):
            bias_gradient[row] += bd[row] - C[n_inputs, row]

        _apply_adam_step(A.ravel(), encoder_gradient.ravel(), 2 / n_inputs, adam_moments[0], epoch, learning_rate)
        _apply_adam_step(Wd.ravel(), decoder_gradient.ravel(), 2 / n_inputs, adam_moments[1], epoch, learning_rate)
        _apply_adam_step(bd, bias_gradient, 2 / n_inputs, adam_moments[2], epoch, learning_rate)


@compile_kernel
def _apply_adam_step(
    weights: FloatArray, gradient: FloatArray, scale: float, moments: FloatArray, step: int, learning_rate: float
) -> None:
    """Apply an Adam step for `scale` · `gradient`. `moments` holds the running means of `gradient` and its square."""
    means = moments[0]
    squares = moments[1]
    bias_correction = np.sqrt(1 - 0.999**step)
    # Adam is invariant to the scale of the gradient, except through epsilon.
    step_size = F32(learning_rate * bias_correction / (1 - 0.9**step))
    epsilon = F32(1e-8 * bias_correction / scale)
    for index in range(len(weights)):
        means[index] = F32(0.9) * means[index] + F32(0.1) * gradient[index]
        squares[index] = F32(0.999) * squares[index] + F32(0.001) * gradient[index] * gradient[index]
        weights[index] -= step_size * means[index] / (np.sqrt(squares[index]) + epsilon)
