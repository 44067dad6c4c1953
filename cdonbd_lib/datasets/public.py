"""Loaders of the public UCLA, COBRE and Lausanne cohorts, and the matching of controls to patients."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.atlas import Atlas, load_aal90
from cdonbd_lib.datasets.cohort import Cohort, apply_fisher_z, compute_connectomes
from cdonbd_lib.datasets.manifest import Manifest, read_manifest

COBRE_GROUPS = {"NC": "HC", "SCZ": "SZ"}
UCLA_GROUPS = {"CONTROL": "HC", "SCHZ": "SZ", "BIPOLAR": "BD", "ADHD": "ADHD"}
UCLA_NETWORKS = (
    "Auditory",
    "Cerebellar",
    "Cingulo-opercular",
    "Default mode",
    "Dorsal attention",
    "Fronto-parietal",
    "Memory",
    "Salience",
    "Sensory hand",
    "Sensory mouth",
    "Subcortical",
    "Uncertain",
    "Ventral attention",
    "Visual",
)
MATCHED_CONTROLS = 50  # as in the paper
MISMATCH_COST_YEARS = {"sex": 25, "site": 40}  # the age difference with the same cost as a mismatch


def load_cobre() -> Cohort:
    """Load the AAL-90 time series of COBRE's SZ and HC groups."""
    manifest = read_manifest("cobre")
    urls = {}
    for url in manifest.files:
        # The source has no original ids, and its numbering restarts in each group's directory.
        directory, number = re.findall(r"/(\w+)/ROISignals_Sub_(\d+)\.mat$", url)[0]
        urls[f"{COBRE_GROUPS[directory]}-{int(number):03}"] = url
    ids = sorted(urls)
    files = manifest.fetch_all([urls[subject_id] for subject_id in ids])
    series = [loadmat(file)["ROISignals"][:, :90].copy() for file in files]
    return Cohort("cobre", compute_connectomes(series), _build_participants(ids), load_aal90(), series)


def load_lausanne() -> Cohort:
    """Load the functional and structural connectomes of the Lausanne SZ and HC groups, with 83 regions."""
    manifest = read_manifest("lausanne")
    subject_indices = np.loadtxt(manifest.fetch("selected_subjects_27.csv"), int)  # controls first
    groups = ["HC"] * 27 + ["SZ"] * 27
    ids = [f"{group}-{column:03}" for group, column in zip(groups, subject_indices, strict=True)]
    scales = loadmat(manifest.fetch("labels_index_with_subcortical_Laus2008_three_scales.mat"), squeeze_me=True)
    atlas = Atlas("lausanne-83", tuple(scales["llist"][0]))
    correlations = _read_lausanne_matrices(manifest.fetch("features_BoE_FC_83.mat"), subject_indices)
    density = _read_lausanne_matrices(manifest.fetch("features_BoE_SC_83.mat"), subject_indices)
    return Cohort("lausanne", apply_fisher_z(correlations), _build_participants(ids), atlas, structural=density)


def _read_lausanne_matrices(file: Path, columns: IntArray) -> FloatArray:
    """Read symmetric matrices of shape (n_subjects, 83, 83) with a zero diagonal.

    Each of the `columns` of `file` holds one subject's upper triangle, including the diagonal.
    """
    upper = np.zeros((len(columns), 83, 83))
    upper[:, *np.triu_indices(83)] = loadmat(file)["features"][:, columns].T
    upper = np.triu(upper, 1)
    return upper + upper.swapaxes(1, 2)


def _build_participants(ids: list[str]) -> pd.DataFrame:
    """Build a participants table from `ids` that start with the group, such as SZ-001."""
    return pd.DataFrame({"participant_id": ids, "group": [subject_id[:2] for subject_id in ids]})


def load_ucla_participants() -> pd.DataFrame:
    """Load the table of all 272 UCLA subjects.

    Its columns are participant_id, group, age, sex, site, mean_fd (NaN for 12 subjects), has_rest and has_t1w.
    """
    manifest = read_manifest("ucla-participants")
    table = pd.read_csv(manifest.fetch("participants.tsv"), sep="\t")
    motion = pd.read_csv(manifest.fetch("UCLA_CNP_Mean_FD_Power.txt"), index_col="Sample_ID")
    return pd.DataFrame(
        {
            "participant_id": table["participant_id"],
            "group": table["diagnosis"].map(UCLA_GROUPS),
            "age": table["age"].astype(float),
            "sex": table["gender"],
            "site": table["ScannerSerialNumber"].astype(int).astype(str),
            "mean_fd": table["participant_id"].map(motion["Mean_FD_Power"]),
            "has_rest": table["rest"] == 1,
            "has_t1w": table["T1w"] == 1,
        }
    )


def _load_ucla_covariates(subject_numbers: pd.Series) -> pd.DataFrame:
    """Load the group and covariates of the subjects whose ids are sub-<number>."""
    table = load_ucla_participants().drop(columns=["has_rest", "has_t1w"]).set_index("participant_id")
    return table.loc[[f"sub-{number}" for number in subject_numbers]].reset_index()


def load_ucla_sz() -> Cohort:
    """Load the connectomes of UCLA's SZ and HC groups, with 68 cortical regions."""
    manifest = read_manifest("ucla-sz")
    correlations = np.load(manifest.fetch("FC0_empirical.npy"))  # (group_size, 2, n_regions, n_regions), HC first
    group_size, _, n_regions, _ = correlations.shape
    regions = pd.read_csv(manifest.fetch("UCLA_CNP_Brain_Region_info.csv"))["Brain_Region"][:n_regions]
    ids = [f"{group}-{number + 1:03}" for group in ("HC", "SZ") for number in range(group_size)]
    connectomes = apply_fisher_z(np.concatenate(correlations.swapaxes(0, 1)))
    connectomes = (connectomes + connectomes.swapaxes(1, 2)) / 2  # the file is symmetric only up to rounding
    return Cohort(
        "ucla-sz", connectomes, _build_participants(ids), _build_point_atlas("aparc-aseg-68", regions, manifest)
    )


def load_ucla_bd() -> Cohort:
    """Load the Harvard-Oxford time series of UCLA's BD group and of matched controls."""
    manifest = read_manifest("ucla-bd")
    quality = pd.read_csv(manifest.fetch("subject_qc.tsv"), sep="\t")
    # Use the motion estimates of the pipeline that produced these time series, which cover all subjects.
    table = _load_ucla_covariates(quality["subject"]).assign(mean_fd=quality["mean_fd"])
    patients = table[table["group"] == "BD"]
    controls = match_controls(patients, table[table["group"] == "HC"], MATCHED_CONTROLS)
    participants = pd.concat([controls, patients], ignore_index=True)
    urls = [manifest.get_url(f"{subject_id}.txt") for subject_id in participants["participant_id"]]
    series: list[FloatArray] = [np.loadtxt(file, skiprows=1) for file in manifest.fetch_all(urls)]
    regions = pd.read_csv(manifest.fetch("roi_labels.tsv"), sep="\t")["roi_name"]
    atlas = _build_point_atlas("harvard-oxford-110", regions, manifest)
    return Cohort("ucla-bd", compute_connectomes(series), participants, atlas, series)


def _build_point_atlas(name: str, regions: pd.Series, manifest: Manifest) -> Atlas:
    """Build an atlas whose regions are spheres of radius 0, which is sufficient for plotting."""
    return Atlas(name, tuple(regions), spheres=tuple((*manifest.centres[region], 0.0) for region in regions))


def load_ucla_networks() -> Cohort:
    """Load the connectivity between 14 networks for UCLA's SZ, BD and HC groups."""
    table = pd.read_csv(read_manifest("ucla-networks").fetch("CNP_between.csv"))
    table = table[table["Subject_Type"] != "ADHD"]
    n_networks = len(UCLA_NETWORKS)
    rows, columns = np.tril_indices(n_networks, -1)
    matrices = np.zeros((len(table), n_networks, n_networks))
    matrices[:, rows, columns] = matrices[:, columns, rows] = table.iloc[:, -len(rows) :].to_numpy()
    participants = _load_ucla_covariates(table["Subject_ID"])
    return Cohort("ucla-networks", apply_fisher_z(matrices), participants, Atlas("networks-14", UCLA_NETWORKS))


def match_controls(patients: pd.DataFrame, controls: pd.DataFrame, count: int) -> pd.DataFrame:
    """Select the `count` rows of `controls` that best match `patients` in age, sex and site, sorted by id.

    The one-to-one assignment is optimal and independent of the row order. If `count` differs from the number of
    patients, the targets are sampled evenly from the sorted patients, which preserves their proportions.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    if not 0 < count <= len(controls) or patients.empty:
        raise CdonbdError(f"Cannot match {count} of {len(controls)} controls to {len(patients)} patients.")
    if any(table[["age", "sex", "site"]].isna().any(axis=None) for table in (patients, controls)):
        raise CdonbdError("Matching requires the age, sex and site of every subject.")
    ranks = (2 * np.arange(count) + 1) * len(patients) // (2 * count)
    targets = patients.sort_values(["site", "sex", "age"]).iloc[ranks]
    controls = controls.sort_values("participant_id")
    cost = np.subtract.outer(targets["age"].to_numpy(float), controls["age"].to_numpy(float)) ** 2
    for column, years in MISMATCH_COST_YEARS.items():
        cost += years**2 * (targets[column].to_numpy()[:, None] != controls[column].to_numpy())
    cost += np.arange(len(controls)) * 1e-8  # break ties by id, independently of the solver
    matched_indices = linear_sum_assignment(cost)[1]
    return controls.iloc[np.sort(matched_indices)].reset_index(drop=True)
