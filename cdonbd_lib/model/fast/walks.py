"""`walks.sample_walks` as a numba kernel, with alias tables and rejection sampling. CBOW reuses its samplers."""

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.model.fast import compile_kernel

U64 = np.uint64
LOW_32_MASK = U64(0xFFFFFFFF)
MAX_REJECTIONS = 8  # followed by an exact draw, which bounds the cost of an extreme p or q


def sample_walks(weights: FloatArray, p: float, q: float, walks_per_node: int, walk_length: int, seed: int) -> IntArray:
    """Sample walks in random order: shape (n_nodes * walks_per_node, walk_length), padded with -1 if isolated."""
    start_nodes = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(weights)), walks_per_node))
    steps = np.full((walk_length, len(start_nodes)), -1, np.int16)
    steps[0] = start_nodes
    active_walks = np.flatnonzero(weights.sum(axis=1)[start_nodes] > 0).astype(U64)
    _fill_walks(steps, active_walks, weights, _compute_bias(weights, p, q), build_alias_tables(weights), U64(seed))
    return steps.T.copy()


def _compute_bias(weights: FloatArray, p: float, q: float) -> FloatArray:
    """Compute λ(s, t) of Eq. 5 for every pair of nodes, scaled to a maximum of 1."""
    bias = np.where(weights > 0, 1.0, 1 / q)
    np.fill_diagonal(bias, 1 / p)
    return (bias / bias.max()).astype(np.float32)


@compile_kernel
def _fill_walks(
    steps: IntArray, active_walks: IntArray, weights: FloatArray, bias: FloatArray, tables: IntArray, seed: np.uint64
) -> None:
    """Fill `steps` (walk_length, n_walks). All walks advance in lockstep, which hides the latency of each draw."""
    streams = np.empty(steps.shape[1], U64)
    for walk in active_walks:
        streams[walk] = generate_random_bits(seed, walk)
        steps[1, walk] = sample_alias(tables, U64(steps[0, walk]), generate_random_bits(streams[walk], 0))
    for step in range(2, len(steps)):
        pending_walks = active_walks.copy()
        for attempt in range(MAX_REJECTIONS + 1):
            rejected_count = U64(0)
            for walk in pending_walks:
                previous = U64(steps[step - 2, walk])
                current = U64(steps[step - 1, walk])
                bits = generate_random_bits(streams[walk], step * (MAX_REJECTIONS + 1) + attempt)
                target = sample_alias(tables, current, bits)
                uniform = np.int64(bits >> U64(32)) * 2.0**-32
                if attempt == MAX_REJECTIONS:
                    target = _sample_exactly(weights, bias, previous, current, uniform)
                steps[step, walk] = target
                pending_walks[rejected_count] = walk
                rejected_count += U64(uniform >= bias[previous, target])
            pending_walks = pending_walks[:rejected_count]


@compile_kernel
def _sample_exactly(
    weights: FloatArray, bias: FloatArray, previous: np.uint64, current: np.uint64, uniform: float
) -> np.uint64:
    """Sample the next node from the distribution of Eq. 6, by inverting its CDF at `uniform`."""
    total_weight = 0.0
    for target in range(len(weights)):
        total_weight += weights[current, target] * bias[previous, target]
    remaining = total_weight * uniform
    for target in range(len(weights)):
        remaining -= weights[current, target] * bias[previous, target]
        if remaining < 0:
            return U64(target)
    return previous


@compile_kernel
def generate_random_bits(stream: np.uint64, position: int) -> np.uint64:
    """Return the 64 bits at `position` of a SplitMix64 `stream`. It is stateless, so draws can occur in any order."""
    bits = stream + (U64(position) + U64(1)) * U64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> U64(27))) * U64(0x94D049BB133111EB)
    return bits ^ (bits >> U64(31))


@compile_kernel
def build_alias_tables(weights: FloatArray) -> IntArray:
    """Build Walker's alias table for each row of `weights`. An entry packs a threshold (high 32 bits) and an alias."""
    size = weights.shape[1]
    tables = np.empty(weights.shape, np.uint64)
    small = np.empty(size, np.int64)
    large = np.empty(size, np.int64)
    scaled_weights = np.empty(size)
    for row in range(len(weights)):
        total_weight = 0.0
        max_index = 0
        for index in range(size):
            total_weight += weights[row, index]
            if weights[row, index] > weights[row, max_index]:
                max_index = index
        small_count = large_count = 0
        for index in range(size):
            scaled_weights[index] = weights[row, index] * size / total_weight
            tables[row, index] = index if weights[row, index] > 0 else max_index
            if scaled_weights[index] < 1:
                small[small_count] = index
                small_count += 1
            else:
                large[large_count] = index
                large_count += 1
        while small_count and large_count:
            small_index = small[small_count - 1]
            large_index = large[large_count - 1]
            threshold = U64(max(scaled_weights[small_index], 0.0) * 2.0**32)
            tables[row, small_index] = threshold << U64(32) | U64(large_index)
            scaled_weights[large_index] -= 1 - scaled_weights[small_index]
            if scaled_weights[large_index] < 1:
                small[small_count - 1] = large_index
                large_count -= 1
            else:
                small_count -= 1
    return tables


@compile_kernel
def sample_alias(tables: IntArray, row: np.uint64, bits: np.uint64) -> np.uint64:
    """Sample an index in proportion to the weights of `row`, using the low 32 bits of `bits`."""
    scaled = (bits & LOW_32_MASK) * U64(tables.shape[1])
    slot = scaled >> U64(32)
    entry = tables[row, slot]
    return slot if (scaled & LOW_32_MASK) < (entry >> U64(32)) else entry & LOW_32_MASK


@compile_kernel
def build_shuffled_pool(weights: FloatArray, size: int, seed: np.uint64) -> IntArray:
    """Return `size` indices in random order, with counts proportional to `weights` up to rounding."""
    table = build_alias_tables(weights.reshape(1, -1))
    pool = np.zeros(size, np.uint16)
    for index in range(size):
        swap_index = (generate_random_bits(~seed, index) & LOW_32_MASK) * U64(index + 1) >> U64(32)
        pool[index] = pool[swap_index]
        pool[swap_index] = sample_alias(table, U64(0), U64((index + 0.5) / size * 2.0**32))
    return pool
