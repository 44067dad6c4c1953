"""Conversion of a cohort's arrays to connectomes of one atlas.

The layout and the regions are first inferred from a sample of the files. Each array is then oriented to one column
per region, reordered to match the atlas, validated and correlated.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from statistics import mode
from typing import NamedTuple

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError, FatalError
from cdonbd_lib._utils.progress import ProgressBar
from cdonbd_lib.app.io.atlas import deduplicate_names, restore_full_atlas
from cdonbd_lib.app.io.axes import (
    ABSENT,
    find_column_indices,
    find_common_header,
    find_nuisance_columns,
    get_region_counts,
    infer_atlas,
    infer_file_layout,
    infer_layout_from_names,
    infer_shared_layout,
    parse_region_numbers,
)
from cdonbd_lib.app.io.base import AmbiguousInputError, LabeledArray, Problem
from cdonbd_lib.app.io.checks import (
    check_not_collinear,
    check_not_matrix,
    clean_series,
    convert_matrix_to_connectome,
    parse_matrix,
    validate_tract_weights,
)
from cdonbd_lib.app.io.formats import Source
from cdonbd_lib.app.io.limits import COLUMNS_ADVICE, MAX_VALUES, MIN_REGIONS, check_cohort_size
from cdonbd_lib.app.io.options import REGIONS_FIRST, TIME_FIRST
from cdonbd_lib.datasets.atlas import Atlas, Names, infer_networks
from cdonbd_lib.datasets.cohort import apply_fisher_z, compute_pearson_matrix

MAX_SAMPLE_SCANS = 24  # small enough to fit in memory and to fail fast
MAX_SAMPLE_VALUES = 3_000_000


@dataclass(frozen=True)
class Orienter:
    """Orients the arrays of a cohort to one column per region."""

    atlas: Atlas | None  # `atlas`, `layout` and `values` are the user's options
    layout: str
    values: str
    region_counts: tuple[int, ...] = ()  # valid numbers of regions per file, once known
    default_layout: str | None = None  # for a file whose own layout cannot be inferred

    @property
    def first_column(self) -> int:
        """The 1-based start of the atlas's column range, or 0 if it has none."""
        return self.atlas.first_column if self.atlas else 0

    def fit_default_layout(self, sample: list[LabeledArray]) -> Orienter:
        """Return a copy whose `default_layout` is inferred from the time series in `sample`."""
        series = [array for array in sample if not _is_matrix(array)]
        layouts = list(map(self._infer_layout, series))
        ambiguous = [array for array, layout in zip(series, layouts, strict=True) if not layout]
        if len(ambiguous) > len(series) / 2:
            return replace(self, default_layout=infer_shared_layout(ambiguous))
        unique_layouts = set(filter(None, layouts))
        return replace(self, default_layout=unique_layouts.pop()) if len(unique_layouts) == 1 else self

    def orient_sample(self, sample: list[LabeledArray]) -> list[LabeledArray]:
        """Orient the valid arrays of `sample`. Invalid ones are reported later, when all files are read."""
        arrays = []
        for array in sample:
            with suppress(CdonbdError):
                arrays.append(self.orient_array(array))
        return arrays

    def orient_array(self, array: LabeledArray) -> LabeledArray:
        """Classify `array` as a matrix or time series, and return it with one column per region."""
        if matrix := parse_matrix(array):
            if self.values == "series":
                raise CdonbdError('the array is a connectivity matrix, which conflicts with values="series"')
            return self.select_region_columns(matrix)
        check_not_matrix(array)
        if self.values in ("r", "z") or array.values:
            raise CdonbdError(f"the {array.shape_text} array is not a symmetric matrix, which `values` requires")
        if self._resolve_layout(array) == REGIONS_FIRST:
            array = array.transpose()
        return self.select_region_columns(array)

    def _resolve_layout(self, array: LabeledArray) -> str:
        if self.layout != "auto":
            if not array.layout and infer_layout_from_names(array) not in (None, self.layout):
                raise CdonbdError("the region names are on the axis that `layout` specifies as time")
            return array.layout or self.layout
        if layout := self._infer_layout(array):
            return layout
        if self.region_counts and len(array.data) not in self.region_counts and not self.first_column:
            return TIME_FIRST  # neither axis matches, which is later reported as an invalid number of regions
        raise _create_layout_error(array)

    def _infer_layout(self, array: LabeledArray) -> str | None:
        return infer_file_layout(array, () if self.first_column else self.region_counts, self.default_layout)

    def select_region_columns(self, array: LabeledArray) -> LabeledArray:
        """Select the atlas's column range from a multi-atlas file, or else drop the nuisance columns."""
        width = array.data.shape[1]
        regions = self.atlas.regions if self.atlas else ()
        start = self.first_column - 1
        stop = start + len(regions)
        if self.first_column and width > len(regions) and width >= stop:
            return replace(array, data=array.select_regions(np.arange(start, stop)), columns=())
        if nuisance_indices := find_nuisance_columns(array.columns, regions):
            region_indices = np.delete(np.arange(width), nuisance_indices)
            array = replace(
                array,
                data=array.select_regions(region_indices),
                columns=tuple(array.columns[index] for index in region_indices),
                nuisance=array.nuisance + tuple(array.columns[index] for index in nuisance_indices),
            )
        return replace(array, columns=deduplicate_names(array.columns))


class FileSchema(NamedTuple):
    """The properties that the files of a cohort share."""

    orienter: Orienter
    header: Names
    atlas: Atlas  # all regions of the files, including those that a saved model omits


class Scans:
    """Accumulator for the scans of a cohort, with one row per source.

    A connectome is zero in the regions without signal, and entirely zero if its row is in `problems`.
    """

    def __init__(self, n_scans: int, schema: FileSchema, atlas: Atlas, has_structural: bool) -> None:
        self.orienter, self.header, self.file_atlas = schema
        self.atlas = atlas
        self.region_indices = [self.file_atlas.regions.index(region) for region in atlas.regions]
        n_regions = len(atlas.regions)
        self.connectomes = np.zeros((n_scans, n_regions, n_regions))
        self.has_signal = np.zeros((n_scans, n_regions), bool)
        self.is_overridden = np.zeros(n_scans, bool)  # whether `values` contradicts the inferred scale
        self.volume_counts = np.zeros(n_scans, int)  # 0 for a matrix
        self.censored_counts = np.zeros(n_scans, int)
        self.series: dict[int, FloatArray] = {}  # stored until their total size exceeds MAX_VALUES
        self.n_series_values = 0
        self.problems: dict[int, Problem] = {}
        self.structural = np.full((n_scans if has_structural else 0, n_regions, n_regions), np.nan)
        self.nuisance_columns: dict[str, None] = {}  # ordered sets of the names of dropped columns
        self.unlisted_columns: dict[str, None] = {}

    def add_scan(self, row: int, array: LabeledArray) -> None:
        """Validate `array`, and store its connectome and any time series at `row`."""
        oriented = self.orienter.orient_array(array)
        regions = self.atlas.regions
        if not regions:  # no array of the sample could be oriented
            raise _create_layout_error(array)
        data = self._align_to_atlas(oriented, array)
        if oriented.is_matrix:
            matrix = replace(oriented, data=data)
            z, has_signal, self.is_overridden[row] = convert_matrix_to_connectome(matrix, regions, self.orienter.values)
        else:
            series, has_signal = clean_series(data, regions)
            z = apply_fisher_z(compute_pearson_matrix(series if has_signal.all() else series[:, has_signal]))
            check_not_collinear(z)
            self.volume_counts[row] = len(series)
            self.censored_counts[row] = len(data) - len(series)
            self.n_series_values += series.size
            if self.n_series_values <= MAX_VALUES:
                self.series[row] = series.astype(np.float32)
        self.has_signal[row] = has_signal
        self.connectomes[row][np.outer(has_signal, has_signal)] = z.ravel()

    def add_structural(self, row: int, source: Source) -> None:
        """Validate the tract weights of `source`, which must have the same regions, and store them at `row`."""
        try:
            array = source()
            matrix = parse_matrix(array, accept_any_square=True)
            if not matrix:
                raise CdonbdError(f"the {array.shape_text} array is not a region-by-region matrix")
            oriented = self.orienter.select_region_columns(matrix)
            self.structural[row] = validate_tract_weights(self._align_to_atlas(oriented, array))
        except FatalError:
            raise
        except CdonbdError as error:
            raise type(error)(f"invalid structural connectome: {error}") from None

    def find_shared_regions(self, rows: IntArray) -> IntArray:
        """Return the indices of the regions that have a signal in all `rows`."""
        return np.flatnonzero(self.has_signal[rows].all(axis=0))

    def _align_to_atlas(self, array: LabeledArray, original: LabeledArray) -> FloatArray:
        """Return the data in atlas order, with NaN for the regions that are missing from the file."""
        self.nuisance_columns |= dict.fromkeys(array.nuisance)
        names = array.columns
        width = array.data.shape[1]
        indices = find_column_indices(names, width, self.file_atlas, self.header)
        if indices is None:
            raise CdonbdError(self._describe_invalid_width(width, original, array.is_matrix))
        if names:
            self.unlisted_columns |= dict.fromkeys(compress(names, ~np.isin(range(width), indices)))
        order = np.array(indices)[self.region_indices]
        data = array.select_regions(order)
        data[:, order == ABSENT] = np.nan
        if array.is_matrix:
            data[order == ABSENT] = np.nan
        return data

    def _describe_invalid_width(self, width: int, array: LabeledArray, is_matrix: bool) -> str:
        counts = self.orienter.region_counts
        atlas = self.orienter.atlas
        message = f"the scan has {width} regions (shape {array.shape_text}), expected {' or '.join(map(str, counts))}"
        is_layout_certain = is_matrix or array.layout or infer_layout_from_names(array)
        if not is_layout_certain and set(array.data.shape) & set(counts):
            return f"{message}; if the regions are on the other axis, pass `layout`"
        if atlas and atlas.name and not atlas.first_column and width > max(counts):
            return f"{message}; if the file concatenates several atlases, {COLUMNS_ADVICE.format(atlas.name)}"
        return message


def read_scans(
    sources: Sequence[Source], structural_sources: Mapping[int, Source], atlas: Atlas | None, layout: str, values: str
) -> Scans:
    """Read and validate all sources, the structural ones by row. Errors of single scans go to `Scans.problems`."""
    check_cohort_size(len(sources), len(atlas.regions) if atlas else MIN_REGIONS)
    with np.errstate(all="ignore"):  # NaN and overflow are reported per file
        sample = _read_sample(sources)
        schema = _resolve_schema(sample, atlas, layout, values) if atlas else _infer_schema(sample, layout, values)
        if not atlas or not atlas.full:  # a saved model's atlas has `full` set if it uses a subset of the regions
            atlas = schema.atlas
        check_cohort_size(len(sources), len(atlas.regions) or MIN_REGIONS)
        scans = Scans(len(sources), schema, atlas, bool(structural_sources))
        for row, source in enumerate(ProgressBar(sources, "Reading scans")):
            try:
                scans.add_scan(row, source())
                if row in structural_sources:
                    scans.add_structural(row, structural_sources[row])
            except FatalError:
                raise
            except CdonbdError as error:
                scans.problems[row] = Problem.from_error(row, error)
    return scans


def _read_sample(sources: Sequence[Source]) -> list[LabeledArray]:
    """Read a strided sample of `sources`, since tables are often sorted by group or site."""
    stride = max(1, len(sources) // MAX_SAMPLE_SCANS)
    arrays = []
    for row in sorted(range(len(sources)), key=lambda row: row % stride):
        try:
            arrays.append(sources[row]())
        except FatalError:
            raise
        except CdonbdError:
            continue
        if len(arrays) == MAX_SAMPLE_SCANS or sum(array.data.size for array in arrays) > MAX_SAMPLE_VALUES:
            break
    return arrays


def _resolve_schema(sample: list[LabeledArray], user_atlas: Atlas, layout: str, values: str) -> FileSchema:
    """Determine the schema of files that are in `user_atlas`."""
    atlas = restore_full_atlas(user_atlas)
    orienter = Orienter(atlas, layout, values, get_region_counts(atlas)).fit_default_layout(sample)
    header = find_common_header([array.columns for array in orienter.orient_sample(sample)])
    # An atlas that only numbers its regions takes their names from the files.
    is_unnamed = parse_region_numbers(atlas.regions) and not user_atlas.first_column and not user_atlas.full
    if is_unnamed and len(header) == len(atlas.regions) and not parse_region_numbers(header):
        atlas = replace(atlas, regions=header, networks=atlas.networks or infer_networks(header))
    return FileSchema(orienter, header, atlas)


def _infer_schema(sample: list[LabeledArray], layout: str, values: str) -> FileSchema:
    """Infer the schema, including the atlas, from `sample`."""
    orienter = Orienter(None, layout, values).fit_default_layout(sample)
    widths = [array.data.shape[1] for array in orienter.orient_sample(sample)]
    if not widths:
        return FileSchema(orienter, (), Atlas("", ()))
    # The modal width determines the layout of further files, whose headers are then included.
    width = mode(widths)
    headers = [array.columns for array in replace(orienter, region_counts=(width,)).orient_sample(sample)]
    header = find_common_header(headers)
    if not width <= len(header) < 1.25 * width:  # the header came from files of another atlas
        header = find_common_header([names for names in headers if len(names) == width])
    atlas = infer_atlas(header, width)
    return FileSchema(replace(orienter, region_counts=get_region_counts(atlas)), header, atlas)


def _is_matrix(array: LabeledArray) -> bool:
    try:
        return parse_matrix(array) is not None
    except CdonbdError:
        return True


def _create_layout_error(array: LabeledArray) -> AmbiguousInputError:
    return AmbiguousInputError(
        f"the time axis of the {array.shape_text} array is ambiguous: "
        f'pass layout="{TIME_FIRST}" or layout="{REGIONS_FIRST}"'
    )
