"""Maps of one value per region, on a glass brain or as bars."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import nibabel
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib.datasets.atlas import Atlas, compute_region_centers, read_labels
from cdonbd_lib.evaluation.regions import ALPHA
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.report.plots import BLUE, WIDTH

COLORMAP = "YlOrRd"
ROW_HEIGHT = 2.3  # inches
P_TICKS = {ALPHA: "0.05", 0.01: "0.01", 0.001: "0.001", 0.0001: "≤ 0.0001"}


class RegionMaps(NamedTuple):
    """One row of a figure: maps by name, each with one value per region of `atlas`. A value of 0 is not drawn."""

    title: str
    atlas: Atlas
    maps: Mapping[str, FloatArray]
    marked_regions: Collection[str] = ()


class BrainFigure(Figure):
    """A figure for nilearn's glass brains, whose axes draw all outlines as one collection.

    nilearn adds hundreds of patches to each view, which take most of the time to plot and to render it.
    """

    def add_axes(self, *args: Any, **kwargs: Any) -> Axes:
        """Add axes as `Figure.add_axes` does. They collect each `PathPatch`, and do not autoscale to it."""
        axes = super().add_axes(*args, **kwargs)
        outlines = _Outlines()
        axes.add_artist(outlines)
        axes.add_patch = partial(_add_patch, axes, outlines)  # type: ignore[method-assign]
        return axes


class _Outlines(Artist):
    """Patches with a common transform, which are drawn in one call."""

    zorder = Patch.zorder

    def __init__(self) -> None:
        super().__init__()
        self.patches: list[Patch] = []

    def draw(self, renderer: RendererBase) -> None:
        if self.patches:
            PathCollection(
                [patch.get_path() for patch in self.patches],
                edgecolors=[patch.get_edgecolor() for patch in self.patches],
                facecolors="none",
                linewidths=[patch.get_linewidth() for patch in self.patches],
                joinstyle=self.patches[0].get_joinstyle(),
                transform=self.patches[0].get_transform(),
                figure=self.figure,
                clip_box=self.get_clip_box(),
            ).draw(renderer)


def _add_patch(axes: Axes, outlines: _Outlines, patch: Patch) -> Patch:
    if not isinstance(patch, PathPatch):
        return Axes.add_patch(axes, patch)
    outlines.patches.append(patch)
    return patch


def build_test_maps(task: BinaryTask, table: pd.DataFrame, marked_regions: Collection[str] = ()) -> RegionMaps:
    """Build the maps of −log₁₀ p of the significant regions, under each test in the region `table` of `task`."""
    negative, positive = map(task.format_group, (task.negative, task.positive))
    tests = {
        "Permutation test (valid),\ntrue labels": ("both", "true"),
        f"t-test, {negative} template,\ntrue labels": (task.negative, "true"),
        f"t-test, {positive} template,\ntrue labels": (task.positive, "true"),
        f"t-test, {negative} template,\nshuffled labels": (task.negative, "shuffled"),
    }
    maps = {}
    for name, (template, labels) in tests.items():
        p_values = table["p_fdr"][(table["template"] == template) & (table["labels"] == labels)].to_numpy()
        maps[name] = np.where(p_values < ALPHA, -np.log10(p_values.clip(1e-300)), 0)
    return RegionMaps(f"{task.title}, n = {len(task.first_scan_indices)}", task.cohort.atlas, maps, marked_regions)


def plot_test_maps(rows: Sequence[RegionMaps]) -> Figure:
    """Plot `rows` from `build_test_maps` on a fixed color scale, so that a color is the same p-value everywhere."""
    ticks = -np.log10(list(P_TICKS))
    figure, colorbar = _plot_rows(rows, ticks[-1])
    colorbar.set_ticks(ticks.tolist(), labels=list(P_TICKS.values()))
    colorbar.ax.set_ylim(ticks[0], ticks[-1])
    colorbar.ax.set_title("p (FDR)", loc="left", pad=10)
    return figure


def plot_region_maps(rows: Sequence[RegionMaps], unit: str) -> Figure:
    """Plot `rows` on one color scale, from 0 to their maximum."""
    vmax = max(float(values.max()) for row in rows for values in row.maps.values())
    figure, colorbar = _plot_rows(rows, vmax or 1)
    colorbar.ax.set_title(unit, loc="left", pad=10)
    return figure


def _plot_rows(rows: Sequence[RegionMaps], vmax: float) -> tuple[Figure, Colorbar]:
    figure = BrainFigure((WIDTH, ROW_HEIGHT * len(rows)))
    height = 1 / len(rows)
    for row_number, row in enumerate(rows, 1):
        bottom = 1 - row_number * height
        width = 0.88 / len(row.maps)
        figure.text(0.01, bottom + 0.92 * height, row.title, fontweight="bold", fontsize=11)
        centers = compute_region_centers(row.atlas)
        for column, (name, values) in enumerate(row.maps.items()):
            axes = figure.add_axes((0.01 + column * width, bottom + 0.05 * height, 0.95 * width, 0.6 * height))
            caption = f"{name}\n{np.count_nonzero(values)} of {len(values)} regions"
            figure.text(0.01 + (column + 0.47) * width, bottom + 0.67 * height, caption, ha="center", fontsize=9)
            if centers is None:
                _plot_bars(axes, row, values, vmax)
            else:
                _plot_glass_brain(axes, row, centers, np.minimum(values, vmax), vmax)
    colorbar_axes = figure.add_axes((0.905, 0.5 - 0.35 * height, 0.012, 0.6 * height))
    return figure, figure.colorbar(ScalarMappable(Normalize(0, vmax), COLORMAP), colorbar_axes)


def _plot_bars(axes: Axes, row: RegionMaps, values: FloatArray, vmax: float) -> None:
    """Plot the eight largest `values`. The name of a marked region is blue."""
    indices = np.argsort(-values, kind="stable")[: min(8, np.count_nonzero(values))]
    axes.barh(range(len(indices)), values[indices], color=colormaps[COLORMAP](values[indices] / vmax), height=0.25)
    for position, index in enumerate(indices):
        region = row.atlas.regions[index]
        color = BLUE if region in row.marked_regions else "black"
        axes.text(0.02 * vmax, position - 0.1, region, va="bottom", fontsize=8, color=color, clip_on=True)
    if not indices.size:
        axes.text(0.5 * vmax, 3.2, "No region", ha="center", va="center", color="0.4")
    axes.set(xlim=(0, vmax), ylim=(7.3, -1), xticks=[], yticks=[])


def _plot_glass_brain(axes: Axes, row: RegionMaps, centers: FloatArray, values: FloatArray, vmax: float) -> None:
    """Plot `values` in the regions or at their `centers`, with a ring around the center of each marked region."""
    from nilearn import plotting  # takes over a second to import

    atlas = row.atlas
    style = {"axes": axes, "display_mode": "xz", "colorbar": False}
    if not values.any():
        display = plotting.plot_glass_brain(None, **style)
    elif atlas.image:
        labels, affine = read_labels(atlas.image)
        step = max(int(3 / nibabel.affines.voxel_sizes(affine).max()), 1)  # a glass brain resolves at most 3 mm
        value_by_label = np.zeros(labels.max() + 1, np.float32)
        value_by_label[list(atlas.labels)] = values
        volume = value_by_label[labels[::step, ::step, ::step]]
        image = nibabel.Nifti1Image(volume, affine @ np.diag([step, step, step, 1]))
        display = plotting.plot_glass_brain(
            image, threshold=1e-9, cmap=COLORMAP, vmin=0, vmax=vmax, resampling_interpolation="nearest", **style
        )
    else:
        display = plotting.plot_markers(
            values, centers, 24, node_cmap=COLORMAP, node_vmin=0, node_vmax=vmax, node_threshold=1e-9, **style
        )
    if row.marked_regions:
        is_marked = np.isin(atlas.regions, list(row.marked_regions))
        display.add_markers(centers[is_marked], "none", 48, edgecolors=BLUE, linewidths=0.9)
