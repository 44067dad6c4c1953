"""`cbow.train_cbow` as a numba kernel, with gensim's update rule.

Tokens are processed in pairs. Two adjacent tokens with the same window radius share most of their context:

    a  s  s  1  2  s  s  b        1's context is a, 2 and every s; 2's is b, 1 and every s

so the shared rows are loaded once and stored once. The kernel identifies a node by the addresses of its rows, since
converting an index takes two more instructions per access.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.model.cbow import FINAL_LEARNING_RATE
from cdonbd_lib.model.fast import compile_inline, compile_kernel
from cdonbd_lib.model.fast.simd import (
    add_to_row,
    compute_dot_products,
    get_addresses,
    get_pointer,
    make_zero_row,
    select_below,
    to_pointer,
    to_rows,
    update_and_accumulate,
)
from cdonbd_lib.model.fast.walks import U64, build_shuffled_pool, generate_random_bits

SCORE_LIMIT = 6  # word2vec skips the update for a score of larger magnitude
POOL_SIZE_PER_NODE = 512
LABEL_ROW = 2  # the row of `steps` that holds label - 1/2; rows 0 and 1 are a ring buffer indexed by pair
F32 = np.float32
I32 = np.int32


class Schedule(NamedTuple):
    """The random draws and learning rates. Each pass over a walk has its own offsets into the two shared arrays."""

    negatives: IntArray  # the negative samples: nodes, with frequencies proportional to count^0.75
    radii: IntArray  # one per token, cycling by pair from 1 to `window`: uniform for each token, but predictable
    sample_offsets: IntArray
    radius_offsets: IntArray
    learning_rates: FloatArray
    keep_probabilities: FloatArray  # of each node's tokens, under subsampling
    subsampling_stream: np.uint64


class Buffers(NamedTuple):
    """The working memory of the kernel."""

    contexts: np.ndarray  # the mean context vectors of two pairs: a ring buffer indexed by token position
    steps: np.ndarray  # a pair's score for each target of each token, later overwritten by its gradient step
    step_values: FloatArray  # a float32 view of `steps`
    node_inputs: IntArray  # the address of each node's embedding, then that of a row of zeros for the padding
    node_outputs: IntArray  # the same for the output vectors
    negative_outputs: IntArray  # the address of each negative sample's output vector


class Walk(NamedTuple):
    """The tokens that one pass keeps of a walk."""

    inputs: IntArray  # the address of each token's embedding, with `window` entries of padding on both sides
    outputs: IntArray  # the address of each token's output vector
    weights: FloatArray  # 1 / the size of each token's context
    radii: IntArray
    negatives: IntArray  # the addresses of the output vectors of each token's negative samples


def train_cbow(
    walks: IntArray,
    initial_embeddings: FloatArray,
    window: int,
    n_negatives: int,
    n_epochs: int,
    learning_rate: float,
    seed: int,
    subsample: float = 0,
) -> FloatArray:
    """Train embeddings of shape (n_nodes, n_dimensions). An isolated node keeps its initial embedding."""
    n_nodes, n_dimensions = initial_embeddings.shape
    walks = walks[walks[:, 1] >= 0].astype(np.uint16)
    schedule = build_schedule(walks, n_nodes, window, n_negatives, n_epochs, learning_rate, seed, subsample)
    inputs = to_rows(np.vstack([initial_embeddings, np.zeros_like(initial_embeddings[0])]))
    outputs = to_rows(np.zeros((len(inputs), n_dimensions)))
    contexts = to_rows(np.zeros((4, n_dimensions)))
    steps = to_rows(np.tile([0.5] + [-0.5] * n_negatives, (LABEL_ROW + 1, 2)))
    buffers = Buffers(
        contexts=contexts,
        steps=steps,
        step_values=steps["values"],
        node_inputs=get_addresses(inputs),
        node_outputs=get_addresses(outputs),
        negative_outputs=get_addresses(outputs).take(schedule.negatives),
    )
    # A tuple's length is part of its type, so the loops over a token's targets are unrolled.
    target_slots = (U64(0),) * (n_negatives + 1)
    _train(buffers, walks, schedule, window, target_slots)
    return inputs["values"][:-1, :n_dimensions]


def build_schedule(
    walks: IntArray,
    n_nodes: int,
    window: int,
    n_negatives: int,
    n_epochs: int,
    learning_rate: float,
    seed: int,
    subsample: float = 0,
) -> Schedule:
    """Draw the negative samples and window radii, and compute the linearly decaying learning rates."""
    rng = np.random.default_rng([seed, 2])
    n_passes = n_epochs * len(walks)
    walk_length = walks.shape[1]
    node_counts = np.bincount(walks.ravel(), minlength=n_nodes)
    pool = build_shuffled_pool(node_counts**0.75, POOL_SIZE_PER_NODE * n_nodes, U64(seed))
    return Schedule(
        negatives=np.resize(pool, len(pool) + (walk_length + 1) * n_negatives),
        radii=(1 + np.arange(window + walk_length) % window).astype(I32).repeat(2),
        sample_offsets=rng.integers(len(pool), size=n_passes),
        radius_offsets=2 * rng.integers(window, size=n_passes),
        learning_rates=np.linspace(learning_rate, FINAL_LEARNING_RATE, n_passes, endpoint=False, dtype=F32),
        keep_probabilities=compute_keep_probabilities(node_counts, subsample),
        subsampling_stream=rng.integers(2**64, dtype=U64),
    )


def compute_keep_probabilities(node_counts: IntArray, subsample: float) -> FloatArray:
    """Compute word2vec's probability of keeping a token: √r + r, where r is `subsample` over its node's frequency."""
    ratios = subsample * node_counts.sum() / np.maximum(node_counts, 1)
    return np.minimum(np.sqrt(ratios) + ratios, 1) if subsample else np.ones(len(node_counts))


@compile_kernel
def _train(buffers: Buffers, walks: IntArray, schedule: Schedule, window: int, target_slots: Any) -> None:
    max_length = walks.shape[1] + 1
    nodes = np.empty(max_length, np.uint16)
    inputs = np.full(max_length + 2 * window, buffers.node_inputs[-1])
    outputs = np.empty(max_length, U64)
    weights = np.empty(max_length, F32)
    for pass_index in range(len(schedule.learning_rates)):
        length = subsample_walk(walks[pass_index % len(walks)], schedule, pass_index, nodes)
        radii = schedule.radii[schedule.radius_offsets[pass_index] :]
        negatives = buffers.negative_outputs[schedule.sample_offsets[pass_index] :]
        walk = Walk(inputs, outputs, weights, radii, negatives)
        _fill_walk(walk, buffers, nodes[:length], window)
        _train_on_walk(buffers, walk, length, window, schedule.learning_rates[pass_index], target_slots)


@compile_kernel
def subsample_walk(nodes: IntArray, schedule: Schedule, pass_index: int, tokens: IntArray) -> int:
    """Copy the `nodes` of a walk that this pass keeps to the start of `tokens`, and return their number."""
    n_tokens = 0
    for index in range(len(nodes)):
        probability = schedule.keep_probabilities[nodes[index]]
        tokens[U64(n_tokens)] = nodes[index]
        if probability == 1:
            n_tokens += 1
        else:
            bits = generate_random_bits(schedule.subsampling_stream, pass_index * len(nodes) + index)
            n_tokens += np.int64(bits >> U64(32)) < probability * 2.0**32
    return n_tokens


@compile_inline
def _fill_walk(walk: Walk, buffers: Buffers, nodes: IntArray, window: int) -> None:
    """Fill `walk` with the addresses and context weights of `nodes`. A context is truncated at the ends of the walk."""
    length = len(nodes)
    for position in range(length):
        node = nodes[position]
        walk.inputs[U64(window + position)] = buffers.node_inputs[node]
        walk.outputs[position] = buffers.node_outputs[node]
    walk.inputs[window + length :] = buffers.node_inputs[-1]
    walk.outputs[length] = buffers.node_outputs[-1]
    for position in range(length):
        radius = walk.radii[position]
        size = I32(min(I32(position), radius) + min(I32(length - 1 - position), radius))
        walk.weights[position] = F32(1) / F32(max(size, I32(1)))
    walk.weights[length] = 0


@compile_inline
def _train_on_walk(
    buffers: Buffers, walk: Walk, length: int, window: int, learning_rate: np.float32, target_slots: Any
) -> None:
    """Run one pass over `walk`.

    A pair is scored before the previous pair's update is applied, as with gensim's lock-free threads. That update then
    hides the latency of the scores.
    """
    for pair in range((length + 1) // 2 + 1):
        position = 2 * pair
        if position < length:
            _store_contexts(buffers, walk, window, position)
            _score_pair(buffers, walk, position, target_slots)
        if pair > 0:
            _update_pair(buffers, walk, window, position - 2, target_slots)
            if not window + 2 <= position <= length - window:  # the update may have reached the padding
                to_pointer(buffers.contexts, walk.inputs[0])[0] = make_zero_row(buffers.contexts)
        _convert_scores_to_steps(buffers, pair & 1, learning_rate)
        if position + 1 == length:  # the last token of an odd-length walk is unpaired
            for slot in range(len(target_slots)):
                buffers.step_values[pair & 1, len(target_slots) + slot] = 0


@compile_inline
def _store_contexts(buffers: Buffers, walk: Walk, window: int, position: int) -> None:
    """Store the mean context vectors of the tokens at `position` and `position` + 1."""
    left = window + position
    right = left + 1
    radius = walk.radii[U64(position)]
    shared_sum = make_zero_row(buffers.contexts)
    offset = 1
    while offset != radius:
        shared_sum += _load_input(buffers, walk, left - offset)
        shared_sum += _load_input(buffers, walk, right + offset)
        offset += 1
    contexts = get_pointer(buffers.contexts, position & 2)
    left_sum = shared_sum + _load_input(buffers, walk, right) + _load_input(buffers, walk, left - radius)
    contexts[0] = left_sum * walk.weights[U64(position)]
    right_sum = shared_sum + _load_input(buffers, walk, left) + _load_input(buffers, walk, right + radius)
    contexts[1] = right_sum * walk.weights[U64(position + 1)]


@compile_inline
def _load_input(buffers: Buffers, walk: Walk, index: int) -> Any:
    return to_pointer(buffers.contexts, walk.inputs[U64(index)])[0]


@compile_inline
def _get_targets(walk: Walk, position: int, target_slots: Any) -> Any:
    """Return `target_slots` filled with the output addresses of the token at `position` and of its negative samples."""
    targets = tuple_setitem(target_slots, 0, walk.outputs[U64(position)])
    n_negatives = len(target_slots) - 1
    for negative in range(n_negatives):
        targets = tuple_setitem(targets, 1 + negative, walk.negatives[U64(position * n_negatives + negative)])
    return targets


@compile_inline
def _score_pair(buffers: Buffers, walk: Walk, position: int, target_slots: Any) -> None:
    """Store the dot products of the contexts at `position` and `position` + 1 with their targets' output vectors."""
    targets = _get_targets(walk, position, target_slots), _get_targets(walk, position + 1, target_slots)
    scores = compute_dot_products(get_pointer(buffers.contexts, position & 2), targets)
    get_pointer(buffers.steps, position >> 1 & 1)[0] = scores


@compile_inline
def _convert_scores_to_steps(buffers: Buffers, row: int, learning_rate: np.float32) -> None:
    """Replace the scores in `row` of `buffers.steps` by the steps learning_rate · (label - σ(score))."""
    pointer = get_pointer(buffers.steps, row)
    scores = pointer[0]
    squares = scores * scores
    steps = (get_pointer(buffers.steps, LABEL_ROW)[0] - _compute_centered_sigmoid(scores, squares)) * learning_rate
    pointer[0] = select_below(squares, SCORE_LIMIT**2, steps)


@compile_inline
def _update_pair(buffers: Buffers, walk: Walk, window: int, position: int, target_slots: Any) -> None:
    """Apply the gradient steps of the tokens at `position` and `position` + 1."""
    left = window + position
    right = left + 1
    radius = walk.radii[U64(position)]
    error = _update_targets(buffers, walk, position, target_slots)
    _add_error(buffers, walk, right, left - radius, error)
    left_error = get_pointer(buffers.contexts, position & 3)
    left_error[0] = error  # this context has been used, and the registers hold one error
    error = _update_targets(buffers, walk, position + 1, target_slots)
    _add_error(buffers, walk, left, right + radius, error)
    error += left_error[0]
    offset = 1
    while offset != radius:
        _add_error(buffers, walk, left - offset, right + offset, error)
        offset += 1


@compile_inline
def _update_targets(buffers: Buffers, walk: Walk, position: int, target_slots: Any) -> Any:
    """Update the output vectors of a token and of its negative samples, and return the error for its context."""
    n_negatives = len(target_slots) - 1
    rows = buffers.contexts
    context = get_pointer(rows, position & 3)
    steps = buffers.step_values[U64(position >> 1 & 1)]
    first_slot = (position & 1) * len(target_slots)
    token = walk.outputs[U64(position)]
    error = update_and_accumulate(to_pointer(rows, token), context, steps[U64(first_slot)], make_zero_row(rows))
    for negative in range(n_negatives):
        target = walk.negatives[U64(position * n_negatives + negative)]
        if target != token:
            step = steps[U64(first_slot + 1 + negative)]
            error = update_and_accumulate(to_pointer(rows, target), context, step, error)
    return error


@compile_inline
def _add_error(buffers: Buffers, walk: Walk, index: int, other_index: int, error: Any) -> None:
    add_to_row(to_pointer(buffers.contexts, walk.inputs[U64(index)]), error)
    add_to_row(to_pointer(buffers.contexts, walk.inputs[U64(other_index)]), error)


@compile_inline
def _compute_centered_sigmoid(x: Any, x_squared: Any) -> Any:
    """Approximate σ(x) - ½ by a Padé approximant: within 0.0002 for |x| < 6, where gensim's table is within 0.003."""
    numerator = (x_squared + F32(420)) * x_squared + F32(15120)
    denominator = (x_squared * F32(60) + F32(6720)) * x_squared + F32(60480)
    return x * numerator / denominator
