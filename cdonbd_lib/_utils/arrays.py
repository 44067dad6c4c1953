"""Array aliases, and the types that pass between a method and its cross-validation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]


class Split(NamedTuple):
    """One cross-validation fold. `train` and `test` are scan indices; the other arrays have one value per scan."""

    repeat: int
    train: IntArray
    test: IntArray
    labels: BoolArray  # (n_labelings, n_scans): the true labels, or several permutations of them
    subject_codes: IntArray
    family_codes: IntArray


class FoldScores(NamedTuple):
    """The scores of one fold, with `details`: the columns of a table that describes the fitted model."""

    scores: FloatArray
    details: dict[str, np.ndarray]


type Scorer = Callable[[Split], FloatArray | FoldScores]
"""A function that scores a fold, shape (n_labelings, n_test_scans). A score > 0 predicts the positive class."""
