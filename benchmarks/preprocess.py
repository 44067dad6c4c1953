"""Quality, CPU time and peak memory of `cdonbd preprocess` on one real run of a visual task.

    python benchmarks/preprocess.py RUN_DIRECTORY [OUT_DIR]

RUN_DIRECTORY contains task-oneback_bold.nii.gz, its .json, events.tsv and T1w.nii.gz (Sengupta et al. 2016).
The result is printed as JSON.
"""

import json
import resource
import shutil
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from cdonbd_lib.app.preprocess import command
from cdonbd_lib.imaging.options import Options
from cdonbd_lib.imaging.temporal import apply_ideal_filter

BOLD_STEM = "task-oneback_bold"
N_DROPPED = Options().drop


def create_bids_dataset(run_directory: Path, bids_directory: Path) -> Path:
    for datatype, name in [("anat", "T1w.nii.gz"), ("func", f"{BOLD_STEM}.nii.gz"), ("func", f"{BOLD_STEM}.json")]:
        (bids_directory / "sub-01" / datatype).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run_directory / name, bids_directory / "sub-01" / datatype / f"sub-01_{name}")
    return bids_directory


def preprocess(bids_directory: Path, output_directory: Path, *options: str) -> tuple[pd.DataFrame, dict]:
    parser = ArgumentParser()
    command.add_arguments(parser)
    with redirect_stdout(sys.stderr):
        if command.run(parser.parse_args([str(bids_directory), str(output_directory), "participant", *options]), 1):
            sys.exit(1)
    series_path = output_directory / "sub-01" / "sub-01_task-oneback_timeseries.tsv"
    return pd.read_csv(series_path, sep="\t"), json.loads(series_path.with_suffix(".json").read_text("utf-8"))


def compute_homologue_r(series: np.ndarray) -> float:
    return float(np.diagonal(np.corrcoef(series, rowvar=False), 1)[::2].mean())


def correlate_with_task(series: pd.DataFrame, events_path: Path, tr: float) -> pd.Series:
    from nilearn.glm.first_level import compute_regressor

    events = pd.read_csv(events_path, sep="\t").assign(height=1)[["onset", "duration", "height"]]
    frame_times = (np.arange(len(series)) + N_DROPPED) * tr
    regressors, _ = compute_regressor(events.to_numpy().T, "spm", frame_times)
    return series.corrwith(pd.Series(regressors[:, 0])).sort_values(ascending=False)


def add_left_marker(bids_directory: Path) -> np.ndarray:
    """Add a simulated signal to the left half of the head according to the image's affine, and return the signal."""
    import nibabel as nib

    path = bids_directory / "sub-01" / "func" / f"sub-01_{BOLD_STEM}.nii.gz"
    image = nib.load(path)
    data = image.get_fdata(dtype=np.float32)[..., :40]  # a short run is sufficient
    x = nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(data.shape[:3]), 0, -1))[..., 0]
    marker = np.random.default_rng(0).normal(size=data.shape[3])
    data[x < np.average(x, weights=data[..., 0])] *= 1 + 0.02 * marker
    nib.save(nib.Nifti1Image(data, image.affine, image.header), path)
    return marker[N_DROPPED:]


def measure_run(run_directory: Path, temporary_directory: Path, output_directory: Path) -> dict:
    bids_directory = create_bids_dataset(run_directory, temporary_directory / "bids")
    series, record = preprocess(bids_directory, output_directory)
    usages = [resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)]  # children: ANTs
    task_r = correlate_with_task(series, run_directory / "events.tsv", record["tr"])
    low_band_series = apply_ideal_filter(series.to_numpy(), record["tr"], (0.01, 0.08))
    marker = add_left_marker(bids_directory)
    marked_series, _ = preprocess(bids_directory, temporary_directory / "marked")
    marker_r = marked_series.corrwith(pd.Series(marker)).to_numpy()
    return {
        "cpu_seconds": sum(usage.ru_utime + usage.ru_stime for usage in usages),
        "peak_gb": max(usage.ru_maxrss for usage in usages) * (1 if sys.platform == "darwin" else 1024) / 1e9,
        **record["registration"],
        "mean_fd_mm": record["mean_fd"],
        "regions_80_percent_covered": sum(fraction >= 0.8 for fraction in record["coverage"].values()),
        "lowest_coverage": min(record["coverage"].values()),
        "homologue_r": compute_homologue_r(series.to_numpy()),
        "homologue_r_below_0.08_hz": compute_homologue_r(low_band_series),
        "task_peaks": task_r.head(4).round(2).to_dict(),
        "pairs_with_marker_on_left": int((marker_r[0::2] > marker_r[1::2]).sum()),
        "marker_r_left": marker_r[0::2].mean(),
        "marker_r_right": marker_r[1::2].mean(),
    }


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        output_directory = Path(sys.argv[2]) if sys.argv[2:] else temporary_directory / "out"
        metrics = measure_run(Path(sys.argv[1]), temporary_directory, output_directory)
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in metrics.items()}
    print(json.dumps(rounded, indent=1))
