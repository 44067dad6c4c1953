"""Missing regions, and loading of scans for a model that was fitted without them."""

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io.atlas import resolve_atlas
from cdonbd_lib.app.io.load import load_for_model
from cdonbd_lib.datasets.atlas import Atlas, compute_region_centers, load_aal90

AAL_REGIONS = list(load_aal90().regions)


def save_csv(path, frame):
    frame.to_csv(path, index=False)


def to_saved_atlas(atlas):
    """Return the fields of `atlas` that a saved model stores."""
    return Atlas(atlas.name, atlas.regions, full=atlas.full, first_column=atlas.first_column)


def test_atlas_is_restricted_to_the_selected_regions(write_cohort, series, oracle):
    scans = [scan.copy() for scan in series]
    scans[0][:, 3], scans[4][:, 70] = np.nan, 7
    cohort = load_cohort(write_cohort(scans), "aal90")
    selected = np.delete(np.arange(90), [3, 70])
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, selected] for scan in series]), atol=1e-10)
    np.testing.assert_allclose(cohort.series, [scan[:, selected] for scan in series])
    np.testing.assert_array_equal(compute_region_centers(cohort.atlas), compute_region_centers(load_aal90())[selected])
    assert (cohort.atlas.name, cohort.atlas.left_out) == ("aal90", ("Frontal_Sup_R", "Caudate_L"))
    assert cohort.atlas.networks[cohort.regions.index("Caudate_R")] == "Subcortical"
    assert cohort.notes[1].endswith(
        "2 of 90 (Frontal_Sup_R and Caudate_L). To exclude those scans instead, pass exclude_incomplete=True."
    )


def test_minimal_set_of_scans_is_rejected_above_the_dropped_region_limit(write_cohort, simulate_scans):
    scans = simulate_scans(8, n_regions=20)
    for scan in scans[:4]:
        scan[:, :2] = np.nan
    scans[5][:, 5:8], scans[6][:, 9] = np.nan, np.nan
    table = write_cohort(scans)
    with pytest.raises(CdonbdError, match=r"has 1 problem:\n  s5 .*region 6, region 7 and region 8.*more than 20%"):
        load_cohort(table)
    assert load_cohort(table, exclude_bad=True).atlas.left_out == ("region 1", "region 2", "region 10")


@pytest.mark.parametrize(
    "labels", [AAL_REGIONS[:15], [str(code) for code in range(11, 41, 2)], [f"ROI_{index}" for index in range(15)]]
)
@pytest.mark.parametrize("missing_by_scan", [{1: 4}, {0: 4, 1: 4, 2: 4, 3: 4}, {0: 2, 1: 2, 2: 7, 3: 7, 4: 14, 5: 14}])
def test_file_with_a_header_may_omit_a_region(write_cohort, simulate_scans, oracle, labels, missing_by_scan):
    scans = simulate_scans()
    frames = [pd.DataFrame(scan, columns=labels) for scan in scans]
    for row, column in missing_by_scan.items():
        frames[row] = frames[row].drop(columns=labels[column])
    cohort = load_cohort(write_cohort(frames, save_csv, "{}.csv"))
    assert set(cohort.atlas.left_out) == {labels[index] for index in missing_by_scan.values()}
    order = [labels.index(region) for region in cohort.regions]
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, order] for scan in scans]), atol=1e-10)


def test_region_list_selects_among_named_columns(write_cohort, simulate_scans, oracle, tmp_path):
    scans = simulate_scans()
    table = write_cohort(
        [pd.DataFrame(scan, columns=AAL_REGIONS[:15]).add_prefix("aal.") for scan in scans], save_csv, "{}.csv"
    )
    (tmp_path / "names.txt").write_text("\n".join(AAL_REGIONS[index] for index in (9, 2, 5)))
    cohort = load_cohort(table, tmp_path / "names.txt")
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, [9, 2, 5]] for scan in scans]), atol=1e-10)
    (tmp_path / "names.txt").write_text("\n".join([*AAL_REGIONS[:14], "Misspelled"]))
    with pytest.raises(CdonbdError, match="missing Misspelled"):
        load_cohort(table, tmp_path / "names.txt")


def test_repeated_names_are_numbered_by_position(write_cohort, simulate_scans, oracle, tmp_path):
    scans = simulate_scans(n_regions=4)
    names = ["frontal", "insula", "frontal", "cuneus"]
    table = write_cohort([pd.DataFrame(scan, columns=names) for scan in scans], save_csv, "{}.csv")
    (tmp_path / "names.txt").write_text("\n".join(names))
    for atlas in (None, tmp_path / "names.txt"):
        cohort = load_cohort(table, atlas)
        assert cohort.regions == ["frontal (1 of 2)", "insula", "frontal (2 of 2)", "cuneus"]
        np.testing.assert_allclose(cohort.connectomes, oracle(scans), atol=1e-10)


@pytest.mark.parametrize(
    ("text", "networks"),
    [
        ("index,name,network\n1,a,Vis\n2,b,n/a", ("Vis", "Other")),
        ("7Networks_LH_Vis_1\n7Networks_RH_Default_PFC_2\nThalamus", ("Vis", "Default", "Other")),
        ("Precuneus_L\nVermis_3", ("Parietal", "Cerebellum")),
        ("LH_Area_1\nRH_Area_1", ()),
    ],
)
def test_networks_are_read_or_inferred(tmp_path, text, networks):
    (tmp_path / "names.csv").write_text(text)
    assert resolve_atlas(tmp_path / "names.csv").networks == networks


def test_real_region_tables_are_parsed(samples):
    difumo, aal = (resolve_atlas(path) for path in sorted((samples / "atlas_tables").glob("tpl-*")))
    assert (list(aal.regions[:2]), len(aal.regions)) == (AAL_REGIONS[:2], 116)
    assert len(set(difumo.regions)) == 256


@pytest.mark.parametrize("atlas", [None, "aal90"])
@pytest.mark.parametrize("has_header", [False, True])
def test_model_accepts_full_scans_and_drops_no_further_region(
    write_cohort, series, oracle, tmp_path, atlas, has_header
):
    def save(path, scan):
        pd.DataFrame(scan, columns=AAL_REGIONS).to_csv(path, index=False, header=has_header)

    scans = [scan.copy() for scan in series[:4]]
    scans[0][:, 3] = np.nan
    table = write_cohort(scans, save, "{}.csv")
    model_atlas = to_saved_atlas(load_cohort(table, atlas).atlas)
    expected = oracle([np.delete(scan, 3, axis=1) for scan in series[:4]])
    cohort = load_for_model([tmp_path / "0.csv", tmp_path / "1.csv", tmp_path / "1.csv"], model_atlas)
    np.testing.assert_allclose(cohort.connectomes, expected[[0, 1, 1]], atol=1e-10)
    assert cohort.atlas == model_atlas and cohort.series[0].shape == (100, 89)
    assert load_for_model([table], model_atlas).participants["group"].tolist() == list("ABAB")
    (tmp_path / "new.csv").write_text("subject\n01\n2\n")
    cohort = load_for_model(tmp_path / "new.csv", model_atlas, files="{id}.csv")
    assert cohort.participants["participant_id"].tolist() == ["01", "2"] and "group" not in cohort.participants
    np.testing.assert_allclose(cohort.connectomes, expected[1:3], atol=1e-10)
    scans[1][:, 5] = 0
    save(tmp_path / "1.csv", scans[1])
    with pytest.raises(CdonbdError, match="1.csv: regions are missing.*the model requires them"):
        load_for_model(tmp_path / "1.csv", model_atlas)


@pytest.mark.parametrize("labels", [AAL_REGIONS, [f"ROI_{number}" for number in range(90)], list(range(90))])
@pytest.mark.parametrize("width", [12, 20])
def test_model_rejects_scans_of_another_atlas(write_cohort, series, tmp_path, labels, width):
    frames = [pd.DataFrame(scan, columns=labels) for scan in series]
    model_atlas = to_saved_atlas(
        load_cohort(write_cohort([frame.iloc[:, :15] for frame in frames], save_csv, "{}.csv")).atlas
    )
    save_csv(tmp_path / "new.csv", frames[0].iloc[:, :width])
    with pytest.raises(CdonbdError, match="new.csv: .*regions"):
        load_for_model(tmp_path / "new.csv", model_atlas)
    with pytest.raises(CdonbdError, match="cannot score scans in aal90"):
        load_for_model(tmp_path / "0.csv", model_atlas, user_atlas="aal90")


def test_builtin_cohort_is_aligned_to_model_regions():
    full_cohort = load_cohort("simulated")
    selected = list(range(2, 90))
    cohort = load_for_model("simulated", to_saved_atlas(load_aal90().select_regions(selected)))
    np.testing.assert_array_equal(cohort.connectomes, full_cohort.connectomes[:, 2:, 2:])
    with pytest.raises(CdonbdError, match="simulated has the 90 regions of aal90"):
        load_for_model("simulated", Atlas("", ("region 1", "region 2", "region 3")))
