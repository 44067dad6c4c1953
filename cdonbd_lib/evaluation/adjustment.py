"""Covariate adjustment of the AUC and of its permutation test.

The adjusted AUC compares only subjects of the same site, and weights each subject by the probability of belonging to
the other group, given the covariates (overlap weights; Li, Morgan and Zaslavsky 2018). The weighted groups are balanced
on every covariate, so scores that depend only on the covariates have an AUC of 0.5. The adjustment needs only scores,
so it applies to any classifier. Like the test labels, it is part of the evaluation and no classifier receives it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib._utils.text import split_words
from cdonbd_lib.datasets.columns import COVARIATE_KEYWORDS
from cdonbd_lib.evaluation.covariates import (
    DEFAULT_COVARIATES,
    SCAN_LENGTH,
    aggregate_covariates,
    build_design_matrix,
    fit_logistic,
    is_continuous,
    select_design_matrix,
)
from cdonbd_lib.evaluation.metrics import (
    Predictions,
    build_interval_columns,
    compute_auc_interval,
    compute_comparison_weights,
    compute_weighted_auc,
)
from cdonbd_lib.evaluation.permutations import permute_labels

ADJUSTED_AUC_COLUMNS = ["adjusted_auc", "adjusted_auc_low", "adjusted_auc_high"]
UNADJUSTED_SUMMARY = {**dict.fromkeys(ADJUSTED_AUC_COLUMNS, np.nan), "adjusted_for": "", "adjusted_n": np.nan}
STANDARD_CONFOUNDS = {"mean_fd": "head motion", "age": "age", "sex": "sex", "site": "site"}
MIN_OVERLAP = 0.1  # relative to the overlap with covariates that are independent of the group
MIN_COMPLETE_CASES = 5  # per group


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The covariate adjustment of a task, which `BinaryTask.adjustment` builds.

    Arrays have one value per subject unless stated otherwise. Only complete cases have a non-zero weight.
    """

    scans: pd.DataFrame  # the participants table, one row per scan
    subject_codes: IntArray  # (n_scans,)
    y_true: BoolArray
    family_codes: IntArray
    site_codes: IntArray
    by_site: bool
    covariates: tuple[str, ...] | None  # None selects the default covariates
    header_by_column: Mapping[str, str]
    seed: int
    balanced: Adjustment | None  # if scan counts differ, the adjustment with the same count for every subject

    @cached_property
    def names(self) -> list[str]:
        """The covariates that vary, even if only in missingness. Scan length is included: short series are noisier."""
        requested = DEFAULT_COVARIATES if self.covariates is None else self.covariates
        table = self.scans.filter(list(dict.fromkeys((*requested, SCAN_LENGTH))) if requested else [])
        return [name for name in table.columns if table[name].nunique(dropna=False) > 1]

    @property
    def headers(self) -> list[str]:
        """The covariates' headers in the user's table."""
        return [str(self.header_by_column.get(name, name)) for name in self.names]

    @cached_property
    def strata(self) -> IntArray | None:
        """The site codes if subjects are compared only within a site, otherwise None."""
        return self.site_codes if "site" in self.names or self.by_site else None

    @cached_property
    def table(self) -> pd.DataFrame:
        """The covariates per subject. With equal scan counts, the SD of a continuous one over the scans is added."""
        table = aggregate_covariates(self.scans[self.names], self.subject_codes)
        if len(self.scans) > len(table) and not self.balanced:
            for name in self.names:
                if is_continuous(self.scans[name]):
                    stds = self.scans[name].groupby(self.subject_codes).std().fillna(0)
                    if stds.max() > 1e-9:
                        table[f"{name} (SD over scans)"] = stds
        return table

    @property
    def uncontrolled_confounds(self) -> list[str]:
        """The standard confounds that are neither adjusted for, under any header, nor known to be constant."""
        scans = self.scans
        complete = [name for name in STANDARD_CONFOUNDS if name in scans and scans[name].notna().all()]
        controlled = {*self.names, *(name for name in complete if scans[name].nunique() == 1)}
        if self.by_site:
            controlled.add("site")
        words = {word for header in self.headers for word in split_words(header)}
        controlled |= {name for name, keywords in COVARIATE_KEYWORDS.items() if name not in scans and keywords & words}
        return [label for name, label in STANDARD_CONFOUNDS.items() if name not in controlled]

    @cached_property
    def complete_cases(self) -> IntArray:
        """The indices of the subjects with no missing covariate."""
        return np.flatnonzero(self.table.notna().all(axis=1))

    @cached_property
    def design(self) -> FloatArray:
        """The design matrix of the propensity model, shape (n_subjects, n_columns)."""
        return select_design_matrix(self.table, self.complete_cases, self.y_true)

    @cached_property
    def weights(self) -> FloatArray:
        """The overlap weights under the true labels."""
        return self.compute_weights(self.y_true[None], self.design)[0]

    def compute_weights(self, labels: BoolArray, design: FloatArray) -> FloatArray:
        """Compute each subject's probability of belonging to the other group, shape (n_labelings, n_subjects)."""
        X = design[self.complete_cases]
        y = labels[:, self.complete_cases]
        weights = np.zeros(labels.shape)
        weights[:, self.complete_cases] = abs(y - expit(fit_logistic(X, y) @ X.T))
        return weights

    @property
    def non_identifiability_reason(self) -> str:
        """A clause that states why the adjusted AUC is not identifiable, or ""."""
        return self._reason_and_advice[0]

    @property
    def non_identifiability_advice(self) -> str:
        """A sentence that states how to make the adjusted AUC identifiable, or ""."""
        return self._reason_and_advice[1]

    @property
    def is_applicable(self) -> bool:
        """Whether there are covariates, and the groups overlap enough to adjust for them."""
        return bool(self.names) and not self.non_identifiability_reason

    @cached_property
    def _reason_and_advice(self) -> tuple[str, str]:
        if not self.names:
            return "", ""
        cases = self.complete_cases
        if len(cases) < len(self.y_true) and np.bincount(self.y_true[cases], minlength=2).min() < MIN_COMPLETE_CASES:
            header = self.headers[self.table.count().argmin()]
            return f"{header} is observed for too few subjects of a group", "Select other covariates with `covariates`."
        if self._has_overlap(self.design):
            return self.balanced._reason_and_advice if self.balanced else ("", "")
        if self._has_overlap(self.design[:, :1]):
            designs = {name: build_design_matrix(self.table[[name]], cases, use_splines=True) for name in self.names}
            separating = [name for name, design in designs.items() if not self._has_overlap(design)]
        else:  # with only an intercept, the strata alone separate the groups
            separating = ["site"]
        headers = " or ".join(str(self.header_by_column.get(name, name)) for name in separating)
        advice = "Truncate all scans to the same length." if SCAN_LENGTH in separating else ""
        return f"group and {headers or 'the combined covariates'} cannot be distinguished", advice

    def _has_overlap(self, design: FloatArray) -> bool:
        (weights,) = self.compute_weights(self.y_true[None], design)
        overlap = compute_comparison_weights(self.y_true, weights, self.strata).sum()
        max_overlap = len(self.complete_cases) * self.y_true[self.complete_cases].var()
        return bool(overlap >= MIN_OVERLAP * max_overlap)

    def permute_labels(self, n_permutations: int, folds: IntArray | None = None) -> BoolArray:
        """Permute the labels conditionally on the covariates, shape (n_permutations, n_subjects).

        If there are covariates, the class balance of `folds` is preserved.
        """
        if not self.names:
            return permute_labels(self.y_true, n_permutations, np.random.default_rng(self.seed), self.family_codes)
        cases = self.complete_cases
        log_odds = self.design @ fit_logistic(self.design[cases], self.y_true[None, cases])[0]
        strata = -1 - np.arange(len(self.y_true))  # an incomplete case is its own stratum, so its label is fixed
        strata[cases] = 0 if self.strata is None else self.strata[cases]
        rng = np.random.default_rng([self.seed, 0, 1])
        return permute_labels(self.y_true, n_permutations, rng, self.family_codes, folds, strata, log_odds)

    def attach_strata(self, predictions: Predictions) -> Predictions:
        """Return `predictions` aggregated by subject, with this adjustment's strata."""
        return predictions.aggregate_by_subject()._replace(strata=self.strata)

    def summarize(self, predictions: Predictions) -> dict[str, Any]:
        """Return the `adjusted_*` columns of the classification table for `predictions`."""
        by_subject = self.attach_strata(predictions)
        auc = float(compute_weighted_auc(by_subject.y_true, by_subject.scores, self.weights, self.strata).mean())
        columns = build_interval_columns("adjusted_auc", auc, compute_auc_interval(auc, by_subject, self.weights))
        return {**columns, "adjusted_for": ", ".join(self.headers), "adjusted_n": len(self.complete_cases)}
