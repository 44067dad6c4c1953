"""`cdonbd predict`: score new scans with a saved model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.load import load_for_model
from cdonbd_lib.app.questions import check_load_options
from cdonbd_lib.app.saved_model import RESEARCH_USE_NOTICE, CDONBDClassifier, Model, load_model
from cdonbd_lib.datasets.cohort import Cohort, create_exclusion_table
from cdonbd_lib.methods.fused import FusedCDONClassifier


class Prediction(NamedTuple):
    """The result of `predict`.

    Attributes
    ----------
    scores : DataFrame
        A row per scan. `predicted` is the class when both have equal priors. `probability_<class>` assumes the class
        balance of the training cohort; a `CDONBDClassifier` has `score_<class>` instead. The columns
        `participant_id`, `group` and `file` are included where the input has them.
    notes : list of str
        The loader's notes, the excluded scans and the research-use notice.

    Examples
    --------
    >>> import numpy as np
    >>> from cdonbd_lib import SpectralCDONClassifier, predict, save_model, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas)
    >>> np.save("scan.npy", simulate_cohort(sizes={"SZ": 1}, seed=1).series[0])
    >>> scores, notes = predict("model.npz", "scan.npy")
    >>> len(scores), notes[-1]
    (1, 'For research only, not for diagnosis.')
    """

    scores: pd.DataFrame
    notes: list[str]


def predict(
    model: str | Path,
    scans: str | Path | Sequence[str],
    atlas: str = "",
    exclude_bad: bool = False,
    **load_options: Any,
) -> Prediction:
    """Score new scans with a saved model. For research only, not for diagnosis.

    Parameters
    ----------
    model : str or Path
        A model file from `analyze` or `save_model`.
    scans : str, Path or sequence of str
        Files of time series or connectomes, or one table that lists them.
    atlas : str, optional
        The atlas of the scans, as for `load_cohort`. It must have the regions of the model's atlas.
    exclude_bad : bool, default=False
        Exclude invalid and out-of-distribution scans, and list them in the notes, instead of raising.
    **load_options
        The options of `load_cohort`, listed below.

    Other Parameters
    ----------------
    exclude_incomplete : bool, default=False
        Exclude scans with a missing or constant region, and list them, instead of raising.
    files : str, optional
        A pattern such as "series/*{id}.npy", for a table without a file column.
    id_column, group_column : str, optional
        The headers of the id and group columns, if they are not detected.
    layout : {"auto", "time-by-regions", "regions-by-time"}, default="auto"
        The orientation of the time series.
    values : {"auto", "series", "r", "z"}, default="auto"
        Whether the files hold time series, correlations or Fisher z.
    variable : sequence of str, optional
        The array to read from a .mat, .npz or .h5 file that has several.
    features : str, Path, DataFrame or sequence of tables, optional
        Additional measures for Fused CDON, with a row per subject.

    Returns
    -------
    prediction : Prediction
        The named tuple (scores, notes).

    Raises
    ------
    CdonbdError
        If a scan is invalid, has other regions than the model, or is far outside the training distribution.

    Examples
    --------
    >>> import numpy as np
    >>> from cdonbd_lib import SpectralCDONClassifier, predict, save_model, simulate_cohort
    >>> cohort = simulate_cohort(sizes={"SZ": 10, "HC": 10})
    >>> model = SpectralCDONClassifier().fit(cohort.connectomes, cohort.participants["group"])
    >>> save_model("model.npz", model, cohort.atlas)
    >>> np.save("scan.npy", simulate_cohort(sizes={"SZ": 1}, seed=1).series[0])
    >>> predict("model.npz", "scan.npy").scores.columns.tolist()
    ['file', 'predicted', 'probability_HC', 'probability_SZ']
    """
    check_load_options(load_options)
    classifier, model_atlas = load_model(model)
    cohort = load_for_model(scans, model_atlas, user_atlas=atlas, exclude_bad=exclude_bad, **load_options)
    cohort = reject_out_of_distribution_scans(classifier, cohort, exclude_bad)
    scores = build_score_table(classifier, cohort, compute_balanced_scores(classifier, cohort))
    if "file" in scores and scores["participant_id"].tolist() == scores["file"].tolist():  # no table supplied ids
        scores = scores.drop(columns="participant_id")
    notes = [f"Excluded {scan.participant_id}: {scan.problem}" for scan in cohort.excluded.itertuples()]
    if not hasattr(classifier, "training_"):
        notes.append(
            "This model has format 1, which stores no training summary, so out-of-distribution scans and training "
            "scans cannot be detected. Run `cdonbd analyze` again for a model that has one."
        )
    return Prediction(scores, [*cohort.notes[1:], *notes, RESEARCH_USE_NOTICE])


def compute_balanced_scores(model: Model, cohort: Cohort) -> FloatArray:
    """Return decision scores under equal class priors, as in an evaluation. Above 0 is `model.classes_[1]`."""
    X: Any = cohort if isinstance(model, FusedCDONClassifier) else cohort.connectomes
    scores = model.decision_function(X)
    return scores if isinstance(model, CDONBDClassifier) else scores - logit(model.prior_)


def build_score_table(model: Model, cohort: Cohort, scores: FloatArray) -> pd.DataFrame:
    """Return a row per scan, with each class's probability or, if `model` is not probabilistic, with `scores`."""
    table = cohort.participants.filter(["participant_id", "group", "file"])
    table["predicted"] = model.classes_[(scores > 0).astype(int)]
    if isinstance(model, CDONBDClassifier):
        table[f"score_{model.classes_[1]}"] = scores
    else:
        log_odds = scores + logit(model.prior_)
        table[f"probability_{model.classes_[0]}"] = expit(-log_odds)
        table[f"probability_{model.classes_[1]}"] = expit(log_odds)
    return table


def reject_out_of_distribution_scans(model: Model, cohort: Cohort, exclude_bad: bool) -> Cohort:
    """Reject scans outside the training distribution of `model`, which would still score them confidently."""
    if not hasattr(model, "training_"):
        return cohort
    advice = "Check that the atlas, region order and preprocessing match those of the training scans."
    reasons = model.training_.check_distribution_shift(cohort.connectomes)
    return reject_scans(cohort, reasons, "outside the model's training distribution", advice, exclude_bad)


def reject_scans(cohort: Cohort, reasons: list[str], problem: str, advice: str, exclude_bad: bool) -> Cohort:
    """Raise for the scans whose entry in `reasons` is not "" or, with `exclude_bad`, return `cohort` without them.

    `problem` completes "N scans are ...", and `advice` follows in the message. If no scan is left, it always raises.
    """
    is_rejected = np.array(reasons) != ""
    if not is_rejected.any():
        return cohort
    rejected = cohort.participants[is_rejected]
    reasons = list(filter(None, reasons))
    if is_rejected.all() or not exclude_bad:
        ids = format_list(rejected["participant_id"].tolist())
        hint = "" if is_rejected.all() else " To continue without them, pass exclude_bad=True."
        raise CdonbdError(
            f"{len(rejected)} of {len(is_rejected)} scans are {problem}: {ids}. "
            f"For the first, {reasons[0]}. {advice}{hint}"
        )
    exclusions = create_exclusion_table(rejected, [f"{problem}: {reason}" for reason in reasons])
    excluded = pd.concat([cohort.excluded, exclusions], ignore_index=True)
    return replace(cohort.select(np.flatnonzero(~is_rejected)), excluded=excluded)
