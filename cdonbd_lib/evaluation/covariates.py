"""Selection and encoding of covariates, and the logistic model of the group on them."""

import json
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.special import expit, log_expit

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray, Split
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list, split_words
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.columns import COVARIATE_KEYWORDS, is_coded, is_counter, repeats_ids
from cdonbd_lib.model.matrices import multiply_by_transpose

CONFOUNDS = "Confounds only"  # the name of the method that `score_covariates` implements
SCAN_LENGTH = "scan length"  # the column with the number of usable volumes of each time series
DEFAULT_COVARIATES = ("mean_fd", "age", "sex", "site", "volumes", "tr")
SCAN_LEVEL_COVARIATES = ("mean_fd", "site", "volumes", "tr")  # can differ between the scans of a subject
RESERVED_COLUMNS = ["participant_id", "group", "file", "structural_file", "family_id"]
L2_PENALTY = 0.05  # on standardized columns: keeps the coefficients finite, and is too weak to mask a confound


def resolve_covariates(cohort: Cohort, names: Sequence[str] | str | None) -> tuple[str, ...] | None:
    """Map `names` to columns of the participants table, by original or canonical header, ignoring case.

    None selects the default covariates and is returned unchanged. "none" selects no covariate.
    """
    if names is None:
        _check_ambiguous_covariates(cohort)
        return None
    names = [names] if isinstance(names, str) else names
    if [str(name).casefold() for name in names] == ["none"]:
        return ()
    table = cohort.participants.drop(columns=RESERVED_COLUMNS, errors="ignore")
    headers = {column: cohort.headers.get(column, column) for column in table.columns}
    column_by_name = {str(name).casefold(): column for column, header in headers.items() for name in (column, header)}
    columns = []
    problems = []
    unknown = []
    for name in names:
        column = name if name in table else column_by_name.get(str(name).strip().casefold())
        if column is None:
            unknown.append(f"'{name}'")
        elif problem := _describe_invalid_covariate(cohort.participants, column):
            problems.append(problem)
        else:
            columns.append(column)
    if unknown:
        choices = format_list(list(map(str, headers.values())), 20) or "none"
        problems.append(f"{format_list(unknown)} cannot be a covariate. Valid columns for `covariates`: {choices}.")
    if problems:
        raise CdonbdError("\n".join(problems))
    return tuple(dict.fromkeys(columns))


def _describe_invalid_covariate(participants: pd.DataFrame, column: str) -> str:
    """Return why `column` cannot be a covariate, or "" if it can."""
    values = participants[column]
    if is_identifier_column(participants, column):
        return f"'{column}' is a row number or an id, so it cannot be a covariate."
    if (
        column not in DEFAULT_COVARIATES
        and not is_numeric_dtype(values)
        and values.nunique() > max(values.count() / 4, 2)
    ):
        return (
            f"The covariate '{column}' has {values.nunique()} distinct text values, too many for a categorical "
            "variable. If it is continuous, write its values as plain numbers."
        )
    return ""


def is_identifier_column(participants: pd.DataFrame, column: str) -> bool:
    """Return whether `column` is a numeric id or a row counter."""
    values = participants[column]
    if column in DEFAULT_COVARIATES or not is_continuous(values.dropna()):
        return False
    return is_counter(values) or repeats_ids(values, participants)


def _check_ambiguous_covariates(cohort: Cohort) -> None:
    """Raise if a column only resembles an absent default covariate: age_at_mri is the age, and age_at_onset is not."""
    table = cohort.participants
    other_columns = table.columns.drop([*DEFAULT_COVARIATES, *RESERVED_COLUMNS], errors="ignore")
    covariate_by_column = {
        column: name
        for name, keywords in COVARIATE_KEYWORDS.items()
        for column in other_columns
        if name not in table and keywords & set(split_words(str(column)))
        if table[column].nunique() > 1 and not _describe_invalid_covariate(table, column)
    }
    if not covariate_by_column:
        return
    resemblances = [f"{column} resembles '{name}'" for column, name in covariate_by_column.items()]
    detected = [cohort.headers.get(column, column) for column in DEFAULT_COVARIATES if column in table]
    raise CdonbdError(
        f"Ambiguous covariate: {format_list(resemblances)}, for which the table has no column.\n"
        f"  To adjust for {format_list(list(covariate_by_column))} (delete any that is no confound):\n"
        f"    covariates={json.dumps([*detected, *covariate_by_column], ensure_ascii=False)}\n"
        f"  Otherwise:\n    covariates={json.dumps(detected or ['none'], ensure_ascii=False)}"
    )


def is_continuous(values: pd.Series) -> bool:
    """Return whether the column `values` is numeric and does not encode categories."""
    if not is_numeric_dtype(values) or values.name in ("sex", "site"):
        return False
    return values.name in (*DEFAULT_COVARIATES, SCAN_LENGTH) or not is_coded(values)


def aggregate_covariates(table: pd.DataFrame, subject_codes: np.ndarray) -> pd.DataFrame:
    """Summarize all of each subject's scans in one row, as the subject's score does.

    A continuous column becomes its mean, and a category that differs between scans becomes a level for that mixture. A
    value that describes the scan, and not the subject, is missing unless every scan has it.
    """
    columns = {}
    for name, values in table.items():
        grouped = values.groupby(subject_codes)
        varies = grouped.nunique().max() > 1
        if is_continuous(values):
            summary = grouped.mean()
        else:
            summary = grouped.agg(_describe_mixture) if varies else grouped.first()
        if varies or name in SCAN_LEVEL_COVARIATES:
            summary = summary.where(grouped.count() == grouped.size())
        columns[name] = summary
    return pd.DataFrame(columns, np.unique(subject_codes))


def _describe_mixture(levels: pd.Series) -> str:
    """Return "A" for scans that all have the level A, and "A 50% + B 50%" for a mixture."""
    shares = levels.value_counts(normalize=True).sort_index()
    return " + ".join(f"{level} {share:.0%}" if share < 1 else str(level) for level, share in shares.items())


def build_design_matrix(table: pd.DataFrame, fit_rows: IntArray, use_splines: bool) -> FloatArray:
    """Build an intercept and standardized columns: level indicators, continuous values and, optionally, their splines.

    A missing value has its own indicator. Knots, means and standard deviations are estimated on `fit_rows`.
    """
    blocks: list[FloatArray] = [np.empty((len(table), 0))]
    for _, values in table.items():
        observed = values.iloc[fit_rows].dropna()
        if not is_continuous(values) or observed.nunique() < 3:
            blocks.append(pd.get_dummies(values, dummy_na=True).to_numpy(float))
            continue
        imputed = values.fillna(observed.median()).to_numpy(float)[:, None]
        blocks += [values.isna().to_numpy(float)[:, None], imputed]
        if use_splines:
            blocks.append(_build_spline_basis(imputed, observed.to_numpy(float)))
    return np.column_stack([np.ones(len(table)), _standardize_columns(np.hstack(blocks), fit_rows)])


def _standardize_columns(columns: FloatArray, fit_rows: IntArray) -> FloatArray:
    columns = columns[:, np.ptp(columns[fit_rows], axis=0) > 1e-12]
    return (columns - columns[fit_rows].mean(axis=0)) / columns[fit_rows].std(axis=0)


def select_design_matrix(table: pd.DataFrame, fit_rows: IntArray, labels: BoolArray) -> FloatArray:
    """Extend the spline design matrix by level indicators and pairwise interactions, by forward selection on AIC."""
    y_true = labels[fit_rows]

    def compute_aic(design: FloatArray) -> float:
        """Return half of the AIC."""
        X = design[fit_rows]
        log_odds = X @ fit_logistic(X, y_true[None])[0]
        return np.linalg.matrix_rank(X) - log_expit(np.where(y_true, log_odds, -log_odds)).sum()

    indicators = [
        pd.get_dummies(values).to_numpy(float)
        for _, values in table.items()
        if is_continuous(values) and values.nunique() <= len(values) / 4  # possibly the codes of many categories
    ]
    main_effects = [build_design_matrix(table[[name]], fit_rows, use_splines=False)[:, 1:] for name in table]
    interactions = [(a[:, :, None] * b[:, None]).reshape(len(table), -1) for a, b in combinations(main_effects, 2)]
    design = build_design_matrix(table, fit_rows, use_splines=True)
    best_aic = compute_aic(design)
    for columns in indicators + interactions:
        candidate = np.hstack([design, _standardize_columns(columns, fit_rows)])
        if (aic := compute_aic(candidate)) < best_aic:
            design = candidate
            best_aic = aic
    return design


def _build_spline_basis(values: FloatArray, observed: FloatArray) -> FloatArray:
    """Build quadratic B-splines with knots at quantiles of `observed`: one segment per 30 values, up to 6."""
    from sklearn.preprocessing import SplineTransformer  # slow to import, and `resolve_covariates` must start quickly

    n_segments = int(np.clip(len(observed) // 30, 1, 6))
    knots = np.unique(np.quantile(observed, np.linspace(0, 1, n_segments + 1)))[:, None]
    return SplineTransformer(degree=2, knots=knots, extrapolation="linear").fit_transform(values)


def fit_logistic(design: FloatArray, labels: BoolArray) -> FloatArray:
    """Fit a weakly penalized logistic regression to each row of `labels`, by Newton's method.

    Returns the coefficients, shape (n_labelings, n_columns).
    """
    penalty = np.r_[1e-9, np.full(design.shape[1] - 1, L2_PENALTY)]
    coefficients = np.zeros((len(labels), design.shape[1]))
    columns = design.T.astype(np.float32, order="C")  # the precision of the Hessians does not affect the optimum
    for rows in np.array_split(np.arange(len(labels)), 1 + len(labels) * design.size // 10**6):
        for _ in range(50):
            probabilities = expit(coefficients[rows] @ design.T)
            stds = np.sqrt(probabilities * (1 - probabilities), dtype=np.float32)
            hessians = multiply_by_transpose(columns * stds[:, None]) + np.diag(penalty)
            gradients = (labels[rows] - probabilities) @ design - penalty * coefficients[rows]
            steps = np.linalg.solve(hessians, gradients[..., None])[..., 0]
            changes = np.abs(steps @ design.T).max(axis=1)
            coefficients[rows] += steps / np.maximum(changes / 5, 1)[:, None]  # a full step can overshoot
            rows = rows[changes >= 3e-3]  # convergence is quadratic: the remaining error is about the step squared
            if not len(rows):
                break
    return coefficients


def score_covariates(table: pd.DataFrame, split: Split) -> FloatArray:
    """Score the test scans by logistic regression on an intercept, the covariates or their splines, selected by AIC.

    In matched groups, an imbalance in a training fold implies the opposite one in its test fold. A model that fitted
    it would score far below chance, so the intercept-only model must be a candidate.
    """
    train, first_scans = np.unique(split.subject_codes[split.train], return_index=True)
    labels = split.labels[:, split.train[first_scans]]
    prior = np.log(labels.sum(axis=1) / (~labels).sum(axis=1))[:, None]
    candidates = [(np.broadcast_to(prior, (len(labels), len(table))), 1)]
    for use_splines in (False, True):
        design = build_design_matrix(table, train, use_splines)
        candidates.append((fit_logistic(design[train], labels) @ design.T, np.linalg.matrix_rank(design[train])))
    signs = np.where(labels, 1, -1)
    half_aics = [rank - log_expit(signs * log_odds[:, train]).sum(axis=1) for log_odds, rank in candidates]
    selected = np.choose(np.argmin(half_aics, axis=0)[:, None], [log_odds for log_odds, _ in candidates])
    return (selected - prior)[:, split.subject_codes[split.test]]
