"""Selection of the groups to compare, and of the positive group in each pair."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list, split_words
from cdonbd_lib.datasets.cohort import Cohort, create_exclusion_table

MIN_GROUP_SIZE = 10  # subjects per group: one for each fold
MIN_TEST_GROUP_SIZE = 2  # subjects per group in the test set of a fitted model
MAX_GROUPS = 6
OUT_OF_SCOPE = "continuous targets and multi-class models are out of scope"

CONTROL_WORDS = (  # any of these words marks a group name as a control group
    "control controls healthy hc hcs nc cn hv td tdc tc ctl ctr ctrl ctrls cntrl typical typically neurotypical "
    "unaffected comparison kontrolle kontrollen gesund témoin témoins contrôle controle"
)
NON_CONTROL_WORDS = {"non", "not", "poor", "impulse", "disorder", "patient", "patients"}  # override CONTROL_WORDS
CONTROL_NAMES = {"0", "con", "normal", "no", "false", "negative", "cognitively normal", "no known disorder"}
BOOLEAN_VALUES = {"0", "1", "true", "false", "yes", "no", "y", "n", "t", "f"}
PATIENT_WORD = re.compile(
    r"(pa[tcz]ient|schizo|psycho[st]|bipolar|autis|depress).*|cases?|pat|pts?|affected|sz|scz|bd|asd|adhd|mdd|ad|mci"
)
SCAN_ENTITY = re.compile(  # BIDS entities, and their common spellings without a hyphen
    r"(?i)[_./-](?:(?:ses|run|task|acq|rec|dir|echo|ce|part|space|desc|atlas|seg)-[a-z0-9]+"
    r"|(?:ses|session|run|visit)[-_]?\d+)"
)


def select_groups(
    cohort: Cohort, groups: Sequence[str] | None = (), positive: str | None = "", min_group_size: int = MIN_GROUP_SIZE
) -> tuple[Cohort, list[tuple[str, str]]]:
    """Return `cohort` restricted to `groups` (by default all), and each pair of groups as (positive, negative).

    "SZ=strict+schizoaffective" merges groups, which `Cohort.merged_groups` records. The group `positive` is positive
    in all of its pairs, and a group with a control name is negative. Otherwise the earlier of `groups` is positive.
    Without `groups`, a group with a patient name is positive, and then the alphabetically later one, as in SZ vs BD.
    Each group needs `min_group_size` subjects.
    """
    if "group" not in cohort.participants:
        raise CdonbdError(f"{cohort.name} has no group column: specify one with `group_column`.")
    column = cohort.participants["group"].astype(str)
    available = sorted(set(column), reverse=True)
    groups = [groups] if isinstance(groups, str) else list(map(str, () if groups is None else groups))
    positive = "" if positive is None else str(positive)
    if not groups:
        check_categorical_groups(cohort.participants, cohort.headers)
    name_map = _build_name_map(groups or available, available)
    participants = cohort.participants.assign(group=column.map(name_map))
    names = _sort_groups(list(dict.fromkeys(name_map.values())), positive, available, is_user_order=bool(groups))
    problems = [] if positive or groups else list(_describe_unknown_positive(names, cohort.headers.get("group", "")))
    sizes = participants.groupby("group")["participant_id"].nunique()
    if undersized := [f"'{name}' has {sizes[name]}" for name in names if sizes[name] < min_group_size]:
        purpose = "Cross-validation" if min_group_size == MIN_GROUP_SIZE else "A test set"
        advice = " Select or merge groups with `groups`." if len(names) > 2 else ""
        problems.append(
            f"{purpose} requires at least {min_group_size} subjects per group: {', '.join(undersized)}.{advice}"
        )
    problems += _describe_split_subjects(participants.dropna(subset="group")["participant_id"])
    if problems:
        raise CdonbdError("\n".join(problems))

    is_selected = participants["group"].notna()
    unselected = create_exclusion_table(cohort.participants[~is_selected], "its group was not selected")
    merged_groups = _update_merged_groups(cohort.merged_groups, name_map)
    notes = [
        f"The group {name} consists of {format_list(members)}."
        for name, members in merged_groups.items()
        if members != cohort.merged_groups.get(name)
    ]
    if len(unselected):
        unselected_names = format_list(sorted(set(column[~is_selected])))
        notes.append(f"Groups not selected: {unselected_names} ({unselected['participant_id'].nunique():,} subjects).")
    cohort = replace(
        cohort,
        participants=participants,
        excluded=_rename_groups(cohort.excluded, name_map),
        omitted=_rename_groups(pd.concat([cohort.omitted, unselected], ignore_index=True), name_map),
        notes=(*cohort.notes, *notes),
        merged_groups=merged_groups,
    )
    if len(unselected):
        cohort = cohort.select(np.flatnonzero(is_selected))
    return cohort, list(combinations(names, 2))


def _describe_unknown_positive(names: list[str], header: str) -> Iterator[str]:
    """Yield a question if neither the group `names` nor their column's `header` identify the patients."""
    if all(map(str.isdecimal, names)) and "0" not in names:
        yield (
            f"The groups are the codes {', '.join(sorted(names))}, which do not identify the patients: "
            "specify the patients' code with `positive`."
        )
    elif _is_control(header) and {name.casefold() for name in names} <= BOOLEAN_VALUES:
        yield f"The column {header} seems to mark the controls: specify the patients' value with `positive`."


def _update_merged_groups(previous: dict[str, list[str]], name_map: dict[str, str]) -> dict[str, list[str]]:
    """Map each merged or renamed group to its names in the original table, resolving the `previous` merges."""
    members_by_name: dict[str, list[str]] = defaultdict(list)
    for member, name in name_map.items():
        members_by_name[name] += previous.get(member, [member])
    return {name: members for name, members in members_by_name.items() if members != [name]}


def _rename_groups(exclusions: pd.DataFrame, name_map: Mapping[str, str]) -> pd.DataFrame:
    """Apply `name_map` to the groups of an exclusion table, whose spelling has not been normalized."""
    by_key = {name.casefold(): selected for name, selected in name_map.items()}
    return exclusions.assign(group=[by_key.get(str(name).casefold(), name) for name in exclusions["group"]])


def _describe_split_subjects(ids: pd.Series) -> Iterator[str]:
    """Yield a message if two ids differ only in an entity such as ses or run, so that one subject counts as two."""
    ids = ids.astype(str).drop_duplicates()
    subjects = ids.str.replace(SCAN_ENTITY, "", regex=True)
    subjects = subjects[subjects.str.contains(r"(?i)\d|sub-") & subjects.duplicated(keep=False)]
    if len(subjects):
        first, second, *_ = ids[subjects.index][subjects == subjects.iloc[0]]
        yield (
            f"The ids '{first}' and '{second}' differ only in a session, run or similar entity, so they seem to be "
            "scans of one subject. Give each subject's scans one participant_id, or keep the entity out of {id}, as "
            "in '{group}/{id}_ses-*.npy'. If they are different subjects, remove the entity from their ids."
        )


def check_categorical_groups(participants: pd.DataFrame, headers: Mapping[str, str]) -> None:
    """Raise if the group column of `participants` holds a continuous variable."""
    sizes = participants["group"].astype(str).value_counts()
    numbers = pd.to_numeric(sizes.index.to_series().str.replace(",", "."), errors="coerce").dropna()
    if len(numbers) <= max(MAX_GROUPS, len(sizes) / 2):
        return
    # Up to 2 * MAX_GROUPS integers are still category codes, if enough subjects share them.
    if (numbers % 1).any() or len(numbers) > 2 * MAX_GROUPS or sizes.iloc[1] < MIN_GROUP_SIZE:
        candidates = [
            headers.get(name, name) for name in participants.columns if 2 <= participants[name].nunique() <= MAX_GROUPS
        ]
        header = headers.get("group", "group")
        message = f"The column {header} holds {len(numbers):,} distinct numbers, not groups: {OUT_OF_SCOPE}."
        if candidates:
            message += f" If another column holds the groups ({format_list(candidates)}), give `group_column`."
        raise CdonbdError(message)


def _build_name_map(groups: list[str], available: list[str]) -> dict[str, str]:
    """Map each of the `available` groups that `groups` selects to its name in the analysis."""
    name_map: dict[str, str] = {}
    for group in groups:
        name, members = _parse_group(group, available)
        for member in members:
            if name_map.setdefault(member, name) != name:
                raise CdonbdError(f"The group '{member}' is in `groups` twice.")
    return name_map


def _parse_group(group: str, available: list[str]) -> tuple[str, list[str]]:
    """Parse "SZ=a+b" as ("SZ", ["a", "b"]), and "a" as ("a", ["a"]). An `available` name may itself contain = or +."""
    name, separator, expression = map(str.strip, group.partition("="))
    if not name and group not in available:
        raise CdonbdError(f"'{group}' in `groups` requires a name before the =, as in SZ=strict+schizoaffective.")
    if group in available or not separator:
        name = _resolve_group_name(group.strip(), available)
        return name, [name]
    members = [expression] if expression in available else expression.split("+")
    return name, [_resolve_group_name(member.strip(), available) for member in members]


def _resolve_group_name(name: str, available: list[str]) -> str:
    """Return the entry of `available` that equals `name`, or else the first that equals it ignoring case."""
    if name in available:
        return name
    for group in available:
        if group.casefold() == name.casefold():
            return group
    raise CdonbdError(f"Unknown group '{name}'. Available groups: {format_list(sorted(available), 12)}.")


def _sort_groups(names: list[str], positive: str, available: list[str], is_user_order: bool) -> list[str]:
    """Sort `names` so that the earlier group of each pair is the positive one."""
    if positive:
        positive = _resolve_group_name(positive, list(dict.fromkeys(names + available[::-1])))
        if positive not in names:
            raise CdonbdError(f"The positive group '{positive}' is not among `groups`.")
    if len(names) < 2:
        raise CdonbdError(f"An analysis requires 2 to {MAX_GROUPS} groups, got only '{names[0]}'.")
    if len(names) > MAX_GROUPS:
        raise CdonbdError(
            f"An analysis compares 2 to {MAX_GROUPS} groups in pairs, got {len(names):,}: "
            f"select or merge groups with `groups`, because {OUT_OF_SCOPE}."
        )
    return sorted(
        names, key=lambda name: (name != positive, _is_control(name), not (is_user_order or _is_patient(name)))
    )


def _is_patient(name: str) -> bool:
    words = split_words(name)
    return any(map(PATIENT_WORD.fullmatch, words)) and {"non", "not", "no"}.isdisjoint(words)


def _is_control(name: str) -> bool:
    words = split_words(name)
    if " ".join(words) in CONTROL_NAMES:
        return True
    has_control_word = any(word in CONTROL_WORDS.split() for word in (*words, name.casefold()))
    return has_control_word and NON_CONTROL_WORDS.isdisjoint(words)
