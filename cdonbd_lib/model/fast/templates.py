"""`TemplateClassifier` for many labelings at once, for permutation tests.

A template is a weighted sum of scans, so every distance follows from the scans' Gram matrix. The SVM solver is
libsvm's SMO (Fan, Chen and Lin 2005) on 2-D points. With two features, a kernel row is cheaper to compute than to
load, so none is cached. Every loop over the points is branchless, and compiles to SIMD instructions.
"""

import numpy as np

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, Split
from cdonbd_lib.model.fast import compile_inline, compile_kernel
from cdonbd_lib.model.fast.exponential import compute_negative_exp2
from cdonbd_lib.model.matrices import compute_scan_weights
from cdonbd_lib.model.templates import ROUNDING_TOLERANCE

F32 = np.float32
I32 = np.int32
GAMMA = 0.5
TOLERANCE = 1e-3  # scikit-learn's default stopping tolerance
BOUND_PENALTY = F32(1e9)  # excludes a point whose coefficient is at a bound from working set selection
BATCH_SIZE = 100  # labelings per batch, which bounds memory use


def score_templates(gram: FloatArray, split: Split) -> FloatArray:
    """Compute leak-free scores, shape (n_labelings, n_test_scans). Templates and SVM use only the training scans."""
    weights = np.zeros(len(gram))
    weights[split.train] = compute_scan_weights(split.subject_codes[split.train])
    scores = []
    for offset in range(0, len(split.labels), BATCH_SIZE):
        batch = split._replace(labels=split.labels[offset : offset + BATCH_SIZE])
        scores.append(score_svm(compute_gram_distances(gram, batch.labels, weights), batch))
    return np.concatenate(scores)


def compute_gram_distances(gram: FloatArray, labels: BoolArray, weights: FloatArray) -> FloatArray:
    """Compute each scan's cosine distance to the negative and the positive template: (n_labelings, 2, n_scans).

    `weights` are the scans' weights in the templates, of shape (n_scans,) or (n_labelings, n_scans).
    """
    distances = []
    for template_weights in (~labels * weights, labels * weights):
        products = template_weights @ gram
        squared_norms = gram.diagonal() * np.vecdot(template_weights, products)[:, None]
        distances.append(1 - products / np.sqrt(np.where(squared_norms > 0, squared_norms, np.inf)))
    return np.stack(distances, axis=1)


def score_svm(distances: FloatArray, split: Split, C: float = 1, gamma: float = GAMMA) -> FloatArray:
    """Fit an SVM per labeling on the output of `compute_gram_distances`, and score the test scans.

    The scores have shape (n_labelings, n_test_scans). They are 0 for a labeling with one class or constant distances.
    """
    if not np.isfinite(distances).all():
        raise ValueError("`distances` contains NaN or infinity.")
    weights = compute_scan_weights(split.subject_codes[split.train])
    total_weight = weights.sum()
    train_distances = distances[..., split.train]
    mean = np.vecdot(train_distances, weights)[..., None] / total_weight
    std = np.sqrt(np.vecdot((train_distances - mean) ** 2, weights)[..., None] / total_weight)
    std[std <= ROUNDING_TOLERANCE] = np.inf
    points = ((distances - mean) / std * np.sqrt(gamma / GAMMA)).astype(F32)

    positive = np.ascontiguousarray(split.labels[:, split.train])
    positive_weight = np.vecdot(positive, weights)[:, None]
    costs = C * weights * total_weight / (2 * np.where(positive, positive_weight, total_weight - positive_weight))
    scores = np.empty((len(positive), len(split.test)))
    _fit_and_score(points.take(split.train, axis=2), positive, costs, points.take(split.test, axis=2), scores)
    scores[positive.all(axis=1) | ~positive.any(axis=1) | np.isinf(std).all(axis=(1, 2))] = 0
    return scores


@compile_kernel
def _fit_and_score(
    train_points: FloatArray, positive: BoolArray, costs: FloatArray, test_points: FloatArray, scores: FloatArray
) -> None:
    """Fill `scores` (n_labelings, n_test). Points have shape (n_labelings, 2, n_points); `costs` is C per point."""
    kernel_row = np.empty(test_points.shape[2], F32)
    for labeling in range(len(train_points)):
        x = train_points[labeling, 0]
        y = train_points[labeling, 1]
        coefficients, intercept = _solve_dual(x, y, positive[labeling], costs[labeling])
        labeling_scores = scores[labeling]
        labeling_scores[:] = intercept
        for point in range(len(x)):
            coefficient = coefficients[point]
            if coefficient != 0:
                _fill_kernel_row(test_points[labeling, 0], test_points[labeling, 1], x[point], y[point], kernel_row)
                for index in range(len(kernel_row)):
                    labeling_scores[index] += coefficient * kernel_row[index]


@compile_kernel
def _solve_dual(x: FloatArray, y: FloatArray, positive: BoolArray, costs: FloatArray) -> tuple[FloatArray, float]:
    """Return the dual coefficients (α times the label; they sum to 0) and the intercept.

    A residual is the label minus the score without the intercept. Each iteration increases the coefficient with the
    largest residual (`up_index`), and decreases the one that then improves the objective most (`down_index`).
    """
    n_points = len(x)
    coefficients = np.zeros(n_points)
    lower_bounds = np.empty(n_points)
    upper_bounds = np.empty(n_points)
    residuals = np.empty(n_points, F32)
    up_penalty = np.empty(n_points, F32)
    down_penalty = np.empty(n_points, F32)
    up_kernel = np.empty(n_points, F32)
    down_kernel = np.empty(n_points, F32)
    keys = np.empty(n_points, I32)
    for point in range(n_points):
        lower_bounds[point], upper_bounds[point] = (0.0, costs[point]) if positive[point] else (-costs[point], 0.0)
        residuals[point] = 1 if positive[point] else -1
        up_penalty[point] = BOUND_PENALTY * (not positive[point])
        down_penalty[point] = BOUND_PENALTY * positive[point]

    for _ in range(100_000 + 100 * n_points):
        max_key = negated_min_key = I32(-(2**31))
        for point in range(n_points):
            keys[point] = _encode_sort_key(residuals[point] - up_penalty[point])
            max_key = max(max_key, keys[point])
            negated_min_key = max(negated_min_key, _encode_sort_key(-residuals[point] - down_penalty[point]))
        max_residual = _decode_sort_key(max_key)
        min_residual = -_decode_sort_key(negated_min_key)
        if max_residual - min_residual < TOLERANCE:
            break
        up_index = _find_last_index(keys, max_key)
        _fill_kernel_row(x, y, x[up_index], y[up_index], up_kernel)
        max_gain_key = I32(0)
        for point in range(n_points):
            gap = max(max_residual - residuals[point] - down_penalty[point], F32(0))
            keys[point] = F32(gap * gap / _compute_curvature(up_kernel[point])).view(I32)
            max_gain_key = max(max_gain_key, keys[point])
        down_index = _find_last_index(keys, max_gain_key)
        _fill_kernel_row(x, y, x[down_index], y[down_index], down_kernel)

        unconstrained_step = (max_residual - residuals[down_index]) / _compute_curvature(up_kernel[down_index])
        step = min(
            unconstrained_step,
            upper_bounds[up_index] - coefficients[up_index],
            coefficients[down_index] - lower_bounds[down_index],
        )
        for point, delta in ((up_index, step), (down_index, -step)):
            coefficients[point] += delta
            up_penalty[point] = BOUND_PENALTY * (coefficients[point] > upper_bounds[point] - 1e-12)
            down_penalty[point] = BOUND_PENALTY * (coefficients[point] < lower_bounds[point] + 1e-12)
        for point in range(n_points):
            residuals[point] -= F32(step) * (up_kernel[point] - down_kernel[point])

    residual_sum = 0.0
    free_count = 0
    for point in range(n_points):
        if up_penalty[point] == down_penalty[point] == 0:
            residual_sum = residual_sum + residuals[point]
            free_count = free_count + 1
    return coefficients, residual_sum / free_count if free_count else (max_residual + min_residual) / 2


@compile_inline
def _fill_kernel_row(x: FloatArray, y: FloatArray, center_x: np.float32, center_y: np.float32, row: FloatArray) -> None:
    for point in range(len(row)):
        dx = x[point] - center_x
        dy = y[point] - center_y
        row[point] = compute_negative_exp2(F32(GAMMA / np.log(2)) * (dx * dx + dy * dy))


@compile_inline
def _compute_curvature(kernel_value: np.float32) -> np.float32:
    return max(F32(2) - F32(2) * kernel_value, F32(1e-7))


@compile_inline
def _encode_sort_key(value: np.float32) -> np.int32:
    """Map `value` to an int32 with the same ordering, since a float maximum reduction does not vectorize."""
    bits = F32(value).view(I32)
    return I32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@compile_inline
def _decode_sort_key(key: np.int32) -> np.float32:
    return I32(key ^ (key >> 31 & 0x7FFFFFFF)).view(F32)


@compile_inline
def _find_last_index(keys: np.ndarray, key: np.int32) -> np.int32:
    last_index = I32(0)
    for point in range(len(keys)):
        last_index = max(last_index, I32(point) if keys[point] == key else I32(0))
    return last_index
