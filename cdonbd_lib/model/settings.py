"""The settings of CDON-BD: defaults, validation, parsing and formatting."""

import ast
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.model.cdon import ACTIVATIONS
from cdonbd_lib.model.walks import NEGATIVE_EDGE_RULES


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The hyperparameters of `CDONBD`, which documents them. docs/methods.md gives the reason for each default."""

    diagonal: float = 0.0
    hidden: int | None = None
    activation: str = "identity"
    initial_scale: float = 1.0
    cdon_epochs: int = 200
    cdon_rate: float = 0.01
    negative_edges: str = "drop"
    self_loops: bool = False
    p: float = 1.0
    q: float = 2.0
    walks_per_node: int = 10
    walk_length: int = 80
    dimensions: int = 60
    window: int = 5
    negatives: int = 5
    cbow_epochs: int = 5
    cbow_rate: float = 0.025
    subsample: float = 0.0
    vector_order: str = "region"
    shared_seed: bool = True
    engine: str = "fast"


DEFAULTS = asdict(Settings())
_CHOICES: dict[str, tuple[Any, ...]] = {
    "engine": ("fast", "reference"),
    "activation": tuple(ACTIVATIONS),
    "negative_edges": tuple(NEGATIVE_EDGE_RULES),
    "vector_order": ("region", "frequency"),
    "self_loops": (False, True),
    "shared_seed": (False, True),
}
_INTEGER_RANGES = {
    "hidden": (1, 10_000),
    "cdon_epochs": (1, 1_000_000),
    "walks_per_node": (1, 10_000),
    "walk_length": (2, 10_000),
    "dimensions": (1, 1024),
    "window": (1, 10_000),
    "negatives": (1, 31),
    "cbow_epochs": (1, 1_000_000),
    "random_state": (0, 2**31 - 1),
}
_REAL_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {  # any other real setting must be positive
    "diagonal": ("a finite number", math.isfinite),
    "subsample": ("a number >= 0 and < 1", lambda number: 0 <= number < 1),
}
_RUN_OPTIONS = {"random_state": "seed", "seed": "seed", "n_jobs": "jobs", "jobs": "jobs"}
_LITERALS = {"true": True, "false": False, "none": None}


def check_settings(settings: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Validate `settings`, and return the non-default ones as built-in types, in the field order of `Settings`.

    A string, as `papermill -p` passes a dict, is parsed as a literal and never executed.
    """
    if settings is None or settings == "":
        return {}
    if isinstance(settings, str):
        settings = _parse_literal(settings)
    if not isinstance(settings, Mapping):
        raise CdonbdError(f'`settings` must be a dict such as {{"hidden": 20, "q": 0.5}}, got {settings!r}.')
    for name in settings:
        if name in _RUN_OPTIONS:
            raise CdonbdError(f"{name!r} is not a CDON-BD setting; use the run's option `{_RUN_OPTIONS[name]}`.")
        if name not in DEFAULTS:
            hint = _format_suggestion(name, DEFAULTS)
            raise CdonbdError(f"Unknown CDON-BD setting {name!r}.{hint} Valid settings: {', '.join(DEFAULTS)}.")
    values = {name: check_value(name, settings[name]) for name in DEFAULTS if name in settings}
    return {name: value for name, value in values.items() if value != DEFAULTS[name]}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse and validate `assignments` such as ["hidden=20", "q=0.5"]. Return the non-default settings."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if not name or not text:
            raise CdonbdError(f"A setting must be name=value without spaces, such as hidden=20, got {assignment!r}.")
        if name in settings:
            raise CdonbdError(f"Duplicate setting {name!r}; assign it only once.")
        settings[name] = _parse_value(text)
    return check_settings(settings)


def check_value(name: str, value: Any) -> Any:
    """Validate `value` for the setting `name`, and return it as a built-in type."""
    if name in _CHOICES:
        for choice in _CHOICES[name]:
            if getattr(value, "ndim", 0) == 0 and value == choice:
                return choice
        choices = [str(choice) for choice in _CHOICES[name]]
        hint = "" if str(value) in choices else _format_suggestion(value, choices)
        raise CdonbdError(f"`{name}` must be {' or '.join(map(repr, _CHOICES[name]))}, got {value!r}.{hint}")
    if name == "hidden" and value is None:
        return None
    if name in _INTEGER_RANGES:
        minimum, maximum = _INTEGER_RANGES[name]
        if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
            raise CdonbdError(f"`{name}` must be an integer from {minimum} to {maximum:,}, got {value!r}.")
        return int(value)
    requirement, is_valid = _REAL_RANGES.get(name, ("a positive number", lambda number: 0 < number < math.inf))
    if isinstance(value, bool) or not isinstance(value, Real) or not is_valid(float(value)):
        raise CdonbdError(f"`{name}` must be {requirement}, got {value!r}.")
    return float(value)


def _parse_literal(text: str) -> Any:
    """Parse `text` as JSON or as a Python literal, or return it unchanged if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def _parse_value(text: str) -> Any:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return _LITERALS.get(text.lower(), text)


def _format_suggestion(value: Any, choices: Iterable[str]) -> str:
    matches = get_close_matches(str(value).lower(), list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as "hidden = 20, q = 0.5"."""
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def describe_settings(model: Settings) -> str:
    """Format the settings of `model` that differ from the defaults, or return "the defaults"."""
    return format_settings(check_settings({name: getattr(model, name) for name in DEFAULTS})) or "the defaults"


def format_settings_notice(settings: Mapping[str, Any]) -> str:
    """Format the notice that a report with non-default `settings` displays."""
    return f"Custom settings: CDON-BD runs with {format_settings(settings)}, so these are not the published results."
