"""Descriptive statistics of a cohort: demographics, group differences in covariates, and scan quality."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import stats

from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.evaluation.covariates import (
    DEFAULT_COVARIATES,
    RESERVED_COLUMNS,
    aggregate_covariates,
    is_continuous,
    is_identifier_column,
)
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.matrices import extract_edges

MIN_EQUIVALENT_CORRELATION = 0.99
COLUMN_ROLES = dict(zip(RESERVED_COLUMNS, ("subject", "group", "scan", "structural connectome", "family"), strict=True))


def _aggregate_by_subject(participants: pd.DataFrame) -> pd.DataFrame:
    return aggregate_covariates(participants, pd.factorize(participants["participant_id"])[0])


def summarize_demographics(participants: pd.DataFrame, ddof: int = 1) -> pd.DataFrame:
    """Return one row per group, with its size and the age, sex and head motion that `participants` has."""
    subjects = _aggregate_by_subject(participants)
    groups = subjects.groupby("group", sort=False)
    columns = {"people": groups.size(), "scans": participants.groupby("group").size()}
    if "age" in participants:
        columns |= {"age": groups["age"].mean(), "age_sd": groups["age"].std(ddof=ddof)}
    if "sex" in participants:
        counts = pd.crosstab(subjects["group"], subjects["sex"]).reindex(groups.size().index, fill_value=0)
        columns |= {f"sex_{value}": counts[value] for value in counts}
    if "mean_fd" in participants:
        columns["mean_fd"] = groups["mean_fd"].mean()
    return pd.DataFrame(columns).rename_axis("group").reset_index()


def compare_groups(
    participants: pd.DataFrame, columns: Iterable[str] = ("age", "mean_fd", "sex", "site")
) -> pd.DataFrame:
    """Test each of `columns` for a group difference. Skip those that identify subjects, such as free text."""
    subjects = _aggregate_by_subject(participants)
    rows = []
    for name in columns:
        observed = subjects.dropna(subset=name) if name in subjects else subjects[:0]
        if observed["group"].nunique() < 2 or observed[name].nunique() < 2:
            continue
        if is_continuous(observed[name]):
            test = "ANOVA"
            p = stats.f_oneway(*(values for _, values in observed.groupby("group")[name])).pvalue
        elif observed[name].nunique() <= len(observed) / 2:
            test = "chi-squared"
            p = stats.chi2_contingency(pd.crosstab(observed["group"], observed[name])).pvalue
        else:
            continue
        rows.append((name, test, len(observed), p))
    return pd.DataFrame(rows, columns=["covariate", "test", "n", "p"])


def compare_covariates(task: BinaryTask) -> pd.DataFrame:
    """Test every candidate covariate of `task` for a group difference, and state whether it was adjusted for.

    Ids and row counters are no candidates. A column that an adjusted one determines has "used" set to "implied".
    """
    participants = task.cohort.participants  # in table order, in which a counter increases
    identifiers = [name for name in participants.columns if is_identifier_column(participants, name)]
    scans = task.participants
    tests = compare_groups(scans, scans.columns.drop([*RESERVED_COLUMNS, *identifiers], errors="ignore"))
    adjusted = task.adjustment.names
    is_implied = [any(_is_determined(scans[name], scans[other]) for other in adjusted) for name in tests["covariate"]]
    tests["used"] = np.select([tests["covariate"].isin(adjusted), np.array(is_implied, bool)], ["yes", "implied"], "no")
    tests["covariate"] = [task.cohort.headers.get(name, name) for name in tests["covariate"]]
    tests.insert(0, "task", task.name)
    return tests


def _is_determined(values: pd.Series, covariate: pd.Series) -> bool:
    """Return whether `values` are constant within each level of `covariate`, or have the same ranks as its numbers."""
    if not is_continuous(covariate):
        return values.groupby(covariate).nunique().max() == 1
    pairs = pd.concat([values, covariate], axis=1)
    return is_numeric_dtype(values) and np.abs(pairs.corr("spearman").to_numpy()[0, 1]) > MIN_EQUIVALENT_CORRELATION


def describe_columns(task: BinaryTask) -> pd.DataFrame:
    """Return one row per column of the participants table, with its role and a summary of its values."""
    roles = dict.fromkeys(task.adjustment.names, "covariate") | COLUMN_ROLES
    rows = []
    for name, values in task.cohort.participants.items():
        observed = values.dropna()
        if is_continuous(values) and len(observed):
            summary = f"numbers from {observed.min():.4g} to {observed.max():.4g}"
        elif observed.nunique() <= 8 and name not in ("participant_id", "file"):
            summary = ", ".join(f"{level} ({count})" for level, count in observed.value_counts().sort_index().items())
        else:
            summary = f"{observed.nunique():,} distinct values"
        header = task.cohort.headers.get(str(name), name)
        role = roles.get(str(name), "not used")
        if name in DEFAULT_COVARIATES and name != header:
            role += f": {name}"
        rows.append({"column": header, "read_as": role, "holds": summary, "unknown_scans": len(values) - len(observed)})
    return pd.DataFrame(rows)


def compute_scan_quality(cohort: Cohort) -> pd.DataFrame:
    """Return each scan's mean connectivity and its correlation with the mean of the others, and flag low outliers."""
    edge_sums = extract_edges(cohort.connectomes.sum(axis=0))
    scans = map(extract_edges, cohort.connectomes)
    table = cohort.participants[["participant_id", "group"]].reset_index(drop=True)
    table[["mean_z", "likeness"]] = [(edges.mean(), np.corrcoef(edges, edge_sums - edges)[0, 1]) for edges in scans]
    if cohort.series is not None:
        table["volumes"] = list(map(len, cohort.series))
    similarity = table["likeness"]
    robust_std = stats.median_abs_deviation(similarity, scale="normal")
    return table.assign(unusual=similarity < similarity.median() - 3.5 * robust_std)
