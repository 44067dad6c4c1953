"""The Cohort type, and the computation of connectomes from time series."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.datasets.atlas import Atlas

MAX_CORRELATION = 1 - 1e-7  # keeps z finite (8.4) for two identical regions
MIN_VOLUMES = 20
EXCLUSION_COLUMNS = ["participant_id", "file", "problem", "group"]


def create_exclusion_table(rows: pd.DataFrame | None = None, problem: Any = "") -> pd.DataFrame:
    """Return the id, file and group of `rows` with `problem`, which is one string or one per row."""
    return pd.DataFrame(rows).assign(problem=problem).reindex(columns=EXCLUSION_COLUMNS, fill_value="")


@dataclass(frozen=True, eq=False)
class Cohort:
    """Connectomes and participant data, with one row per scan.

    `load_cohort`, `make_cohort` and `simulate_cohort` create validated instances. Each parameter is also a read-only
    attribute.

    Parameters
    ----------
    name : str
        Name in reports and messages.
    connectomes : ndarray of shape (n_scans, n_regions, n_regions)
        Fisher z matrices with a zero diagonal.
    participants : DataFrame with n_scans rows
        `participant_id` (repeated for repeated scans) and `group`; where available `age`, `sex`, `mean_fd` and
        `site` (the scanner); and any other columns of the input table.
    atlas : Atlas
        The regions, in the order of the connectomes.
    series : list of ndarray of shape (n_volumes, n_regions), optional
        Time series of each scan.
    excluded : DataFrame, optional
        Scans that failed validation and were excluded on request, with the columns `participant_id`, `file`,
        `problem` and `group`.
    planted : dict of str to list of str, optional
        For a simulated cohort, the regions with an effect in each patient group.
    structural : ndarray of shape (n_scans, n_regions, n_regions), optional
        Structural connectomes. A missing one is all NaN.
    features : DataFrame with n_scans rows, optional
        Additional measures, with NaN for missing values.
    headers : dict of str to str, optional
        The header in the input table of each recognized column.
    notes : tuple of str, default=()
        Sentences that describe what was loaded and what was excluded.
    omitted : DataFrame, optional
        Rows that were not matched or whose group was not selected, with the same columns as `excluded`.
    merged_groups : dict of str to list of str, optional
        For each selected group that was merged or renamed, its group names in the input table.

    Attributes
    ----------
    regions : list of str
        Region names of `atlas`.

    Examples
    --------
    >>> from cdonbd_lib import simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 2, "HC": 3})
    >>> cohort.connectomes.shape
    (5, 90, 90)
    >>> cohort.regions[:2]
    ['Precentral_L', 'Precentral_R']
    >>> cohort.select([4, 0]).participants["group"].tolist()
    ['HC', 'SZ']
    """

    name: str
    connectomes: FloatArray = field(repr=False)
    participants: pd.DataFrame = field(repr=False)
    atlas: Atlas = field(repr=False)
    series: list[FloatArray] | None = field(default=None, repr=False)
    excluded: pd.DataFrame = field(default_factory=create_exclusion_table, repr=False)
    planted: dict[str, list[str]] = field(default_factory=dict, repr=False)
    structural: FloatArray | None = field(default=None, repr=False)
    features: pd.DataFrame | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    omitted: pd.DataFrame = field(default_factory=create_exclusion_table, repr=False)
    merged_groups: dict[str, list[str]] = field(default_factory=dict, repr=False)

    @property
    def regions(self) -> list[str]:
        """The region names, in the order of the connectomes."""
        return list(self.atlas.regions)

    def select(self, rows: IntArray) -> Self:
        """Restrict the cohort to a subset of its scans.

        Parameters
        ----------
        rows : array-like of int
            Indices of the scans, in the order of the result.

        Returns
        -------
        cohort : Cohort
            The selected scans, with `participants` and `features` reindexed from 0.
        """
        return replace(
            self,
            connectomes=self.connectomes[rows],
            participants=self.participants.iloc[rows].reset_index(drop=True),
            series=None if self.series is None else [self.series[row] for row in rows],
            structural=None if self.structural is None else self.structural[rows],
            features=None if self.features is None else self.features.iloc[rows].reset_index(drop=True),
        )


def compute_pearson_matrix(series: FloatArray) -> FloatArray:
    """Compute the correlations (n_regions, n_regions) of `series` (n_volumes, n_regions), without shrinkage."""
    centered = np.array(series, np.float64, order="C")  # a fixed memory layout makes rounding reproducible
    centered -= centered.mean(axis=0)
    centered /= np.abs(centered).max(axis=0)  # prevents overflow and underflow of the squares
    centered /= np.linalg.norm(centered, axis=0)
    return np.clip(centered.T @ centered, -1, 1)


def apply_fisher_z(correlations: FloatArray) -> FloatArray:
    """Compute z = atanh(r) with a zero diagonal, for `correlations` of shape (..., n_regions, n_regions)."""
    z = np.arctanh(np.clip(np.asarray(correlations, np.float64), -MAX_CORRELATION, MAX_CORRELATION))
    diagonal = np.arange(z.shape[-1])
    z[..., diagonal, diagonal] = 0
    return z


def compute_connectomes(series: list[FloatArray]) -> FloatArray:
    """Compute the Fisher z matrix of each time series, shape (n_scans, n_regions, n_regions)."""
    n_regions = series[0].shape[1]
    connectomes = np.empty((len(series), n_regions, n_regions))
    for connectome, scan in zip(connectomes, series, strict=True):
        connectome[:] = apply_fisher_z(compute_pearson_matrix(scan))
    return connectomes
