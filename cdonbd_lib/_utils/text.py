"""Formatting and splitting of plain text."""

import re


def format_list(names: list[str], max_count: int = 8) -> str:
    """Join `names` as "a, b and c". Two or more names beyond `max_count` are replaced by their count."""
    if len(names) > max_count + 1:
        names = [*names[:max_count], f"{len(names) - max_count} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def split_words(text: str) -> list[str]:
    """Split `text` into case-folded words and numbers: "meanRMS_2" gives ["mean", "rms", "2"]."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def format_duration(seconds: float) -> str:
    """Format an estimated duration, in minutes from 90 s up and otherwise to the nearest 5 s."""
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(5 * round(seconds / 5), 5)} s"
