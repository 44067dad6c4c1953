"""Limits on the size of inputs."""

import math

from cdonbd_lib._utils.errors import CdonbdError, FatalError

Shape = tuple[int, ...]

MAX_SCANS = 5_000
MIN_REGIONS = 2
MAX_REGIONS = 1_000
MAX_VALUES = 250_000_000  # n_scans x n_regions², which is 2 GB of connectomes
MAX_FILE_BYTES = 200_000_000  # on disk, and after decompression
MAX_FILE_VALUES = 6_000_000  # per scan or table; DPABI's default matrix has 5.2 million
MAX_LINES = 100_000
COLUMNS_ADVICE = "pass `atlas` with its column range, as {}:FIRST-LAST (DPABI lists the ranges in ROI_OrderKey)"


class InputTooLargeError(FatalError):
    """A file exceeds a limit. This aborts the run, because reading further files of that size would be slow."""


def count_axes(shape: Shape) -> int:
    """Count the axes of length > 1."""
    return sum(size > 1 for size in shape)


def check_bytes(n_bytes: int, limit: int = MAX_FILE_BYTES) -> None:
    """Raise if `n_bytes` exceeds `limit`."""
    if n_bytes > limit:
        raise InputTooLargeError(f"the file exceeds the limit of {limit // 10**6} MB, on disk or after decompression")


def check_shape(shape: Shape) -> None:
    """Raise if an array of `shape` is too large to load. A 3D array has a higher limit, since it may stack scans."""
    limit = MAX_FILE_BYTES // 8 if count_axes(shape) > 2 else MAX_FILE_VALUES
    if math.prod(shape) > limit:
        sizes = " x ".join(f"{size:,}" for size in shape)
        raise InputTooLargeError(f"its {sizes} values exceed the limit of {limit:,}: expected regions, not voxels")


def check_cohort_size(n_scans: int, n_regions: int = MIN_REGIONS) -> None:
    """Raise if `n_scans`, `n_regions` or the total size of the connectomes is outside the limits."""
    if n_scans > MAX_SCANS:
        raise CdonbdError(f"{n_scans:,} scans exceed the limit of {MAX_SCANS:,}.")
    if not MIN_REGIONS <= n_regions <= MAX_REGIONS:
        advice = f": {COLUMNS_ADVICE.format('NAME')}" if n_regions > MAX_REGIONS else ""
        raise CdonbdError(f"{n_regions:,} regions are outside the limits of {MIN_REGIONS} to {MAX_REGIONS:,}{advice}.")
    if n_scans * n_regions**2 > MAX_VALUES:
        raise CdonbdError(
            f"{n_scans:,} scans of {n_regions:,} regions require too much memory: "
            f"the limit for this atlas is {MAX_VALUES // n_regions**2:,} scans."
        )
