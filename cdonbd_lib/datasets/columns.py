"""Classification of the columns of a participants table."""

import re

import pandas as pd

from cdonbd_lib._utils.text import split_words

COVARIATE_KEYWORDS = {  # covariate -> words that make a header an ambiguous match, which the user must resolve
    "age": {"age"},
    "sex": {"sex", "gender"},
    "mean_fd": {"fd", "meanfd", "framewise", "motion", "movement", "rms", "displacement"},
    "site": {"site", "scanner", "centre", "center"},
}
CONFOUND_KEYWORDS = set.union(  # words in the header of a likely confound, as opposed to a symptom or a treatment
    *COVARIATE_KEYWORDS.values(),
    {"dvars", "tr", "volumes", "coil", "eye", "eyes", "education", "edu", "iq", "fiq", "handedness", "bmi", "smoking"},
)
ID_WORDS = {"id", "mrn", "uid", "eid", "rid", "subjid", "imageuid", "scanid"}
MIN_ID_COUNT = 8  # fewer integers can resemble ids by chance
MAX_CATEGORY_CODES = 20  # distinct integers in a categorical column


def is_coded(values: pd.Series) -> bool:
    """Return whether `values` are a few integers that many subjects share.

    Treating them as categories loses no information, even if they are a measure.
    """
    return not (values.dropna() % 1).any() and 1 < values.nunique() <= min(MAX_CATEGORY_CODES, len(values) / 4)


def is_counter(values: pd.Series) -> bool:
    """Return whether `values` are ids or row numbers: by name, or as unique monotonic or consecutive integers."""
    observed = values.dropna()
    is_monotonic = observed.is_monotonic_increasing or observed.is_monotonic_decreasing
    is_sequential = is_monotonic or observed.max() - observed.min() < len(observed)
    is_index = len(observed) >= MIN_ID_COUNT and observed.is_unique and is_sequential and not (observed % 1).any()
    return is_index or _is_id_header(values.name)


def repeats_ids(values: pd.Series, participants: pd.DataFrame) -> bool:
    """Return whether `values`, one per row of `participants`, are the numbers in its ids, under any header."""
    if (values % 1).any():
        return False
    observed = values[~participants["participant_id"].duplicated().to_numpy()].dropna()
    if len(observed) < MIN_ID_COUNT or not observed.is_unique:
        return False
    id_columns = participants[list(filter(_is_id_header, participants.columns))]
    numbers = re.findall(r"\d+", id_columns.to_csv(header=False, index=False))
    return bool(observed.isin(list(map(float, numbers))).mean() > 0.9)


def _is_id_header(header: object) -> bool:
    return not ID_WORDS.isdisjoint(split_words(str(header)))
