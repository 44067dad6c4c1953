import itertools
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.datasets.cohort import apply_fisher_z, compute_pearson_matrix
from cdonbd_lib.datasets.load import load_builtin_cohort
from cdonbd_lib.datasets.manifest import (
    ABIDE_COHORTS,
    DEFAULT_COHORTS,
    IMAGE_COHORTS,
    MANIFESTS,
    get_cohort_label,
    read_manifest,
)
from cdonbd_lib.datasets.public import load_ucla_participants, match_controls
from cdonbd_lib.datasets.simulated import simulate_cohort


@pytest.fixture
def series(small):
    return small.series[0].astype(float)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_connectome_matches_pearson_at_any_scale(series, scale):
    expected = np.arctanh(np.corrcoef(series.T) * (1 - np.eye(90)))
    np.testing.assert_allclose(apply_fisher_z(compute_pearson_matrix(series * scale)), expected, atol=1e-12)


def test_perfect_correlations_give_finite_z(series):
    z = apply_fisher_z(compute_pearson_matrix(series[:, [0, 0, 0]] * [1, 2, -1]))
    np.testing.assert_allclose(z[0], [0, 8.4056, -8.4056], atol=1e-4)


@pytest.mark.parametrize("name", [*DEFAULT_COHORTS, "ucla-participants"])
def test_manifest_has_attribution_and_pinned_files(name):
    manifest = read_manifest(name)
    assert all((manifest.title, manifest.licence, manifest.citation, manifest.caveats))
    assert bool(manifest.files) == (name != "simulated")
    for url, checksum in manifest.files.items():
        assert re.fullmatch(r"https://\S+/[0-9a-f]{40}/\S+", url)
        assert re.fullmatch("sha256:[0-9a-f]{64}", checksum)


@pytest.mark.parametrize(
    ("name", "groups", "n_regions", "homologs"),
    [
        ("cobre", {"SZ": 71, "HC": 74}, 90, ("Precentral_L", "Precentral_R")),
        ("ucla-sz", {"SZ": 48, "HC": 48}, 68, ("ctx-lh-precuneus", "ctx-rh-precuneus")),
        ("ucla-bd", {"BD": 49, "HC": 50}, 110, ("Left Thalamus", "Right Thalamus")),
        ("ucla-networks", {"SZ": 42, "BD": 45, "HC": 115}, 14, None),
        ("lausanne", {"SZ": 27, "HC": 27}, 83, ("lh_precuneus", "rh_precuneus")),
    ],
)
def test_public_cohort_has_expected_groups_and_regions(mirror, name, groups, n_regions, homologs):
    cohort = load_builtin_cohort(name)
    assert cohort.name == name
    assert cohort.participants["group"].value_counts().to_dict() == groups
    assert cohort.participants["participant_id"].is_unique
    assert cohort.connectomes.shape == (sum(groups.values()), n_regions, n_regions)
    assert np.array_equal(cohort.connectomes, cohort.connectomes.swapaxes(1, 2))
    assert not cohort.connectomes.diagonal(axis1=1, axis2=2).any()
    if homologs:  # if the names match the columns, a region correlates most with its contralateral homolog
        left, right = map(cohort.regions.index, homologs)
        assert cohort.connectomes.mean(axis=0)[left].argmax() == right


def test_cohort_labels_and_ranks_are_unique():
    manifests = [manifest for manifest in MANIFESTS.values() if manifest.rank]
    assert [manifest.rank for manifest in manifests] == list(range(1, len(manifests) + 1))
    assert len({manifest.label for manifest in manifests}) == len(manifests)
    assert {*DEFAULT_COHORTS, *IMAGE_COHORTS, *ABIDE_COHORTS} == {manifest.name for manifest in manifests}
    assert all(manifest.differs and bool(manifest.study) != manifest.simulated for manifest in manifests)
    assert [get_cohort_label(name) for name in ("cobre", "my study", "paper")] == ["COBRE", "my study", "paper"]


def test_lausanne_matrices_match_the_source_files(mirror):
    cohort, manifest = load_builtin_cohort("lausanne"), read_manifest("lausanne")
    last_patient, edge = 84, 83 + 3  # region 0 has 83 values; the next row starts at (1, 1), so this is (1, 4)
    functional, structural = (
        loadmat(manifest.fetch(f"features_BoE_{kind}_83.mat"))["features"] for kind in ("FC", "SC")
    )
    assert cohort.participants["group"].iloc[[26, 27]].tolist() == ["HC", "SZ"]
    assert np.tanh(cohort.connectomes[-1, 4, 1]) == pytest.approx(functional[edge, last_patient])
    assert cohort.structural[-1, 4, 1] == cohort.structural[-1, 1, 4] == structural[edge, last_patient] > 0
    assert not cohort.structural.diagonal(axis1=1, axis2=2).any()
    density = cohort.structural.mean(axis=0)
    assert density[:41, :41].mean() > 5 * density[:41, 41:82].mean()  # most fibers are intrahemispheric


def test_network_edges_match_the_source_columns(mirror):
    cohort = load_cohort("ucla-networks")
    source = pd.read_csv(read_manifest("ucla-networks").fetch("CNP_between.csv"), index_col="Subject_ID")
    source.columns = [re.sub("[^a-z]", "", name.lower()) for name in source.columns]
    names = [re.sub("[^a-z]", "", name.lower()) for name in cohort.regions]
    subject_row = source.loc[int(cohort.participants["participant_id"].iloc[-1].removeprefix("sub-"))]
    for first, second in itertools.combinations(range(14), 2):
        assert np.tanh(cohort.connectomes[-1, first, second]) == pytest.approx(
            subject_row[names[second] + names[first]]
        )


def test_ucla_participants_match_the_papers_bd_group(mirror):
    participants = load_ucla_participants()
    scanned = participants[participants["has_rest"] & participants["has_t1w"]]["group"].value_counts()
    assert scanned[["HC", "SZ", "BD"]].tolist() == [122, 50, 49]
    patients = participants[participants["group"] == "BD"]
    assert ((patients["sex"] == "F").sum(), round(patients["age"].mean(), 1)) == (21, 35.3)


def test_matched_controls_have_expected_demographics(mirror):
    participants = load_cohort("ucla-bd").participants
    controls = participants[participants["group"] == "HC"]
    assert (len(controls), (controls["sex"] == "F").sum(), round(controls["age"].mean(), 1)) == (50, 25, 33.5)
    assert sorted(controls["site"].value_counts()) == [22, 28]
    assert participants[["age", "sex", "site", "mean_fd"]].notna().all(axis=None)


def make_participants(ages, sexes, sites):
    ids = [f"p{number}" for number in range(len(ages))]
    return pd.DataFrame({"participant_id": ids, "age": ages, "sex": list(sexes), "site": list(sites)})


def test_matching_is_optimal_and_independent_of_row_order():
    # Greedy matching would assign p0 to the first patient, at a higher total cost.
    patients = make_participants([30, 33], "FF", "aa")
    controls = make_participants([31, 27, 45, 30, 33, 27], "FFFMFF", "aaaaba")
    for order in (slice(None), slice(None, None, -1)):
        assert match_controls(patients[order], controls[order], 2)["participant_id"].tolist() == ["p0", "p1"]


@pytest.mark.parametrize("count", [4, 12])
def test_matching_unequal_counts_preserves_proportions(count):
    matched = match_controls(
        make_participants([30] * 8, "FFMMMMMM", "a" * 8), make_participants([30] * 24, "FM" * 12, "a" * 24), count
    )
    assert (len(matched), (matched["sex"] == "F").mean()) == (count, 0.25)


@pytest.mark.parametrize(("effect", "min_auc", "max_auc"), [(0, 0.35, 0.65), (1, 0.8, 0.97), (3, 0.99, 1)])
def test_simulated_effect_determines_auc(effect, min_auc, max_auc):
    cohort = simulate_cohort(effect, {"SZ": 48, "HC": 50})
    edges = cohort.connectomes[:, *np.triu_indices(90, 1)]
    auc = cross_val_score(RidgeClassifier(10), edges, cohort.participants["group"], scoring="roc_auc").mean()
    assert min_auc <= auc <= max_auc


def test_simulated_effect_changes_only_planted_regions():
    baseline, with_effect = (simulate_cohort(effect, {"SZ": 1, "BD": 1, "HC": 1}) for effect in (0, 1))
    for group, before, after in zip(("SZ", "BD", "HC"), baseline.series, with_effect.series, strict=True):
        changed = np.array(baseline.regions)[np.abs(before - after).max(axis=0) > 1e-5]
        assert changed.tolist() == with_effect.planted.get(group, [])
    assert [len(regions) for regions in with_effect.planted.values()] == [8, 8]


def test_scans_are_independent_of_group_at_zero_effect():
    first, second, reseeded = (
        simulate_cohort(0, {group: 2}, seed) for group, seed in [("SZ", 0), ("HC", 0), ("HC", 1)]
    )
    assert np.array_equal(first.connectomes, second.connectomes)
    assert not np.allclose(second.connectomes, reseeded.connectomes)


def test_invalid_cohort_names_and_options_are_rejected():
    with pytest.raises(CdonbdError, match="'cobra' is neither.*cobre, ucla-sz"):
        load_cohort("cobra")
    with pytest.raises(CdonbdError, match="its own atlas"):
        load_cohort("simulated", "power264")
    with pytest.raises(CdonbdError, match="any of SZ, BD, HC"):
        simulate_cohort(sizes={"ADHD": 3})


def test_loading_imports_no_heavy_package():
    code = "import sys, cdonbd_lib; cdonbd_lib.load_cohort('simulated'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"h5py", "nilearn", "nibabel", "torch", "sklearn"} & set(modules.split())
