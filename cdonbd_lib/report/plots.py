"""The colorblind-safe theme of all figures, and the plots that several pages share."""

import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.style import context as style_context
from matplotlib.text import Text
from matplotlib.ticker import PercentFormatter

from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.comparison import POOLED
from cdonbd_lib.evaluation.metrics import Predictions, build_calibration_table, compute_mean_roc
from cdonbd_lib.evaluation.result import EvaluationProtocol

BLUE = "#0072B2"
ORANGE = "#D55E00"
GRAY = "#8A8A8A"
BLACK = "#222222"
PROTOCOL_COLORS = dict(zip(EvaluationProtocol, (BLUE, ORANGE, GRAY), strict=True))
MARKERS = dict(zip(EvaluationProtocol, "os^", strict=True))
# For seaborn, with the column `protocol` of `add_protocol_column`:
PROTOCOL_PALETTE = {protocol.title: color for protocol, color in PROTOCOL_COLORS.items()}
PROTOCOL_MARKERS = {protocol.title: marker for protocol, marker in MARKERS.items()}
GROUP_COLORS = {"HC": "#009E73", "SZ": "#CC79A7", "BD": "#E69F00"}
EXTRA_COLORS = ("#56B4E9", "#882255", "#999933", "#332288", "#117733", BLACK)
PAPER_VALUE_STYLE: dict[str, Any] = {
    "marker": "*",
    "linestyle": "",
    "color": BLACK,
    "markersize": 9,
    "label": "The paper's value",
}
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": BLACK, "linestyle": ":", "linewidth": 1}
WIDTH = 9.5  # inches
DPI = 110
TITLE_WIDTH = 90  # characters of a bold title that fit in `WIDTH`
INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
FALLBACK_FONTS = (  # Chinese, Japanese and Korean fonts of Linux, macOS and Windows
    "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback",
    "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic",
)  # fmt: skip


def set_theme(parse_math: bool = False) -> None:
    """Set the theme globally. Unless `parse_math` is True, dollar signs in labels are drawn literally."""
    installed_fonts = fontManager.get_font_names()
    rc_params = {
        "font.family": ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed_fonts), "sans-serif"],
        "text.parse_math": parse_math,
        "svg.fonttype": "none",
        "svg.hashsalt": "cdonbd",
        "axes.titley": 1,  # automatic placement would measure every tick label at each draw
        "grid.color": "#ECECEC",
        "figure.titleweight": "bold",
    }
    sns.set_theme("paper", "whitegrid", "colorblind", font_scale=1.05, rc=rc_params)
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # a fallback font may have no bold face
    warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from")  # such a figure is displayed as SVG


@contextmanager
def apply_theme() -> Iterator[None]:
    """Apply the theme to matplotlib's defaults within the block, and restore the caller's settings afterward."""
    with style_context("default"), warnings.catch_warnings():
        set_theme()
        yield


def render_figure(figure: Figure) -> tuple[dict[str, bytes], str]:
    """Render `figure`, and return the images by format ("png", "svg") and the format to display.

    That is "svg" if the installed fonts are missing a glyph, because the browser can substitute its own fonts.
    """
    figure.set_dpi(DPI)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)  # otherwise each savefig would draw the figure twice
    png = io.BytesIO()
    svg = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, metadata={"Software": None})
    figure.savefig(svg, format="svg", dpi=DPI, metadata={"Date": None, "Creator": None})
    svg_text = INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", svg.getvalue().decode())
    missing = {character for text in figure.findobj(Text) for character in text.get_text() if not character.isascii()}
    for family in rcParams["font.family"]:
        font = get_font(findfont(FontProperties(family=[family])))
        missing = {character for character in missing if not font.get_char_index(ord(character))}
    return {"png": png.getvalue(), "svg": svg_text.encode()}, "svg" if missing else "png"


def get_group_colors(groups: Iterable[str]) -> dict[str, str]:
    """Map each of `groups` to its color in `GROUP_COLORS`, or to the next of `EXTRA_COLORS`."""
    extra_colors = iter(EXTRA_COLORS)
    return {group: GROUP_COLORS.get(group) or next(extra_colors) for group in sorted(set(groups))}


def create_subplots(
    count: int, title: str, row_height: float, columns: int = 3, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` axes in at most `columns` columns, and rows of `row_height` inches."""
    columns = min(columns, count)
    n_rows = math.ceil(count / columns)
    figure = Figure((WIDTH, row_height * n_rows + 0.7), layout="constrained")
    set_figure_title(figure, title)
    axes = list(figure.subplots(n_rows, columns, squeeze=False, **subplot_options).flat)
    for unused in axes[count:]:
        unused.set_visible(False)
    return figure, axes[:count]


def set_figure_title(figure: Figure, title: str) -> None:
    """Wrap each line of `title`, and align it left, where it is visible on a narrow screen without scrolling."""
    figure.suptitle("\n".join(textwrap.fill(line, TITLE_WIDTH) for line in title.splitlines()), x=0.01, ha="left")


def add_legend(figure: Figure, columns: int = 4, **style: Any) -> None:
    """Replace the legends of all axes by one below `figure`, with the reference entries after the measured ones."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    for label in (PAPER_VALUE_STYLE["label"], "Range over seeds", "Chance"):
        if label in entries:
            entries[label] = entries.pop(label)
    location: Any = "outside lower center"  # missing from matplotlib's stubs
    figure.legend(entries.values(), entries, loc=location, ncols=columns, frameon=False, **style)


def add_chance_line(axes: Axes, vertical: bool = False) -> None:
    """Draw the chance level, 0.5, on `axes`."""
    (axes.axvline if vertical else axes.axhline)(0.5, label="Chance", **REFERENCE_LINE_STYLE)


def set_percent_axis(axis: Axis) -> None:
    """Label the fractions on `axis` as percentages."""
    axis.set_major_formatter(PercentFormatter(1, decimals=0))


def plot_matrix(axes: Axes, values: np.ndarray, title: str, xlabel: str = "Region", ylabel: str = "Region") -> None:
    """Plot `values` as a heat map whose color scale is centered on zero."""
    limit = np.quantile(np.abs(values), 0.98)
    image = axes.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes, pad=0.02)


def format_task_titles(table: pd.DataFrame) -> pd.Series:
    """Return "cohort label: task" for each row of `table`, or "Pooled" for a pooled row."""
    titles = table["cohort"].map(get_cohort_label) + ": " + table["task"].fillna("")
    return titles.replace(f"{POOLED}: ", "Pooled")


def group_by_task(table: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    """Split `table` into (title, rows) for each cohort and task, in order of appearance."""
    return list(table.groupby(format_task_titles(table).to_numpy(), sort=False))


def plot_intervals(
    axes: Axes, names: Iterable[Any], rows: pd.DataFrame, column: str, offset: float = 0, **style: Any
) -> None:
    """Plot `column` of `rows` and its confidence interval, one line per item of `names`, shifted by `offset`."""
    style = {"color": BLUE, "marker": "o", "markersize": 5, "linestyle": "", **style}
    positions = np.arange(len(rows))
    axes.hlines(positions + offset, rows[f"{column}_low"], rows[f"{column}_high"], style["color"], linewidth=1)
    axes.plot(rows[column], positions + offset, **style)
    axes.set_yticks(positions, [textwrap.fill(str(name), 44) for name in names])
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _plot_seed_range(axes: Axes, rows: pd.DataFrame, offset: float, color: str) -> None:
    """Plot a translucent band from the minimum to the maximum accuracy over seeds, for each of `rows`."""
    if rows["seeds"].max() > 1:
        axes.hlines(np.arange(len(rows)) + offset, rows["acc_min"], rows["acc_max"], color, linewidth=5.5, alpha=0.3)
        axes.plot([], color=BLACK, linewidth=5.5, alpha=0.25, solid_capstyle="butt", label="Range over seeds")


def plot_protocol_accuracy(table: pd.DataFrame, by: str, title: str, reported: Sequence[float] = ()) -> Figure:
    """Plot the accuracy under each protocol, one line per value of the column `by`, with any `reported` values."""
    tasks = [("", table)] if by == "task" else group_by_task(table)
    names = list(table[by].unique())
    figure, axes = create_subplots(len(tasks), title, 0.8 + 0.36 * len(names), sharey=True)
    for panel, (task_title, task_rows) in zip(axes, tasks, strict=True):
        for protocol, offset in zip(EvaluationProtocol, (-0.22, 0, 0.22), strict=True):
            color = PROTOCOL_COLORS[protocol]
            rows = protocol.select_rows(task_rows).set_index(by).reindex(names)
            _plot_seed_range(panel, rows, offset, color)
            plot_intervals(
                panel, names, rows, "acc", offset, color=color, marker=MARKERS[protocol], label=protocol.title
            )
        panel.set(
            title=task_title and f"{task_title}\nn = {task_rows['n'].iloc[0]}",
            xlabel="Accuracy (95% CI)",
            xlim=(min(0.3, table["acc_low"].min() - 0.02), 1.02),
        )
        set_percent_axis(panel.xaxis)
        add_chance_line(panel, vertical=True)
        if np.isfinite(reported).any():
            panel.plot(reported, np.arange(len(reported)) - 0.25, **PAPER_VALUE_STYLE)
    add_legend(figure, 3)
    return figure


def plot_roc_and_calibration(
    title: str, curves: Mapping[str, Predictions], positive: str, probabilities: Predictions | None
) -> Figure:
    """Plot the ROC curve of each method in `curves`, and the calibration of any `probabilities` of group `positive`."""
    figure, (roc_axes, *other_axes) = create_subplots(1 if probabilities is None else 2, title, 3.4)
    for (name, predictions), color in zip(curves.items(), (BLUE, *EXTRA_COLORS, ORANGE, GRAY), strict=False):
        roc_axes.plot(*compute_mean_roc(predictions), color=color, label=f" {name}")
    roc_axes.plot([0, 1], [0, 1], label="Chance", **REFERENCE_LINE_STYLE)
    roc_axes.set(title="ROC, unadjusted", xlabel="1 − specificity", ylabel="Sensitivity")
    if probabilities is not None:
        axes = other_axes[0]
        quintiles = build_calibration_table(probabilities)
        axes.vlines(quintiles["probability"], quintiles["observed_low"], quintiles["observed_high"], BLACK)
        axes.plot(quintiles["probability"], quintiles["observed"], "o-", color=BLACK)
        axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1, label="Perfect calibration")
        axes.set(
            title="Calibration, by quintile",
            xlabel=f"Predicted probability of {positive}",
            ylabel="Observed proportion (95% CI)",
        )
    add_legend(figure)
    return figure


def plot_view_shares(table: pd.DataFrame) -> Figure:
    """Plot the mean share of each view in Fused CDON and its range over folds, one panel per task."""
    tasks = group_by_task(table)
    row_height = 0.28 * table["view"].nunique() + 0.8
    figure, axes = create_subplots(len(tasks), "Contribution of each view to Fused CDON", row_height)
    for panel, (title, rows) in zip(axes, tasks, strict=True):
        panel.barh(rows["view"], rows["share"], 0.6, color=BLUE)
        panel.hlines(rows["view"], rows["least"], rows["greatest"], BLACK, linewidth=1)
        panel.set(title=title, xlabel="Share (mean and range over folds)", xlim=(0, 1.02))
        panel.invert_yaxis()
        set_percent_axis(panel.xaxis)
    return figure
