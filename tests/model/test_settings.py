"""Validation and parsing of CDON-BD settings."""

import numpy as np
import pytest

from cdonbd_lib import CDONBD, CdonbdError
from cdonbd_lib.model.cdonbd import STEPS
from cdonbd_lib.model.settings import DEFAULTS, check_settings, parse_settings


def test_defaults_are_dropped_and_other_settings_are_normalized():
    settings = {"q": np.float32(0.5), "p": 1, "hidden": np.int64(20), "self_loops": np.True_, "diagonal": -1}
    assert repr(check_settings(settings)) == "{'diagonal': -1.0, 'hidden': 20, 'self_loops': True, 'q': 0.5}"
    assert check_settings(DEFAULTS) == check_settings(None) == {}
    assert CDONBD().get_params() == DEFAULTS | dict.fromkeys(STEPS) | {"n_jobs": 1, "random_state": 0}


def test_assignments_are_parsed():
    assignments = ["hidden=20", "q=5e-1", "activation=tanh", "shared_seed=false", "window=5"]
    assert parse_settings(assignments) == {"hidden": 20, "q": 0.5, "activation": "tanh", "shared_seed": False}
    assert parse_settings(["hidden=None"]) == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hiden": 20}, "Did you mean 'hidden'"),
        ({"activation": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"random_state": 1}, "run's option `seed`"),
        ({"n_jobs": 2}, "run's option `jobs`"),
        ({"hidden": 2.5}, "`hidden` must be an integer"),
        ({"hidden": True}, "`hidden` must be an integer"),
        ({"hidden": "20"}, "`hidden` must be an integer"),
        ({"q": -0.5}, "positive"),
        ({"q": [1, 2]}, "positive"),
        ({"diagonal": np.nan}, "finite"),
        ({"self_loops": "False"}, "False or True"),
        ({"engine": np.arange(2)}, "engine"),
        ({1: 2}, "Unknown CDON-BD setting 1"),
        ("hidden=20", "must be a dict"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(CdonbdError, match=message):
        check_settings(settings)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [(["hidden"], "name=value"), (["q=1", "q=3"], "Duplicate setting 'q'"), (["q=0,5"], "positive number")],
)
def test_invalid_assignments_are_rejected(assignments, message):
    with pytest.raises(CdonbdError, match=message):
        parse_settings(assignments)
