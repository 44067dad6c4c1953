"""Validation of arrays as time series, correlation matrices or tract weights, independent of the file format."""

from dataclasses import replace
from itertools import product

import numpy as np

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.atlas import deduplicate_names, normalize_name
from cdonbd_lib.app.io.axes import has_region_names
from cdonbd_lib.app.io.base import AmbiguousInputError, LabeledArray, UnsupportedFileError
from cdonbd_lib.datasets.atlas import Names
from cdonbd_lib.datasets.cohort import MIN_VOLUMES, apply_fisher_z

BLOCK_SIZE = 6  # side of the symmetric block that identifies an embedded matrix
N_BLOCK_OFFSETS = 4  # the block may follow up to 3 rows or columns of labels
ROUNDING_TOLERANCE = 1e-3
MAX_FISHER_Z = 20  # arctanh of the largest float below 1 is 18.7
# Two regions that each correlate with a third at r >= 0.95 correlate with each other at r >= 2 x 0.95² - 1 = 0.8.
STRONG_CORRELATION = 0.95
MIN_IMPLIED_CORRELATION = 0.7
STRUCTURAL_ADVICE = "a structural connectome belongs in the column structural_file"

# Matrix detection


def parse_matrix(array: LabeledArray, accept_any_square: bool = False) -> LabeledArray | None:
    """Return `array` as a full square matrix with rows in column order, or None if it is not a region matrix."""
    rows = deduplicate_names(array.rows)
    columns = deduplicate_names(array.columns)
    data = array.data
    has_named_rows = has_region_names(rows)
    row_by_key = {normalize_name(name): index for index, name in enumerate(rows)}
    if has_named_rows and row_by_key.keys() <= set(map(normalize_name, columns)):
        column_indices = [index for index, name in enumerate(columns) if normalize_name(name) in row_by_key]
        columns = tuple(columns[index] for index in column_indices)
        data = data[np.ix_([row_by_key[normalize_name(name)] for name in columns], column_indices)]
    elif array.layout or len(data) != len(data.T) or not (accept_any_square or _is_matrix_like(_fill_triangle(data))):
        return None
    elif has_named_rows and has_region_names(columns):
        raise CdonbdError("the row and column labels of the matrix name different regions")
    elif has_named_rows or not columns:
        columns = rows
    return replace(array, data=_fill_triangle(data), columns=columns, rows=(), is_matrix=True)


def _is_zero_or_nan(data: FloatArray) -> BoolArray:
    return np.isnan(data) | (data == 0)


def _fill_triangle(matrix: FloatArray) -> FloatArray:
    """Complete a triangular `matrix` to a symmetric one. Return any other matrix unchanged."""
    lower = np.tri(len(matrix), k=-1, dtype=bool)
    for triangle in (lower, lower.T):
        if _is_zero_or_nan(matrix[triangle]).all():
            return np.where(triangle, matrix.T, matrix)
    return matrix


def _is_matrix_like(square: FloatArray) -> bool:
    """Return whether `square` has a constant diagonal or is mostly symmetric."""
    diagonal = square.diagonal()
    is_edge = ~_is_zero_or_nan(square) & ~np.eye(len(square), dtype=bool)
    is_symmetric = np.isclose(square, square.T, rtol=ROUNDING_TOLERANCE, atol=0) & is_edge
    has_constant_diagonal = np.allclose(diagonal, diagonal[0], rtol=0, atol=1e-9, equal_nan=True)
    return bool(has_constant_diagonal or 2 * is_symmetric.sum() > is_edge.sum())


def check_not_matrix(array: LabeledArray) -> None:
    """Raise if `array` embeds a matrix among labels, extra columns or extra blocks, detected by a symmetric block."""
    side = min(BLOCK_SIZE, *array.data.shape)
    for top, left in product(range(N_BLOCK_OFFSETS), repeat=2):
        block = array.data[top : top + side, left : left + side]
        if block.shape != (side, side) or abs(block[0, 1] - block[1, 0]) > 1e-6:  # a fast exit for time series
            continue
        upper = block[np.triu_indices(side, 1)]
        # Constant signals are symmetric too, so the values must vary.
        is_varied = len(np.unique(upper[np.isfinite(upper)])) > side
        if is_varied and np.allclose(block, block.T, rtol=1e-6, atol=0, equal_nan=True):
            raise UnsupportedFileError(
                f"the {array.shape_text} array contains a symmetric matrix and other values: save only the matrix"
            )


# Time series


def clean_series(series: FloatArray, regions: Names) -> tuple[FloatArray, BoolArray]:
    """Validate `series`, shape (n_volumes, n_regions), and drop its censored volumes.

    Return the remaining volumes and a mask of the regions that have a signal.
    """
    is_varying = np.fmax.reduce(series, axis=0) > np.fmin.reduce(series, axis=0)
    if not is_varying.any():
        raise CdonbdError("no region has a signal: all are constant or NaN")
    is_censored = _is_zero_or_nan(series)[:, is_varying].all(axis=1)
    n_censored = is_censored.sum()
    series = series[~is_censored]
    if len(series) < MIN_VOLUMES:
        detail = f" after censoring {n_censored}" if n_censored else ""
        raise CdonbdError(f"the scan has {len(series)} volumes{detail}, expected at least {MIN_VOLUMES}")
    high = np.fmax.reduce(series, axis=0)
    low = np.fmin.reduce(series, axis=0)
    has_signal = (high - low > 1e-12 * np.fmax(high, -low)) | np.isinf(high) | np.isinf(low)
    is_invalid = ~np.isfinite(series * len(series)) & has_signal  # includes values whose sum would overflow
    if is_invalid.any():
        volume, region = np.argwhere(is_invalid)[0]
        raise CdonbdError(
            f"NaN or infinite values ({is_invalid.sum():,}), first in volume {volume + 1} of {regions[region]}"
        )
    if has_signal.sum() < 2:
        raise CdonbdError("fewer than 2 regions have a signal: the others are constant or NaN")
    _check_no_labels(series, has_signal, regions)
    return series, has_signal


def _check_no_labels(series: FloatArray, has_signal: BoolArray, regions: Names) -> None:
    """Raise if `series` has a column of counters, times or flags, or a first row of integer codes."""
    is_monotonic = (series[1:] >= series[:-1]).all(axis=0)
    is_binary = ((series == 0) | (series == 1)).all(axis=0)
    is_label = (is_monotonic | is_binary) & has_signal
    if is_label.any():
        raise UnsupportedFileError(
            f"a column is not a signal ({regions[is_label.argmax()]}): it is non-decreasing or binary, "
            "like an index, a flag or a column of an edge list"
        )
    first_row = series[0, has_signal]
    has_codes = len(first_row) > 2 and not (first_row % 1).any() and len(set(first_row)) == len(first_row)
    if has_codes and (series[1:4, has_signal] % 1).all():
        raise UnsupportedFileError("only the first volume consists of integers: remove this row of labels")


def check_not_collinear(z: FloatArray) -> None:
    """Raise if most pairs of regions in the Fisher z matrix `z` have |r| > 0.99."""
    n_regions = len(z)
    if n_regions > 2 and (np.abs(z) > np.arctanh(0.99)).sum() > n_regions * (n_regions - 1) / 2:
        raise UnsupportedFileError(
            "most regions correlate above 0.99, which is implausible: some volumes contain a fill value, "
            f"or time is on the other axis, or {STRUCTURAL_ADVICE}"
        )


# Correlation matrices


def convert_matrix_to_connectome(
    matrix: LabeledArray, regions: Names, values: str
) -> tuple[FloatArray, BoolArray, bool]:
    """Validate `matrix` on the scale `values` ("r", "z" or "auto"), and convert it to Fisher z.

    Return the submatrix of the regions that have a signal, the mask of these regions, and whether `values`
    contradicts the scale that the matrix indicates.
    """
    edges = matrix.data.copy()
    np.fill_diagonal(edges, 0)
    # For a constant region, DPABI writes zeros and other tools write NaN.
    has_signal = np.asarray(~_is_zero_or_nan(edges).all(axis=0))
    if has_signal.sum() < 2:
        raise CdonbdError("the matrix contains only zeros or NaN")
    edges = edges[np.ix_(has_signal, has_signal)]
    if edges.min() >= 0 and not (edges % 1).any():
        raise UnsupportedFileError(f"the matrix contains integers, like streamline counts: {STRUCTURAL_ADVICE}")
    edges = _validate_symmetry(edges, tuple(np.array(regions)[has_signal]))
    max_magnitude = np.abs(edges).max()
    if max_magnitude > MAX_FISHER_Z:
        raise _create_scale_error(f"the largest magnitude is {max_magnitude:.3g}", edges)
    diagonal = matrix.data.diagonal()[has_signal]
    inferred = matrix.values or _infer_scale(diagonal, edges, matrix.source_name)
    scale = inferred if matrix.values or values == "auto" else values
    if not scale:
        _check_transitivity(edges)
        raise _create_ambiguity_error(diagonal, edges)
    if scale == "r" and max_magnitude > 1 + ROUNDING_TOLERANCE:
        _check_transitivity(edges)  # takes precedence if values="z" would fail too
        raise UnsupportedFileError(f"the matrix has magnitudes up to {max_magnitude:.3g}, expected correlations <= 1")
    z = edges if scale == "z" else apply_fisher_z(edges)
    _check_transitivity(z)
    check_not_collinear(z)
    return z, has_signal, inferred not in ("", scale)


def _validate_symmetry(edges: FloatArray, regions: Names) -> FloatArray:
    """Check that `edges` is finite and symmetric up to rounding, and return it exactly symmetric."""
    is_invalid = ~np.isfinite(edges)
    if is_invalid.any():
        region = regions[is_invalid.sum(axis=0).argmax()]
        raise CdonbdError(f"NaN or infinite values ({is_invalid.sum():,}), most of them in {region}")
    asymmetry = np.abs(edges - edges.T)
    if asymmetry.max() > ROUNDING_TOLERANCE:
        row, column = divmod(int(asymmetry.argmax()), len(edges))
        raise CdonbdError(f"the matrix is not symmetric, most of all between {regions[row]} and {regions[column]}")
    return (edges + edges.T) / 2


def _create_scale_error(evidence: str, edges: FloatArray) -> UnsupportedFileError:
    advice = STRUCTURAL_ADVICE if edges.min() >= 0 else "z statistics, as from FSLNets, and covariances are unsupported"
    return UnsupportedFileError(f"the values cannot be correlations or their Fisher z ({evidence}): {advice}")


def _check_transitivity(z: FloatArray) -> None:
    """Raise if two regions correlate strongly with a third, but weakly with each other.

    This is weaker than positive definiteness, which absolute, thresholded and partial correlations all lack.
    """
    magnitudes = np.abs(z)
    is_strong = (magnitudes >= np.arctanh(STRONG_CORRELATION)).astype(np.float32)
    is_weak = magnitudes < np.arctanh(MIN_IMPLIED_CORRELATION)
    if is_strong.any() and np.triu((is_strong @ is_strong > 0) & is_weak, 1).any():
        raise _create_scale_error(
            f"two regions would correlate with a third at r > {STRONG_CORRELATION}, but weakly with each other", z
        )


def _infer_scale(diagonal: FloatArray, edges: FloatArray, source_name: str) -> str:
    """Infer "r" or "z" from the `diagonal`, the range of `edges` and `source_name`, or "" if they fit both."""
    max_magnitude = np.abs(edges).max()
    is_bounded = max_magnitude <= 1 + ROUNDING_TOLERANCE
    # arctanh(1) is infinite, or a large constant after rounding or clipping.
    is_constant = np.isposinf(diagonal).any() or np.ptp(diagonal) < 1e-6
    is_saturated = is_constant and np.fmin.reduce(diagonal) > max(max_magnitude, 2.5)
    is_unbounded_z = _is_zero_or_nan(diagonal).all() and not is_bounded
    if is_saturated or is_unbounded_z or "fisherz" in source_name.replace("_", ""):
        return "z"
    if is_bounded and (np.allclose(diagonal, 1, atol=ROUNDING_TOLERANCE) or "roicorrelation" in source_name):
        return "r"
    return ""


def _create_ambiguity_error(diagonal: FloatArray, edges: FloatArray) -> AmbiguousInputError:
    options = 'values="r" or values="z"' if np.abs(edges).max() <= 1 + ROUNDING_TOLERANCE else 'values="z"'
    cause = "has a non-constant diagonal, like a covariance matrix"
    if _is_zero_or_nan(diagonal).all() or np.ptp(diagonal) < ROUNDING_TOLERANCE:
        cause = "may contain correlations or their Fisher z"
    detail = f" (it has no negative value, and {STRUCTURAL_ADVICE})" if edges.min() >= 0 else ""
    return AmbiguousInputError(f"the matrix {cause}: to read it as correlations or Fisher z, pass {options}{detail}")


# Structural connectomes


def validate_tract_weights(matrix: FloatArray) -> FloatArray:
    """Validate `matrix`, modifying it in place, and return its symmetric part.

    An all-NaN region has no tracts. Probabilistic tractography counts each direction, so the two are averaged.
    """
    np.fill_diagonal(matrix, np.nan)
    is_absent = np.isnan(matrix).all(axis=0)
    matrix[is_absent] = 0
    matrix[:, is_absent] = 0
    np.fill_diagonal(matrix, 0)
    if not np.isfinite(matrix).all():
        raise CdonbdError("the matrix has NaN or infinite weights")
    if matrix.min() < 0:
        raise CdonbdError("the matrix has negative weights: pass untransformed counts or densities")
    if not matrix.any():
        raise CdonbdError("the matrix has no positive weight")
    return (matrix + matrix.T) / 2
