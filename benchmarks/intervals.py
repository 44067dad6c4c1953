"""Measure how often cross-validated 95% confidence intervals cover the fitted model's score on new subjects.

python benchmarks/intervals.py [ABIDE_DIRECTORY [STUDIES]]

Each study draws 40 + 40 subjects from a large cohort: simulated ones from no effect to a strong one, and ABIDE.
The true value is measured on the rest. Widths are relative to intervals that take the scores as independent.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from null_studies import load_abide

from cdonbd_lib._utils.arrays import Split
from cdonbd_lib.datasets.simulated import simulate_cohort
from cdonbd_lib.evaluation.engine import predict_out_of_fold, score_fold
from cdonbd_lib.evaluation.metrics import compute_paired_difference, summarize_predictions
from cdonbd_lib.evaluation.registry import METHODS, PEARSON, SPECTRAL
from cdonbd_lib.evaluation.task import BinaryTask

POPULATION_GROUP_SIZE, SAMPLE_GROUP_SIZE = 600, 40
EFFECTS = (0, 0.4, 0.8, 1.3)


def build_split(population, train, test):
    return Split(0, train, test, population.y_true[None], population.subject_codes, population.family_codes)


def score_sample_fold(scorer, population, sample_indices, split):
    """Score a fold of the sample at `sample_indices` with the population's scorer, whose features are shared."""
    return score_fold(
        scorer, True, build_split(population, sample_indices[split.train], sample_indices[split.test])
    ).scores


def compute_intervals(task, spectral, pearson):
    """Return each quantity with its confidence interval."""
    row, adjustment = summarize_predictions(spectral), task.adjustment
    row |= adjustment.summarize(spectral) if adjustment.is_applicable else {}
    intervals = {
        name[:-4]: [row[name[:-4] + end] for end in ("", "_low", "_high")] for name in row if name.endswith("_low")
    }
    for metric in ("auc", "acc"):
        difference = compute_paired_difference(spectral, pearson, metric)
        intervals[f"{metric} difference"] = [difference.value, *difference.interval]
    return intervals


def run_study(population, scorers, seed):
    sample = replace(population, seed=seed, sample=seed, per_group=SAMPLE_GROUP_SIZE, repeats=3)
    is_sampled = np.isin(population.rows, sample.rows)
    sample_indices, holdout_indices = np.flatnonzero(is_sampled), np.flatnonzero(~is_sampled)
    labels = [sample.y_true[None]] * sample.repeats
    results = (
        predict_out_of_fold(partial(score_sample_fold, item, population, sample_indices), sample, labels, "", 1, True)
        for item in scorers
    )
    out_of_fold = [sample.build_predictions(result["scores"]) for result in results]
    holdout = replace(
        population,
        cohort=replace(population.cohort, participants=population.participants.iloc[holdout_indices]),
        held_out=True,
    )
    split = build_split(population, sample_indices, holdout_indices)
    holdout_values = compute_intervals(
        holdout, *(holdout.build_predictions(score_fold(item, True, split).scores) for item in scorers)
    )
    naive = compute_intervals(sample, *(item._replace(cross_validated=False) for item in out_of_fold))
    for name, (_, low, high) in compute_intervals(sample, *out_of_fold).items():
        true_value, (_, naive_low, naive_high) = holdout_values[name][0], naive[name]
        yield {
            "quantity": name,
            "truth": true_value,
            "covered": low <= true_value <= high,
            "covered if independent": naive_low <= true_value <= naive_high,
            "width": (high - low) / (naive_high - naive_low),
        }


def report_coverage(title, cohort, groups, n_studies):
    population = BinaryTask(cohort, *groups)
    scorers = [METHODS[name].build_scorer(population) for name in (SPECTRAL, PEARSON)]
    rows = pd.DataFrame(row for seed in range(n_studies) for row in run_study(population, scorers, seed))
    print(title, rows.groupby("quantity", sort=False).mean().round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    n_studies = int(sys.argv[2]) if sys.argv[2:] else 200
    if sys.argv[1:]:
        report_coverage("ABIDE", load_abide(sys.argv[1]), ("1", "2"), n_studies)
    for effect in EFFECTS:
        cohort = simulate_cohort(effect, {"SZ": POPULATION_GROUP_SIZE, "HC": POPULATION_GROUP_SIZE})
        report_coverage(f"Simulated, effect {effect}", cohort, ("SZ", "HC"), n_studies)
