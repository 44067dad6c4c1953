"""A summary of a model's training scans, for detecting out-of-distribution scans and reused training scans."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.fft import dct

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib.model.matrices import extract_edges

# Saved models store the scan checksums, so these three constants are part of the file format.
N_BANDS = 8
BAND_LENGTH = 16
QUANTIZATION_STEP = 0.02


class EdgeSimilarity(NamedTuple):
    """The similarity between the edges of one scan and mean edges."""

    correlation: float
    slope: float  # of the scan on the mean, through the origin: about 1 for a real scan, and 0 for noise
    distance: float  # root mean square difference


class TrainingSetSummary(NamedTuple):
    """The mean edges, acceptance limits and checksums of a training set. Saved models depend on the field order."""

    mean_edges: FloatArray
    min_correlation: float
    min_slope: float
    max_distance: float
    scan_checksums: IntArray  # sorted, so that no checksum can be linked to a group or an id
    id_checksums: IntArray

    @classmethod
    def from_connectomes(cls, connectomes: FloatArray, ids: Any = None) -> Self:
        """Summarize `connectomes` (n_scans, n_regions, n_regions) and those of their `ids` that are strings.

        The limits lie well outside the range of the training scans, so that scans from another scanner still pass.
        """
        n_scans = len(connectomes)
        mean_edges = extract_edges(connectomes.mean(axis=0, dtype=float))
        # Compare each scan with the leave-one-out mean, since a new scan is not part of the mean either.
        similarities = [
            _compare_edges(edges, (n_scans * mean_edges - edges) / (n_scans - 1))
            for edges in map(extract_edges, connectomes)
        ]
        correlations, slopes, distances = np.transpose(similarities)
        low_correlation, median_correlation = np.quantile(correlations, [0.05, 0.5])
        low_slope = np.quantile(slopes, 0.05)
        min_correlation = min(median_correlation / 2, 2 * low_correlation - median_correlation)
        string_ids = [] if ids is None else [name for name in set(ids) if isinstance(name, str)]
        return cls(
            mean_edges,
            min_correlation=float(min_correlation if low_correlation > 0 else -1),
            min_slope=float(low_slope / 3 if min(low_correlation, low_slope) > 0 else -np.inf),
            max_distance=float(3 * np.quantile(distances, 0.95)),
            scan_checksums=np.unique(np.concatenate(list(map(_hash_scan, connectomes)))),
            id_checksums=np.unique(_compute_checksums(name.casefold().encode() for name in string_ids)),
        )

    def check_distribution_shift(self, connectomes: FloatArray) -> list[str]:
        """Return, for each scan, the reason that it is out of distribution, or "" if it is within the limits."""
        return [self._describe_shift(connectome) for connectome in connectomes]

    def has_scans(self, connectomes: FloatArray) -> BoolArray:
        """Return a mask of the training scans. It survives a change of file format, but not of preprocessing."""
        return np.array([np.isin(_hash_scan(connectome), self.scan_checksums).any() for connectome in connectomes])

    def is_subset_of(self, connectomes: FloatArray) -> bool:
        """Return whether `connectomes` includes every training scan."""
        match_count = int(self.has_scans(connectomes).sum())
        return match_count * len(_hash_scan(connectomes[0])) >= len(self.scan_checksums)

    def has_ids(self, ids: Iterable[str]) -> BoolArray:
        """Return a mask of the `ids` that are in the training set, ignoring case."""
        return np.isin(_compute_checksums(name.casefold().encode() for name in ids), self.id_checksums)

    def _describe_shift(self, connectome: FloatArray) -> str:
        correlation, slope, distance = _compare_edges(extract_edges(connectome), self.mean_edges)
        if correlation < self.min_correlation:
            return f"correlation with the training mean is {correlation:.2f} (minimum {self.min_correlation:.2f})"
        if slope < self.min_slope:
            return f"connectivity strength is {slope:.0%} of the training mean (minimum {self.min_slope:.0%})"
        if distance > self.max_distance:
            return f"RMS difference from the training mean is {distance:.2f} (maximum {self.max_distance:.2f})"
        return ""


def _compare_edges(edges: FloatArray, mean_edges: FloatArray) -> EdgeSimilarity:
    centered = edges - edges.mean()
    centered_mean = mean_edges - mean_edges.mean()
    norm_product = np.linalg.norm(centered) * np.linalg.norm(centered_mean)
    return EdgeSimilarity(
        correlation=float(centered @ centered_mean / max(norm_product, 1e-300)),
        slope=float(edges @ mean_edges) / max(float(mean_edges @ mean_edges), 1e-300),
        distance=np.sqrt(np.mean((edges - mean_edges) ** 2)),
    )


def _hash_scan(connectome: FloatArray) -> IntArray:
    """Compute one checksum per band of the edges' quantized DCT coefficients. Rounding the edges changes few bands."""
    coefficients = dct(extract_edges(connectome).astype(float), norm="ortho")[: N_BANDS * BAND_LENGTH]
    # Less than one band needs a finer step, or different scans could collide.
    step = QUANTIZATION_STEP if len(coefficients) >= BAND_LENGTH else QUANTIZATION_STEP / 1000
    quantized = np.rint(coefficients / step).astype("<i8")
    bands = np.array_split(quantized, max(len(coefficients) // BAND_LENGTH, 1))
    return _compute_checksums(bytes([index]) + band.tobytes() for index, band in enumerate(bands))


def _compute_checksums(contents: Iterable[bytes]) -> IntArray:
    """Return the first 64 bits of the SHA-256 digest of each item."""
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<i8")
