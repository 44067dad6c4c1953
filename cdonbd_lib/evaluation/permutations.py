"""Label permutations that break only the association between group and brain data. Arrays have one value per subject.

A family swaps labels with a family of the same size, and relatives swap with each other. Swaps stay within a stratum
and preserve the class balance of the folds. With log odds, a swap is accepted according to its likelihood given the
covariates: the conditional permutation test of Berrett et al. 2020.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib._utils.interrupts import check_cancelled
from cdonbd_lib.model.fast import compile_kernel

U32 = np.uint32  # numba skips the negative-index check for unsigned indices
N_SWEEPS = 60  # proposed swaps per subject. The test is valid with any number, but loses power with too few.


def permute_labels(
    y_true: BoolArray,
    n_permutations: int,
    rng: np.random.Generator,
    family_codes: IntArray,
    folds: IntArray | None = None,
    strata: IntArray | None = None,
    log_odds: FloatArray | None = None,
) -> BoolArray:
    """Return permutations of `y_true`, shape (n_permutations, n_subjects)."""
    n_subjects = len(y_true)
    if folds is None and strata is None and log_odds is None and len(set(family_codes)) == n_subjects:
        return rng.permuted(np.tile(y_true, (n_permutations, 1)), axis=1)
    subjects = pd.DataFrame({"family": family_codes, "label": y_true})
    subjects["fold"] = 0 if folds is None else folds
    subjects["stratum"] = 0 if strata is None else strata
    subjects["log_odds"] = 0.0 if log_odds is None else _adjust_family_log_odds(log_odds, y_true, family_codes)
    subjects = subjects.sort_values(["family", "stratum"], kind="stable")
    # Families are in the same exchangeability block if their members' strata are equal, in order.
    family_strata = subjects.groupby("family")["stratum"].agg(tuple)
    subjects["block"] = subjects["family"].map(family_strata).factorize()[0]
    subjects = subjects.sort_values(["block", "family"], kind="stable").rename_axis("subject").reset_index()
    subjects["cell"] = subjects.groupby(["stratum", "fold"]).ngroup()
    positive_counts = subjects.groupby(["stratum", "cell"])["label"].sum().groupby("stratum")
    count_limits = np.column_stack([positive_counts.transform("min"), positive_counts.transform("max")]).astype(int)
    spans = [_find_spans(subjects[name].to_numpy()) for name in ("family", "block")]
    codes = subjects[["stratum", "cell"]].to_numpy(U32).T.copy()
    odds_factors = np.exp(np.outer(subjects["log_odds"].clip(-30, 30), [1, 0, -1]))
    uniforms = rng.random(4 * N_SWEEPS * n_subjects)  # the maximum for one chain; bulk generation is 3 times faster

    def sample_labels(initial_labels: BoolArray) -> BoolArray:
        check_cancelled()
        labels, n_used = _run_chain(initial_labels, odds_factors, *spans, *codes, count_limits, uniforms)
        uniforms[:-n_used] = uniforms[n_used:]
        rng.random(out=uniforms[-n_used:])
        return labels

    # All chains start one chain away from the true labels, which makes those exchangeable with the permutations.
    hub = sample_labels(subjects["label"].to_numpy(bool, True))
    permutations = np.array([sample_labels(hub) for _ in range(n_permutations)])
    return permutations.take(subjects["subject"].argsort(), axis=1)


def _adjust_family_log_odds(log_odds: FloatArray, y_true: BoolArray, family_codes: IntArray) -> FloatArray:
    """Divide each family's mean log odds by its design effect, 1 + (size - 1) * the intraclass correlation of labels.

    Relatives who share a label are one draw from their family's odds, not independent draws.
    """
    residuals = pd.Series(y_true - expit(log_odds))
    by_family = residuals.groupby(family_codes)
    n_relatives = by_family.transform("size") - 1
    correlation = residuals @ (by_family.transform("sum") - residuals) / max(residuals**2 @ n_relatives, 1e-12)
    mean = pd.Series(log_odds).groupby(family_codes).transform("mean")
    return log_odds + (mean / (1 + n_relatives * max(correlation, 0)) - mean).to_numpy()


def _find_spans(codes: IntArray) -> IntArray:
    """Return, for each element, the start index and the length of its run of equal `codes`: shape (len(codes), 2)."""
    _, starts, inverse, lengths = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    return np.column_stack([starts[inverse], lengths[inverse]]).astype(U32)


@compile_kernel
def _run_chain(
    initial_labels: BoolArray,
    odds_factors: FloatArray,
    family_spans: IntArray,
    block_spans: IntArray,
    strata: IntArray,
    cells: IntArray,
    count_limits: IntArray,
    uniforms: FloatArray,
) -> tuple[BoolArray, int]:
    """Run a Markov chain of label swaps. Return the final labels and the number of `uniforms` consumed.

    `odds_factors` has each subject's factor in the odds against a swap that lowers, keeps or raises its label.
    """
    labels = initial_labels.astype(np.int32)
    positive_counts = np.bincount(cells, initial_labels * 1.0).astype(np.int32)
    n_used = 0

    def draw_uniform() -> float:
        nonlocal n_used
        n_used += 1
        return uniforms[U32(n_used - 1)]

    def swap_labels(first: np.uint32, second: np.uint32, size: np.uint32, is_enabled: bool) -> float:
        """Swap two runs of labels, and return the odds against the swap. `is_enabled` is a factor to avoid a branch."""
        odds_against = 1.0
        for offset in range(size):
            a = U32(first + offset)
            b = U32(second + offset)
            change = is_enabled * (labels[b] - labels[a])
            labels[a] += change
            labels[b] -= change
            positive_counts[cells[a]] += change
            positive_counts[cells[b]] -= change
            odds_against *= odds_factors[a, U32(1 + change)] * odds_factors[b, U32(1 - change)]
        return odds_against

    for _ in range(N_SWEEPS * len(labels)):
        subject = U32(draw_uniform() * len(labels))
        first = family_spans[subject, 0]
        size = family_spans[subject, 1]
        if size > 1 and draw_uniform() < 0.5:
            second = U32(first + U32(draw_uniform() * size))
            first = subject
            size = U32(1)
        else:
            second = family_spans[block_spans[subject, 0] + U32(draw_uniform() * block_spans[subject, 1]), 0]
        if strata[first] != strata[second] or (size == 1 and labels[first] == labels[second]):
            continue
        accepted = draw_uniform() * (1 + swap_labels(first, second, size, True)) < 1  # Barker's acceptance rule
        for offset in range(size):
            for cell in (cells[U32(first + offset)], cells[U32(second + offset)]):
                count = positive_counts[cell]
                accepted &= (count_limits[cell, 0] <= count) & (count <= count_limits[cell, 1])
        swap_labels(first, second, size, not accepted)
    return labels > 0, n_used
