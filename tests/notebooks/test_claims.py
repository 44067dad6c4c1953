"""The cells that judge the paper's claims, executed on synthetic results."""

import io

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import METHODS, EvaluationProtocol, build_findings_table, format_claims
from cdonbd_lib.evaluation.comparison import Comparison
from cdonbd_lib.evaluation.result import CrossValidationResult
from cdonbd_lib.paper import reported
from cdonbd_lib.paper.claims import build_claims_context, build_claims_table
from cdonbd_lib.paper.verdicts import CONTRADICTED, INCONCLUSIVE, ONLY_WITH_ALL_SUBJECTS, SUPPORTED
from cdonbd_lib.report import tables

N_REPEATS = 10
PAPER_ABLATIONS = reported.REPORTED_VALUES["ablations"]
BEST_PERCENT = PAPER_ABLATIONS["accuracy_by_hidden"]["40"]


def simulate_predictions(task, accuracy):
    """Misclassify subjects in a fixed order until `accuracy` is met, which minimizes paired confidence intervals."""
    ranks = np.arange(N_REPEATS * len(task.y_true)).reshape(-1, N_REPEATS).T
    index_in_group = pd.Series(task.y_true).groupby(task.y_true).cumcount()
    subject_ranks = np.argsort(np.argsort(index_in_group, kind="stable"))
    is_correct = ranks[:, subject_ranks] < round(accuracy * ranks.size)
    return task.build_predictions(np.where(is_correct == task.y_true, 1.0, -1.0))


def get_paper_accuracy(task, method="CDON-BD"):
    paper_result = reported.get_result(reported.get_manifest(task).study.replace("Lausanne", "UCLA"), task.name)
    return np.nan_to_num(paper_result.get_metrics(method)["acc"], nan=0.786)


def get_size_percent(setting, size):
    """Return the accuracy in % of one point of Figure 5b, consistent with the paper."""
    if setting == "hidden":
        return {10: PAPER_ABLATIONS["accuracy_by_hidden"]["10"], 40: BEST_PERCENT}.get(size, 97.87)
    return BEST_PERCENT - (size != 60)


def build_region_table(task, significant_regions):
    p_values = np.where(np.isin(task.cohort.regions, list(significant_regions)), 0.001, 0.5)
    tests = [("permutation", "both"), ("t-test", task.positive), ("t-test", task.negative)]
    statistics = {"labels": "true", "p_fdr": p_values, "score": -np.log(p_values)}
    rows = [{"test": test, "template": template, **statistics} for test, template in tests]
    return pd.concat(pd.DataFrame({"region": task.cohort.regions, **row}) for row in rows)


def build_baseline_result(task, method):
    predictions = simulate_predictions(task, get_paper_accuracy(task, method))
    return CrossValidationResult(task, method, (0,), {EvaluationProtocol.LEAK_FREE: predictions}, {})


def get_verdicts(claims):
    return build_findings_table(claims).set_index("id")["verdict"]


@pytest.fixture(scope="module")
def judge_claims(paper_sized_config, cells, definitions):
    """Return a function that runs the cells tagged "claims" and returns the claims table.

    Its arguments `leak_free` and `all_subjects` map the paper's accuracy to CDON-BD's under that protocol.
    The other methods score as the paper reports.
    """
    tasks = paper_sized_config.tasks
    ucla_task, cobre_task = (reported.find_closest_task(tasks, study, "SZ vs HC") for study in ("UCLA", "COBRE"))

    def run_claim_cells(leak_free, all_subjects, get_regions=reported.get_named_regions):
        def build_result(task, method, percent):
            transforms = zip(EvaluationProtocol, (leak_free, all_subjects, all_subjects), strict=True)
            predictions = {
                protocol: simulate_predictions(task, transform(percent / 100)) for protocol, transform in transforms
            }
            return CrossValidationResult(task, method, (0,), predictions, {})

        cdon_bd_results = [build_result(task, "CDON-BD", 100 * get_paper_accuracy(task)) for task in tasks]
        baseline_results = [
            build_baseline_result(task, name)
            for task in tasks
            for name in list(METHODS)[6:]
            if not METHODS[name].get_missing_inputs(task)
        ]
        losses = {"We": 0, "Wd": PAPER_ABLATIONS["decoder_loss"]}
        gains = {"CDON": 0, "CDON-B": PAPER_ABLATIONS["pooling_gain"], "CDON-BD": PAPER_ABLATIONS["diffusion_gain"]}
        gains["Decoder"] = -PAPER_ABLATIONS["decoder_loss"]
        input_results = [
            build_result(ucla_task, (n_inputs, name), BEST_PERCENT - index - loss)
            for index, n_inputs in enumerate((90, 180, 4005))
            for name, loss in losses.items()
        ]
        stage_results = [
            build_result(task, name, BEST_PERCENT - 7.5 + gain) for task in tasks for name, gain in gains.items()
        ]
        size_results = [
            build_result(ucla_task, (setting, size), get_size_percent(setting, size))
            for setting in ("hidden", "dimensions")
            for size in range(10, 81, 10)
        ]
        globals_by_notebook = {
            5: {"comparison": Comparison(cdon_bd_results + baseline_results)},
            6: {"region_tables": {task: build_region_table(task, get_regions(task)) for task in tasks}},
            7: {
                "paper_result": reported.get_result("COBRE", "SZ vs HC"),
                "draw_comparison": Comparison([result for result in cdon_bd_results if result.task is cobre_task]),
                "comparison": Comparison(cdon_bd_results + baseline_results),
            },
            8: {
                "paper_values": PAPER_ABLATIONS,
                "input_comparisons": dict.fromkeys([0.01, 0.001], [Comparison(input_results)]),
                "stage_comparison": Comparison(stage_results),
                "size_comparison": Comparison(size_results),
            },
        }
        records = []
        for number, initial_globals in globals_by_notebook.items():
            namespace = vars(definitions(number, page=None, **initial_globals))
            namespace["show_claims"] = lambda page, name, claims: records.extend(claims)
            for source in cells(number, "claims"):
                exec(source, namespace)
        return build_claims_table(records)

    return run_claim_cells


@pytest.fixture(scope="module")
def paper_claims(judge_claims):
    """The claims table when every protocol reproduces the paper's values."""
    return judge_claims(float, float)


def test_paper_values_contradict_no_claim(paper_claims):
    tested = paper_claims[paper_claims["n"].notna()]
    assert set(get_verdicts(paper_claims).index) == set(reported.REPORTED_VALUES["findings"])
    assert len(tested) >= 40
    assert CONTRADICTED not in set(tested["verdict"])
    assert set(tested.query("rule != 'gain' and measured.notna()")["verdict"]) == {SUPPORTED}
    gains = tested.query("rule == 'gain' and decides and paper > 0 and finding != 'lead-dti'")
    assert gains["measured"].tolist() == pytest.approx(gains["paper"].tolist(), abs=0.002)


def test_paper_values_under_all_subject_protocol_only_give_that_verdict(judge_claims):
    verdicts = get_verdicts(judge_claims(lambda _: 0.55, float))
    assert set(verdicts[["schizophrenia", "bipolar", "two-illnesses", "cobre"]]) == {ONLY_WITH_ALL_SUBJECTS}


def test_low_accuracy_under_both_protocols_is_contradicted(judge_claims):
    def get_unnamed_regions(task):
        return set(task.cohort.regions) - set(reported.get_named_regions(task))

    verdicts = get_verdicts(judge_claims(lambda _: 0.55, lambda _: 0.6, get_unnamed_regions))
    expected = {"schizophrenia", "bipolar", "two-illnesses", "cobre", "lead-ucla", "lead-cobre", "named-regions"}
    assert set(verdicts.index[verdicts == CONTRADICTED]) == {*expected, "encoder", "pooling", "diffusion"}
    assert verdicts["lead-dti"] == INCONCLUSIVE  # below the threshold, but measured on another study


def test_claims_are_formatted_identically_after_csv_round_trip(paper_claims):
    saved = tables.read_csv(io.StringIO(tables.to_csv(paper_claims)))
    assert format_claims(saved).equals(format_claims(paper_claims))
    assert build_findings_table(saved).equals(build_findings_table(paper_claims))
    findings = build_claims_context(build_findings_table(saved), saved)["verdicts"]["findings"]
    assert "98.8% (91.6 to 100.0) leak-free" in findings[0]["lines"][0]
    assert "Lausanne" in next(finding for finding in findings if finding["id"] == "lead-dti")["summary"]


def test_table_2_accuracies_differ_from_their_rates(paper_claims):
    facts = paper_claims.query("finding == 'facts' and source == 'Table 2'")
    assert facts["found"].tolist() == pytest.approx([(48 * 0.973 + 50 * 0.991) / 98, (49 * 0.986 + 50 * 0.978) / 99])
    assert facts["verdict"].tolist() == ["differs", "differs"]
