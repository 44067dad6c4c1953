"""Entry points that load a cohort by name, from files, for a fitted model, or from arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.assemble import LoadOptions, assemble_cohort, read_cohort
from cdonbd_lib.app.io.atlas import resolve_atlas, restore_full_atlas
from cdonbd_lib.app.io.axes import ABSENT, find_column_indices, infer_layout_from_networks
from cdonbd_lib.app.io.base import AmbiguousInputError, LabeledArray, prefix_errors
from cdonbd_lib.app.io.columns import FILE, GROUP, ID
from cdonbd_lib.app.io.features import Features, attach_feature_cells, attach_features, find_id_columns
from cdonbd_lib.app.io.formats import is_symmetric, wrap_array
from cdonbd_lib.app.io.options import REGIONS_FIRST, TIME_FIRST
from cdonbd_lib.app.io.participants import (
    Table,
    apply_sidecar,
    convert_to_cells,
    identify_columns,
    merge_visit_rows,
    read_table,
)
from cdonbd_lib.app.io.patterns import build_table_from_pattern, is_pattern, match_scan_files
from cdonbd_lib.app.io.scans import MAX_SAMPLE_SCANS
from cdonbd_lib.datasets.atlas import Atlas, Names
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.load import load_builtin_cohort
from cdonbd_lib.datasets.manifest import COHORTS


def load_cohort(
    source: str | Path,
    atlas: Atlas | str | Path | None = None,
    *,
    layout: str = "auto",
    values: str = "auto",
    exclude_bad: bool = False,
    exclude_incomplete: bool = False,
    min_group_size: int = 0,
    files: str = "",
    id_column: str = "",
    group_column: str = "",
    features: Features = "",
    variable: Sequence[str] = (),
) -> Cohort:
    """Load a built-in cohort, or read one from a participants table or a file pattern.

    Parameters
    ----------
    source : str or Path
        The name of a built-in cohort, such as "simulated"; a table (CSV, TSV or .xlsx) with the columns
        participant_id, group and file, whose paths are relative to the table; or a pattern such as
        "{group}/{id}.npy".
    atlas : Atlas, str or Path, optional
        "aal90", "power264", a file of region names or a label image. A suffix such as ":1-90" gives its column
        range in files that concatenate several atlases. By default, the region names come from the scan files.
    layout : {"auto", "time-by-regions", "regions-by-time"}, default="auto"
        The axis order of the time series. "auto" infers it, and raises if it is ambiguous.
    values : {"auto", "series", "r", "z"}, default="auto"
        Whether the files contain time series, correlations or Fisher z. "auto" infers it, and raises if it is
        ambiguous.
    exclude_bad : bool, default=False
        Whether to move invalid scans to `Cohort.excluded` instead of raising.
    exclude_incomplete : bool, default=False
        Whether to move scans with a missing or constant region to `Cohort.excluded`, instead of dropping that region
        for all subjects.
    min_group_size : int, default=0
        The minimum number of subjects with a valid scan in each group of a table or pattern.
    files : str, optional
        A pattern such as "series/*{id}.npy", relative to the table, that replaces the column file. Any other
        column can also be a field.
    id_column : str, optional
        The header of the column of subject ids, if it is not recognized automatically.
    group_column : str, optional
        The header of the column of groups, if it is not recognized automatically.
    features : DataFrame, str, Path or sequence of these, optional
        Tables of numeric features with one row per subject, joined by id.
    variable : str or sequence of str, optional
        The array to read from a .mat, .npz or .h5 file that has several. A second name selects the structural
        connectome, and so does a single name that the scan files do not have.

    Returns
    -------
    cohort : Cohort
        Its `connectomes` are Fisher z, of shape (n_scans, n_regions, n_regions). Its `notes` describe what was read
        and what was dropped.

    Raises
    ------
    CdonbdError
        If the input is invalid or ambiguous. One error lists all invalid scans and all groups that are too small.

    See Also
    --------
    make_cohort : Build a cohort from arrays in memory.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> for subject_id in ("s1", "s2"):
    ...     np.save(f"{subject_id}.npy", rng.normal(size=(60, 10)))
    >>> table = pd.DataFrame({"participant_id": ["s1", "s2"], "group": ["SZ", "HC"]})
    >>> table.to_csv("participants.csv", index=False)
    >>> cohort = load_cohort("participants.csv", files="{id}.npy", layout="time-by-regions")
    >>> cohort.connectomes.shape
    (2, 10, 10)
    >>> cohort.participants["file"].tolist()
    ['s1.npy', 's2.npy']
    """
    user_atlas = resolve_atlas(atlas) if atlas else None
    options = LoadOptions(
        user_atlas,
        layout,
        values,
        exclude_bad,
        exclude_incomplete,
        min_group_size,
        variable,
        files,
        id_column,
        group_column,
    )
    cohort = _load_source(source, options, (ID, GROUP))
    if source in COHORTS and user_atlas and user_atlas.all_regions != cohort.atlas.all_regions:
        raise CdonbdError(f"The built-in cohort {source} has its own atlas, {cohort.atlas.name}: omit `atlas`.")
    return attach_features(cohort, features)


def _load_source(source: str | Path, options: LoadOptions, required: Names) -> Cohort:
    """Load a built-in cohort, a file pattern, or a table with the `required` columns."""
    if source not in COHORTS:
        return read_cohort(*read_source_table(source, options, required), options)
    if options.has_table_options or options.exclude_incomplete:
        raise CdonbdError(
            f"{source} is a built-in cohort, which takes no `files`, `id_column`, `group_column` or "
            "`exclude_incomplete`."
        )
    return load_builtin_cohort(str(source))


def read_source_table(source: str | Path, options: LoadOptions, required: Names) -> tuple[str, Table, Path]:
    """Return the name of a table or pattern, its rows with a file each, and their directory. No scan is read."""
    name = str(source)
    files = options.files
    overrides = {ID: options.id_column, GROUP: options.group_column}
    if is_pattern(source):
        if files:
            raise CdonbdError(f"`files` requires a table, but {name} is a pattern.")
        return name, build_table_from_pattern(name, required, overrides), Path()
    path = Path(source).expanduser()
    if not path.suffix and not path.exists():
        raise CdonbdError(f"'{name}' is neither a participants table nor a cohort ({', '.join(COHORTS)}).")
    table = apply_sidecar(read_table(path, required if files else (*required, FILE), overrides), path)
    if files:
        table = match_scan_files(table, str(files), path.parent)
    return path.name, merge_visit_rows(table), path.parent


def load_for_model(
    sources: str | Path | Sequence[str | Path],
    atlas: Atlas,
    *,
    user_atlas: Atlas | str | Path | None = "",
    features: Features = "",
    **load_options: Any,
) -> Cohort:
    """Load scans with exactly the regions of a fitted model's `atlas`. Groups are optional.

    `sources` is one table, pattern or built-in cohort, or any number of scan files, whose paths become their ids.
    `user_atlas` is the atlas that the user specifies for the scans, and `load_options` are fields of `LoadOptions`.
    See `load_cohort` for the other parameters.
    """
    sources = [sources] if isinstance(sources, str | Path) else list(sources)
    merged_atlas = _merge_atlases(atlas, resolve_atlas(user_atlas)) if user_atlas else atlas
    options = LoadOptions(merged_atlas, require_all_regions=True, **load_options)
    if len(sources) == 1 and (options.has_table_options or _is_cohort_source(sources[0])):
        cohort = _load_source(sources[0], options, (ID,))
        if sources[0] in COHORTS:
            cohort = align_regions(cohort, atlas)
    elif not sources or options.has_table_options:
        raise CdonbdError("Pass either scan files or one table; `files`, `id_column` and `group_column` need a table.")
    else:
        paths = list(map(str, sources))
        table = Table(pd.DataFrame({ID: paths, FILE: paths}), {})
        cohort = read_cohort("The list of files", table, Path(), replace(options, allow_duplicates=True))
        cohort.participants[ID] = cohort.participants[FILE]  # paths that differ only in case are distinct ids
        cohort = replace(cohort, name="files")
    return attach_features(replace(cohort, atlas=atlas), features, for_model=True)


def _merge_atlases(model_atlas: Atlas, user_atlas: Atlas) -> Atlas:
    """Return the regions of `model_atlas` with the labels and the column range of `user_atlas`."""
    if user_atlas.all_regions != model_atlas.all_regions:
        name = model_atlas.name or f"{len(model_atlas.all_regions)} regions of an unnamed atlas"
        raise CdonbdError(f"The model was fitted on {name}, and cannot score scans in {user_atlas.name}.")
    merged = replace(user_atlas, first_column=user_atlas.first_column or model_atlas.first_column)
    return merged.select_regions([merged.regions.index(region) for region in model_atlas.regions])


def _is_cohort_source(source: str | Path) -> bool:
    """Return whether `source` is a built-in cohort, a pattern or a participants table, rather than a scan file."""
    if source in COHORTS or is_pattern(source):
        return True
    try:
        cells = read_table(Path(source).expanduser(), (ID,)).cells
    except CdonbdError:
        return False
    return FILE in cells or (GROUP in cells and cells[ID].nunique() > 1)


def align_regions(cohort: Cohort, atlas: Atlas) -> Cohort:
    """Select and reorder the regions in the arrays of `cohort` to match a model's `atlas`."""
    full_atlas = restore_full_atlas(atlas)
    names = cohort.atlas.regions
    try:
        indices = find_column_indices(names, len(names), full_atlas, names)
    except CdonbdError:
        indices = None
    order = np.array([indices[full_atlas.regions.index(region)] if indices else ABSENT for region in atlas.regions])
    if ABSENT in order:
        expected = atlas.name or f"an unnamed atlas of {len(atlas.all_regions)} regions"
        raise CdonbdError(
            f"{cohort.name} has the {len(names)} regions of {cohort.atlas.name}, but the model requires {expected}."
        )
    return replace(
        cohort,
        connectomes=cohort.connectomes[:, order[:, None], order],
        series=cohort.series and [scan[:, order] for scan in cohort.series],
        structural=None if cohort.structural is None else cohort.structural[:, order[:, None], order],
    )


def make_cohort(
    participants: pd.DataFrame,
    series: Any = None,
    connectomes: Any = None,
    *,
    atlas: Atlas | str | Path | Sequence[str] | None = None,
    structural: Any = None,
    features: Any = None,
    name: str = "cohort",
    exclude_bad: bool = False,
) -> Cohort:
    """Build a cohort from arrays in memory, with the same validation as for files.

    Parameters
    ----------
    participants : DataFrame
        One row per scan, with the columns participant_id and group, and any covariates.
    series : sequence of array-like of shape (n_volumes, n_regions), optional
        The time series of each row. Their lengths may differ. Pass either `series` or `connectomes`.
    connectomes : array-like of shape (n_scans, n_regions, n_regions), optional
        The Fisher z matrix of each row.
    atlas : Atlas, str, Path or sequence of str, optional
        An atlas as in `load_cohort`, or the region names.
    structural : sequence of array-like of shape (n_regions, n_regions), optional
        The tract weights of each row. None or an all-NaN matrix marks a missing one.
    features : DataFrame, array-like, str or Path, optional
        Numeric features: a table with an id column, or else one row for each row of `participants`.
    name : str, default="cohort"
        The name of the cohort in messages and reports.
    exclude_bad : bool, default=False
        Whether to move invalid scans to `Cohort.excluded` instead of raising.

    Returns
    -------
    cohort : Cohort
        Its `connectomes` are Fisher z, of shape (n_scans, n_regions, n_regions).

    Raises
    ------
    CdonbdError
        If the input is invalid. One error lists all invalid scans.

    See Also
    --------
    load_cohort : Read a cohort from files.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> participants = pd.DataFrame({"participant_id": ["s1", "s2"], "group": ["SZ", "HC"]})
    >>> series = np.random.default_rng(0).normal(size=(2, 60, 3))
    >>> cohort = make_cohort(participants, series=series, atlas=["insula", "thalamus", "precuneus"])
    >>> cohort.connectomes.shape
    (2, 3, 3)
    >>> cohort.regions
    ['insula', 'thalamus', 'precuneus']
    """
    has_series = series is not None
    if has_series == (connectomes is not None):
        raise CdonbdError("make_cohort requires exactly one of `series` and `connectomes`.")
    table = _convert_participants(participants)
    if has_series:
        scans = _validate_length("series", series, table)
    else:
        scans = _validate_length("connectomes", connectomes, table)
    sources = [partial(_wrap_series if has_series else _wrap_connectome, scan) for scan in scans]
    matrices = [] if structural is None else _validate_length("structural", structural, table)
    structural_sources = {
        row: partial(_wrap_2d, matrix) for row, matrix in enumerate(matrices) if not np.all(pd.isna(matrix))
    }
    if atlas is not None and not isinstance(atlas, Atlas | str | Path):
        atlas = Atlas("regions", tuple(map(str, atlas)))
    user_atlas = resolve_atlas(atlas) if atlas else None
    if has_series and not user_atlas:
        _check_not_transposed(scans)

    # Arrays that come from another cohort already exclude the regions that its atlas dropped.
    all_regions: Names = ()
    if user_atlas and np.shape(scans[0])[-1:] == (len(user_atlas.regions),):
        all_regions = user_atlas.full
        user_atlas = replace(user_atlas, full=())
    options = LoadOptions(user_atlas, values="series" if has_series else "z", exclude_bad=exclude_bad)
    cohort, rows = assemble_cohort(name, table, sources, structural_sources, options)
    if all_regions:
        cohort = replace(cohort, atlas=replace(cohort.atlas, full=all_regions))

    if features is None or isinstance(features, str | Path):
        return attach_features(cohort, features)
    frame = pd.DataFrame(features)
    if find_id_columns([str(column) for column in (*frame.columns, frame.index.name)], cohort):
        return attach_features(cohort, frame)
    _validate_length("features", frame.index, table)
    return attach_feature_cells(cohort, convert_to_cells(frame.iloc[rows]), list(range(len(rows))))


def _convert_participants(participants: pd.DataFrame) -> Table:
    cells = convert_to_cells(participants)
    with prefix_errors("participants"):
        table = identify_columns(Table(cells, {}, index_unit="row"), (), {})
    if missing := [column for column in (ID, GROUP) if column not in table.cells]:
        raise CdonbdError(f"`participants` has no column {' or '.join(missing)}.")
    return table


def _validate_length(parameter: str, values: Any, table: Table) -> list[Any]:
    """Return `values` as a list, which must have one entry per row of `table`."""
    entries = list(values) if np.iterable(values) else []
    if len(entries) != len(table.cells):
        raise CdonbdError(
            f"`{parameter}` must have an entry for each of the {len(table.cells):,} rows of participants."
        )
    return entries


def _wrap_2d(values: Any) -> LabeledArray:
    """Wrap a 2D array-like, with its labels if it is a DataFrame."""
    try:
        data = np.asarray(values)
    except ValueError:
        raise CdonbdError("the rows of the array differ in length") from None
    array = wrap_array(data)
    if array.data.ndim != 2:
        raise CdonbdError(f"the array has shape {array.data.shape}, expected a 2D scan")
    if isinstance(values, pd.DataFrame):
        return replace(array, columns=tuple(map(str, values.columns)), rows=tuple(map(str, values.index)))
    return array


def _wrap_series(values: Any) -> LabeledArray:
    array = _wrap_2d(values)
    if is_symmetric(array.data):
        raise CdonbdError("the array is a symmetric matrix: pass it as `connectomes`, not as `series`")
    return replace(array, rows=(), layout=TIME_FIRST)


def _wrap_connectome(values: Any) -> LabeledArray:
    array = _wrap_2d(values)
    matrix = array.data
    if matrix.shape != matrix.T.shape:
        raise CdonbdError(f"the array has shape {matrix.shape}, expected a square connectome")
    if np.allclose(matrix.diagonal(), 1) and not (np.abs(matrix) > 1 + 1e-6).any():
        raise AmbiguousInputError(
            "a diagonal of 1 indicates correlations: pass their Fisher z, np.arctanh(r), with a diagonal of 0"
        )
    return array


def _check_not_transposed(scans: list[Any]) -> None:
    arrays = [scan for scan in scans[:MAX_SAMPLE_SCANS] if isinstance(scan, np.ndarray) and scan.dtype.kind == "f"]
    sample = [scan.astype(float) for scan in arrays if scan.ndim == 2 and scan.shape == arrays[0].shape]
    if sample and infer_layout_from_networks(sample) == REGIONS_FIRST:
        raise CdonbdError(
            "Each array in `series` must have shape (n_volumes, n_regions), but the correlation structure indicates "
            "that the rows are regions: transpose the arrays, or pass `atlas` if the columns are the regions."
        )
