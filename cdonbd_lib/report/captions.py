"""Caption text shared by several notebooks. It is built from result tables, so it holds for any cohort and seed."""

import pandas as pd

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.comparison import POOLED
from cdonbd_lib.evaluation.result import EvaluationProtocol

MAX_QUICK_SAMPLE = 20  # subjects


def format_range(values: pd.Series) -> str:
    """Format the range of the fractions in `values` as percentages, such as "57 to 65%"."""
    low = f"{100 * values.min():.0f}"
    high = f"{100 * values.max():.0f}"
    return f"{low}%" if low == high else f"{low} to {high}%"


def describe_data(table: pd.DataFrame) -> str:
    """Name the cohorts of `table` as the start of a sentence, such as "On 3 real cohorts"."""
    names = [name for name in table["cohort"].unique() if name != POOLED]
    if names == ["simulated"]:
        return "On simulated data"
    return f"On {get_cohort_label(names[0])}" if len(names) == 1 else f"On {len(names)} real cohorts"


def describe_samples(table: pd.DataFrame) -> str:
    """List each cohort and task of `table` with its number of subjects."""
    rows = table[table["cohort"] != POOLED].drop_duplicates(["cohort", "task"])
    descriptions = []
    for cohort, tasks in rows.groupby("cohort", sort=False):
        sizes = "; ".join(f"{row.task}, n = {row.n:.0f}" for row in tasks.itertuples())
        descriptions.append(f"{get_cohort_label(str(cohort))} ({sizes})")
    return format_list(descriptions)


def describe_seeds(table: pd.DataFrame) -> str:
    """State the number of random seeds over which the results in `table` are averaged, by method if it varies."""
    counts = table["seeds"].astype(int)
    if counts.nunique() == 1:
        return f"averaged over {counts.max()} random seeds" if counts.max() > 1 else "with one random seed"
    methods_by_count = table["method"].groupby(counts.to_numpy()).unique().sort_index(ascending=False)
    common_count = methods_by_count.map(len)[::-1].idxmax()
    phrases = [
        f"{count} for {format_list(list(methods))}" for count, methods in methods_by_count.drop(common_count).items()
    ]
    return f"averaged over random seeds ({'; '.join(phrases)}; {common_count} for the other methods)"


def describe_small_sample(table: pd.DataFrame) -> str:
    """Return a sentence, with a leading space, if every sample in `table` is as small as that of a quick run."""
    n_subjects = table["n"].max()
    return f" With only {n_subjects:.0f} subjects, this decides nothing." if n_subjects <= MAX_QUICK_SAMPLE else ""


def describe_sample_and_seeds(table: pd.DataFrame) -> str:
    """State the samples and seeds of `table` as the end of a caption."""
    return f"on {describe_samples(table)}, {describe_seeds(table)}"


def describe_protocols(table: pd.DataFrame, over: str = "") -> str:
    """State the range of accuracy in `table` under each protocol. `over` names what varies between its rows."""
    leak_free, all_subjects, shuffled = (
        format_range(protocol.select_rows(table)["acc"]) for protocol in EvaluationProtocol
    )
    scope = f", over {over}" if over else ""
    return (
        f"{describe_data(table)}{scope}, leak-free accuracy is {leak_free}, {describe_seeds(table)}. With all-subject "
        f"templates it is {all_subjects}, and {shuffled} when the labels are shuffled.{describe_small_sample(table)}"
    )


def describe_versions(table: pd.DataFrame) -> str:
    """State the leak-free accuracy of each method in a `table` of one task."""
    rows = EvaluationProtocol.LEAK_FREE.select_rows(table)
    first = rows.iloc[0]
    accuracies = "; ".join(f"{row.acc:.1%} with {row.method}" for row in rows.itertuples())
    return (
        f"On {describe_samples(rows)}, {describe_seeds(rows)}, leak-free accuracy is {accuracies}. The first has a "
        f"95% confidence interval of {first.acc_low:.0%} to {first.acc_high:.0%}, and chance is 50%."
        f"{describe_small_sample(rows)}"
    )


def describe_auc_difference(differences: pd.DataFrame, baseline: str) -> str:
    """Describe the last AUC difference from `baseline` in `differences`, which is the pooled one if that exists."""
    row = differences[differences["against"] == baseline].iloc[-1]
    low = row["auc_difference_low"]
    high = row["auc_difference_high"]
    if low > 0:
        relation = "higher than"
    elif high < 0:
        relation = "lower than"
    else:
        relation = "not significantly different from"
    return f"{relation} {baseline} ({row['auc_difference']:+.3f}; 95% confidence interval {low:+.3f} to {high:+.3f})"
