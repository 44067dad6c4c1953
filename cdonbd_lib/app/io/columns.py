"""Identification of a table's id, group and covariate columns, and parsing of their cells."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.text import split_words
from cdonbd_lib.app.io.sheets import NAN_MARKERS, is_text, parse_numbers

ID = "participant_id"
GROUP = "group"
FILE = "file"
STRUCTURAL = "structural_file"
COVARIATES = ("family_id", "age", "sex", "mean_fd", "site", "volumes", "tr")

HEADER_ALIASES = {  # canonical name -> aliases after `normalize_header`, in order of preference
    "participant_id": "participantid participant subjectid subject subid subjid srcsubjectid patientid id subj sub",
    "group": "group diagnosis dxgroup dx",
    "file": "file filename filepath path",
    "structural_file": "structuralfile",
    "family_id": "familyid family famid fid familynumber familycode",
    "age": "age ageyears ageyrs agey ageinyears ageatscan scanage currentage interviewage agemonths ageinmonths "
    "ageweeks agedays alter edad âge",
    "sex": "sex gender geschlecht sexe sexo",
    "mean_fd": "meanfd meanfdmm fdmean funcmeanfd meanfdpower meanfdjenkinson meanframewisedisplacement fd motion "
    "framewisedisplacement meanframewise meanrms meanmotion headmotion",
    "site": "site siteid sitename scanner scannerid scannerserialnumber centre center",
    "volumes": "volumes nvolumes numvolumes nvols timepoints ntimepoints",
    "tr": "tr repetitiontime trs trsec trms",
}

MISSING_MARKERS = NAN_MARKERS - {"none"}  # "none" is a valid category
MISSING_MARKERS |= {"unknown", "missing", "not reported", "not available", "unk", "-999", "-9999", "-99999"}
SENTINEL_VALUES = (-9, -99, -999, -9999, -99999, 99, 999, 9999, 99999)
PLAIN_NUMBER_LINES = re.compile(r"(?:(?:-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:e[-+]\d+)?)?(?:\n|\Z))*+", re.ASCII)
MAX_AGE_YEARS = 120
MAX_MEAN_FD_MM = 9
UNITS_PER_YEAR = {
    "years": 1,
    "months": 12,
    "month": 12,
    "mos": 12,
    "weeks": 52.18,
    "week": 52.18,
    "days": 365.25,
    "day": 365.25,
}
SEX_ALIASES = {
    **dict.fromkeys(("f", "female", "woman", "w", "girl", "weiblich", "femme"), "F"),
    **dict.fromkeys(("m", "male", "man", "boy", "männlich", "homme"), "M"),
    **dict.fromkeys(("other", "o", "x", "diverse", "intersex", "nonbinary", "non-binary"), "other"),
}


def normalize_header(text: str) -> str:
    """Casefold `text`, and remove everything except letters and digits."""
    return re.sub(r"[\W_]", "", text.casefold())


def find_named_columns(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the cells of `header` that equal `name` after normalization."""
    return [index for index, cell in enumerate(header) if normalize_header(cell) == normalize_header(name)]


def find_aliased_columns(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the cells of `header` that are aliases of the canonical `name`, best first."""
    keys = list(map(normalize_header, header))
    return [keys.index(alias) for alias in HEADER_ALIASES[name].split() if alias in keys]


def parse_column(cells: pd.Series, age_label: str, decimal_mark: str) -> pd.Series:
    """Parse `cells` according to their column name. A missing id, group or file is "", and any other value NaN.

    `age_label` is the description and the header of the age column, which may specify a unit.
    """
    match cells.name:
        case "participant_id":
            return normalize_spelling(cells).where(is_observed, "")
        case "group":
            return _parse_categories(cells).fillna("")
        case "file":
            return cells.where(is_observed, "")
        case "structural_file":
            return cells.where(is_observed)
        case "family_id" | "site":
            return _parse_categories(cells)
        case "sex":
            return _parse_sex(cells)
        case "age":
            return _parse_age(cells, age_label)
        case "mean_fd":
            return _parse_motion(cells)
    return parse_numbers_or_text(cells, decimal_mark)


def normalize_spelling(cells: pd.Series) -> pd.Series:
    """Map variants in case, whitespace or a final period to the most frequent spelling, and "1.0" to "1"."""
    cells = cells.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    spelling_by_key: dict[str, str] = {}
    replacements = {}
    for cell, _ in Counter(cells).most_common():
        key = "".join(normalize("NFKC", cell).casefold().split()).rstrip(".")
        replacements[cell] = spelling_by_key.setdefault(key, normalize("NFC", cell))
    return cells.map(replacements)


def is_observed(cells: pd.Series) -> pd.Series:
    """Return a mask of the `cells` that are not missing-value markers."""
    return ~cells.str.casefold().isin(MISSING_MARKERS)


def _parse_categories(cells: pd.Series) -> pd.Series:
    return normalize_spelling(cells).where(is_observed).mask(_is_sentinel(parse_numbers(cells)))


def detect_decimal_mark(cells: Iterable[str]) -> str:
    """Return "." or "," if numbers such as 0,25 or 1.200.000 determine it, and otherwise "". 1,234 is ambiguous."""
    text = normalize("NFKC", "\n".join(cells))
    marks = [
        mark
        for mark, other in (".,", ",.")
        if re.search(
            rf"(?m)^-?((?![1-9]\d?\d?[{mark}]\d{{3}}$)[\d{other} ']+[{mark}]\d+|\d+([{other}]\d{{3}}){{2,}})$", text
        )
    ]
    return marks[0] if len(marks) == 1 else ""


def _parse_measurements(cells: pd.Series) -> pd.Series:
    """Parse floats, with NaN for text, infinity and sentinels."""
    values = parse_numbers(cells.tolist())
    values[np.isinf(values)] = np.nan
    values[_is_sentinel(values)] = np.nan
    return pd.Series(values, cells.index)


def _is_sentinel(values: FloatArray) -> BoolArray:
    """Return a mask of the missing-value codes, such as 999 or -9999, that are far from the other `values`."""
    is_sentinel = np.isin(values, SENTINEL_VALUES)
    low = np.fmin.reduce(values[~is_sentinel], initial=np.nan)  # NaN if there is no other value
    high = np.fmax.reduce(values[~is_sentinel], initial=np.nan)
    is_distant = (high > low) & ((values < 2 * low - high) | (values > 2 * high - low))  # by a full range
    is_negative = (low >= 0) & (values < 0)
    is_extreme = ~(low < -99) & (values <= -999)
    return is_sentinel & (is_distant | is_negative | is_extreme)


def is_mostly_numeric(cells: pd.Series) -> bool:
    """Return whether at least half of the observed `cells` are numbers or numeric ranges."""
    observed = _convert_ranges_to_midpoints(cells[is_observed(cells)])
    return 2 * sum(map(is_text, observed)) <= len(observed)


def _convert_ranges_to_midpoints(cells: pd.Series) -> pd.Series:
    """Replace a range such as "20-25" by its midpoint, and "36+" by "36"."""
    midpoints = cells.str.extract(r"^(\d+) *(?:-|–|to) *(\d+)$").astype(float).mean(axis=1)
    return cells.str.removesuffix("+").mask(midpoints.notna(), midpoints.astype(str))


def _parse_age(cells: pd.Series, label: str) -> pd.Series:
    """Parse ages, and convert them to years if `label` names another unit."""
    ages = _parse_measurements(_convert_ranges_to_midpoints(cells))
    ages = ages.where((ages >= 0) & ~ages.isin([999, 9999]))
    words = split_words(label)
    units_per_year = next((UNITS_PER_YEAR[word] for word in words if word in UNITS_PER_YEAR), 1)
    if words == ["interview", "age"] and (ages > MAX_AGE_YEARS).mean() > 0.1:  # the NIMH Data Archive uses months
        units_per_year = 12
    ages = ages / units_per_year
    # A median above the limit indicates an undeclared smaller unit, to which the limit does not apply.
    return ages if ages.median() > MAX_AGE_YEARS else ages.where(ages <= MAX_AGE_YEARS)


def _parse_motion(cells: pd.Series) -> pd.Series:
    values = _parse_measurements(cells)
    values = values.where((values >= 0) & ~values.isin(SENTINEL_VALUES))
    return values if values.median() >= MAX_MEAN_FD_MM else values.where(values < MAX_MEAN_FD_MM)


def _parse_sex(cells: pd.Series) -> pd.Series:
    """Map words to "F", "M" or "other". Numeric codes are preserved, since their meaning differs between studies.

    If a column mixes codes and words, only the more frequent type is retained.
    """
    sexes = _parse_categories(cells.map(lambda cell: SEX_ALIASES.get(cell.casefold().rstrip("."), cell)))
    sexes = sexes.mask(sexes.str.fullmatch(r"(?i)u|nr|-\d+|9+|777|888", na=False))
    is_code = sexes.str.fullmatch(r"\d+", na=False)
    is_word = ~is_code & (sexes != "other")
    majority = sexes[is_code if 2 * is_code.sum() > sexes.count() else is_word]
    return sexes.where(sexes.isin([*majority.value_counts().index[:2], "other"]))


def parse_numbers_or_text(cells: pd.Series, decimal_mark: str) -> pd.Series:
    """Parse `cells` as floats if that is lossless and unambiguous, and otherwise return them as text.

    "007" stays text, and so does "1,234" unless the decimal mark is known.
    """
    if decimal_mark != "," and PLAIN_NUMBER_LINES.fullmatch("\n".join(cells.tolist())):  # fast path for wide tables
        return _parse_measurements(cells)
    texts = cells.str.normalize("NFKC")
    decimal_mark = detect_decimal_mark(texts.tolist()) or decimal_mark
    thousands_separator = {"": "[ ']", ".": "[ ',]", ",": "[ '.]"}[decimal_mark]
    is_grouped = texts.str.fullmatch(rf"-?[1-9]\d?\d?({thousands_separator}\d{{3}})+([.,]\d+)?")
    texts = texts.mask(is_grouped, texts.str.replace(thousands_separator, "", regex=True))
    observed = texts[is_observed(cells)]
    is_number = observed.str.fullmatch(r"[-+−]?((0|[1-9]\d{0,14})?([.,]\d+)?([eE][-+]?\d+)?|[iI]nf(inity)?)")
    if not decimal_mark:
        is_number &= ~observed.str.fullmatch(r"-?[1-9]\d?\d?,\d{3}")
    non_numbers = set(observed[~is_number])
    # A few annotations such as "refused" or "<5" among many measurements do not make a column categorical.
    is_annotated = all(map(is_text, non_numbers)) and observed[is_number].nunique() > 3 * len(non_numbers)
    return _parse_measurements(texts) if not non_numbers or is_annotated else cells.where(is_observed)
