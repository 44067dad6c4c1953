import pytest

from cdonbd_lib import METHODS, EvaluationProtocol, compare, compute_region_centers, extract_edges, load_cohort
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.paper import reported, verdicts


def test_eleven_comparison_methods_are_implemented_and_five_are_quoted_with_a_reason():
    comparison_methods = {method for entry in reported.RESULTS for method in entry.methods} - {"CDON-BD"}
    assert len(comparison_methods & set(METHODS)) == 11
    assert comparison_methods - set(METHODS) == set(reported.REPORTED_VALUES["quoted"])
    assert len(comparison_methods) == 16


def test_named_regions_in_aal(small):
    stems = {name[:-2] for name in reported.get_named_regions(BinaryTask(small, "SZ", "HC"))}
    assert stems == {
        "Frontal_Mid",
        "Postcentral",
        "Cingulum_Ant",
        "Cingulum_Mid",
        "Cingulum_Post",
        "Precuneus",
        "Cuneus",
    }


def test_ucla_region_centers_are_in_the_named_hemisphere(mirror):
    for atlas in (load_cohort(name).atlas for name in ("ucla-sz", "ucla-bd")):
        is_left = [name.startswith(("Left", "ctx-lh")) for name in atlas.regions]
        assert (compute_region_centers(atlas)[:, 0] < 0).tolist() == is_left


def test_table_2_has_a_separate_section_for_another_study(paper_sized_config):
    methods = {name: lambda connectome, seed: extract_edges(connectome)[:50] for name in ("CDON-BD", "OLFG")}
    lausanne = reported.find_dti_task(paper_sized_config.tasks)
    comparison = compare(methods, lausanne, 1, n_jobs=1)
    view = reported.format_paper_table(reported.build_comparison_table("Table 2", comparison))
    accuracies = view.set_index(("", "Method"))["SZ vs HC", "ACC"]
    assert accuracies.index[-3].startswith("With DTI, on another study (Lausanne")
    assert accuracies["OLFG"].tolist() == ["– [96.8]", f"{100 * comparison.table['acc'][3]:.1f}"]


def test_named_regions_in_ucla_atlases(mirror):
    assert len(reported.get_named_regions(BinaryTask(load_cohort("ucla-sz"), "SZ", "HC"))) == 18
    assert len(reported.get_named_regions(BinaryTask(load_cohort("ucla-bd"), "BD", "HC"))) == 6


def test_table_3_and_its_claim_use_the_mean_over_subsamples(paper_sized_config):
    cobre = reported.find_closest_task(paper_sized_config.tasks, "COBRE", "SZ vs HC")
    method = {"CDON-BD": lambda connectome, seed: extract_edges(connectome)[:50]}
    draws = compare(method, [cobre.draw(30, index) for index in range(3)], 1, n_jobs=1)
    table = reported.build_comparison_table("Table 3", compare(method, cobre, 1, n_jobs=1), draws)
    rows = table[table["method"] == "CDON-BD"]
    claim = verdicts.judge_metrics("cobre", reported.get_result("COBRE", "SZ vs HC"), draws.results)[0]
    assert rows[["n", "draws"]].to_numpy().tolist() == [[60, 3]] * 3 + [[74, 1]] * 3
    assert rows["acc"].iloc[0] == pytest.approx(EvaluationProtocol.LEAK_FREE.select_rows(draws.table)["acc"].mean())
    assert [claim["measured"], claim["all_templates_low"]] == pytest.approx(
        [rows["acc"].iloc[0], rows["acc_low"].iloc[1]]
    )
    assert set(table["status"][table["method"] != "CDON-BD"]) == {"quoted"}
