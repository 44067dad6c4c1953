"""The decision rule that maps a claim of the paper and its evidence to a verdict: a test with three outcomes."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.registry import CDON_BD
from cdonbd_lib.evaluation.result import CrossValidationResult, EvaluationProtocol
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.paper.estimates import Estimate, Evidence, collect_metric_evidence, collect_minimum_gain_evidence
from cdonbd_lib.paper.reported import REPORTED_VALUES, PaperResult, find_closest_task, get_manifest

SUPPORTED = "supported"
ONLY_WITH_ALL_SUBJECTS = "only with all-subject templates"
CONTRADICTED = "contradicted"
INCONCLUSIVE = "inconclusive"
NOT_TESTABLE = "not testable here"
MATCHES = "matches"
DIFFERS = "differs"
VERDICT_DEFINITIONS = {
    SUPPORTED: "The leak-free estimate reaches the reported value, and its confidence interval excludes a null effect.",
    ONLY_WITH_ALL_SUBJECTS: "That holds with all-subject templates, but not with leak-free ones.",
    CONTRADICTED: "Under both protocols, the whole confidence interval lies below the reported value.",
    INCONCLUSIVE: "None of these holds, for the reason stated with the finding.",
    NOT_TESTABLE: "This run has no real data, or no method, to test the claim.",
}
# The two interpretations of the paper, with their columns in the claims table.
INTERPRETATION_COLUMNS = {EvaluationProtocol.LEAK_FREE: "measured", EvaluationProtocol.ALL_SUBJECTS: "all_templates"}

RELATIVE_MARGIN = 0.1  # the subjects differ from the paper's, so 90% of a claimed effect counts as reaching it
MIN_GROUP_SIZE = 24  # half of the paper's 48
# Sensitivity analyses, by column: the arguments (margin, n_seed_errors) of `compute_verdict`.
RULE_VARIANTS = {
    "no_allowance": (0, 0),
    "fifth": (0.2, 0),
    "worse_seeds": (RELATIVE_MARGIN, -2),
    "better_seeds": (RELATIVE_MARGIN, 2),
}

ClaimRecord = dict[str, Any]


class ClaimTestResult(Enum):
    """The result of testing one estimate against a claim. The value is a clause template for the estimate."""

    REACHES = "{} reaches the claimed value"
    FALLS_SHORT = "{} lies entirely below the claimed value"
    SMALLER_EFFECT = "{} is below the claimed value, but its confidence interval is not"
    INDETERMINATE = "{} is compatible with both the claim and a null effect"
    CEILING_EFFECT = "{} has a baseline too close to 100% to show such a gain"
    NO_REGIONS = "the test finds no significant region, which does not show that no region differs"
    UNDEFINED = "the test finds no significant region, so the proportion is undefined"

    @property
    def has_interval(self) -> bool:
        """Whether the tested estimate has a confidence interval, and is therefore quoted in the clause."""
        return self not in (ClaimTestResult.NO_REGIONS, ClaimTestResult.UNDEFINED)


class Claim(NamedTuple):
    """The claim that a quantity is at least `paper` or, if `paper` is NaN, that it exceeds `no_effect`."""

    finding: str  # id in paper.toml, or "facts"
    source: str
    claim: str
    rule: str  # "value", "gain", "regions", "overlap", "rank" or "fact"
    unit: str  # "%", "points", "AUC", "regions", or "" for a plain number
    paper: float = np.nan
    no_effect: float = 0.0
    study: str = "UCLA"
    decides: bool = True  # whether the verdict of the finding depends on this claim

    @classmethod
    def from_gain(cls, finding: str, source: str, text: str, points: float = np.nan, decides: bool = True) -> Claim:
        """Create the claim of an accuracy gain of `points` percentage points, or of any gain if `points` is NaN."""
        return cls(finding, source, text, "gain", "points", round(points / 100, 4), decides=decides)

    def compute_threshold(self, margin: float = RELATIVE_MARGIN) -> float:
        """Compute the value that counts as reaching the claim: its effect, reduced by the relative `margin`."""
        return self.no_effect if np.isnan(self.paper) else self.paper - margin * (self.paper - self.no_effect)

    def test_estimate(self, estimate: Estimate, margin: float = RELATIVE_MARGIN) -> ClaimTestResult:
        """Test `estimate` against the claimed effect, reduced by the relative `margin`.

        `REACHES` and `FALLS_SHORT` share one threshold, so a wider interval cannot turn one into the other.
        """
        threshold = self.compute_threshold(margin)
        is_significant = estimate.low > self.no_effect
        if estimate.value >= threshold and is_significant:
            return ClaimTestResult.REACHES
        # If the baseline is too close to 100% for the claimed gain, only a loss counts against the claim.
        rejection_threshold = threshold if estimate.ceiling_margin > threshold else self.no_effect
        if estimate.high < rejection_threshold:
            return ClaimTestResult.FALLS_SHORT
        if np.isnan(estimate.high):
            return ClaimTestResult.UNDEFINED if np.isnan(estimate.value) else ClaimTestResult.NO_REGIONS
        required_gain = max(threshold, estimate.value - estimate.low) if estimate.value >= 0 else threshold
        if estimate.ceiling_margin <= required_gain:
            return ClaimTestResult.CEILING_EFFECT
        return ClaimTestResult.SMALLER_EFFECT if is_significant else ClaimTestResult.INDETERMINATE


def compute_verdict(
    claim: Claim, evidence: Sequence[Evidence], margin: float = RELATIVE_MARGIN, n_seed_errors: float = 0
) -> str:
    """Compute the verdict on `claim`, with estimates shifted by `n_seed_errors` standard errors over seeds.

    Each interpretation of the paper is decided by the first item of `evidence` that is conclusive for it.
    """

    def find_conclusive_result(protocol: EvaluationProtocol) -> ClaimTestResult | None:
        for item in evidence:
            if _get_ineligibility_reason(item):
                continue
            result = claim.test_estimate(item.estimates[protocol].shift(n_seed_errors), margin)
            is_contradiction = result is ClaimTestResult.FALLS_SHORT and not _describe_deviation(claim, item)
            if result is ClaimTestResult.REACHES or is_contradiction:
                return result
        return None

    leak_free, all_subjects = map(find_conclusive_result, INTERPRETATION_COLUMNS)
    if leak_free is ClaimTestResult.REACHES:
        return SUPPORTED
    if all_subjects is ClaimTestResult.REACHES:
        return ONLY_WITH_ALL_SUBJECTS
    return CONTRADICTED if leak_free and all_subjects else INCONCLUSIVE


def combine_verdicts(verdicts: Iterable[str]) -> str:
    """Return the verdict of a finding: the weakest of the `verdicts` of its deciding claims."""
    distinct = set(verdicts)
    if NOT_TESTABLE in distinct and len(distinct) > 1:
        distinct.add(INCONCLUSIVE)
    return min(distinct, key=[CONTRADICTED, INCONCLUSIVE, NOT_TESTABLE, ONLY_WITH_ALL_SUBJECTS, SUPPORTED].index)


def _get_ineligibility_reason(evidence: Evidence) -> str:
    """Return the reason that `evidence` cannot decide a claim, or "" if it can."""
    for task in evidence.tasks:
        if get_manifest(task).coarse:
            return f"{len(task.cohort.regions)} networks cannot test a claim about 90 regions"
        y_true = task.y_true[task.first_scan_indices]
        group_size = min(y_true.sum(), (~y_true).sum())
        if group_size < MIN_GROUP_SIZE:
            return f"{group_size} subjects in a group are too few to test the claim"
    return ""


def _describe_deviation(claim: Claim, evidence: Evidence) -> str:
    """Return the deviation from the paper that lets `evidence` support but not contradict `claim`, or ""."""
    if any(get_manifest(task).study != claim.study for task in evidence.tasks):
        return f"a study other than {claim.study}"
    return "a run with non-default settings" if evidence.tasks[0].settings else ""


def _build_reason_template(claim: Claim, evidence: Evidence) -> str:
    """Describe the result under each interpretation, with placeholders {0} to {2} for the protocols' estimates."""
    estimates = "The estimate is {0} leak-free and {1} with all-subject templates (shuffled labels: {2})"
    if ineligibility := _get_ineligibility_reason(evidence):
        return f"{estimates}, but {ineligibility}."
    leak_free, all_subjects = (claim.test_estimate(evidence.estimates[protocol]) for protocol in INTERPRETATION_COLUMNS)
    if leak_free is not all_subjects:
        return (
            f"Leak-free, {leak_free.value.format('{0}')}. "
            f"With all-subject templates, {all_subjects.value.format('{1}')} (shuffled labels: {{2}})."
        )
    if not leak_free.has_interval:
        return f"Under both interpretations, {leak_free.value}."
    reason = f"{estimates}: {leak_free.value.format('each')}"
    if leak_free is ClaimTestResult.FALLS_SHORT and (deviation := _describe_deviation(claim, evidence)):
        reason += f", but {deviation} cannot contradict the paper"
    return f"{reason}."


def judge(claim: Claim, *evidence: Evidence | None) -> list[ClaimRecord]:
    """Return one record per item of `evidence`, one of which decides `claim`. Simulated data are ignored.

    The first item is from the claim's own study. A later item can support the claim under an interpretation for
    which the earlier ones are inconclusive.
    """
    real_evidence = [item for item in evidence if item and not get_manifest(item.tasks[0]).simulated]
    if not real_evidence:
        return [mark_untestable(claim)]
    records = [_build_record(claim, item) for item in real_evidence]
    verdict = compute_verdict(claim, real_evidence)
    deciding_record = next(
        record for count, record in enumerate(records, 1) if compute_verdict(claim, real_evidence[:count]) == verdict
    )
    deciding_record.update(verdict=verdict, decides=claim.decides)
    for column, arguments in RULE_VARIANTS.items():
        deciding_record[column] = compute_verdict(claim, real_evidence, *arguments)
    return records


def judge_over_setting(
    claim: Claim, setting: str, evidence_by_value: Mapping[Any, Sequence[Evidence | None]]
) -> list[ClaimRecord]:
    """Judge `claim` at each value of a `setting` that the paper does not state, of which the first is this run's.

    The claim is inconclusive if the verdicts differ.
    """
    records: list[ClaimRecord] = []
    deciding_records = {}
    for value, evidence in evidence_by_value.items():
        text = f"{claim.claim}, at {setting} = {value}" if records else claim.claim
        value_records = judge(claim._replace(claim=text, decides=True), *evidence)
        deciding_records[value] = next(record for record in value_records if record["decides"])
        deciding_records[value]["decides"] = claim.decides and not records
        records += value_records
    verdicts = {value: record["verdict"] for value, record in deciding_records.items()}
    first_record = next(iter(deciding_records.values()))
    for column in ("verdict", *RULE_VARIANTS):
        if len({record[column] for record in deciding_records.values()}) > 1:
            first_record[column] = INCONCLUSIVE
    if len(set(verdicts.values())) > 1:
        phrases = format_list([f"{verdict} at {value}" for value, verdict in verdicts.items()])
        first_record["reason"] += f" The verdict depends on {setting}, which the paper does not state: it is {phrases}."
    return records


def _build_record(claim: Claim, evidence: Evidence) -> ClaimRecord:
    record = claim._asdict() | {
        "decides": False,
        "verdict": compute_verdict(claim, [evidence]),
        "reason": _build_reason_template(claim, evidence),
        "cohort": " + ".join(dict.fromkeys(task.cohort.name for task in evidence.tasks)),
        "n": sum(len(task.first_scan_indices) for task in evidence.tasks),
        "settings": " ".join(f"{name}={value}" for name, value in evidence.tasks[0].settings.items()),
        "note": evidence.note,
        "all_templates_shuffled": evidence.estimates[EvaluationProtocol.SHUFFLED].value,
    }
    for protocol, column in INTERPRETATION_COLUMNS.items():
        estimate = evidence.estimates[protocol]
        record[column] = estimate.value
        if np.isfinite(estimate.high):
            record |= {f"{column}_low": estimate.low, f"{column}_high": estimate.high}
    return record


def mark_untestable(claim: Claim, reason: str = "This run has no real cohort that can test it.") -> ClaimRecord:
    """Return the record of a `claim` that cannot be tested, for `reason`."""
    return claim._asdict() | dict.fromkeys(["verdict", *RULE_VARIANTS], NOT_TESTABLE) | {"reason": reason}


def judge_fact(claim: Claim, value: float, digits: int, reason: str) -> ClaimRecord:
    """Judge a claim that needs no model: it matches if the recomputed `value`, rounded to `digits`, is the paper's."""
    verdict = MATCHES if round(value, digits) == claim.paper else DIFFERS
    return claim._asdict() | {"verdict": verdict, "reason": reason, "found": value}


def judge_arithmetic(reported: PaperResult, n_positive: int, n_negative: int) -> ClaimRecord:
    """Judge whether CDON-BD's reported accuracy follows from its sensitivity and specificity at these group sizes."""
    metrics = reported.get_metrics()
    implied_accuracy = np.average([metrics["sen"], metrics["spe"]], weights=[n_positive, n_negative])
    text = f"{reported.study} {reported.task}: ACC follows from SEN and SPE"
    claim = Claim("facts", reported.source, text, "fact", "%", metrics["acc"])
    return judge_fact(claim, implied_accuracy, 3, f"Arithmetic (Eq. 13), for {n_positive} + {n_negative} subjects.")


def judge_metrics(
    finding: str, reported: PaperResult, results: Sequence[CrossValidationResult | None]
) -> list[ClaimRecord]:
    """Judge each reported metric of CDON-BD against the mean of `results`. Only accuracy decides `finding`."""
    records = []
    for metric, value in reported.get_metrics().items():
        if np.isnan(value):
            continue
        text = f"{reported.study} {reported.task}: {metric.upper()}"
        unit = "AUC" if metric == "auc" else "%"
        claim = Claim(finding, reported.source, text, "value", unit, value, 0.5, reported.study, metric == "acc")
        evidence = collect_metric_evidence(results, metric)
        if evidence and len(results) > 1:
            evidence = evidence._replace(note=f"Each value is averaged over {len(results)} random subsamples.")
        records += judge(claim, evidence)
    return records


def judge_gain_over_methods(
    claim: Claim, comparison: Comparison, task: BinaryTask | None, methods: Iterable[str]
) -> list[ClaimRecord]:
    """Judge the gain of CDON-BD over the best of the `methods` that have a result on `task`."""
    baselines = [result for name in methods if name != CDON_BD and (result := comparison.get_result(name, task))]
    evidence = collect_minimum_gain_evidence(comparison.select(CDON_BD).results, baselines, task)
    note = f"We ran our adaptation of {', '.join(result.method for result in baselines)}."
    return judge(claim, evidence and evidence._replace(note=note))


def judge_reported_gains(finding: str, reported: PaperResult, comparison: Comparison) -> list[ClaimRecord]:
    """Judge the gains that the paper reports for CDON-BD over the other methods of one table."""
    task = find_closest_task(comparison.tasks, reported.study, reported.task)

    def build_claim(baseline: str, points: float = np.nan, decides: bool = False) -> Claim:
        text = f"{reported.study} {reported.task}: gain over {baseline}"
        return Claim.from_gain(finding, reported.source, text, points, decides)._replace(study=reported.study)

    records = []
    if len(reported.methods) > 1:
        claim = build_claim("the best comparison method that we can run", decides=True)
        records += judge_gain_over_methods(claim, comparison, task, reported.methods)
    gain = reported.get_metrics()["acc"] - reported.get_metrics("Autoencoder")["acc"]
    if np.isfinite(gain):
        records += judge_gain_over_methods(
            build_claim("the Autoencoder", 100 * gain), comparison, task, ["Autoencoder"]
        )
    for quoted in REPORTED_VALUES["quoted_leads"]:
        if quoted["source"] == reported.source and quoted["task"] == reported.task:
            records.append(mark_untestable(build_claim(quoted["over"], quoted["points"]), quoted["why"]))
    return records
