"""A binary classification task on a cohort, and the folds that all methods share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.model_selection import RepeatedStratifiedKFold

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.adjustment import Adjustment
from cdonbd_lib.evaluation.cache import hash_values
from cdonbd_lib.evaluation.covariates import SCAN_LENGTH, aggregate_covariates
from cdonbd_lib.evaluation.features import extract_features
from cdonbd_lib.evaluation.metrics import Predictions
from cdonbd_lib.evaluation.permutations import permute_labels
from cdonbd_lib.model.cdonbd import CDONBD
from cdonbd_lib.model.matrices import select_balanced_scans

N_FOLDS = 10
MIN_GROUP_UNITS = N_FOLDS // 2  # per group: families, or subjects outside a held-out site
MIN_STRATIFIED_SITE_SIZE = 2 * N_FOLDS  # a smaller site cannot give every fold one subject of each group


def hash_cohort(cohort: Cohort) -> str:
    """Return a hash of all data in `cohort`."""
    tables = (table.to_csv() for table in (cohort.participants, cohort.features) if table is not None)
    return hash_values(cohort.connectomes, *tables, cohort.structural, cohort.atlas.regions, *(cohort.series or []))


def generate_seeds(first_seed: int, n_seeds: int) -> list[int]:
    """Return seeds that are 1000 apart, so that runs with `first_seed` 0 and 1 share none."""
    return [(first_seed + 1000 * index) % 2**31 for index in range(n_seeds)]


@dataclass(frozen=True, eq=False)
class BinaryTask:
    """The classification of one group of a cohort against another.

    Scans are sorted by participant id and then by file, so that no result depends on the row order of the table.
    """

    cohort: Cohort
    positive: str
    negative: str
    repeats: int = 1
    seed: int = 0
    by_site: bool = False  # leave-one-site-out instead of stratified folds
    per_group: int | None = None  # subsample at most this many subjects per group
    sample: int = 0  # the seed of that subsample, separate from `seed` so that other folds keep the same subjects
    settings: Mapping[str, Any] = field(default_factory=dict)  # CDON-BD's non-default settings
    jobs: Jobs = 1
    covariates: tuple[str, ...] | None = None  # columns of the participants table; None selects the default ones
    held_out: bool = False  # all scans are the test set of a fitted model: one fold and no training
    balance_scans: bool = False  # use the same number of scans for every subject

    def __repr__(self) -> str:
        return f"<{self.title}, {self.subject_labels.sum()} + {(~self.subject_labels).sum()} subjects>"

    @property
    def name(self) -> str:
        """The value of the column `task` in result tables."""
        return f"{self.positive} vs {self.negative}"

    def format_group(self, group: str) -> str:
        """Format `group` for a sentence. A code such as 1 is prefixed with its column's header."""
        is_code = group.lstrip("-").isdecimal() or group.casefold() in ("yes", "no", "y", "n", "true", "false")
        return f"{self.cohort.headers.get('group', 'group')} {group}" if is_code else group

    @property
    def label(self) -> str:
        """The task's name for use in a sentence."""
        return f"{self.format_group(self.positive)} vs {self.format_group(self.negative)}"

    @property
    def title(self) -> str:
        """The cohort's label followed by the task's."""
        return f"{get_cohort_label(self.cohort.name)}: {self.label}"

    @property
    def columns(self) -> dict[str, object]:
        """The key columns of the task's rows in a result table."""
        return {"cohort": self.cohort.name, "task": self.name}

    @cached_property
    def key(self) -> str:
        """A hash of the data, labels, folds, seed and covariates, for cache keys."""
        return hash_values(hash_cohort(self.cohort), self.rows, self.y_true, self.folds, self.seed, self.covariates)

    @property
    def model(self) -> CDONBD:
        """CDON-BD with the task's settings and seed."""
        return CDONBD(**self.settings, random_state=self.seed)

    @cached_property
    def representations(self) -> FloatArray:
        """CDON-BD's vectors, shape (n_scans, n_regions, n_dimensions). A cohort's tasks share them via the cache."""
        return extract_features({"": self.model}, self.cohort, self.rows, self.seed, self.jobs)[""]

    @cached_property
    def rows(self) -> IntArray:
        """The indices of the task's scans in the cohort."""
        table = self.cohort.participants.reset_index(drop=True)
        rng = np.random.default_rng(self.sample)
        selected_ids = []
        for group in sorted((self.positive, self.negative)):
            subject_ids = np.unique(table["participant_id"][table["group"] == group].to_numpy(str))
            selected_ids += list(rng.permutation(subject_ids)[: self.per_group])
        table = table[table["participant_id"].isin(selected_ids)].filter(["participant_id", "file"])
        table = table.sort_values(list(table.columns), kind="stable")
        rows = table.index.to_numpy()
        return rows[select_balanced_scans(pd.factorize(table["participant_id"])[0])] if self.balance_scans else rows

    @cached_property
    def participants(self) -> pd.DataFrame:
        """The participants table of the task's scans, with their lengths if the cohort has time series."""
        table = self.cohort.participants.iloc[self.rows].reset_index(drop=True)
        if self.cohort.series:
            table[SCAN_LENGTH] = [len(self.cohort.series[row]) for row in self.rows]
        return table

    @property
    def connectomes(self) -> FloatArray:
        """The task's connectomes, shape (n_scans, n_regions, n_regions)."""
        return self.cohort.connectomes[self.rows]

    @cached_property
    def y_true(self) -> BoolArray:
        """Whether each scan belongs to the positive group."""
        return (self.participants["group"] == self.positive).to_numpy()

    @cached_property
    def subject_codes(self) -> IntArray:
        """The zero-based subject index of each scan."""
        return pd.factorize(self.participants["participant_id"])[0]

    @cached_property
    def first_scan_indices(self) -> IntArray:
        """The index of each subject's first scan."""
        return np.unique(self.subject_codes, return_index=True)[1]

    @cached_property
    def family_codes(self) -> IntArray:
        """The family index of each scan. A subject without a `family_id` is a separate family."""
        codes = self._encode_subject_column("family_id")
        return pd.factorize(np.where(codes < 0, -1 - self.subject_codes, codes))[0]

    @cached_property
    def sites(self) -> IntArray:
        """The site index of each scan. A missing site is a separate level."""
        return pd.factorize(self._encode_subject_column("site"), sort=True)[0]

    @cached_property
    def subject_labels(self) -> BoolArray:
        """`y_true` per subject, shape (n_subjects,)."""
        return self.y_true[self.first_scan_indices]

    @cached_property
    def subject_families(self) -> IntArray:
        """`family_codes` per subject, shape (n_subjects,)."""
        return self.family_codes[self.first_scan_indices]

    @cached_property
    def subject_sites(self) -> IntArray:
        """`sites` per subject, shape (n_subjects,)."""
        return self.sites[self.first_scan_indices]

    @cached_property
    def subject_folds(self) -> IntArray:
        """`folds` per subject, shape (n_repeats, n_subjects)."""
        return self.folds[:, self.first_scan_indices]

    @cached_property
    def folds(self) -> IntArray:
        """Each scan's test fold, shape (n_repeats, n_scans). The scans of a subject or family share a fold."""
        if self.held_out:
            return np.zeros((1, len(self.y_true)), int)
        if self.by_site:
            self._check_sites()
            return self.sites[None]
        y_true = self.subject_labels
        families = self.subject_families
        if min(y_true.sum(), (~y_true).sum()) < N_FOLDS:
            raise CdonbdError(f"{self.name}: {N_FOLDS} folds need at least {N_FOLDS} subjects in each group.")
        if min(len(set(families[mask])) for mask in (y_true, ~y_true)) < MIN_GROUP_UNITS:
            raise CdonbdError(f"{self.name}: relatives share a fold, so each group needs {MIN_GROUP_UNITS} families.")
        folds = assign_stratified_folds(y_true, self.subject_sites, families, self.repeats, self.seed)
        return folds[:, self.subject_codes]

    @cached_property
    def adjustment(self) -> Adjustment:
        """The covariate adjustment of the task's AUC and permutation test."""
        return Adjustment(
            scans=self.participants,
            subject_codes=self.subject_codes,
            y_true=self.subject_labels,
            family_codes=self.subject_families,
            site_codes=self.subject_sites,
            by_site=self.by_site,
            covariates=self.covariates,
            header_by_column=self.cohort.headers,
            seed=self.seed,
            balanced=None if self.exchangeable is self else self.exchangeable.adjustment,
        )

    def permute_labels(self, repeat: int, n_permutations: int) -> BoolArray:
        """Permute labels between subjects, preserving the class balance of folds: shape (n_permutations, n_scans)."""
        rng = np.random.default_rng([self.seed, repeat])
        strata = self.subject_sites if self.by_site else None
        folds = self.subject_folds[repeat]
        labels = permute_labels(self.subject_labels, n_permutations, rng, self.subject_families, folds, strata)
        return labels[:, self.subject_codes]

    def build_predictions(self, scores: FloatArray, labels: BoolArray | None = None) -> Predictions:
        """Wrap `scores`, shape (n_rows, n_scans), as `Predictions`. `labels` defaults to the true labels."""
        y_true = np.broadcast_to(self.y_true if labels is None else labels, scores.shape)
        strata = self.sites if self.by_site else None
        return Predictions(y_true, scores, self.subject_codes, self.family_codes, strata, not self.held_out)

    def compute_probabilities(self, predictions: Predictions) -> Predictions:
        """Convert log-likelihood ratios to probabilities, with the class prior of each training fold."""
        fold_ids = range(self.folds.max() + 1)
        priors = [[self.subject_labels[folds != fold].mean() for fold in fold_ids] for folds in self.subject_folds]
        prior_log_odds = logit(np.take_along_axis(np.array(priors), self.folds, 1))
        return predictions._replace(scores=expit(predictions.scores + prior_log_odds))

    @cached_property
    def exchangeable(self) -> Self:
        """The task for permutation tests, with equal scan counts: a subject with more scans has a less noisy score."""
        is_balanced = len(select_balanced_scans(self.subject_codes)) == len(self.subject_codes)
        return self if is_balanced else replace(self, balance_scans=True)

    def draw(self, per_group: int | None, sample: int = 0) -> Self:
        """Return the task on a subsample of at most `per_group` subjects per group (None: all), seeded by `sample`."""
        return replace(self, per_group=per_group, sample=sample)

    def expand_seeds(self, n_seeds: int) -> list[Self]:
        """Return the task under `n_seeds` seeds from its own: the same subjects, with other folds and CDON-BD seeds."""
        return [replace(self, seed=seed) for seed in generate_seeds(self.seed, n_seeds)]

    def _encode_subject_column(self, column: str) -> IntArray:
        """Return for each scan the code of its subject's value in `column`, or -1 where that is missing."""
        if column not in self.participants:
            return np.full(len(self.subject_codes), -1)
        values = self.participants[[column]]
        if column == "site":
            by_subject = aggregate_covariates(values, self.subject_codes)
        else:
            by_subject = values.groupby(self.subject_codes).first()
        return pd.factorize(by_subject[column], sort=True)[0][self.subject_codes]

    def _check_sites(self) -> None:
        table = self.participants
        if "site" not in table:
            raise CdonbdError("`leave_site_out` requires a 'site' column in the participants table.")
        site_counts = table["site"].groupby(self.family_codes).transform("nunique")
        if invalid_ids := sorted(set(table["participant_id"][table["site"].isna() | (site_counts != 1)])):
            raise CdonbdError(
                f"`leave_site_out` requires exactly one site for each subject and family: {format_list(invalid_ids)}."
            )
        if table.groupby("site")["group"].nunique().max() < 2:
            raise CdonbdError(f"{self.name}: no site has both groups, so site and group cannot be distinguished.")
        for site in table["site"].unique():
            groups = table[table["site"] != site].drop_duplicates("participant_id")["group"]
            if min((groups == self.positive).sum(), (groups == self.negative).sum()) < MIN_GROUP_UNITS:
                raise CdonbdError(
                    f"{self.name}: without site '{site}', a group has fewer than {MIN_GROUP_UNITS} training subjects."
                )


def assign_stratified_folds(
    y_true: BoolArray, sites: IntArray, families: IntArray, n_repeats: int, seed: int
) -> IntArray:
    """Assign subjects to test folds that are stratified by group and site, shape (n_repeats, n_subjects)."""
    if sites.any() or len(set(families)) < len(families):
        clusters = _merge_small_sites(sites, families)
        rngs = (np.random.default_rng([seed, repeat]) for repeat in range(n_repeats))
        return np.array([_assign_clusters(y_true, sites, clusters, rng) for rng in rngs])
    folds = np.empty((n_repeats, len(y_true)), int)
    splitter = RepeatedStratifiedKFold(n_splits=N_FOLDS, n_repeats=n_repeats, random_state=seed)
    for index, (_, test) in enumerate(splitter.split(y_true, y_true)):
        folds[index // N_FOLDS, test] = index % N_FOLDS
    return folds


def _merge_small_sites(sites: IntArray, families: IntArray) -> IntArray:
    """Return the clusters that share a fold: families, merged into whole sites if those are small and fit in a fold.

    Holding out one subject of a small site biases the site's training subjects toward the other group. A model that
    detects the site would then rank its subjects in reverse.
    """
    sizes = np.bincount(sites)
    clusters = families.copy()
    for site in np.flatnonzero((sizes < MIN_STRATIFIED_SITE_SIZE) & (sizes <= len(sites) / N_FOLDS) & (sizes > 0)):
        is_merged = np.isin(clusters, clusters[sites == site])
        clusters[is_merged] = clusters[is_merged].min()
    return clusters


def _assign_clusters(y_true: BoolArray, sites: IntArray, clusters: IntArray, rng: np.random.Generator) -> IntArray:
    """Greedily assign each cluster, largest first, to the fold with the fewest subjects of its group and site.

    scikit-learn's splitters stratify by one label, and leave the groups unbalanced if it combines group and site.
    """
    groups = y_true.astype(int)
    folds = np.empty(len(y_true), int)
    counts = np.zeros((N_FOLDS, 2, sites.max() + 1), int)
    member_lists = [np.flatnonzero(clusters == cluster) for cluster in rng.permutation(np.unique(clusters))]
    for members in sorted(member_lists, key=lambda members: (-len(members), sites[members[0]], groups[members[0]])):
        group = groups[members]
        site = sites[members]
        matching_counts = counts[:, group, site], counts.sum(axis=2)[:, group], counts.sum(axis=1)[:, site]
        sort_keys = [*(count.sum(axis=1) for count in matching_counts), counts.sum(axis=(1, 2)), rng.random(N_FOLDS)]
        folds[members] = fold = np.lexsort(sort_keys[::-1])[0]
        np.add.at(counts[fold], (group, site), 1)
    return folds
