"""The conclusions and result tables of an evaluation, for the report and the terminal."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from cdonbd_lib._utils.text import format_list, split_words
from cdonbd_lib.app.exclusions import describe_exclusions, list_exclusions
from cdonbd_lib.app.saved_model import PERSONAL_DATA_NOTICE, RESEARCH_USE_NOTICE
from cdonbd_lib.datasets.columns import CONFOUND_KEYWORDS
from cdonbd_lib.evaluation.cache import hash_values
from cdonbd_lib.evaluation.covariates import CONFOUNDS, DEFAULT_COVARIATES, SCAN_LENGTH
from cdonbd_lib.evaluation.describe import compare_covariates, describe_columns
from cdonbd_lib.evaluation.evaluate import Evaluation
from cdonbd_lib.evaluation.regions import ALPHA
from cdonbd_lib.evaluation.registry import CDON_BD, FUSED, SPECTRAL
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.report.html import write_page
from cdonbd_lib.report.page import Page
from cdonbd_lib.report.tables import format_table, format_value

FILE_DESCRIPTIONS = {
    "methods.md": "a methods section for this run, with its references",
    "tables/predictions.csv": "each scan's score",
    "tables/edges.csv": "the signed pattern of every edge, with its p-value",
    "tables/node_distances.csv": "each subject's node distances",
    "representations.npz": "CDON-BD's representation of each scan",
    "models/*": "a model for cdonbd predict and cdonbd validate, which is personal data",
}
METHOD_SUMMARIES = {
    SPECTRAL: f"{SPECTRAL} is this project's deterministic variant of the paper's method: a ridge regression on the "
    "similarity of each pair of regions, which it measures on five scales from partial to plain correlation.",
    FUSED: f"{FUSED} is this project's classifier for several kinds of data: a sum of ridge regressions on the "
    "connectome and on whatever else the cohort has, such as time series or DTI.",
    CDON_BD: f"{CDON_BD} is the method of Liang et al. 2024: it embeds each region as a vector, and classifies a "
    "subject by the distance to each group's mean.",
}
# The columns age, sex and site are their own labels. A non-standard column is named by the user's header.
COVARIATE_LABELS = {"mean_fd": "head motion", "volumes": "number of volumes", "tr": "repetition time"}


def format_covariates(task: BinaryTask) -> str:
    """Return the covariates of `task` as a phrase, such as "head motion, age and sex"."""
    return format_list([COVARIATE_LABELS.get(name, name) for name in task.adjustment.names], 50)


def _format_estimate(row: Mapping[Any, Any], prefix: str = "") -> str:
    """Format an AUC with its confidence interval and p-value. `prefix` of the columns is "adjusted_" or ""."""
    auc, low, high = (row[f"{prefix}auc{suffix}"] for suffix in ("", "_low", "_high"))
    p = format_value(row[f"{prefix}p"], "p", row["p_floor"])
    return f"{auc:.2f} (95% confidence interval {low:.2f} to {high:.2f}, p {p if p[0] in '≤<' else f'= {p}'})"


def _is_above_chance(row: Mapping[Any, Any], prefix: str = "") -> bool:
    """Return whether the AUC in the columns with `prefix` is significantly above 0.5."""
    return row[f"{prefix}p"] <= ALPHA and row[f"{prefix}auc"] > 0.5


def format_conclusion(result: Evaluation, task: BinaryTask, method: str) -> str:
    """Return the conclusion for `task`, from the results of the prespecified `method`."""
    adjustment = task.adjustment
    rows = result.table[result.table["task"] == task.name].set_index("method").to_dict("index")
    row = rows[method]
    heading = f"{task.label} ({row['n']} subjects{result.caveat})"
    if reason := adjustment.non_identifiability_reason:
        return (
            f"{heading}: no finding. In this cohort {reason}, so no score can be attributed to the groups "
            f"themselves. {adjustment.non_identifiability_advice}"
        ).rstrip()

    prefix = "adjusted_" if adjustment.names else ""
    finding = "connectivity separates the groups"
    upper_bound = ""
    if not _is_above_chance(row, prefix):
        finding = f"there is no evidence that {finding}"
        upper_bound = _describe_upper_bound(row[f"{prefix}auc_high"])
    estimate = f"AUC of {_format_estimate(row, prefix)}, where chance is 0.5.{upper_bound}"
    uncontrolled = describe_uncontrolled_confounds(task)
    if not adjustment.names:
        return f"{heading}: {finding}. {method} has an {estimate} No covariate was used.{uncontrolled}"

    sample = ""
    if row["adjusted_n"] < row["n"]:
        sample = f", among the {row['adjusted_n']:.0f} subjects with complete covariates"
    baseline = ""
    if confounds := rows.get(CONFOUNDS):
        baseline = " The covariates alone do not separate the groups."
        if _is_above_chance(confounds):
            baseline = f" The covariates alone have an AUC of {confounds['auc']:.2f}."
    return (
        f"{heading}: {finding} after adjustment for {format_covariates(task)}{sample}. {method} has an adjusted "
        f"{estimate} Its unadjusted AUC is {_format_estimate(row)}.{baseline}{uncontrolled}"
    )


def describe_uncontrolled_confounds(task: BinaryTask) -> str:
    """Return a sentence, with a leading space, that names each standard confound that was not controlled, or ""."""
    names = format_list(task.adjustment.uncontrolled_confounds)
    return names and f" Not among the covariates, and so not ruled out as the cause of a difference: {names}."


def _describe_upper_bound(auc_high: float) -> str:
    """Return a sentence, with a leading space, on the effects that the upper confidence bound `auc_high` excludes."""
    if auc_high > 0.95:
        return " The sample is too small to rule out an effect of any size."
    return f" That rules out an AUC above {max(auc_high, 0.5):.2f} at this training set size, but not a smaller effect."


def list_unadjusted_differences(task: BinaryTask, are_confounds: bool) -> list[str]:
    """List the headers of the columns that differ between the groups and were not adjusted for.

    With `are_confounds` only the default covariates are listed, and otherwise only the other columns. Likely
    confounds come first, and then the columns with the most subjects, since controls often have no symptom score.
    """
    tests = compare_covariates(task).sort_values(["n", "p"], ascending=[False, True])
    default_headers = [task.cohort.headers.get(name, name) for name in (*DEFAULT_COVARIATES, SCAN_LENGTH)]
    headers = tests["covariate"][(tests["used"] == "no") & (tests["p"] <= ALPHA)]
    selected = [str(header) for header in headers if (header in default_headers) == are_confounds]
    return sorted(selected, key=lambda header: CONFOUND_KEYWORDS.isdisjoint(split_words(header)))


def format_warnings(task: BinaryTask) -> str:
    """Return sentences on the subjects, covariates and scans that the adjusted result omits, or ""."""
    sentences = [describe_exclusions(task)]
    if unadjusted := list_unadjusted_differences(task, are_confounds=True):
        sentences.append(f"Not adjusted for, though different between the groups: {format_list(unadjusted)}.")
    if task.exchangeable is not task:
        scans_per_subject = len(task.exchangeable.subject_codes) // len(task.first_scan_indices)
        sentences.append(
            f"A subject's score is the mean over all scans; the tests use each subject's first {scans_per_subject}."
        )
    return " ".join(sentences).lstrip()


def build_conclusions_table(result: Evaluation, method: str) -> pd.DataFrame:
    """Return a row per task, with its conclusion and its warnings (the column "cautions")."""
    return pd.DataFrame(
        {
            "task": task.name,
            "positive": task.positive,
            "negative": task.negative,
            "conclusion": format_conclusion(result, task, method),
            "cautions": format_warnings(task),
        }
        for task in result.tasks
    )


def _format_auc_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format the AUCs and p-values of `table` as text, with any adjusted ones first."""
    adjusted_columns = ["adjusted_auc", "adjusted_p"] if table["adjusted_auc"].notna().any() else []
    headings = {"auc": "Raw AUC", "p": "Raw p"} if adjusted_columns else {}
    floors = dict.fromkeys(("p", "adjusted_p"), table["p_floor"].min())
    return format_table(table, ["task", "method", *adjusted_columns, "auc", "p"], headings=headings, floors=floors)


def _format_rate_table(rows: pd.DataFrame, task: BinaryTask) -> pd.DataFrame:
    """Format the balanced accuracy, sensitivity and specificity in `rows` as text."""
    headings = {
        "balanced_acc": "Balanced accuracy %",
        "sen": f"Sensitivity % ({task.format_group(task.positive)})",
        "spe": f"Specificity % ({task.format_group(task.negative)})",
    }
    return format_table(rows, ["method", *headings], headings=headings)


def format_task_slug(task: BinaryTask) -> str:
    """Convert the name of `task`, in any script, to a file name. A hash keeps it unique if characters are dropped."""
    group_names = task.positive + task.negative
    if group_names.isalnum() and len(group_names.encode()) <= 120:
        return task.name.replace(" ", "_")
    stem = re.sub(r"[\W_]+", "_", task.name)[:40].strip("_")
    return f"{stem}_{hash_values(task.positive, task.negative)[:4]}"


def apply_group_labels(result: Evaluation, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its task and group names replaced by their display labels."""
    mappers: dict[str, Any] = {"task": {task.name: task.label for task in result.tasks}.get}
    mappers |= dict.fromkeys(("group", "stronger_in"), result.tasks[0].format_group)
    return table.assign(**{column: table[column].map(mapper) for column, mapper in mappers.items() if column in table})


def show_conclusions(page: Page, result: Evaluation, method: str) -> None:
    """Show each task's conclusion at the top of `page`, and save the table of conclusions."""
    table = build_conclusions_table(result, method)
    for task, row in zip(result.tasks, table.itertuples(), strict=True):
        page.say(f"{row.conclusion} {row.cautions}", format_task_slug(task), lead=True)
    page.say(METHOD_SUMMARIES[method], "method", lead=True)
    columns = ["task", "conclusion", "cautions"]
    page.table("conclusions", table, "The conclusion for each pair of groups.", columns, show=False)


def show_results(page: Page, result: Evaluation, method: str, design: str) -> None:
    """Show the tables of AUCs and rates, with the rows of `method` marked. `design` is a sentence for the caption."""
    table = result.table
    reportable_tasks = [task.name for task in result.tasks if not task.adjustment.non_identifiability_reason]
    text = (
        "The AUC is the probability that a random subject of the first group scores higher than one of the second: "
        "0.5 is chance, and 1 is perfect separation."
    )
    metric = "AUC"
    if table["adjusted_auc"].notna().any():
        metric = "adjusted AUC"
        text += " The adjusted AUC compares only subjects with similar covariates."
    if reportable_tasks:
        text += f" Publish the {metric} of the marked row, with its confidence interval and p-value."
    else:
        text += " This cohort has no result to publish."
    page.show_section("The number to publish", text)

    caption = f"AUC of each method (95% confidence interval). {design} An AUC below 0.5 is not a finding."
    if len(result.tasks) > 1:
        caption += f" Each p-value is corrected for the {len(result.tasks)} pairs of groups."
    is_marked = (table["method"] == method) & table["task"].isin(reportable_tasks)
    view = _format_auc_table(apply_group_labels(result, table))
    page.table("classification", table, caption, view=view, marked=is_marked.tolist())
    for task in result.tasks:
        rows = table[table["task"] == task.name]
        caption = f"{task.label}: unadjusted rates (95% confidence interval), with every subject counted once."
        view = _format_rate_table(rows, task)
        page.table(f"rates_{format_task_slug(task)}", rows, caption, view=view, fold=len(rows) > 1)


def show_input_summary(page: Page, tasks: Sequence[BinaryTask], notes: Sequence[str]) -> None:
    """Show how each column was parsed, the loader's `notes` and, on a private `page`, every exclusion."""
    columns = describe_columns(tasks[0])
    page.table("columns", columns, "How each column of the table was parsed.", fold=len(columns) > 15)
    note_table = pd.DataFrame({"read": notes}, dtype=str)
    page.table("reading", note_table, "What was loaded, and what was excluded.", headings={"read": "Note"})
    if page.is_private:
        excluded = list_exclusions(tasks)
        caption = "Every scan or subject that is not in the adjusted result, with the reason."
        page.table("excluded", excluded, caption, show=len(excluded) > 0, fold=len(excluded) > 8)


def write_summary(page: Page, title: str, quick: bool = False, settings: Mapping[str, Any] | None = None) -> None:
    """Write index.html from the blocks of `page`, with notices of a `quick` run and of non-default `settings`."""
    directory = Path(page.directory)
    files = {
        file.relative_to(directory).as_posix(): description
        for pattern, description in FILE_DESCRIPTIONS.items()
        for file in sorted(directory.glob(pattern))
    }
    write_page(
        directory,
        "index.html",
        "analysis",
        {"index.html": title},
        body=Markup("".join(page.blocks or [])),
        files=files,
        notice=RESEARCH_USE_NOTICE,
        personal=PERSONAL_DATA_NOTICE,
        missing={},
        settings=settings or {},
        quick=quick,
    )


def format_terminal_lines(result: Evaluation, method: str) -> Iterator[str]:
    """Yield the conclusion, the AUC table and the rate table of each task, as plain text."""
    for task in result.tasks:
        rows = result.table[result.table["task"] == task.name]
        yield textwrap.fill(f"{format_conclusion(result, task, method)} {format_warnings(task)}", 110) + "\n"
        yield _format_auc_table(rows).drop(columns="Task").to_string(index=False) + "\n"
        yield _format_rate_table(rows, task).to_string(index=False) + "\n"
