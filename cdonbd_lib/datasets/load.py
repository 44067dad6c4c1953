"""Loading of the built-in cohorts by name."""

from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.abide import load_abide
from cdonbd_lib.datasets.built import load_built_cohort
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.manifest import ABIDE_COHORTS, COHORTS, IMAGE_COHORTS, read_manifest


def describe_scans(participants: pd.DataFrame, n_regions: int, series_lengths: Sequence[int]) -> str:
    """Return a note on the loaded scans. Rows of `participants` in excess of `series_lengths` count as matrices."""
    n_subjects = participants["participant_id"].nunique()
    parts = []
    if series_lengths:
        bounds = sorted({min(series_lengths), max(series_lengths)})
        length_range = " to ".join(f"{length:,}" for length in bounds)
        parts.append(f"{len(series_lengths):,} time series of {length_range} volumes")
    if n_matrices := len(participants) - len(series_lengths):
        parts.append(f"{n_matrices:,} connectivity {'matrix' if n_matrices == 1 else 'matrices'}")
    noun = "subject" if n_subjects == 1 else "subjects"
    return f"Read {n_subjects:,} {noun} and {n_regions:,} regions: {format_list(parts)}."


def describe_structural_scans(participants: pd.DataFrame, structural: FloatArray) -> str:
    """Return a note on the loaded structural connectomes, which lists the subjects without one."""
    is_missing = np.isnan(structural[:, 0, 0])
    note = f"Read {(~is_missing).sum():,} structural connectomes"
    if missing_ids := list(participants["participant_id"][is_missing].unique()):
        note += f"; subjects retained without one: {len(missing_ids):,} ({format_list(missing_ids, 3)})"
    return f"{note}."


def load_builtin_cohort(name: str) -> Cohort:
    """Load one of `COHORTS`, downloading it if necessary."""
    if name not in COHORTS:
        raise CdonbdError(f"Unknown cohort {name!r}; expected one of {', '.join(COHORTS)}, or a loaded cohort.")
    if name in IMAGE_COHORTS:
        cohort = load_built_cohort(name)
    elif name in ABIDE_COHORTS:
        cohort = load_abide(name)
    else:
        cohort = resolve_name(read_manifest(name).loader)()
    notes = [describe_scans(cohort.participants, len(cohort.regions), [len(scan) for scan in cohort.series or []])]
    if cohort.structural is not None:
        notes.append(describe_structural_scans(cohort.participants, cohort.structural))
    for problem, count in cohort.excluded["problem"].value_counts().items():
        notes.append(f"Excluded {count} scans: {problem}.")
    return replace(cohort, notes=tuple(notes))
