"""Fused CDON against the tuned tangent baseline and Spectral CDON, on the cohorts of its design and on others.

    python benchmarks/fusion.py ABIDE_DIRECTORY [design] [held-out] [cost]

The directory holds phenotypes.csv, freesurfer.csv and series/<id>_rois_aal.npy (benchmarks/README.md says from where).
Fused CDON earns the recommendation if, on the held-out cohorts and from the fMRI alone, it leads the baseline by
0.02 AUC on average, and does not trail it once ABIDE is adjusted for site, motion, age and sex.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cdonbd_lib import evaluate, load_cohort
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.evaluation.evaluate import summarize_view_shares
from cdonbd_lib.evaluation.registry import FUSED, SPECTRAL, TANGENT

DESIGN_SITES = ["NYU", "UM_1", "UM_2"]
DUPLICATES = [50279, 50286, 50578, 50602]  # two scans, each under two ids
MIN_AUC_GAIN, REPEATS = 0.02, 5


def read_abide(directory: Path) -> Cohort:
    """Load ABIDE with FreeSurfer's measures, without the regions that are constant in any scan."""
    table = pd.read_csv(directory / "phenotypes.csv").query("SUB_ID not in @DUPLICATES").reset_index(drop=True)
    series = [
        np.load(directory / "series" / f"{subject_id:07}_rois_aal.npy").astype(np.float32)
        for subject_id in table["SUB_ID"]
    ]
    region_indices = np.flatnonzero(np.all([scan.std(axis=0) > 0 for scan in series], axis=0))
    series = [scan[:, region_indices] for scan in series]
    participants = pd.DataFrame(
        {
            "participant_id": table["SUB_ID"].astype(str),
            "group": table["DX_GROUP"].map({1: "ASD", 2: "HC"}),
            "site": table["SITE_ID"],
            "age": table["AGE_AT_SCAN"],
            "sex": table["SEX"].map({1: "M", 2: "F"}),
            "mean_fd": table["func_mean_fd"],
        }
    )
    measures = pd.read_csv(directory / "freesurfer.csv", index_col="SUB_ID").reindex(table["SUB_ID"])
    atlas = Atlas("", tuple(f"AAL {region + 1}" for region in region_indices))
    return Cohort(
        "abide", compute_connectomes(series), participants, atlas, series, features=measures.reset_index(drop=True)
    )


def select_sites(abide: Cohort, is_design_site: bool) -> Cohort:
    rows = np.flatnonzero(abide.participants["site"].isin(DESIGN_SITES) == is_design_site)
    return replace(
        abide.select(rows), name=f"abide, {'NYU and UM' if is_design_site else 'other sites'}", features=None
    )


def compare_methods(cohort: Cohort, methods: tuple[str, ...] = (FUSED, SPECTRAL, TANGENT)) -> pd.DataFrame:
    """Print the AUCs and the view shares, and return Fused CDON's paired differences."""
    result = evaluate(cohort, methods, repeats=REPEATS, permutations=0)
    fused = next(method_result for method_result in result.results if method_result.method == FUSED)
    shares = summarize_view_shares(fused.task, fused.details).set_index("view")["share"].round(2).to_dict()
    print(f"\n{cohort.name}: {shares}")
    print(result.table[["method", "n", "auc", "adjusted_auc"]].round(3).to_string(index=False))
    return result.differences.query("method == @FUSED").drop(columns=["task", "method", "auc", "their_auc"])


def show_differences(cohorts: list[Cohort]) -> pd.DataFrame:
    differences = pd.concat(map(compare_methods, cohorts), ignore_index=True)
    print(f"\n{differences.round(3).to_string(index=False)}")
    return differences


def run_design_cohorts(abide: Cohort) -> None:
    show_differences([*map(load_cohort, ["cobre", "ucla-sz", "ucla-bd"]), select_sites(abide, of_design=True)])


def run_held_out_cohorts(abide: Cohort) -> None:
    lausanne = load_cohort("lausanne")
    fmri_only = replace(lausanne, name="lausanne, fMRI alone", structural=None)
    differences = show_differences([select_sites(abide, of_design=False), fmri_only, lausanne])
    differences = differences[(differences["against"] == TANGENT) & (differences["cohort"] != lausanne.name)]
    mean_difference, adjusted = differences["difference"].mean(), differences["adjusted_difference"].mean()
    verdict = "earned" if mean_difference >= MIN_AUC_GAIN and adjusted >= 0 else "not earned"
    print(f"\nMean lead {mean_difference:+.3f}, adjusted {adjusted:+.3f}: the recommendation is {verdict}.")


def run_extra_view(abide: Cohort) -> None:
    """Measure the effect of a table of measures on all of ABIDE: FreeSurfer's, and as many columns of noise."""
    compare_methods(replace(abide, features=None), (FUSED,))
    compare_methods(replace(abide, name="abide with FreeSurfer"), (FUSED,))
    for seed in range(3):
        noise = pd.DataFrame(np.random.default_rng(seed).normal(size=np.shape(abide.features)))
        compare_methods(replace(abide, name=f"abide with noise {seed}", features=noise), (FUSED,))


if __name__ == "__main__":
    parts = {"design": run_design_cohorts, "held-out": run_held_out_cohorts, "cost": run_extra_view}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    abide = read_abide(Path(sys.argv[1]))
    for part in sys.argv[2:] or parts:
        parts[part](abide)
