"""Detection of duplicate scans, both exact and after trimming, rounding or repeated denoising."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from scipy import fft
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.app.io.base import Problem
from cdonbd_lib.app.io.columns import FILE, ID
from cdonbd_lib.app.io.scans import Scans

Pair = tuple[int, int]

MAX_COMPARED_REGIONS = 36  # more regions add time without improving the separation
N_NEIGHBORS = 3
MAX_UNFILTERED_SCANS = 100  # in a larger cohort, neighbors below MIN_CANDIDATE_SIMILARITY are skipped
MIN_CANDIDATE_SIMILARITY = 0.25
MIN_REFERENCE_SCANS = 10  # required to estimate the cohort's distribution of similarities
MIN_SERIES_CORRELATION = 0.8  # region by region; a shared movie stimulus produces far less
# A duplicate's similarity exceeds MIN_BASELINE_SIMILARITY by MIN_Z_SCORE robust standard deviations.
MIN_BASELINE_SIMILARITY = 0.6
MIN_Z_SCORE = 5


def find_duplicate_scans(participants: pd.DataFrame, scans: Scans, rows: IntArray) -> Iterator[Problem]:
    """Yield a problem for each of `rows` that is a duplicate, based on a subset of the regions."""
    if len(rows) < 2:
        return
    regions = scans.find_shared_regions(rows)
    regions = regions[np.unique(np.linspace(0, len(regions) - 1, MAX_COMPARED_REGIONS).round().astype(int))]
    connectomes = scans.connectomes[np.ix_(rows, regions, regions)]
    series = {index: scans.series[row][:, regions] for index, row in enumerate(rows) if row in scans.series}
    pairs = (*_find_equal_pairs(connectomes), *_find_similar_pairs(connectomes, series, participants.iloc[rows]))
    clusters = DisjointSet(rows.tolist())
    for first, second in pairs:
        clusters.merge(rows[first], rows[second])

    ids = participants[ID].tolist()
    files = participants[FILE].tolist() if FILE in participants else [f"row {row}" for row in participants.index]
    for cluster in map(sorted, clusters.subsets()):
        for row in cluster:
            other = next((other for other in cluster if ids[other] != ids[row]), None)
            if other is not None:  # the true subject is unknown, so all copies are rejected
                yield Problem(row, f"duplicate of the scan of {ids[other]} ({files[other]})", "duplicate")
            elif row != cluster[0]:
                yield Problem(row, f"duplicate of the same subject's scan {files[cluster[0]]}", "repeated row")


def _find_equal_pairs(connectomes: FloatArray) -> Iterator[Pair]:
    """Yield the index pairs of `connectomes` that are equal up to rounding or a change of file format."""
    tolerance = 2e-3 if connectomes.shape[1] > 5 else 1e-12  # a few edges can agree by chance
    strengths = connectomes[:, :8].mean(axis=2)
    tree = KDTree(strengths)
    matched = set()
    for row, connectome in enumerate(connectomes):
        if row in matched:
            continue
        for other in tree.query_ball_point(strengths[row], tolerance, p=np.inf):
            if other > row and np.abs(connectomes[other] - connectome).max() < tolerance:
                matched.add(other)
                yield row, other


def _find_similar_pairs(
    connectomes: FloatArray, series: Mapping[int, FloatArray], participants: pd.DataFrame
) -> Iterator[Pair]:
    """Yield the index pairs of near-duplicates between different subjects.

    Time series decide if both scans have them. With matrices only, pairs of relatives are exempt.
    """
    n_scans, n_regions, _ = connectomes.shape
    if n_regions < 3:
        return
    subject_codes, _ = pd.factorize(participants[ID])
    # A missing family id is NaN, which equals no other.
    family_ids = participants["family_id"].to_numpy() if "family_id" in participants else subject_codes
    fingerprints = compute_fingerprints(connectomes)
    similarities = fingerprints @ fingerprints.T
    sample_z = np.arctanh(0.999 * similarities[:: 1 + n_scans // 200])
    robust_std = max(1.48 * np.median(np.abs(sample_z - np.median(sample_z))), fingerprints.shape[1] ** -0.5)
    similarities[subject_codes[:, None] == subject_codes] = -1
    for row, similarity in enumerate(similarities):
        nearest = np.argpartition(-similarity, min(N_NEIGHBORS, n_scans - 1))[: N_NEIGHBORS + 1]
        # Subjects of one site or diagnosis resemble many others, whereas a duplicate resembles only its original.
        baseline = max(MIN_BASELINE_SIMILARITY, similarity[nearest[-1]])
        threshold = np.tanh(np.arctanh(0.999 * baseline) + MIN_Z_SCORE * robust_std)
        for other in nearest[:N_NEIGHBORS].tolist():
            is_dissimilar = n_scans > MAX_UNFILTERED_SCANS and similarity[other] < MIN_CANDIDATE_SIMILARITY
            if subject_codes[row] == subject_codes[other] or is_dissimilar:
                continue
            is_outlier = n_scans >= MIN_REFERENCE_SCANS and similarity[other] > threshold
            if row in series and other in series:
                first = _compute_differences(series[row])
                second = _compute_differences(series[other])
                is_duplicate = _is_shifted_copy(first, second) or (is_outlier and _has_shared_volumes(first, second))
            else:
                is_duplicate = is_outlier and family_ids[row] != family_ids[other]
            if is_duplicate:
                yield row, other


def compute_fingerprints(connectomes: FloatArray) -> FloatArray:
    """Compute each scan's deviation from the cohort mean as a unit vector, shape (n_scans, n_edges).

    The matrix logarithm attenuates the few strong networks, which subjects share, and amplifies the sampling noise,
    which only duplicates share.
    """
    n_regions = connectomes.shape[1]
    upper = np.triu_indices(n_regions, 1)
    spectra = (np.linalg.eigh(np.tanh(connectome) + np.eye(n_regions)) for connectome in connectomes)
    edges = np.array([(vectors * np.log(values.clip(0) + 0.1) @ vectors.T)[upper] for values, vectors in spectra])
    edges -= edges.mean(axis=0)
    return (edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-12)).astype(np.float32)


def _compute_differences(series: FloatArray) -> FloatArray:
    """Compute the standardized first differences of `series`, which removes drifts."""
    differences = np.diff(series, axis=0)
    differences -= differences.mean(axis=0)
    return differences / (np.sqrt((differences**2).mean(axis=0)) + 1e-30)


def _is_shifted_copy(first: FloatArray, second: FloatArray) -> bool:
    """Return whether two series correlate at some lag at which at least half of the shorter one overlaps."""
    n_fft = fft.next_fast_len(len(first) + len(second), real=True)
    cross_spectra = fft.rfft(first[:, :12], n_fft, axis=0) * fft.rfft(second[:, :12], n_fft, axis=0).conj()
    lags = np.arange(-len(second) + 1, len(first))
    overlaps = np.minimum(len(first), len(second) + lags) - np.maximum(lags, 0)
    cross_correlation = fft.irfft(cross_spectra.sum(axis=1), n_fft)[lags] / overlaps
    peak = np.where(2 * overlaps >= overlaps.max(), cross_correlation, -np.inf).argmax()
    if cross_correlation[peak] < cross_spectra.shape[1] * MIN_SERIES_CORRELATION / 2:
        return False
    # Use ranks, because one motion spike in each scan would otherwise align and dominate the correlation.
    first = _compute_centered_ranks(first[max(lags[peak], 0) :][: overlaps[peak]])
    second = _compute_centered_ranks(second[max(-lags[peak], 0) :][: overlaps[peak]])
    spearman = (first * second).sum() / (first**2).sum()
    return bool(spearman > MIN_SERIES_CORRELATION and np.arctanh(0.999 * spearman) > _compute_null_bound(first, second))


def _compute_centered_ranks(series: FloatArray) -> FloatArray:
    return series.argsort(axis=0).argsort(axis=0) - (len(series) - 1) / 2


def _compute_null_bound(first: FloatArray, second: FloatArray) -> float:
    """Return 6 standard errors of the Fisher z between independent series with these spectra and covariances."""
    first_power, second_power = ((np.abs(fft.fft(series, axis=0)) ** 2).sum(axis=1) for series in (first, second))
    effective_volumes = first_power.sum() * second_power.sum() / (first_power @ second_power)
    first_gram = first.T @ first
    second_gram = second.T @ second
    effective_regions = np.trace(first_gram) * np.trace(second_gram) / (first_gram * second_gram).sum()
    return 6 / np.sqrt(effective_volumes * effective_regions)


def _has_shared_volumes(first: FloatArray, second: FloatArray) -> bool:
    """Return whether most volumes of the shorter series occur in the longer, as in differently censored copies."""
    normalized = [series / np.linalg.norm(series, axis=1, keepdims=True) for series in (first, second)]
    shorter, longer = sorted(normalized, key=len)
    return bool(np.median((shorter[:200] @ longer.T).max(axis=1)) > 0.98)
