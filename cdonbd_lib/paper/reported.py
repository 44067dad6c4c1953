"""The values that the paper reports, the cohorts closest to its data, and tables of measured and reported values."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.datasets.manifest import Manifest, get_cohort_label, read_manifest
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.covariates import CONFOUNDS
from cdonbd_lib.evaluation.metrics import METRICS, compute_accuracy
from cdonbd_lib.evaluation.registry import CDON_BD, METHODS, PEARSON, SPECTRAL, TANGENT
from cdonbd_lib.evaluation.result import EvaluationProtocol
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.report.captions import describe_samples
from cdonbd_lib.report.tables import format_value

REPORTED_VALUES = tomllib.loads((get_resource_path("data_manifest") / "paper.toml").read_text("utf-8"))
BASELINES = (SPECTRAL, TANGENT, PEARSON, CONFOUNDS)
ABLATIONS = {  # the features, their baseline, and the reported gain in percentage points
    "Encoder over decoder": ("CDON", "Decoder", REPORTED_VALUES["ablations"]["decoder_loss"]),
    "Pooling": ("CDON-B", "CDON", REPORTED_VALUES["ablations"]["pooling_gain"]),
    "Diffusion": ("CDON-BD", "CDON-B", np.nan),
    "Pooling and diffusion": ("CDON-BD", "CDON", REPORTED_VALUES["ablations"]["diffusion_gain"]),
}
QUOTED = "quoted"  # the `status` of a row with reported values only
# The `status` of each method with DTI, and of CDON-BD, in a row that was measured outside the paper's studies.
OTHER_STUDY_STATUSES = {
    method: f"{METHODS[method].status}, on another study" for method in (*REPORTED_VALUES["with_dti"], CDON_BD)
}


class PaperResult(NamedTuple):
    """The reported results for one task in one table or figure of the paper."""

    source: str
    study: str
    task: str
    methods: dict[str, list[float]]  # [ACC %, SEN %, SPE %, AUC] by method
    per_group: int = 0  # subjects per group, if the paper used an unspecified subset of the study

    def get_metrics(self, method: str = CDON_BD) -> dict[str, float]:
        """Return the metrics of `method` as fractions, with NaN for those that are not reported."""
        values = np.divide(self.methods.get(method, [np.nan] * 4), [100, 100, 100, 1])
        return dict(zip(METRICS, values.round(4).tolist(), strict=True))


RESULTS = [PaperResult(**entry) for entry in REPORTED_VALUES["results"]]


def get_result(study: str, task_name: str) -> PaperResult:
    """Return the paper's result for `study` and `task_name`, with empty `methods` if it reports none."""
    for result in RESULTS:
        if result.study == study and result.task == task_name:
            return result
    return PaperResult("", study, task_name, {})


def get_accuracies(table: pd.DataFrame) -> list[float]:
    """Return the reported accuracy of CDON-BD for the study and task of each row of `table`."""
    rows = zip(table["cohort"], table["task"], strict=True)
    return [get_result(read_manifest(cohort).study, task_name).get_metrics()["acc"] for cohort, task_name in rows]


def get_named_regions(task: BinaryTask) -> dict[str, str]:
    """Map the atlas regions that section 4.2 of the paper names for `task` to the paper's names for them."""
    patterns = REPORTED_VALUES["regions"].get(task.name, {}).items()
    return {region: name for name, pattern in patterns for region in task.cohort.regions if re.search(pattern, region)}


def get_manifest(task: BinaryTask) -> Manifest:
    """Return the manifest of the cohort of `task`."""
    return read_manifest(task.cohort.name)


def find_closest_task(tasks: Iterable[BinaryTask], study: str, task_name: str) -> BinaryTask | None:
    """Find `task_name` in the cohort of `study` ("UCLA" or "COBRE") that is closest to the paper's data."""
    matches = [task for task in tasks if task.name == task_name and get_manifest(task).study == study]
    return min(matches, key=lambda task: get_manifest(task).rank, default=None)


def find_dti_task(tasks: Iterable[BinaryTask]) -> BinaryTask | None:
    """Find the first of `tasks` whose cohort is real and has structural connectomes."""
    for task in tasks:
        if not get_manifest(task).simulated and task.cohort.structural is not None:
            return task
    return None


def select_real_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of real cohorts, or all rows if `table` has only simulated ones."""
    is_real = table["cohort"] != "simulated"
    return table[is_real] if is_real.any() else table


def select_best_evidence(table: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that best test the paper: real before simulated data, then a fine before a coarse atlas."""
    ranks = [(manifest.simulated, manifest.coarse) for manifest in map(read_manifest, table["cohort"])]
    return table.loc[[rank == min(ranks) for rank in ranks]]


def average_draws(draws: Comparison) -> pd.DataFrame:
    """Average the results of random subsamples into one row per protocol.

    The subsamples overlap, so the confidence interval is that of one subsample. `acc_min` and `acc_max` give the
    range over seeds of the mean over subsamples.
    """
    groups = draws.table.groupby(["cohort", "task", "method", "templates", "labels", "n", "seeds"], sort=False)
    accuracies = [
        [compute_accuracy(result.predictions_by_protocol[protocol]) for protocol in EvaluationProtocol]
        for result in draws.results
    ]
    by_seed = np.mean(accuracies, axis=0)  # (n_protocols, n_seeds)
    means = groups.mean(numeric_only=True)
    return means.assign(draws=groups.size(), acc_min=by_seed.min(axis=1), acc_max=by_seed.max(axis=1)).reset_index()


def build_comparison_table(source: str, comparison: Comparison, draws: Comparison | None = None) -> pd.DataFrame:
    """Join the reported values of `source` ("Table 2" or "Table 3") with those measured in `comparison`.

    The paper's methods come first, then the baselines, then the methods that use DTI on another study. `draws` holds
    CDON-BD on subsamples of the paper's size, whose mean precedes its rows on the whole cohort.
    """
    rows: list[dict[Any, Any]] = []
    for reported in (result for result in RESULTS if result.source == source):
        for method in [*reported.methods, *BASELINES]:
            measured_rows = _build_method_rows(reported, method, comparison)
            if method == CDON_BD and draws and draws.results:
                means = average_draws(draws).assign(status="measured", reason=METHODS[method].description)
                measured_rows = means.to_dict("records") + measured_rows
            defaults = {"cohort": "", "task": reported.task, "method": method, "templates": "", "labels": ""}
            metrics = {f"paper_{name}": value for name, value in reported.get_metrics(method).items()}
            for row in measured_rows:
                if method in reported.methods or row["status"] != QUOTED:
                    rows.append(defaults | metrics | row)
    if source == "Table 2":
        rows += _build_dti_rows(comparison)
    table = pd.DataFrame(rows)
    return table.assign(draws=table["draws"].fillna(1) if "draws" in table else 1)


def _build_method_rows(reported: PaperResult, method: str, comparison: Comparison) -> list[dict[Any, Any]]:
    """Return the measured rows of `method` with its description, or one quoted row with the reason it did not run."""
    task = find_closest_task(comparison.tasks, reported.study, reported.task)
    if method not in METHODS:
        reason = REPORTED_VALUES["quoted"][method]
    elif result := comparison.get_result(method, task):
        notes = {"status": METHODS[method].status, "reason": METHODS[method].description}
        return [row | notes for row in result.to_rows()]
    elif not task:
        reason = f"this run has no {reported.study} cohort for {reported.task}"
    elif missing := METHODS[method].get_missing_inputs(task):
        reason = f"needs {missing}, which the public cohort for {reported.task} does not have"
    else:
        reason = "not included in this run"
    return [{"status": QUOTED, "reason": reason}]


def _build_dti_rows(comparison: Comparison) -> list[dict[Any, Any]]:
    """Return the rows measured with DTI. The UCLA cohorts have no DTI, so these rows have no reported values."""
    rows = []
    for method, status in OTHER_STUDY_STATUSES.items():
        if result := comparison.get_result(method, find_dti_task(comparison.tasks)):
            rows.append(next(result.to_rows()) | {"status": status, "reason": METHODS[method].description})
    return rows


def format_caption(source: str, table: pd.DataFrame) -> str:
    """Return the caption for a `table` from `build_comparison_table`."""
    is_other_study = table["status"].isin(OTHER_STUDY_STATUSES.values())
    measured = table[~is_other_study].reindex(columns=["cohort", "task", "method", "n", "seeds"]).dropna()
    measured = measured.sort_values("n", ascending=False, kind="stable").drop_duplicates(["task", "method"])
    caption = f"{source}. Measured values, then [reported values], in % except for AUC. A dash marks a method not run."
    if measured.empty:
        return f"{caption} This run has none of its cohorts."
    caption += f" Measured on {describe_samples(measured)}, with our adaptations of the paper's comparison methods."
    seeds = measured["seeds"]
    if seeds.max() > 1:
        caption += (
            f" CDON-BD is averaged over {seeds.max():.0f} random seeds (range in parentheses), "
            f"and the other methods over {seeds.min():.0f}."
        )
    return caption


def build_method_notes(table: pd.DataFrame) -> pd.DataFrame:
    """Return one `status` and `reason` per method of a comparison `table`, preferring a measured row to a quote."""
    notes = table[["method", "status", "reason"]]
    is_measured = notes["status"] != QUOTED
    has_measured_row = notes["method"].isin(notes["method"][is_measured])
    return notes[is_measured | ~has_measured_row].drop_duplicates("method")


def format_paper_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format a comparison `table` in the paper's layout: one row per method, with cells "measured [reported]"."""
    rows: dict[str, dict[tuple[str, str], str]] = {}
    has_draws = any(table["draws"] > 1)
    for row in table.to_dict("records"):
        section = ""
        if row["status"] in OTHER_STUDY_STATUSES.values():
            section = f"With DTI, on another study ({get_cohort_label(row['cohort'])}, n = {row['n']:.0f}):"
            rows.setdefault(section, {("", "Method"): section})
        name = _format_row_name(row, has_draws)
        cells = rows.setdefault(section + name, {("", "Method"): name})
        cells |= {(row["task"], metric.upper()): _format_cell(row, metric) for metric in METRICS}
    view = pd.DataFrame(rows.values()).fillna("")
    return view.set_axis(pd.MultiIndex.from_tuples(map(tuple, view.columns)), axis=1)


def _format_row_name(row: Mapping[Any, Any], has_draws: bool) -> str:
    if row["method"] != CDON_BD or row["status"] == QUOTED:
        return str(row["method"])
    name = f"{CDON_BD}, {EvaluationProtocol.from_columns(row['templates'], row['labels']).title.lower()}"
    if row["draws"] > 1:
        return f"{name}, {row['draws']:.0f} subsamples of {row['n']:.0f}"
    return f"{name}, all {row['n']:.0f}" if has_draws else name


def _format_cell(row: Mapping[Any, Any], metric: str) -> str:
    kind = "score" if metric == "auc" else "percent"
    measured = format_value(row.get(metric), kind)
    reported = format_value(row.get(f"paper_{metric}"), kind)
    if measured and row["method"] == CDON_BD and metric == "acc" and row["seeds"] > 1:
        measured += f" ({100 * row['acc_min']:.0f}–{100 * row['acc_max']:.0f})"
    return f"{measured or '–'} [{reported}]" if reported and row["labels"] != "shuffled" else measured
