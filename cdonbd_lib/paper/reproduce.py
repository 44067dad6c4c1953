"""`cdonbd reproduce`: execution of the notebooks into a report."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
import pandas as pd
from bs4 import BeautifulSoup
from markupsafe import Markup

from cdonbd_lib._utils.parallel import Jobs, check_workers
from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.datasets.abide import fetch_abide
from cdonbd_lib.datasets.manifest import ABIDE_COHORTS, get_cohort_label
from cdonbd_lib.model.settings import check_settings
from cdonbd_lib.paper.claims import build_claims_context
from cdonbd_lib.paper.config import NotebookConfig
from cdonbd_lib.paper.reported import select_best_evidence
from cdonbd_lib.paper.schedule import execute_notebooks, list_notebooks
from cdonbd_lib.report.cells import render_cells
from cdonbd_lib.report.html import write_page
from cdonbd_lib.report.output import record_run, stage_report
from cdonbd_lib.report.tables import read_csv

ABIDE_TABLE_PREFIXES = ("abide_", "atlas_")  # of notebook 14, on which no other table depends
Tables = Mapping[str, pd.DataFrame]


def reproduce(
    cohorts: Sequence[str] = (),
    out: str | Path = "reports/latest",
    quick: bool = False,
    seed: int = 0,
    jobs: Jobs = -1,
    settings: Mapping[str, Any] | None = None,
) -> str:
    """Execute every notebook and write the report of the paper's tables, figures and claims.

    Parameters
    ----------
    cohorts : sequence of str, default=()
        Names of built-in cohorts. By default, the small public ones and "simulated"; one of those that cannot be
        loaded is skipped and named on every page. "abide" alone adds its four atlases to them, for notebook 14.
    out : str or Path, default="reports/latest"
        Output directory. An earlier report in it is replaced only when the new one is complete.
    quick : bool, default=False
        Whether to use one seed, 19 permutations, shorter sweeps on 10 subjects per group, and the paper's
        comparison methods on one cohort.
    seed : int, default=0
        First random seed. The others are ``seed + 1000``, ``seed + 2000`` and so on.
    jobs : int or str, default=-1
        Number of processes (-1 for all cores), or the address of a Dask scheduler. Results do not depend on it.
    settings : mapping, optional
        Parameters of `CDONBD` that differ from its defaults, such as ``{"hidden": 20}``.

    Returns
    -------
    summary : str
        Three lines: the main result, the agreement with the published run, and the path of index.html.

    Raises
    ------
    CdonbdError
        If a cohort in `cohorts` cannot be loaded, `settings` is invalid, `out` cannot be used, or a notebook fails.

    Examples
    --------
    >>> from cdonbd_lib import reproduce
    >>> summary = reproduce(["simulated"], out="report", quick=True)  # doctest: +SKIP
    >>> summary.splitlines()[-1]  # doctest: +SKIP
    'Report: report/index.html'
    """
    start_time = time.perf_counter()
    out = Path(out).expanduser()
    check_workers(jobs)
    with stage_report(out, "reproduce") as directory:
        run = NotebookConfig.from_names(cohorts, quick=quick, seed=seed, jobs=jobs, settings=check_settings(settings))
        for name, reason in run.missing.items():
            print(f"Skipping {name}: {reason}", file=sys.stderr)
        for name in run.abide_names:
            fetch_abide(name)
        timings = execute_notebooks(list_notebooks(), directory, run)
        published = get_resource_path("reports") / "published"
        if out.resolve() == published.resolve():
            agreement = "This is the published run."
        else:
            agreement = describe_agreement(directory, run.parameters, published)
        answer = _write_pages(directory, run, agreement)
        timings["total"] = time.perf_counter() - start_time
        hashes = dict(run.cohort_hashes)
        if run.abide_names:
            abide = read_csv(directory / "tables/abide_cohorts.csv")
            hashes.update(zip(abide["cohort"], abide["digest"], strict=True))
        record_run(directory, run.parameters, hashes, timings, missing=run.missing)
    return f"{answer}\n{agreement}\nReport: {out / 'index.html'}"


def _write_pages(directory: Path, run: NotebookConfig, agreement: str) -> str:
    """Write the HTML pages, and return the main result of notebook 13, which opens the summary."""
    menu = {"index.html": "Summary", "claims.html": "Claims and verdicts"}
    bodies = {}
    for file in sorted(directory.glob("notebooks/*.ipynb")):
        notebook = nbformat.read(file, 4)
        menu[f"notebooks/{file.stem}.html"] = notebook.cells[0].source.splitlines()[0].lstrip("# ")
        bodies[file.stem] = render_cells(notebook)
    notices = {"quick": run.quick, "settings": run.settings, "missing": run.missing}
    for name, body in bodies.items():
        write_page(directory, f"notebooks/{name}.html", "notebook", menu, body=Markup(body), name=name, **notices)

    tables = read_tables(directory)
    sentences = BeautifulSoup(bodies["13_verdicts"], "html.parser").select("[id^=result-]")
    texts = {str(sentence["id"]).removeprefix("result-"): sentence.get_text() for sentence in sentences}
    answer = texts["headline"]
    robustness = texts["firmness"]
    specifications = texts["specifications"]
    headline = tables["headline"]
    coarse_cohorts = set(headline["cohort"]) - set(select_best_evidence(headline)["cohort"])
    summary = {
        "tables": tables,
        "figures": {file.stem for file in directory.glob("figures/*.png")},
        "answer": answer,
        "specifications": specifications,
        "comment": texts["comment"],
        "coarse_cohorts": list(map(get_cohort_label, sorted(coarse_cohorts))),
        "agreement": agreement,
    }
    claims = build_claims_context(tables["findings"], tables["claims"])
    write_page(directory, "index.html", "index", menu, robustness=robustness, **summary, **notices)
    write_page(
        directory,
        "claims.html",
        "claims",
        menu,
        robustness=robustness,
        specifications=specifications,
        **claims,
        **notices,
    )
    return answer


def read_tables(directory: Path) -> dict[str, pd.DataFrame]:
    """Read every CSV table of the report in `directory`, by name."""
    return {file.stem: read_csv(file) for file in sorted(directory.glob("tables/*.csv"))}


def describe_agreement(directory: Path, parameters: Mapping[str, Any], published: Path) -> str:
    """Compare the report in `directory` with that in `published`: its values or, with another seed, its verdicts."""
    run_file = published / "run.json"
    if not run_file.is_file():
        return "There is no published run to compare this one with."
    if parameters["settings"]:
        return "Not compared with the published run, which uses the default settings of CDON-BD."
    published_parameters = json.loads(run_file.read_bytes())["parameters"]
    if published_parameters["quick"] != parameters["quick"]:
        return "Not comparable with the published run, which has a different value of quick."
    cohorts = set(parameters["cohorts"]) - set(ABIDE_COHORTS)
    published_cohorts = set(published_parameters["cohorts"]) - set(ABIDE_COHORTS)
    if not cohorts & published_cohorts:
        return "Not comparable with the published run, which has none of these cohorts."
    compare = _compare_values if published_parameters["seed"] == parameters["seed"] else _compare_verdicts
    reference = read_tables(published)
    if set(parameters["cohorts"]) != set(published_parameters["cohorts"]):
        reference = {name: table for name, table in reference.items() if not name.startswith(ABIDE_TABLE_PREFIXES)}
    return compare(read_tables(directory), reference, cohorts == published_cohorts)


def _compare_values(actual: Tables, reference: Tables, has_same_cohorts: bool) -> str:
    """Describe the numerical agreement of two runs with the same seed."""
    keys = ["cohort", "task", "method", "templates", "labels", "seeds"]
    paired = actual["classification"].merge(reference["classification"], on=keys)
    if paired.empty:  # the simulated cohort gets more seeds in a run without real cohorts
        return "Not comparable with the published run, which has none of these results with the same number of seeds."
    difference = max(_compute_paired_error(paired, "acc"), _compute_paired_error(paired, "auc"))
    scope = f"its {len(paired)} shared classification results"
    if decimals := _count_matching_decimals(difference):
        sentence = f"This run agrees with the published run to {decimals} decimals in {scope}."
    else:
        sentence = (
            f"This run differs from the published run, by at most {difference:.3f} in accuracy or AUC over {scope}. "
            "Another processor or library version rounds differently, which can change results as another seed does."
        )
    if not has_same_cohorts:
        return f"{sentence} Its cohorts differ, so other tables are not compared."
    decimals_by_table = {
        name: _count_matching_decimals(_compute_table_error(actual.get(name), table))
        for name, table in reference.items()
    }
    if differing := [name for name in reference if not decimals_by_table[name]]:
        return f"{sentence} These tables differ: {', '.join(differing)}."
    decimals = min(decimals_by_table.values())
    return f"This run agrees with the published run to {decimals} decimals in all {len(reference)} tables."


def _compare_verdicts(actual: Tables, reference: Tables, has_same_cohorts: bool) -> str:
    """Describe the agreement of the verdicts and headline accuracies of two runs with different seeds."""
    text = "This run and the published run have different seeds."
    findings = actual["findings"].merge(reference["findings"], on="id", suffixes=("", "_published"))
    changes = [
        f"“{row.finding}” ({row.verdict} here, {row.verdict_published} in the published run)"
        for row in findings.itertuples()
        if row.verdict != row.verdict_published
    ]
    if not has_same_cohorts:  # a verdict that changes because a cohort is missing is not sensitive to the seed
        text += " Their cohorts differ, so the verdicts are not compared."
    elif changes:
        text += f" These verdicts depend on the seed, and are therefore unsettled: {'; '.join(changes)}."
    else:
        text += f" All {len(findings)} verdicts are the same."
    headline = actual["headline"].merge(reference["headline"], on=["cohort", "task", "n"])
    if headline.empty:
        return text
    difference = _compute_paired_error(headline, "leak_free_acc")
    if decimals := _count_matching_decimals(difference):
        return f"{text} The headline's leak-free accuracies agree to {decimals} decimals."
    return f"{text} The headline's leak-free accuracies differ by at most {100 * difference:.1f} percentage points."


def _count_matching_decimals(difference: float) -> int:
    """Count the decimals to which two numbers `difference` apart agree: 3 up to the 6 that a CSV stores, or 0."""
    return next((decimals for decimals in (6, 5, 4, 3) if difference < 0.5 / 10**decimals), 0)


def _compute_paired_error(merged: pd.DataFrame, column: str) -> float:
    """Compute the maximum absolute difference between the two copies of `column` in a `merged` table."""
    return (merged[f"{column}_x"] - merged[f"{column}_y"]).abs().max()


def _compute_table_error(actual: pd.DataFrame | None, reference: pd.DataFrame) -> float:
    """Compute the maximum absolute difference of numeric cells, or infinity if the tables differ in anything else."""
    if actual is None or list(actual) != list(reference) or not actual.isna().equals(reference.isna()):
        return np.inf
    numeric = actual.select_dtypes("number").columns.intersection(reference.select_dtypes("number").columns)
    actual_text, reference_text = (table.drop(columns=numeric).fillna("").to_numpy() for table in (actual, reference))
    if (actual_text != reference_text).any():
        return np.inf
    return (actual[numeric] - reference[numeric]).abs().fillna(0).to_numpy().max(initial=0)
