"""The figures that are specific to the analysis of a user's cohort."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from cdonbd_lib.datasets.atlas import compute_region_centers
from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.report import plots
from cdonbd_lib.report.brain_maps import BrainFigure
from cdonbd_lib.report.plots import (
    BLACK,
    BLUE,
    GRAY,
    add_chance_line,
    add_legend,
    create_subplots,
    get_group_colors,
    plot_intervals,
)

MAX_BRAIN_EDGES = 40
MAX_BAR_EDGES = 15


def plot_aucs(cohort_label: str, table: pd.DataFrame) -> Figure:
    """Plot each method's adjusted and raw AUC, in one panel per task of `table`."""
    task_tables = table.groupby("task", sort=False)
    height = 0.36 * table["method"].nunique() + 0.8
    figure, panels = create_subplots(len(task_tables), f"{cohort_label}: AUC of each method", height)
    for axes, (task_label, rows) in zip(panels, task_tables, strict=True):
        if table["adjusted_auc"].notna().any():
            plot_intervals(axes, rows["method"], rows, "adjusted_auc", -0.14, label="Adjusted")
            plot_intervals(axes, rows["method"], rows, "auc", 0.14, color=GRAY, marker="s", label="Raw")
        else:
            plot_intervals(axes, rows["method"], rows, "auc", label="AUC")
        axes.set(title=task_label, xlabel="AUC (95% confidence interval)", xlim=(0, 1.02))
        add_chance_line(axes, vertical=True)
    add_legend(figure)
    return figure


def plot_scan_quality(cohort_label: str, scans: pd.DataFrame) -> Figure:
    """Plot each scan's correlation with the other scans against its mean connectivity, and circle the outliers."""
    figure, (axes,) = create_subplots(1, f"{cohort_label}: every scan", 3)
    for group, color in get_group_colors(scans["group"]).items():
        rows = scans[scans["group"] == group]
        axes.plot(rows["mean_z"], rows["likeness"], "o", color=color, markersize=4, label=f" {group}")
    rows = scans[scans["unusual"]]
    axes.plot(rows["mean_z"], rows["likeness"], "o", color=BLACK, fillstyle="none", markersize=9, label="Outlier")
    axes.set(xlabel="Mean connectivity (Fisher z)", ylabel="Correlation with the others' mean")
    add_legend(figure)
    return figure


def describe_edge_selection(n_significant: int, max_count: int) -> str:
    """Describe the significant edges that remain if at most `max_count` are shown."""
    if n_significant > max_count:
        return f"{max_count} of the {n_significant:,} significant edges, those with the largest pattern"
    return f"all {n_significant} significant edges" if n_significant > 1 else "the only significant edge"


def plot_significant_edges(task: BinaryTask, edges: pd.DataFrame) -> Figure:
    """Plot the first of the significant `edges` on a glass brain, or as bars if the atlas has no coordinates."""
    centers = compute_region_centers(task.cohort.atlas)
    max_count = MAX_BAR_EDGES if centers is None else MAX_BRAIN_EDGES
    title = _format_title(task, describe_edge_selection(len(edges), max_count))
    edges = edges.head(max_count)
    if centers is None:
        return _plot_edge_bars(title, edges)
    from nilearn.plotting import plot_connectome  # takes over a second to import

    regions = pd.Index(task.cohort.regions)
    rows, columns = (regions.get_indexer(pd.Index(edges[name])) for name in ("region_1", "region_2"))
    weights = np.zeros((len(regions), len(regions)))
    weights[rows, columns] = weights[columns, rows] = edges["pattern"]
    figure = BrainFigure((plots.WIDTH, 3.6))
    plots.set_figure_title(figure, title)
    plot_connectome(
        weights,
        centers,
        axes=figure.add_axes((0, 0, 0.96, 0.84)),
        colorbar=True,
        node_color=BLACK,
        node_size=6,
        edge_cmap="RdBu_r",
        edge_kwargs={"linewidth": 1.6},
    )
    return figure


def plot_networks(task: BinaryTask, table: pd.DataFrame) -> Figure:
    """Plot the mean pattern of each pair of networks in `table` as a heatmap."""
    matrix = table.pivot_table("pattern", "network_2", "network_1")
    figure, (axes,) = create_subplots(1, _format_title(task, "mean pattern between networks"), 0.25 * len(matrix) + 3)
    limit = table["pattern"].abs().max()
    colorbar_options = {"label": "Fisher z per SD of the score"}
    sns.heatmap(matrix, ax=axes, cmap="RdBu_r", vmin=-limit, vmax=limit, square=True, cbar_kws=colorbar_options)
    axes.set(xlabel="Network", ylabel="Network")
    ticks = np.arange(len(matrix)) + 0.5
    axes.set_xticks(ticks, matrix.columns, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, matrix.index, rotation=0)
    axes.grid(False)
    return figure


def _plot_edge_bars(title: str, edges: pd.DataFrame) -> Figure:
    n_edges = len(edges)
    figure, (axes,) = create_subplots(1, title, 0.22 * n_edges + 0.8)
    axes.barh(range(n_edges), edges["pattern"], color=np.where(edges["pattern"] > 0, "#B2182B", BLUE))
    labels = edges["region_1"].map(_truncate_name) + " – " + edges["region_2"].map(_truncate_name)
    axes.set_yticks(range(n_edges), labels, fontsize=8.5)
    axes.set(xlabel="Pattern (Fisher z per SD of the score)", ylim=(n_edges - 0.5, -0.5))
    return figure


def _truncate_name(name: str) -> str:
    return name if len(name) <= 44 else f"{name[:25]}…{name[-18:]}"


def _format_title(task: BinaryTask, description: str) -> str:
    color_key = f"red: stronger in {task.format_group(task.positive)}; blue: in {task.format_group(task.negative)}"
    return f"{get_cohort_label(task.cohort.name)}: {description}\n({color_key})"
