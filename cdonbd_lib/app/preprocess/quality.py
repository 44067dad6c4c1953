"""Quality page of a scan: a self-contained HTML file that makes no network requests."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
from jinja2 import Template
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cdonbd_lib._utils.arrays import BoolArray
from cdonbd_lib.datasets.nifti import Image
from cdonbd_lib.imaging.pipeline import COVERAGE_WARNING_THRESHOLD, PreprocessingResult
from cdonbd_lib.imaging.space import compute_template_mask, load_template, resample
from cdonbd_lib.imaging.temporal import MOTION_COLUMNS

_COLORS = ("#0173b2", "#de8f05", "#029e73")  # from seaborn's colorblind palette
_SLICES = ((0, -6), (1, -18), (2, -12), (2, 16))  # axis, and coordinate in millimeters
_AXIS_LABELS = ("x (mm), left to right", "y (mm), posterior to anterior", "z (mm)")


def render_quality_page(result: PreprocessingResult) -> str:
    """Render the checks, registration, motion, steps and coverage of `result` as HTML."""
    template = Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    return template.render(
        result=result,
        fit=result.normalized.fit,
        coverage_threshold=COVERAGE_WARNING_THRESHOLD,
        registration_png=_encode_png(_plot_registration(result)),
        motion_png=None if result.confounds.empty else _encode_png(_plot_motion(result)),
    )


def _encode_png(figure: Figure) -> str:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return b64encode(buffer.getvalue()).decode()


def _plot_registration(result: PreprocessingResult) -> Figure:
    """Plot the scan in MNI space, with the contour of the template's brain and ventricles."""
    run = result.normalized
    images = {"mean BOLD": run.mean_bold}
    if run.t1w:
        images["T1w"] = run.t1w
    mask = compute_template_mask(run.mean_bold) & (resample(load_template(), run.mean_bold).data > 0.5)
    figure = Figure((11, 0.4 + 3.2 * len(images)), layout="constrained")
    title = f"{result.name}: in MNI space, with the template's outline (Dice {run.fit.dice:.2f})"
    figure.suptitle(title, parse_math=False)
    rows = figure.subplots(len(images), len(_SLICES), squeeze=False)
    for row, (name, image) in zip(rows, images.items(), strict=True):
        for axes, (axis, position_mm) in zip(row, _SLICES, strict=True):
            _plot_slice(axes, image, mask, axis, position_mm)
            axes.set_title(f"{name}, {'xyz'[axis]} = {position_mm}")
    return figure


def _plot_slice(axes: Axes, image: Image, mask: BoolArray, axis: int, position_mm: float) -> None:
    """Plot the slice of `image` at `position_mm` along `axis`, with the contour of `mask` on the same MNI grid."""
    centers = [image.affine[i, 3] + image.voxel_mm[i] * np.arange(size) for i, size in enumerate(image.shape)]
    index = np.abs(centers[axis] - position_mm).argmin()
    x_axis, y_axis = (other for other in range(3) if other != axis)
    x, y = centers[x_axis], centers[y_axis]
    half_voxel = image.voxel_mm[0] / 2
    extent = (x[0] - half_voxel, x[-1] + half_voxel, y[0] - half_voxel, y[-1] + half_voxel)
    vmax = float(np.percentile(image.data, 99.8))
    axes.imshow(image.data.take(index, axis).T, "gray", vmin=0, vmax=vmax, origin="lower", extent=extent)
    axes.contour(x, y, mask.take(index, axis).T, [0.5], colors=_COLORS[1], linewidths=0.8)
    axes.set(xlabel=_AXIS_LABELS[x_axis], ylabel=_AXIS_LABELS[y_axis], xticks=[-50, 0, 50], yticks=[-50, 0, 50])
    axes.grid(False)


def _plot_motion(result: PreprocessingResult) -> Figure:
    """Plot the translations, rotations and framewise displacement that are available."""
    motion = result.confounds.reindex(columns=[*MOTION_COLUMNS, "framewise_displacement"])
    seconds = np.arange(len(motion)) * result.tr
    figure = Figure((11, 3.4), layout="constrained")
    figure.suptitle(f"{result.name}: head motion", parse_math=False)
    translation_axes, rotation_axes, displacement_axes = figure.subplots(1, 3)
    for axis, color in zip("xyz", _COLORS, strict=True):
        translation_axes.plot(seconds, motion[f"trans_{axis}"], color=color, label=axis)
        rotation_axes.plot(seconds, np.degrees(motion[f"rot_{axis}"]), color=color)
    displacement_axes.plot(seconds[1:], motion["framewise_displacement"].iloc[1:], color="0.2")
    translation_axes.set(xlabel="time (s)", ylabel="translation (mm)")
    rotation_axes.set(xlabel="time (s)", ylabel="rotation (degrees)")
    displacement_axes.set(xlabel="time (s)", ylabel="framewise displacement (mm)", ylim=(0, None))
    displacement_axes.set_title("unavailable" if result.mean_fd is None else f"mean {result.mean_fd:.2f} mm")
    figure.legend(loc="outside left center")
    return figure
