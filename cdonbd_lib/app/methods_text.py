"""methods.md: a methods section that is generated from the settings of a run."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.conclusions import describe_uncontrolled_confounds, format_covariates
from cdonbd_lib.app.exclusions import describe_exclusions
from cdonbd_lib.app.saved_model import Model
from cdonbd_lib.evaluation.covariates import CONFOUNDS
from cdonbd_lib.evaluation.evaluate import Evaluation
from cdonbd_lib.evaluation.metrics import CV_VARIANCE_INFLATION
from cdonbd_lib.evaluation.registry import CDON_BD, FUSED, SPECTRAL
from cdonbd_lib.evaluation.task import N_FOLDS, BinaryTask
from cdonbd_lib.methods.fused import FusedCDONClassifier
from cdonbd_lib.methods.ridge import PENALTIES
from cdonbd_lib.methods.spectral import BAND_WIDTH, MAX_MULTIBAND_SUBJECTS, SCALES, SpectralCDONClassifier

ATLAS_CITATIONS = {"aal90": "the AAL atlas (Tzourio-Mazoyer et al. 2002)", "power264": "the atlas of Power et al. 2011"}
REFERENCES = {
    "Benjamini and Hochberg 1995": "Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. J R Stat Soc B 57:289-300.",
    "Berrett et al. 2020": "The conditional permutation test for independence while controlling for confounders. "
    "J R Stat Soc B 82:175-197.",
    "Haufe et al. 2014": "On the interpretation of weight vectors of linear models in multivariate neuroimaging. "
    "NeuroImage 87:96-110.",
    "Holm 1979": "A simple sequentially rejective multiple test procedure. Scand J Stat 6:65-70.",
    "Li et al. 2018": "Balancing covariates via propensity score weighting. J Am Stat Assoc 113:390-400.",
    "Liang et al. 2024": "Continuous Dictionary of Nodes Model and Bilinear-Diffusion Representation Learning for "
    "Brain Disease Analysis. Brain Sciences 14(8):810.",
    "Newcombe 2006": "Confidence intervals for an effect size measure based on the Mann-Whitney statistic. Part 2. "
    "Stat Med 25:559-573.",
    "Power et al. 2011": "Functional network organization of the human brain. Neuron 72:665-678.",
    "Tzourio-Mazoyer et al. 2002": "Automated anatomical labeling of activations in SPM using a macroscopic anatomical "
    "parcellation of the MNI MRI single-subject brain. NeuroImage 15:273-289.",
    "Wilson 1927": "Probable inference, the law of succession, and statistical inference. J Am Stat Assoc 22:209-212.",
}
EDGE_AND_REGION_TESTS = (
    " Edge patterns are covariances with the model's score (Haufe et al. 2014). Each edge's difference between the "
    "groups, and each region's distance between CDON-BD's class templates, was tested against permuted labels, at a "
    "false discovery rate of 0.05 (Benjamini and Hochberg 1995)."
)


def format_methods_text(result: Evaluation) -> str:
    """Return the methods section for `result` as Markdown, with the references that it cites."""
    paragraphs = [
        _describe_data(result.tasks[0]),
        _describe_classifiers(result),
        *(_describe_folds(task) + _describe_adjustment(task) for task in result.tasks),
        _describe_statistics(result),
    ]
    return _format_document(paragraphs)


def format_validation_text(result: Evaluation, model: Model, overlap: str) -> str:
    """Return the methods section for the external test `result` of `model`. `overlap` describes the overlap check."""
    (task,) = result.tasks
    method = result.results[0].method
    if isinstance(model, SpectralCDONClassifier):
        description = _describe_spectral_cdon(model.scales)
    elif isinstance(model, FusedCDONClassifier):
        description = (
            f"It sums one Bayesian ridge regression for each of these views: {format_list(list(model.views_))}."
        )
    else:
        description = f"It is the method of {_describe_cdon_bd(model.settings or {})}."
    classifier = (
        f"Using cdonbd {version('cdonbd')}, we tested a saved {method} model on these scans, without refitting it. "
        f"{description} It was fitted on (DESCRIBE THE TRAINING COHORT HERE). {overlap} Sensitivity and specificity "
        "are at the threshold that weights both groups equally."
    )
    statistics = (
        f"P-values compare the AUC with those of {result.permutations} permutations of the labels, with the scores "
        f"held fixed and the random seed {task.seed}. The 95% confidence intervals are score intervals, for AUCs "
        "(Newcombe 2006) and for rates (Wilson 1927). No test subject trained the model, so they need no inflation."
    )
    design = f"The task was {task.label}.{_describe_adjustment(task)}"
    return _format_document([_describe_data(task), classifier, design, statistics])


def _format_document(paragraphs: Sequence[str]) -> str:
    text = "\n\n".join(map(_escape_markdown, paragraphs))
    references = "".join(f"- {name}. {source}\n" for name, source in REFERENCES.items() if name in text)
    return f"# Methods\n\n{text}\n\n## References\n\n{references}"


def _escape_markdown(paragraph: str) -> str:
    """Escape the Markdown and HTML syntax in user-supplied names. An underscore inside a word needs no escape."""
    return re.sub(r"([\\`*<>\[\]$&#~|]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(paragraph.split()))


def _describe_data(task: BinaryTask) -> str:
    cohort = task.cohort
    atlas = cohort.atlas
    group_sizes = cohort.participants.groupby("group")["participant_id"].nunique()
    groups = format_list([f"{size} in the group {task.format_group(str(name))}" for name, size in group_sizes.items()])
    text = f"We analyzed {len(cohort.participants)} scans of {group_sizes.sum()} subjects: {groups}."
    for name, members in cohort.merged_groups.items():
        text += f" The group {name} comprises {format_list(members)}."
    if cohort.planted:
        text += " The data are simulated."
    if len(cohort.excluded):
        text += f" Another {len(cohort.excluded)} scans failed input validation and were excluded."
    citation = ATLAS_CITATIONS.get(atlas.name, f"the atlas {atlas.name}" if atlas.name else "(NAME THE ATLAS HERE)")
    measure = "correlations"
    if cohort.series:
        lengths = [len(series) for series in cohort.series]
        length_range = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
        measure = f"Pearson correlations of time series of {length_range} usable volumes"
    text += f" Connectomes were Fisher-transformed {measure}, between {len(atlas.regions)} regions of {citation}."
    if atlas.left_out:
        text += f" Its other {len(atlas.left_out)} regions had no signal in some scans and were excluded."
    return text


def _describe_cdon_bd(settings: Mapping[str, Any]) -> str:
    overrides = format_list([f"{name} = {value}" for name, value in settings.items()], 20)
    return f"Liang et al. 2024, with {overrides and f'{overrides} and otherwise '}default settings"


def _describe_spectral_cdon(scales: Sequence[float]) -> str:
    return (
        "Its features are the cosines between regions' weights in a linear denoising autoencoder, whose pooled weights "
        "are C(C + λI)⁻¹ for the correlation matrix C, at the noise variances λ = "
        f"{format_list([f'{scale:g}' for scale in scales], 20)}. A Bayesian ridge regression averages over "
        f"{len(PENALTIES)} penalties ({PENALTIES.min():g} to {PENALTIES.max():g}, for a kernel with a mean diagonal of "
        f"1) and over bands of {BAND_WIDTH} adjacent λ (one band of all λ above {MAX_MULTIBAND_SUBJECTS:,} training "
        "subjects), weighted by their marginal likelihood. Its scores are calibrated on the training subjects' "
        "leave-one-out scores."
    )


def _describe_classifiers(evaluation: Evaluation) -> str:
    task = evaluation.tasks[0]
    descriptions = {result.method: result.description for result in evaluation.results}
    descriptions[CDON_BD] = _describe_cdon_bd(task.settings)
    views = next(result.details["view"] for result in evaluation.results if result.method == FUSED)
    view_names = format_list(list(dict.fromkeys(views)))
    descriptions[FUSED] = f"the same regression on each of these views, summed: {view_names}"
    if CONFOUNDS in descriptions:
        descriptions[CONFOUNDS] = "logistic regression on the covariates"
    baselines = [f"{name} ({description})" for name, description in descriptions.items() if name != SPECTRAL]
    return (
        f"The analysis used cdonbd {version('cdonbd')}, with the random seed {task.seed}. The primary classifier, "
        f"{SPECTRAL}, was prespecified. {_describe_spectral_cdon(SCALES)} For comparison we ran "
        f"{format_list(baselines, 20)}. Every parameter that depends on more than one subject, including class "
        "templates and hyperparameters, was estimated within the training fold."
    )


def _describe_folds(task: BinaryTask) -> str:
    if task.by_site:
        design = f"each of {task.sites.max() + 1} sites was held out in turn, and AUCs compare subjects within a site"
    else:
        strata = "group and site" if task.sites.any() else "group"
        repeats = f", repeated {len(task.folds)} times" if len(task.folds) > 1 else ""
        design = f"we used {N_FOLDS}-fold cross-validation over subjects, stratified by {strata}{repeats}"
    shared = (
        " A subject's scans shared a fold, and so did relatives."
        if task.family_codes.max() + 1 < len(task.rows)
        else ""
    )
    return f"For {task.label}, {design}.{shared}"


def _describe_adjustment(task: BinaryTask) -> str:
    """Describe the units of analysis and the covariate adjustment, in sentences with a leading space."""
    adjustment = task.adjustment
    n_subjects = len(task.first_scan_indices)
    text = ""
    if task.family_codes.max() < task.subject_codes.max():
        text += " Relatives were permuted as a family, and were one cluster in the confidence intervals."
    if len(task.rows) > n_subjects:
        text += (
            " The scores of a subject's scans were averaged. Permutation tests used the same number of scans of every "
            "subject."
        )
    if reason := adjustment.non_identifiability_reason:
        text += f" No adjusted result could be estimated, since {reason}."
    elif adjustment.names:
        n_complete = len(adjustment.complete_cases)
        sample = f" among the {n_complete} subjects with complete covariates" if n_complete < n_subjects else ""
        stratification = "" if adjustment.strata is None else "compares subjects within a site and "
        text += (
            f" The area under the ROC curve (AUC) was adjusted for {format_covariates(task)}{sample}. "
            f"It {stratification}uses overlap weights (Li et al. 2018) from a logistic model of the group, with "
            "splines for continuous covariates and the two-way interactions that lowered its AIC. Its p-value comes "
            "from labels permuted conditionally on the covariates (Berrett et al. 2020)."
        )
    else:
        text += " No covariate adjustment was applied."
    return f"{text}{describe_uncontrolled_confounds(task)} {describe_exclusions(task)}"


def _describe_statistics(result: Evaluation) -> str:
    tasks = result.tasks
    correction = f", and are corrected over the {len(tasks)} pairs of groups (Holm 1979)" if len(tasks) > 1 else ""
    statistic = "the first repeat's AUC" if len(tasks[0].folds) > 1 else "the AUC"
    local_tests = EDGE_AND_REGION_TESTS if any(not task.adjustment.non_identifiability_reason for task in tasks) else ""
    return (
        f"P-values compare {statistic} with those of {result.permutations} permutations, with every classifier "
        f"refitted for each{correction}. Where the same permutations gave a larger p-value with the observed scores "
        "held fixed, that one is reported. The 95% confidence intervals of AUCs (Newcombe 2006) and of rates "
        "(Wilson 1927), and the paired bootstrap intervals of differences, take the variance as "
        f"{CV_VARIANCE_INFLATION} times that of independent scores. In cross-validation each of two subjects trains "
        "the model that tests the other, which doubles the variance of a linear model's metric if there is no "
        f"effect; the remainder is a margin for training on only part of the sample.{local_tests}"
    )
