"""Scan discovery and loading for BIDS directories: raw data, or fMRIPrep output with current or legacy file names."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import isclose
from pathlib import Path
from typing import Any

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.placeholders import check_placeholder
from cdonbd_lib.datasets.nifti import Image, open_nifti, read_image
from cdonbd_lib.imaging.options import MAX_TR_SECONDS, MIN_TR_SECONDS, Options
from cdonbd_lib.imaging.temporal import SliceTiming, normalize_confound_name

_NIFTI_EXTENSIONS = (".nii", ".nii.gz")
_BOLD_SUFFIXES = ("bold", "preproc")
_VARIANT_ENTITIES = ("space", "cohort", "res", "desc", "variant", "echo", "part")  # these differ within one run
_PREFERRED_SPACE = "MNI152NLin2009cAsym"
_SECONDS_PER_UNIT = {"sec": 1, "unknown": 1, "msec": 1e-3, "usec": 1e-6}
_OPTIONAL_CONFOUNDS = ("cosine", "motion_outlier", "non_steady_state_outlier")  # a run may have no such columns

type Sidecar = dict[str, Any]


@dataclass(frozen=True)
class Scan:
    """File paths of one run."""

    participant_id: str
    name: str  # such as sub-01_ses-2_task-rest_run-1
    bold: Path
    sidecars: tuple[Path, ...] = ()  # from least to most specific
    t1w: Path | None = None
    normalized_by: str = ""  # the software that has already realigned the volumes and resampled them to MNI space
    confounds: Path | None = None
    mask: Path | None = None
    error: str = ""  # why the files cannot be preprocessed; empty if they can

    @property
    def files(self) -> list[Path]:
        """All input files of the run."""
        return [path for path in (self.bold, *self.sidecars, self.t1w, self.confounds, self.mask) if path]

    def check_files(self) -> None:
        """Raise `CdonbdError` if the files cannot be preprocessed, or if one is a placeholder."""
        if self.error:
            raise CdonbdError(self.error)
        for path in self.files:
            check_placeholder(path)


@dataclass(frozen=True, eq=False)
class BoldRun:
    """Image data and metadata of one run."""

    name: str
    bold: Image
    tr: float
    slice_timing: SliceTiming | None = None
    t1w: Path | None = None
    normalized_by: str = ""
    confounds: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    mask: Image | None = None
    sidecar: Sidecar = field(default_factory=dict, repr=False)
    is_in_mni_space: bool = False  # true for raw volumes that need no registration, such as the phantom's
    warnings: tuple[str, ...] = ()  # on metadata that is unconfirmed or not used


def find_scans(root: Path, participant_labels: list[str], task: str | None) -> dict[str, list[Scan]]:
    """Map each subject's ID to the scans of `task`, possibly none. Empty `participant_labels` select all subjects."""
    images = {path.name: _list_bold_images(path) for path in sorted(root.glob("sub-*")) if path.is_dir()}
    if not any(images.values()):
        if any(root.glob("sub-*/**/func/*_bold.dtseries.nii")) or any(root.glob("sub-*/**/func/*_bold.func.gii")):
            raise CdonbdError(
                f"{root} has only surface data, but volumes are required: add an MNI152 space to fMRIPrep's "
                "--output-spaces, or parcellate the CIFTI files and pass the .ptseries.nii files to `cdonbd analyze`."
            )
        raise CdonbdError(f"{root} is not a BIDS directory: no file matches sub-*/[ses-*/]func/*_bold.nii[.gz].")
    available_tasks = {_parse_entities(path).get("task", "") for paths in images.values() for path in paths}
    task = _select_task(available_tasks, task)
    subject_ids = [f"sub-{label.removeprefix('sub-')}" for label in participant_labels] or list(images)
    if unknown_ids := [subject_id for subject_id in subject_ids if subject_id not in images]:
        raise CdonbdError(f"{root} has no subject {', '.join(unknown_ids)}: check --participant-label.")
    return {subject_id: _build_scans(root, subject_id, images[subject_id], task) for subject_id in subject_ids}


def find_scan_for_image(bold: Path, t1w: Path | None) -> Scan:
    """Return the scan of the image at `bold`, with any associated BIDS files. `t1w` overrides the BIDS T1w image."""
    if bold.parent.name == "func" and _parse_suffix(bold) in _BOLD_SUFFIXES:
        subject_directory = next((parent for parent in bold.parents if parent.name.startswith("sub-")), bold.parent)
        scan = _build_scan(subject_directory.parent, subject_directory.name, [bold])
        return replace(scan, t1w=t1w or scan.t1w)
    sidecar = bold.with_name(bold.name.removesuffix(".gz")).with_suffix(".json")
    sidecars = (sidecar,) if sidecar.is_file() else ()
    return Scan("", bold.name, bold, sidecars, t1w)


def _parse_entities(path: Path) -> dict[str, str]:
    """Return the BIDS entities: {"sub": "01", "task": "rest"} for sub-01_task-rest_bold.nii.gz."""
    parts = path.name.split(".")[0].split("_")[:-1]
    return dict(part.split("-", 1) for part in parts if "-" in part)


def _parse_suffix(path: Path) -> str:
    """Return the BIDS suffix: "bold" for sub-01_task-rest_bold.nii.gz."""
    return path.name.split(".")[0].split("_")[-1]


def _get_run_name(path: Path) -> str:
    return "_".join(f"{key}-{value}" for key, value in _parse_entities(path).items() if key not in _VARIANT_ENTITIES)


def _list_files(directory: Path, suffixes: tuple[str, ...], extensions: tuple[str, ...]) -> list[Path]:
    paths = sorted(directory.glob("[!.]*"))
    return [path for path in paths if _parse_suffix(path) in suffixes and "".join(path.suffixes) in extensions]


def _list_bold_images(subject_directory: Path) -> list[Path]:
    directories = [subject_directory / "func", *sorted(subject_directory.glob("ses-*/func"))]
    return [path for directory in directories for path in _list_files(directory, _BOLD_SUFFIXES, _NIFTI_EXTENSIONS)]


def _is_magnitude(path: Path) -> bool:
    return _parse_entities(path).get("part", "mag") == "mag"


def _select_task(available_tasks: set[str], requested_task: str | None) -> str:
    if not requested_task and len(available_tasks) == 1:
        return min(available_tasks)
    task = (requested_task or "rest").removeprefix("task-")
    if task not in available_tasks:
        raise CdonbdError(f"Task '{task}' not found: set --task to one of {', '.join(sorted(available_tasks))}.")
    return task


def _build_scans(root: Path, subject_id: str, images: list[Path], task: str) -> list[Scan]:
    variants_by_run = defaultdict(list)
    for path in images:
        if _parse_entities(path).get("task", "") == task and _is_magnitude(path):
            variants_by_run[_get_run_name(path)].append(path)
    return [_build_scan(root, subject_id, variants) for variants in variants_by_run.values()]


def _build_scan(root: Path, subject_id: str, variants: list[Path]) -> Scan:
    """Select one BOLD image among the `variants` of a run, and find its associated files."""
    normalized = [path for path in variants if _is_normalized(path)]
    preferred = [path for path in normalized if _PREFERRED_SPACE in path.name]
    bold = (preferred or normalized or variants)[0]
    entities = _parse_entities(bold)
    error = "" if normalized else _check_raw_images(variants)
    if f"sub-{entities.get('sub')}" != subject_id:
        error = f"{bold.name} is in the directory of {subject_id}."
    scan = Scan(subject_id, _get_run_name(bold), bold, _find_sidecars(root, bold), error=error)
    if not normalized:
        return replace(scan, t1w=_find_t1w(root / subject_id, bold))
    tables = _list_files(bold.parent, ("timeseries", "regressors", "confounds"), (".tsv",))
    masks = _list_files(bold.parent, ("mask", "brainmask"), _NIFTI_EXTENSIONS)
    # A mask without a space entity is in scanner space.
    masks = [path for path in masks if _parse_entities(path).get("space") == entities["space"]]
    confounds = _select_run_file(tables, bold, desc="confounds")
    mask = _select_run_file(masks, bold, desc="brain")
    return replace(scan, normalized_by="fMRIPrep", confounds=confounds, mask=mask)


def _is_normalized(path: Path) -> bool:
    """Return whether the image is in MNI space and, unlike the ICA-AROMA variants, neither smoothed nor denoised."""
    entities = _parse_entities(path)
    is_legacy_preproc = _parse_suffix(path) == "preproc" and "variant" not in entities
    return (entities.get("desc") == "preproc" or is_legacy_preproc) and entities.get("space", "").startswith("MNI152")


def _check_raw_images(variants: list[Path]) -> str:
    """Return an error message, or "" if `variants` is a single raw image."""
    keys = {key for path in variants for key in _parse_entities(path)}
    if keys & {"space", "desc"}:
        return "The derivatives have no preprocessed image in an MNI152 space: add one to --output-spaces."
    if len(variants) == 1:
        return ""
    if "echo" in keys:
        return "The run has multiple echoes: combine them first, for example with fMRIPrep."
    return f"The run has multiple images: {', '.join(path.name for path in variants)}."


def _filter_by_entities(paths: list[Path], entities: dict[str, str]) -> list[Path]:
    """Return the `paths` whose entities are a subset of `entities`, from least to most specific."""
    matches = [path for path in paths if _parse_entities(path).items() <= entities.items()]
    return sorted(matches, key=lambda path: len(_parse_entities(path)))


def _find_sidecars(root: Path, bold: Path) -> tuple[Path, ...]:
    """Find the sidecars by the BIDS inheritance principle, from `root` down to the directory of `bold`."""
    sidecars = []
    for directory in reversed(bold.parents):
        if directory.is_relative_to(root):
            candidates = _list_files(directory, ("bold", _parse_suffix(bold)), (".json",))
            sidecars += _filter_by_entities(candidates, _parse_entities(bold))
    return tuple(sidecars)


def _select_run_file(paths: list[Path], bold: Path, desc: str) -> Path | None:
    """Return the most specific of `paths` that matches the run of `bold` and the entity `desc`, or None."""
    candidates = [path for path in paths if _get_run_name(path) == _get_run_name(bold)]
    matches = _filter_by_entities(candidates, _parse_entities(bold) | {"desc": desc})
    return matches[-1] if matches else None


def _find_t1w(subject_directory: Path, bold: Path) -> Path | None:
    """Find the first T1w image in the session of `bold`, or else in any other session."""
    directories = [bold.parents[1] / "anat", subject_directory / "anat", *sorted(subject_directory.glob("ses-*/anat"))]
    images = [path for directory in directories for path in _list_files(directory, ("T1w",), _NIFTI_EXTENSIONS)]
    return next(filter(_is_magnitude, images), None)


def load_run(scan: Scan, options: Options) -> BoldRun:
    """Read the BOLD image, sidecars, confounds and mask of `scan`, and validate its timing."""
    sidecar = read_sidecars(scan.sidecars)
    header = open_nifti(scan.bold).header
    bold = read_image(scan.bold, dimensions=4)
    tr, messages = _resolve_tr(header, sidecar, options.tr)
    if options.ignore_t1w and scan.t1w:
        messages.append(f"{scan.t1w.name} is not used, because of --ignore-t1w.")
    return BoldRun(
        scan.name,
        bold,
        tr,
        slice_timing=None if scan.normalized_by else _parse_slice_timing(header, sidecar, tr),
        t1w=None if options.ignore_t1w else scan.t1w,
        normalized_by=scan.normalized_by,
        confounds=read_confounds(scan.confounds, len(bold.data)) if scan.confounds else pd.DataFrame(),
        mask=read_image(scan.mask) if scan.mask else None,
        sidecar=sidecar,
        warnings=tuple(messages),
    )


def read_tsv(path: Path) -> pd.DataFrame:
    """Read all cells as strings, to preserve IDs such as 007 and groups such as NA. BIDS's n/a becomes ""."""
    try:
        # pandas only warns when it truncates a row that is longer than the header.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False, index_col=False)
    except (OSError, ValueError, EOFError, pd.errors.ParserWarning) as error:
        raise CdonbdError(f"{path} cannot be read as a tab-separated table in UTF-8: {error}") from None
    return table.fillna("").replace("n/a", "")


def read_confounds(path: Path, n_volumes: int) -> pd.DataFrame:
    """Read a confounds file of any fMRIPrep release. Non-numeric cells become NaN.

    Each family of `_OPTIONAL_CONFOUNDS` gets a column of zeros, so that it can be selected in every run.
    """
    table = read_tsv(path)
    if len(table) != n_volumes:
        raise CdonbdError(f"{path} has {len(table)} rows, but the image has {n_volumes} volumes.")
    table = table.assign(**dict.fromkeys(_OPTIONAL_CONFOUNDS, 0))  # the regression ignores a constant column
    return table.rename(columns=normalize_confound_name).apply(pd.to_numeric, errors="coerce")


def read_sidecars(paths: Iterable[Path]) -> Sidecar:
    """Read and merge the JSON files at `paths`, from least to most specific."""
    sidecar: Sidecar = {}
    for path in paths:
        check_placeholder(path)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CdonbdError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(content, dict):
            raise CdonbdError(f"{path} must contain a JSON object.")
        sidecar |= content
    return sidecar


def _resolve_tr(header: Any, sidecar: Sidecar, user_tr: float | None) -> tuple[float, list[str]]:
    """Return the repetition time in seconds from `sidecar`, or else `user_tr`, or else `header`, and any warnings.

    `user_tr` overrides the sidecar only if the sidecar's value is invalid, or if the header confirms `user_tr`.
    """
    if "VolumeTiming" in sidecar:
        raise CdonbdError("The sidecar has VolumeTiming, but the band-pass filter requires evenly spaced volumes.")
    sidecar_tr = sidecar.get("RepetitionTime")
    header_tr = _get_header_tr(header)
    tr: Any  # a sidecar can hold any JSON value
    if user_tr is not None and (not _is_valid_tr(sidecar_tr) or _is_same_tr(header_tr, user_tr)):
        source, tr = "--tr", user_tr
    elif sidecar_tr is not None:
        source, tr = "the sidecar", sidecar_tr
    else:
        source, tr = "the header", header_tr
    if not _is_valid_tr(tr):
        raise CdonbdError(
            f"The TR from {source} must be a number of seconds from {MIN_TR_SECONDS} to {MAX_TR_SECONDS}, got {tr!r}: "
            "set RepetitionTime in the scan's sidecar, or pass --tr with --participant-label."
        )
    if source == "the header":
        return tr, [f"No sidecar confirms the header's TR of {tr:g} s."]
    candidates = {"the sidecar": sidecar_tr, "--tr": user_tr, "the header": header_tr}
    return float(tr), [
        f"The TR is {tr:g} s from {source}, not {other_tr!r} from {other_source}."
        for other_source, other_tr in candidates.items()
        if other_tr is not None and not _is_same_tr(other_tr, tr)
    ]


def _get_header_tr(header: Any) -> float | None:
    time_step = float(str(header["pixdim"][4]))  # via str, so that a float32 0.72 does not become 0.7200000286
    unit = header.get_xyzt_units()[1]
    if time_step == 0 or (time_step, unit) == (1, "unknown") or unit not in _SECONDS_PER_UNIT:
        return None  # the header has default values, or no unit of time
    return time_step * _SECONDS_PER_UNIT[unit]


def _is_valid_tr(tr: Any) -> bool:
    return type(tr) in (int, float) and MIN_TR_SECONDS <= tr <= MAX_TR_SECONDS


def _is_same_tr(candidate: Any, tr: float) -> bool:
    return _is_valid_tr(candidate) and isclose(candidate, tr, rel_tol=0.002)


def _parse_slice_timing(header: Any, sidecar: Sidecar, tr: float) -> SliceTiming | None:
    seconds = sidecar.get("SliceTiming")
    if seconds is None or sidecar.get("SliceTimingCorrected") is True:
        return None
    header_axis = header.get_dim_info()[2]
    direction = sidecar.get("SliceEncodingDirection", "k" if header_axis is None else "ijk"[header_axis])
    if direction not in ("i", "j", "k", "i-", "j-", "k-"):
        raise CdonbdError(f"SliceEncodingDirection must be one of i, j, k, i-, j-, k-, got {direction!r}.")
    axis = "ijk".index(direction[0])
    n_slices = header.get_data_shape()[axis]
    if not isinstance(seconds, list) or len(seconds) != n_slices:
        raise CdonbdError(f"SliceTiming must list a time for each of the {n_slices} slices along {direction[0]}.")
    if not all(type(time) in (int, float) and 0 <= time <= tr for time in seconds):
        raise CdonbdError(f"SliceTiming must be in seconds, from 0 to the TR of {tr:g}.")
    if direction.endswith("-"):
        seconds = seconds[::-1]
    return SliceTiming(axis, tuple(seconds))
