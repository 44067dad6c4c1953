"""The specification curve of notebook 09: its table, its summary, and the sentences that state its result."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.result import NESTED_SELECTION, EvaluationProtocol
from cdonbd_lib.paper.estimates import estimate_clustered_proportion
from cdonbd_lib.paper.reported import get_manifest, get_result
from cdonbd_lib.paper.verdicts import Claim
from cdonbd_lib.report.captions import describe_small_sample, format_range

SUMMARY_COLUMNS = ["cohort", "n", "reached_share", "leak_free_share", "best_acc", "nested_acc", "gensim_acc"]


def build_curve(design: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """Return a row per cohort and specification, with its settings and its accuracy under each protocol.

    The methods of `comparison` are named by the index of `design`, which has a column per setting.
    """
    table = comparison.select(*design.index).table.rename(columns={"method": "specification"})
    keys = ["cohort", "task", "n", "specification"]
    accuracies = {
        protocol.column: protocol.select_rows(table).set_index(keys)["acc"] for protocol in EvaluationProtocol
    }
    curve = pd.concat(accuracies, axis=1).reset_index().join(design, on="specification")
    return curve[[*keys, *design.columns, *accuracies]]


def summarize_curve(
    curve: pd.DataFrame, autoencoder_settings: Sequence[str], comparison: Comparison, gensim: Comparison
) -> pd.DataFrame:
    """Return a row per cohort: how often each protocol reaches the paper's level, and the best leak-free accuracy.

    Specifications with the same `autoencoder_settings` are one cluster in the confidence interval. `comparison` has
    the nested selection among them, and `gensim` the results with gensim's defaults on the same tasks.
    """
    summaries = []
    for task in comparison.tasks:
        rows = curve[curve["cohort"] == task.cohort.name]
        paper_result = get_result(get_manifest(task).study, task.name)
        paper_accuracy = (paper_result if paper_result.methods else get_result("UCLA", "SZ vs HC")).get_metrics()["acc"]
        threshold = Claim("", "", "", "value", "%", paper_accuracy, 0.5).compute_threshold()
        is_reached = rows["all_subject_acc"] >= threshold
        share = estimate_clustered_proportion(is_reached, rows.groupby(list(autoencoder_settings)).ngroup())
        summary: dict[str, Any] = {**task.columns, "n": rows["n"].iloc[0], "specifications": len(rows)}
        summary |= {"threshold": threshold, "reached_share": share.value}
        summary |= {"reached_share_low": share.low, "reached_share_high": share.high}
        summary |= {f"shuffled_acc_{name}": rows["shuffled_acc"][is_reached].agg(name) for name in ("min", "max")}
        summary |= {"leak_free_share": (rows["leak_free_acc"] >= threshold).mean()}
        summary |= {"best_acc": rows["leak_free_acc"].max()}
        nested_row = _get_row(comparison.select(NESTED_SELECTION), task.cohort.name, EvaluationProtocol.LEAK_FREE)
        summary |= {f"nested_{name}": nested_row[name] for name in ("acc", "acc_low", "acc_high")}
        summary["gensim_acc"] = _get_row(gensim, task.cohort.name, EvaluationProtocol.ALL_SUBJECTS)["acc"]
        summaries.append(summary)
    return pd.DataFrame(summaries)


def _get_row(comparison: Comparison, cohort: str, protocol: EvaluationProtocol) -> pd.Series:
    return protocol.select_rows(comparison.table).set_index("cohort", drop=False).loc[[cohort]].iloc[0]


def describe_curve(summary: pd.DataFrame) -> str:
    """State the result of the specification curve from its `summary`."""
    labels = summary["cohort"].map(lambda name: get_cohort_label(name).partition(",")[0])

    def format_estimates(column: str) -> str:
        bounds = 100 * summary[[column, f"{column}_low", f"{column}_high"]].to_numpy()
        rows = zip(labels, *bounds.T, strict=True)
        return format_list(
            [f"{value:.0f}% on {label} (95% CI {low:.0f} to {high:.0f})" for label, value, low, high in rows]
        )

    text = (
        f"Of {summary['specifications'].max()} specifications of the unstated settings, the share that reaches the "
        f"paper's level ({format_range(summary['threshold'])}) with all-subject templates is "
        f"{format_estimates('reached_share')}."
    )
    if summary["reached_share"].any():
        shuffled = pd.concat([summary["shuffled_acc_min"], summary["shuffled_acc_max"]])
        text += f" Those specifications score {format_range(shuffled)} on shuffled labels."
    relation = "do not reach it" if (summary["gensim_acc"] < summary["threshold"]).all() else "can reach it"
    text += f" gensim's own defaults {relation}: they score {format_range(summary['gensim_acc'])} with the leak."
    share = format_range(summary["leak_free_share"]) if summary["leak_free_share"].any() else "none"
    return (
        f"{text} Leak-free, {share} of the specifications reaches it. The best scores "
        f"{format_range(summary['best_acc'])}, which is optimistic. Selecting one within each training fold scores "
        f"{format_estimates('nested_acc')}.{describe_small_sample(summary)}"
    )
