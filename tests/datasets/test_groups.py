from dataclasses import replace

import numpy as np
import pytest

from cdonbd_lib import CdonbdError
from cdonbd_lib.datasets.groups import select_groups


def assign_groups(cohort, names):
    return replace(cohort, participants=cohort.participants.assign(group=np.resize(names, 30)))


@pytest.mark.parametrize(
    ("names", "groups", "positive", "expected"),
    [
        (["ASD", "Control"], [], "", [("ASD", "Control")]),
        (["BD", "Healthy_Control"], [], "", [("BD", "Healthy_Control")]),
        (["ASD", "TypicallyDeveloping"], [], "", [("ASD", "TypicallyDeveloping")]),
        (["impulse control disorder", "no"], [], "", [("impulse control disorder", "no")]),
        (["0", "1"], [], "", [("1", "0")]),
        (["1", "2"], [], "1", [("1", "2")]),
        (["1", "2"], ["2", "1"], "", [("2", "1")]),
        (["ASD", "Control"], [], "Control", [("Control", "ASD")]),
        (["BD", "HC", "SZ"], [], "", [("SZ", "BD"), ("SZ", "HC"), ("BD", "HC")]),
        (["a", "b", "c"], ["a", "c"], "", [("a", "c")]),
        (["a=b", "c+d"], ["a=b", "e=c+d"], "", [("a=b", "e")]),
    ],
)
def test_positive_group_of_each_pair_is_resolved(small, names, groups, positive, expected):
    assert select_groups(assign_groups(small, names), groups, positive)[1] == expected


def test_merged_group_contains_only_its_members(small):
    cohort = assign_groups(small, ["strict", "affective", "HC", "HC", "SZ"])
    selected, pairs = select_groups(cohort, ["HC", "SZ=strict+affective"])
    assert pairs == [("SZ", "HC")]
    assert selected.participants["group"].tolist() == ["SZ", "SZ", "HC", "HC"] * 6
    np.testing.assert_array_equal(selected.connectomes, cohort.connectomes[np.arange(30) % 5 < 4])
    assert "The group SZ consists of strict and affective." in selected.notes
    assert selected.merged_groups == {"SZ": ["strict", "affective"]}
    assert cohort.merged_groups == {}


def test_merged_groups_accumulate_over_repeated_calls(small):
    cohort = assign_groups(small, ["a", "b", "c", "d", "e"])
    merged, _ = select_groups(cohort, ["x=a+b", "y=c", "d", "e"], "", 2)
    assert merged.merged_groups == {"x": ["a", "b"], "y": ["c"]}

    reselected, _ = select_groups(merged, [], "", 2)
    assert reselected.merged_groups == merged.merged_groups
    assert reselected.notes == merged.notes

    nested, _ = select_groups(merged, ["z=x+d", "y"], "", 2)
    assert nested.merged_groups == {"z": ["a", "b", "d"], "y": ["c"]}


@pytest.mark.parametrize(
    ("names", "groups", "message"),
    [
        (["1", "2"], [], "codes 1, 2.*`positive`"),
        (list(map(str, range(20, 50))), [], "continuous targets and multi-class models are out of scope"),
        (list("abcdefg"), [], "got 7.*multi-class"),
        (["a", "b"], ["x=a+b", "b"], "'b' is in `groups` twice"),
        (["a", "b"], ["x=a+c", "b"], "Unknown group 'c'"),
        (["a", "a", "a", "b"], [], "'b' has 7"),
    ],
)
def test_invalid_groups_are_rejected(small, names, groups, message):
    with pytest.raises(CdonbdError, match=message):
        select_groups(assign_groups(small, names), groups)
