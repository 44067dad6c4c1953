"""The scans and subjects that are not in an adjusted result, with the reason for each."""

from collections.abc import Iterable

import pandas as pd

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.cohort import EXCLUSION_COLUMNS
from cdonbd_lib.evaluation.task import BinaryTask


def list_exclusions(tasks: Iterable[BinaryTask]) -> pd.DataFrame:
    """Return a row per invalid scan, unmatched subject or file, unselected subject and incomplete subject."""
    tables = []
    for task in tasks:
        adjustment = task.adjustment
        is_missing = adjustment.table[adjustment.names].isna().set_axis(adjustment.headers, axis=1)
        problems = [f"missing covariate: {', '.join(is_missing.columns[row])}" for row in is_missing.to_numpy(bool)]
        subjects = task.participants.iloc[task.first_scan_indices].assign(file="", problem=problems)
        tables += [task.cohort.excluded, task.cohort.omitted, subjects[is_missing.any(axis=1).to_numpy()]]
    exclusions = pd.concat(table.reindex(columns=EXCLUSION_COLUMNS).astype(object) for table in tables)
    return exclusions.fillna("").drop_duplicates(ignore_index=True)


def describe_exclusions(task: BinaryTask) -> str:
    """Return a sentence with the number of excluded subjects in each group, or "" if no subject is excluded."""
    exclusions = list_exclusions([task])
    included_ids = task.participants["participant_id"].iloc[task.first_scan_indices[task.adjustment.complete_cases]]
    exclusions = exclusions[~exclusions["participant_id"].isin(["", *included_ids])]
    group_sizes = exclusions.drop_duplicates("participant_id")["group"].value_counts()
    counts = {f"in {task.format_group(group)}": group_sizes.get(group, 0) for group in (task.positive, task.negative)}
    if "" in group_sizes:
        counts["without a group"] = group_sizes[""]
    if not any(counts.values()):
        return ""
    phrases = [f"{count} {group}" for group, count in counts.items()]
    return f"Subjects excluded for a missing or invalid scan or a missing covariate: {format_list(phrases)}."
