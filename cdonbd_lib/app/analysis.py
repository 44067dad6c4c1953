"""The result of `analyze`: its figures, tables and final models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib._utils.parallel import limit_blas_threads, submit_to_thread
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app import figures
from cdonbd_lib.app.conclusions import (
    apply_group_labels,
    format_task_slug,
    format_terminal_lines,
    list_unadjusted_differences,
    show_conclusions,
    show_input_summary,
    show_results,
)
from cdonbd_lib.app.methods_text import format_methods_text
from cdonbd_lib.app.saved_model import PERSONAL_DATA_NOTICE, CDONBDClassifier, Model, save_model
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.describe import compare_covariates, compute_scan_quality, summarize_demographics
from cdonbd_lib.evaluation.evaluate import (
    Evaluation,
    summarize_view_shares,
)
from cdonbd_lib.evaluation.regions import (
    ALPHA,
    PERMUTATION,
    build_edge_table,
    build_network_table,
    build_region_table,
    compute_held_out_distances,
)
from cdonbd_lib.evaluation.registry import FUSED, SPECTRAL
from cdonbd_lib.evaluation.task import N_FOLDS, BinaryTask
from cdonbd_lib.methods.fused import FusedCDONClassifier
from cdonbd_lib.methods.spectral import SpectralCDONClassifier
from cdonbd_lib.report import plots
from cdonbd_lib.report.brain_maps import build_test_maps, plot_test_maps
from cdonbd_lib.report.page import Page
from cdonbd_lib.report.tables import format_table, to_csv

MAX_TABLE_EDGES = 15


class FinalModels(NamedTuple):
    """The classifiers that are fitted on all scans of one task."""

    spectral: SpectralCDONClassifier
    cdonbd: CDONBDClassifier
    fused: FusedCDONClassifier


@dataclass(frozen=True, eq=False)
class Analysis:
    """The result of `analyze`. Its repr is the summary that the command prints.

    The properties `edges`, `regions`, `models` and `quality` are computed on first access.

    Attributes
    ----------
    cohort : Cohort
        The cohort as loaded, before the selection of groups.
    design : dict
        Keyword arguments with which ``evaluate(analysis.cohort, methods, **analysis.design)`` uses the same folds.
    result : Evaluation
        The cross-validated results of every method on every task.
    quick : bool
        Whether the run used one repeat and few permutations.
    out : Path or None
        The output directory, or None if no report was written.

    Examples
    --------
    >>> from cdonbd_lib import analyze, make_cohort, simulate_cohort
    >>> simulated = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> cohort = make_cohort(simulated.participants, [scan[:, :12] for scan in simulated.series])
    >>> analysis = analyze(cohort, covariates=[], quick=True, jobs=1)
    >>> len(analysis.edges), len(analysis.quality)
    (66, 20)
    """

    cohort: Cohort
    design: dict[str, Any]
    result: Evaluation
    quick: bool
    out: Path | None

    def __repr__(self) -> str:
        lines = [*format_terminal_lines(self.result, SPECTRAL), *self._selected_cohort.notes]
        if self.out:
            lines += [f"Model: {self.out / path}" for task in self.result.tasks for path in _list_model_paths(task)]
            lines += [PERSONAL_DATA_NOTICE, f"Report: {self.out / 'index.html'}"]
        return "\n".join(lines)

    @cached_property
    def edges(self) -> pd.DataFrame:
        """A row per task and edge, with the edge's Haufe pattern in Spectral CDON's score and its p-value."""
        return pd.concat(
            (
                build_edge_table(result.task, result.details["fitted"])
                for result in self.result.results
                if result.method == SPECTRAL
            ),
            ignore_index=True,
        )

    @cached_property
    def regions(self) -> dict[BinaryTask, pd.DataFrame]:
        """The table of region tests of each task, except where group and covariates are not separable."""
        tasks = (task for task in self.result.tasks if not task.adjustment.non_identifiability_reason)
        return {task: build_region_table(task, self.quick) for task in tasks}

    @cached_property
    def models(self) -> dict[BinaryTask, FinalModels]:
        """Spectral CDON, CDON-BD and Fused CDON, fitted on all scans of each task."""
        return {task: _fit_final_models(task) for task in self.result.tasks}

    @cached_property
    def quality(self) -> pd.DataFrame:
        """A row per scan, with its mean connectivity, its correlation with the other scans and an outlier flag."""
        return compute_scan_quality(self._selected_cohort)

    @property
    def _selected_cohort(self) -> Cohort:
        """The cohort, restricted to the selected groups."""
        return self.result.tasks[0].cohort

    @handle_interrupts()
    @plots.apply_theme()
    @limit_blas_threads()
    def show(self, page: Page | None = None) -> None:
        """Show every conclusion, table and figure of the analysis.

        Parameters
        ----------
        page : Page, optional
            The destination, which also saves the outputs if it has a directory. By default they are only displayed
            in the notebook.
        """
        page = page or Page()
        wait_for_regions = submit_to_thread(lambda: self.regions, self.design["n_jobs"])
        wait_for_models = submit_to_thread(lambda: self.models, self.design["n_jobs"])
        self._show_classification(page)
        self._show_edges(page)
        wait_for_regions()
        wait_for_models()
        self._show_regions(page)
        self._show_subjects(page)
        page.save("methods.md", format_methods_text(self.result))

    def _show_table(
        self, page: Page, name: str, table: pd.DataFrame, caption: str, columns: Sequence[str] = (), **options: Any
    ) -> None:
        """Show `columns` of `table` with display labels for tasks and groups. `options` go to `Page.table`."""
        view = format_table(apply_group_labels(self.result, table), columns)
        page.table(name, table, caption, view=view, **options)

    def _show_classification(self, page: Page) -> None:
        evaluation = self.result
        show_conclusions(page, evaluation, SPECTRAL)
        for task in evaluation.tasks:
            predictions = evaluation.get_predictions(task)
            predictions = {SPECTRAL: predictions[SPECTRAL]} | predictions
            probabilities = task.compute_probabilities(predictions[SPECTRAL])
            figure = plots.plot_roc_and_calibration(
                task.title, predictions, task.format_group(task.positive), probabilities
            )
            caption = (
                f"{task.label}, {len(task.first_scan_indices)} subjects. Left: each method's ROC curve, whose area "
                f"is the unadjusted AUC. Right: the calibration of {SPECTRAL}'s probabilities."
            )
            page.figure(f"roc_{format_task_slug(task)}", figure, caption, fold=len(evaluation.tasks) > 3)

        design = f"{N_FOLDS}-fold cross-validation, stratified by group."
        if evaluation.tasks[0].by_site:
            design = "Leave-one-site-out cross-validation; AUCs compare subjects within a site."
        show_results(page, evaluation, SPECTRAL, design)
        figure = figures.plot_aucs(get_cohort_label(self.cohort.name), apply_group_labels(evaluation, evaluation.table))
        caption = f"The conclusion uses the prespecified method, {SPECTRAL}: the best of several would be optimistic."
        page.figure("methods", figure, caption)

        if len(evaluation.sites):
            caption = "Each site, tested by a model trained on the other sites (95% confidence interval)."
            columns = ["task", "method", "site", "n", "auc", "balanced_acc"]
            self._show_table(page, "sites", evaluation.sites, caption, columns)
        differences = evaluation.differences.dropna(axis=1, how="all")
        caption = "Differences in AUC between the methods (paired 95% confidence interval)."
        columns = ["task", "method", "against", "difference", "adjusted_difference"]
        self._show_table(page, "differences", differences, caption, columns, fold=True)
        shares = pd.concat(
            summarize_view_shares(result.task, result.details)
            for result in evaluation.results
            if result.method == FUSED
        )
        caption = f"Each view's share of {FUSED}, over the folds. Shares are uninformative if the AUC is at chance."
        self._show_table(page, "views", shares.drop(columns="cohort"), caption, fold=True)

    def _show_subjects(self, page: Page) -> None:
        page.show_section(
            "Subjects and scans",
            "An outlier scan, whose correlation with the other scans is unusually low, is included but should be "
            "inspected.",
        )
        cohort = self._selected_cohort
        tasks = self.result.tasks
        title = get_cohort_label(cohort.name)
        show_input_summary(page, tasks, cohort.notes)
        if columns := [name for task in tasks for name in list_unadjusted_differences(task, are_confounds=False)]:
            page.say(
                f"These columns also differ between the groups: {format_list(list(dict.fromkeys(columns)), 20)}. "
                "A symptom score or a treatment is a consequence of the diagnosis, and needs no adjustment. "
                "To adjust for a confound, list it in --covariates together with the default covariates."
            )
        self._show_table(page, "demographics", summarize_demographics(cohort.participants), f"The groups of {title}.")
        if len(tests := pd.concat(map(compare_covariates, tasks))):
            caption = "Tests of a group difference in each column."
            self._show_table(page, "covariate_tests", tests, caption, fold=len(tests) > 12)
        quality = apply_group_labels(self.result, self.quality)
        caption = "Each scan's mean connectivity, and its correlation with the mean of the other scans."
        page.figure("quality", figures.plot_scan_quality(title, quality), caption, fold=True)
        outlier_ids = quality["participant_id"][quality["unusual"]].tolist()
        outliers = format_list(outlier_ids, 20) if page.is_private else len(outlier_ids)
        page.say(f"Outlier scans: {outliers or 'none'}.", "unusual")

    def _show_edges(self, page: Page) -> None:
        page.show_section(
            "Which connections drive the result?",
            "An edge is the connection between two regions. Its p-value tests for a group difference after "
            "adjustment for the covariates, and only edges that are significant at a false discovery rate of 0.05 are "
            f"drawn. Its pattern is its covariance with {SPECTRAL}'s score, which gives the direction of the "
            "difference and how strongly the score reflects it.",
        )
        atlas = self._selected_cohort.atlas
        if all(name.removeprefix("region ").isdecimal() for name in atlas.regions):
            page.say("These regions have no names. Pass --atlas with a list of names, or a label image for brain maps.")
        is_significant = self.edges["p_fdr"] < ALPHA
        network_tables = []
        for task in self.result.tasks:
            is_in_task = self.edges["task"] == task.name
            edges = self.edges[is_in_task]
            significant = self.edges[is_in_task & is_significant]
            if atlas.networks:
                network_tables.append(build_network_table(edges, dict(zip(atlas.regions, atlas.networks, strict=True))))
            if reason := task.adjustment.non_identifiability_reason:
                page.say(f"{task.label}: no edge is tested, since {reason}.")
                continue
            page.say(f"{task.label}: {len(significant) or 'none'} of the {len(edges):,} edges are significant.")
            if significant.empty:
                continue
            caption = f"{task.label}: edges that differ between the groups, colored by their pattern."
            page.figure(f"edges_{format_task_slug(task)}", figures.plot_significant_edges(task, significant), caption)
            if atlas.networks:
                figure = figures.plot_networks(task, network_tables[-1])
                caption = f"{task.label}: the mean pattern of all edges, by network. It is not tested."
                page.figure(f"networks_{format_task_slug(task)}", figure, caption, fold=True)
        if is_significant.any():
            by_task = apply_group_labels(self.result, self.edges[is_significant]).groupby("task", sort=False)
            selections = [
                f"{label}: {figures.describe_edge_selection(count, MAX_TABLE_EDGES)}."
                for label, count in by_task.size().items()
            ]
            caption = f"{' '.join(selections)} The file edges.csv of an analysis has every edge."
            largest = self.edges[is_significant].groupby("task").head(MAX_TABLE_EDGES)
            columns = ["task", "region_1", "region_2", "pattern", "stronger_in", "p_fdr"]
            self._show_table(page, "strongest_edges", largest, caption, columns, fold=True)
        if network_tables:
            caption = "The mean pattern of each pair of networks."
            self._show_table(page, "networks", pd.concat(network_tables), caption, show=False)

    def _show_regions(self, page: Page) -> None:
        page.show_section(
            "Which regions differ?",
            "These are the maps of the paper's Figure 3, from CDON-BD's node distances. The valid test permutes the "
            "labels conditionally on the covariates, and recomputes the templates for each permutation. The paper's "
            "t-test measures every subject against a template computed from one of the groups, and ignores "
            "covariates, so it is shown beside its result on permuted labels.",
        )
        tables = []
        for task in self.result.tasks:
            if reason := task.adjustment.non_identifiability_reason:
                page.say(f"{task.label}: no map is drawn, since {reason}.")
                continue
            tests = self.regions[task].groupby("test").get_group(PERMUTATION)
            significant = tests[tests["p_fdr"] < ALPHA].sort_values("score", ascending=False)["region"].tolist()
            names = f": {format_list(significant, 12)}" if significant else ""
            page.say(f"{task.label}: by the valid test, {len(significant)} of {len(tests)} regions differ{names}.")
            figure = plot_test_maps([build_test_maps(task, self.regions[task])])
            caption = (
                f"{task.label}: the significant regions of each test, at a false discovery rate of 0.05. In the last "
                "panel the subjects were assigned to the groups at random, so every region in it is a false positive."
            )
            page.figure(f"regions_{format_task_slug(task)}", figure, caption, fold=True)
            tables.append(tests.assign(spectral_share=self.models[task].spectral.region_importance_))
        if tables:
            caption = f"Every region's p-value, and its share of {SPECTRAL}."
            columns = ["task", "region", "p", "p_fdr", "spectral_share"]
            self._show_table(page, "regions", pd.concat(tables), caption, columns, show=False)

    def save_data_files(self, page: Page) -> None:
        """Save the per-subject tables, the edge table, the representations and the models."""
        tasks = self.result.tasks
        cohort = self._selected_cohort
        page.save("tables/predictions.csv", to_csv(self.result.predictions))
        page.save("tables/edges.csv", to_csv(self.edges))
        page.save("tables/quality.csv", to_csv(self.quality))
        page.save("tables/node_distances.csv", to_csv(pd.concat(map(compute_held_out_distances, tasks))))
        # A scan can be in several tasks: take each once, in the order of the participants table.
        _, indices = np.unique(np.concatenate([task.rows for task in tasks]), return_index=True)
        representations = np.concatenate([task.representations for task in tasks])[indices]
        groups, ids = _get_groups_and_ids(cohort.participants)
        write_arrays = partial(
            np.savez, regions=cohort.regions, participant_id=ids, group=groups, representations=representations
        )
        page.save("representations.npz", write_arrays)
        for task, models in self.models.items():
            for path, model in zip(_list_model_paths(task), tuple[Model, ...](models), strict=True):
                page.save(path, partial(save_model, model=model, atlas=cohort.atlas, positive=task.positive))


def _list_model_paths(task: BinaryTask) -> list[str]:
    """Return the file of each field of `FinalModels`, relative to the output directory."""
    return [f"models/{format_task_slug(task)}{suffix}.npz" for suffix in ("", "_cdonbd", "_fused")]


def _fit_final_models(task: BinaryTask) -> FinalModels:
    cdonbd = CDONBDClassifier(dict(task.settings), task.seed)
    cdonbd.fit(task.connectomes, *_get_groups_and_ids(task.participants), task.representations)
    # With all scans, skip the selection, a copy of up to 2 GB. The scans are then in table order, not in task order.
    has_all_scans = len(task.rows) == len(task.cohort.connectomes)
    cohort = task.cohort if has_all_scans else task.cohort.select(task.rows)
    groups, ids = _get_groups_and_ids(cohort.participants)
    spectral = SpectralCDONClassifier().fit(cohort.connectomes, groups, ids)
    return FinalModels(spectral, cdonbd, FusedCDONClassifier().fit(cohort, groups, ids))


def _get_groups_and_ids(participants: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the group and the subject id of each scan, as string arrays."""
    return participants["group"].to_numpy(str), participants["participant_id"].to_numpy(str)
