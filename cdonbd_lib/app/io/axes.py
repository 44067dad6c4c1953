"""Inference of an array's time axis, and mapping of its columns to atlas regions."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import mode

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.atlas import normalize_name
from cdonbd_lib.app.io.base import LabeledArray
from cdonbd_lib.app.io.limits import MAX_REGIONS
from cdonbd_lib.app.io.options import REGIONS_FIRST, TIME_FIRST
from cdonbd_lib.datasets.atlas import BUILTIN_ATLASES, Atlas, Names, infer_networks

Indices = tuple[int, ...]

TIME_FIRST_FILE_NAME = re.compile(r"roisignals|\.1d$|_timeseries\.tsv|dr_stage1")  # DPABI, AFNI, BIDS, FSL
MIN_RELIABILITY_GAP = 0.4  # between the two axes; the region axis scores near 1, and the time axis near 0
ABSENT = -1  # column index of a region that is missing from a file
AAL_FIRST_CODE = 2001  # AAL's codes, as in ABIDE's headers, increase in atlas order
NUISANCE_NAME = re.compile(  # names from fMRIPrep, CONN and common use, without punctuation
    r"(mean)?(globalsignal|global|globalmean|gs|csf|csfwm|wm|whitematter|gr[ae]ymatter|(trans|rot)[xyz])"
    r"(signal)?(derivative1)?(power2)?|framewisedisplacement|fd|(std)?dvars|rmsd|background"
    r"|([atcw]compcor|cosine|motionoutlier|nonsteadystateoutlier|aromamotion)\d*"
    r"|effectof.+|realignment|scrubbing|qctimeseries|censor(ed)?|outliers?"
)

# Layout inference. The functions return None if the evidence is inconclusive.


def infer_layout_from_names(array: LabeledArray) -> str | None:
    """Infer the layout if exactly one axis is labeled with region names."""
    has_named_columns = has_region_names(array.columns)
    if has_named_columns == has_region_names(array.rows):
        return None
    return TIME_FIRST if has_named_columns else REGIONS_FIRST


def infer_file_layout(array: LabeledArray, region_counts: tuple[int, ...], default: str | None) -> str | None:
    """Infer the layout from the format, the labels or the valid `region_counts`, and fall back to `default`."""
    if layout := array.layout or infer_layout_from_names(array):
        return layout
    if array.source_name.endswith(".1d") and array.columns and not array.rows:  # ABIDE's header of region codes
        return TIME_FIRST
    height, width = array.data.shape
    if (height in region_counts) == (width in region_counts):
        return default
    if width in region_counts:
        return TIME_FIRST
    # A scan of another atlas can have as many volumes as this atlas has regions.
    if default != REGIONS_FIRST and _has_temporal_rows(array.data):
        return TIME_FIRST
    return REGIONS_FIRST


def infer_shared_layout(arrays: list[LabeledArray]) -> str | None:
    """Infer one layout for all `arrays` from their correlation structure, shapes and file names."""
    shapes = [array.data.shape for array in arrays]
    height, width = mode(shapes)
    modal_scans = [array.data for array in arrays if array.data.shape == (height, width)]
    if layout := infer_layout_from_networks(modal_scans):
        return layout
    n_heights, n_widths = (len(set(sizes)) for sizes in zip(*shapes, strict=True))
    if max(n_heights, n_widths) > 2 * min(n_heights, n_widths):  # scans differ in length
        return TIME_FIRST if n_heights > n_widths else REGIONS_FIRST
    is_conventional = height > width or all(TIME_FIRST_FILE_NAME.search(array.source_name) for array in arrays)
    return TIME_FIRST if is_conventional and not _has_temporal_rows(modal_scans[0].T) else None


def infer_layout_from_networks(scans: list[FloatArray]) -> str | None:
    """Infer the layout under which `scans`, all of one shape, share their correlation structure."""
    gap = _compute_split_half_reliability(scans) - _compute_split_half_reliability([scan.T for scan in scans])
    if abs(gap) < MIN_RELIABILITY_GAP:
        return None
    return TIME_FIRST if gap > 0 else REGIONS_FIRST


def _compute_split_half_reliability(scans: list[FloatArray]) -> float:
    """Correlate the mean column correlations of two halves of `scans`, after removing the mean at each lag.

    Subjects share their networks, so the result is near 1 if the columns are regions, and near 0 if they are volumes.
    """
    if len(scans) < 4 or scans[0].shape[1] < 8:
        return 0.0
    halves = []
    for half in (scans[::2], scans[1::2]):
        mean = np.mean([_correlate_columns(scan) for scan in half], axis=0)
        diagonals = map(mean.diagonal, range(1, len(mean)))
        halves.append(np.concatenate([diagonal - diagonal.mean() for diagonal in diagonals]))
    return float(halves[0] @ halves[1] / (np.prod(np.linalg.norm(halves, axis=1)) + 1e-300))


def _has_temporal_rows(data: FloatArray) -> bool:
    """Return whether each column has its own baseline, as in raw signals, or adjacent rows are autocorrelated.

    The result is only used to rule out a layout, so a false positive causes an error and never a transposed scan.
    """
    data = _impute_missing(data)
    if data.mean(axis=0).std() > 5 * data.std(axis=0).mean():
        return True
    row_autocorrelation = np.quantile(_correlate_columns(data.T).diagonal(1), 0.1)
    column_autocorrelation = np.quantile(_correlate_columns(data).diagonal(1), 0.1)
    return bool(row_autocorrelation > np.maximum(column_autocorrelation, 0) + 0.1)


def _correlate_columns(data: FloatArray) -> FloatArray:
    """Correlate the columns of `data` after removing the row and column means."""
    data = _impute_missing(data)
    centered = data - data.mean(axis=0) - data.mean(axis=1, keepdims=True) + data.mean()
    centered = centered[:, :400]  # sufficient for any scan length
    centered /= np.linalg.norm(centered, axis=0) + 1e-300
    return centered.T @ centered


def _impute_missing(data: FloatArray) -> FloatArray:
    """Impute zeros and NaN from row and column means, since censored volumes and uncovered regions would dominate."""
    masked = np.ma.masked_where(~np.isfinite(data) | (data == 0), data)
    grand_mean = masked.mean() if masked.count() else 0.0
    column_means = masked.mean(axis=0).filled(grand_mean)
    row_means = masked.mean(axis=1, keepdims=True).filled(grand_mean)
    return np.where(masked.mask, column_means + row_means - grand_mean, data)


# Header analysis. The results are cached, because the files of a cohort mostly share one header.


@lru_cache(maxsize=16)
def has_region_names(labels: Names) -> bool:
    """Return False for `labels` that could also index volumes: 0, 1, 2; V1, V2; timestamps."""
    stems = {re.sub(r"[\d\W_]", "", label.casefold()) for label in labels}
    return len(stems) > 1 or any(re.search("roi|region|parcel|label|node|power", stem) for stem in stems)


@lru_cache(maxsize=16)
def parse_region_numbers(names: Names) -> tuple[int, ...]:
    """Parse the numbers of `names` that differ in nothing else, such as ROI_7 and ROI_9. Otherwise return ()."""
    matches = [match for name in names if (match := re.fullmatch(r"(\D*)(\d{1,9})(?:\.0+)?(\D*)", name))]
    if len(matches) < len(names) or len({(match[1].casefold(), match[3]) for match in matches}) != 1:
        return ()
    return tuple(int(match[2]) for match in matches)


def _is_consecutive(names: Names) -> bool:
    """Return whether the numbers in `names`, in any order, are consecutive from 0 or 1."""
    numbers = sorted(parse_region_numbers(names))
    offsets = {number - index for index, number in enumerate(numbers)}
    return offsets in ({0}, {1})


def _sort_by_number(names: Names) -> Names:
    return tuple(name for _, name in sorted(zip(parse_region_numbers(names), names, strict=True)))


@lru_cache(maxsize=16)
def _normalize_names(names: Names) -> frozenset[str]:
    return frozenset(map(normalize_name, names))


def _count_shared(names: Names, other_names: Names) -> int:
    return len(_normalize_names(names) & _normalize_names(other_names))


@lru_cache(maxsize=16)
def find_nuisance_columns(names: Names, regions: Names) -> Indices:
    """Return the indices of the nuisance signals in `names`, except those that the atlas lists in `regions`."""
    return tuple(
        index
        for index, key in enumerate(map(normalize_name, names))
        if NUISANCE_NAME.fullmatch(key) and key not in _normalize_names(regions)
    )


def find_common_header(headers: Sequence[Names]) -> Names:
    """Return the most frequent header, preferring names to counters, extended by regions that other files have."""
    valid_headers = [names for names in headers if names and "" not in names]
    if not valid_headers:
        return ()
    common = mode([names for names in valid_headers if not _is_consecutive(names)] or valid_headers)
    similar_headers = [names for names in valid_headers if _count_shared(names, common) > len(common) / 2]
    key_counts = Counter(key for names in similar_headers for key in _normalize_names(names))
    # A name that occurs in one file only is probably a typo, unless that file also has all the other names.
    region_keys = {key for key, count in key_counts.items() if count > 1} | _normalize_names(common)
    complete_headers = [names for names in similar_headers if _normalize_names(names) >= region_keys]
    if complete_headers and len(region_keys) > len(common):
        return min(complete_headers, key=len)
    name_by_key = {normalize_name(name): name for names in similar_headers for name in names}
    missing_keys = region_keys - _normalize_names(common)
    return common + tuple(name for key, name in name_by_key.items() if key in missing_keys)


def infer_atlas(header: Names, n_regions: int) -> Atlas:
    """Infer an atlas from the common `header` of the files, or number `n_regions` regions if there is none."""
    if not header or (_is_consecutive(header) and header[0][0].isdigit()):
        return Atlas("", tuple(f"region {index + 1}" for index in range(len(header) or n_regions)))
    if name := {90: "aal90", 264: "power264"}.get(len(header)):
        builtin = BUILTIN_ATLASES[name]()
        if _normalize_names(builtin.regions) == _normalize_names(header):
            return builtin
    if _is_consecutive(header):
        header = _sort_by_number(header)
    return Atlas("", header, networks=infer_networks(header))


# Mapping of columns to regions


def get_region_counts(atlas: Atlas) -> tuple[int, ...]:
    """Return the valid numbers of columns for a file of `atlas` without region names."""
    if atlas.name == "aal90":
        return 90, 116
    n_regions = len(atlas.regions)
    max_label = max(atlas.labels, default=0)
    # HALFpipe writes a column for every integer up to the largest label.
    has_gaps = n_regions < max_label <= MAX_REGIONS and min(atlas.labels) > 0
    return (n_regions, max_label) if has_gaps else (n_regions,)


@lru_cache(maxsize=16)
def find_column_indices(names: Names, width: int, atlas: Atlas, common_header: Names) -> Indices | None:
    """Return the column index of each region of `atlas` in a file with `width` columns, or `ABSENT`.

    `names` is the header of this file, and `common_header` that of the cohort. Return None if the columns can only be
    matched by order and `width` is invalid.
    """
    if "" in names:
        raise CdonbdError(f"region {names.index('') + 1} has no name")
    regions = atlas.regions
    n_regions = len(regions)
    is_valid_width = width in get_region_counts(atlas)
    positions = tuple(label - 1 for label in atlas.labels) if width > n_regions else tuple(range(n_regions))
    if not names:
        return positions if is_valid_width else None

    if _is_consecutive(names):
        if is_valid_width and _count_shared(names, regions) < n_regions:
            selected_names = tuple(map(_sort_by_number(names).__getitem__, positions))
            return _match_names(selected_names, names, names, allow_extra=True)
        # A longer counter belongs to another atlas, and so does a shorter one that all files share.
        if not is_valid_width and width > n_regions and (not atlas.name or parse_region_numbers(regions)):
            return None
        if width < n_regions and names == common_header:
            return _match_other_labels(names, atlas, common_header)

    if _count_shared(names, regions) >= n_regions / 2:
        return _match_names(regions, names, common_header, allow_extra=bool(atlas.name))
    unprefixed = tuple(name.partition(".")[2] for name in names)  # CONN writes atlas.Name
    if _count_shared(unprefixed, regions) >= n_regions / 2:
        return _match_names(regions, unprefixed, unprefixed, allow_extra=bool(atlas.name))
    return _match_other_labels(names, atlas, common_header)


def _match_other_labels(names: Names, atlas: Atlas, common_header: Names) -> Indices | None:
    """Return the column indices for a header whose `names` are not the region names of `atlas`."""
    n_regions = len(atlas.regions)

    # The header may contain the codes of the atlas, such as ROI_2001 for label 2001.
    file_codes = tuple(map(str, parse_region_numbers(names)))
    atlas_codes = tuple(map(str, parse_region_numbers(atlas.regions) or atlas.labels))
    atlas_has_codes = atlas_codes and not _is_consecutive(atlas_codes)
    if atlas_has_codes and _count_shared(file_codes, atlas_codes) >= n_regions / 2:
        common_codes = tuple(map(str, parse_region_numbers(common_header)))
        return _match_names(atlas_codes, file_codes, common_codes, allow_extra=True)

    # Otherwise the cohort's labels map to the regions by order, so their number must be valid.
    labels = common_header if _count_shared(names, common_header) >= len(names) / 2 else names
    if len(labels) not in get_region_counts(atlas):
        return None
    has_aal_codes = atlas.name == "aal90" and min(parse_region_numbers(labels), default=0) == AAL_FIRST_CODE
    if _is_consecutive(labels) or has_aal_codes:
        return _match_names(_sort_by_number(labels)[:n_regions], names, labels, allow_extra=len(labels) > n_regions)

    # Labels of the same type as the atlas's (codes or names) must equal them. Others must only agree across files.
    both_codes = file_codes and (atlas_has_codes or atlas.image)
    both_names = not file_codes and not parse_region_numbers(atlas.regions)
    if both_codes or both_names:
        labels = atlas.regions
    elif len(common_header) == len(names):
        labels = common_header
    return _match_names(labels[:n_regions], names, common_header, allow_extra=False)


def _match_names(regions: Names, names: Names, common_header: Names, allow_extra: bool) -> Indices:
    """Return the index in `names` of each of `regions`, or `ABSENT`.

    Extra columns are ignored only if `allow_extra` is set and they cannot be misspellings of the missing regions.
    """
    index_by_key = {normalize_name(name): index for index, name in enumerate(names)}
    missing = [region for region in regions if normalize_name(region) not in index_by_key]
    extra = [name for name in names if normalize_name(name) not in _normalize_names(regions)]
    if allow_extra and _count_shared(common_header, regions) == len(regions):  # its other names are then no typos
        extra = [name for name in extra if normalize_name(name) not in _normalize_names(common_header)]
    if extra and (missing or not allow_extra):
        detail = f", missing {missing[0]}" if missing else ""
        raise CdonbdError(f"the names of the regions do not match: unexpected {extra[0]}{detail}")
    return tuple(index_by_key.get(normalize_name(region), ABSENT) for region in regions)
