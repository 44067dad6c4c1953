"""Measure the false positive rate of `evaluate` and `compare` under confounding, and the power for a planted effect.

python benchmarks/null_studies.py ABIDE_DIRECTORY [STUDIES [SCENARIO...]]

Each study takes real scans of 120 subjects, in 30 of their regions, and gives them simulated groups. In all but
"planted", group and brain are linked through the covariates alone. The directory holds ABIDE's `phenotypes.csv`
and `series/*_rois_aal.npy`.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from statsmodels.stats.multitest import fdrcorrection

from cdonbd_lib import CdonbdError, compare, evaluate, extract_edges, load_cohort
from cdonbd_lib._utils.parallel import parallel_map
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.evaluation.design import build_tasks
from cdonbd_lib.evaluation.evaluate import evaluate_tasks
from cdonbd_lib.evaluation.regions import ALPHA, compute_edge_p_values
from cdonbd_lib.evaluation.registry import FUSED, METHODS, SPECTRAL

N_SUBJECTS, N_REGIONS, N_PERMUTATIONS = 120, 30, 99


def add_shared_signal(series, strengths, rng):
    """Add to each scan a signal of variance `strengths`, with one spatial pattern for all scans."""
    pattern = rng.normal(size=series[0].shape[1])
    signals = (rng.normal(size=(len(scan), 1)) for scan in series)
    return [
        scan + np.sqrt(size) * signal * pattern for scan, size, signal in zip(series, strengths, signals, strict=True)
    ]


def simulate_no_confound(series, rng):
    return series, {"age": rng.uniform(20, 60, len(series)), "patient": rng.random(len(series)) < 0.5}


def simulate_site(series, rng, sites=3):
    site_codes = rng.permutation(len(series)) % sites
    for number in range(sites):
        series = add_shared_signal(series, 0.3 * (site_codes == number), rng)
    return series, {"site": site_codes, "patient": rng.random(len(series)) < np.linspace(0.2, 0.8, sites)[site_codes]}


def simulate_motion(series, rng):
    level = rng.normal(size=len(series))
    mean_fd = 0.15 * np.exp(0.5 * level)
    return add_shared_signal(series, 2 * mean_fd, rng), {
        "mean_fd": mean_fd,
        "patient": rng.random(len(series)) < expit(1.5 * level),
    }


def simulate_quadratic_age(series, rng):
    """The signal and the probability of being a patient both increase with the distance from age 40."""
    age = rng.uniform(20, 60, len(series))
    extreme = np.abs(age - 40) / 20
    return add_shared_signal(series, extreme**2, rng), {
        "age": age,
        "patient": rng.random(len(series)) < expit(5 * extreme - 2.5),
    }


def simulate_unequal_variance(series, rng):
    """One site's scans are a quarter as long."""
    site_codes = rng.permutation(len(series)) % 2
    series = [scan[: len(scan) // 4] if short else scan for scan, short in zip(series, site_codes, strict=True)]
    return series, {"site": site_codes, "patient": rng.random(len(series)) < 0.2 + 0.6 * site_codes}


def simulate_twins(series, rng):
    """The two halves of a scan simulate twins, who share a group."""
    halves = [half for scan in series[: len(series) // 2] for half in np.array_split(scan, 2)]
    family = np.arange(len(halves)) // 2
    return halves, {"family_id": family, "patient": (rng.permutation(family.max() + 1) % 2 == 0)[family]}


def simulate_unequal_scans(series, rng):
    """A third of the subjects are patients with one scan, and the controls have three."""
    is_patient = rng.permutation(len(series)) % 3 == 0
    subject_codes = np.repeat(np.arange(len(series)), np.where(is_patient, 1, 3))
    series = [scan[: len(scan) // 3 * 3] for scan in series]
    thirds = [
        part
        for scan, has_one_scan in zip(series, is_patient, strict=True)
        for part in np.array_split(scan, 3)[: 1 if has_one_scan else 3]
    ]
    return thirds, {"participant_id": subject_codes, "patient": is_patient[subject_codes]}


def simulate_shorter_scans(series, rng, patients=(0.5, 0.5), controls=(1, 1)):
    """Truncate each scan to a fraction of 140 volumes, drawn from its group's range, with no column in the table."""
    is_patient = rng.random(len(series)) < 0.5
    shares = np.where(is_patient, rng.uniform(*patients, len(series)), rng.uniform(*controls, len(series)))
    return [scan[: round(140 * share)] for scan, share in zip(series, shares, strict=True)], {"patient": is_patient}


def simulate_censoring(series, rng):
    """Patients lose 30% of their 140 volumes on average, and controls 10%."""
    series = [scan[:140] for scan in series]
    is_patient = rng.random(len(series)) < 0.5
    lost = rng.beta(np.where(is_patient, 3, 1), np.where(is_patient, 7, 9)).clip(max=0.7)
    masks = (rng.random(len(scan)) > share for scan, share in zip(series, lost, strict=True))
    return [scan[rows] for scan, rows in zip(series, masks, strict=True)], {"patient": is_patient}


def simulate_doubled_tr(series, rng):
    """Most patients, and a few controls, have every second volume. The scans are equally long."""
    is_patient = rng.random(len(series)) < 0.5
    step = 1 + (rng.random(len(series)) < np.where(is_patient, 0.8, 0.2))
    return [scan[::stride][:70] for scan, stride in zip(series, step, strict=True)], {
        "tr": 2.0 * step,
        "patient": is_patient,
    }


def simulate_missing_motion(series, rng):
    series, columns = simulate_motion(series, rng)
    columns["mean_fd"][rng.random(len(series)) < 1 / 3] = np.nan
    return series, columns


def simulate_interaction(series, rng, measure="mean_fd", category="site"):
    """`measure` correlates with the group and the signal, with opposite signs in the two levels of `category`."""
    level = rng.normal(size=len(series))
    kind = rng.permutation(len(series)) % 2
    product = level * (2 * kind - 1)
    values = {"mean_fd": 0.15 * np.exp(0.5 * level), "age": 40 + 8 * level}[measure]
    columns = {measure: values, category: kind, "patient": rng.random(len(series)) < expit(1.5 * product)}
    return add_shared_signal(series, 0.3 * np.exp(0.5 * product), rng), columns


def simulate_second_scan_site(series, rng):
    """Every first scan is from site A. The second is from site B for 85% of patients and 15% of controls."""
    halves = [half for scan in series for half in np.array_split(scan[:140], 2)]
    is_patient = rng.random(len(series)) < 0.5
    is_site_b = np.zeros(len(halves), bool)
    is_site_b[1::2] = rng.random(len(series)) < np.where(is_patient, 0.85, 0.15)
    columns = {"participant_id": np.arange(len(halves)) // 2, "patient": is_patient.repeat(2)}
    return add_shared_signal(halves, 0.3 * is_site_b, rng), columns | {"site": np.where(is_site_b, "B", "A")}


def simulate_blank_site(series, rng, patients_only=False):
    """The site column says "B" for one of two sites, or for its patients only, and is otherwise blank."""
    series, columns = simulate_site(series, rng, sites=2)
    is_stated = (columns["site"] == 1) & (columns["patient"] | (not patients_only))
    return series, columns | {"site": np.where(is_stated, "B", None)}


def simulate_session_ids(series, rng):
    """Two scans of each subject have the ids sub-N_ses-0 and sub-N_ses-1."""
    halves, columns = simulate_twins(series, rng)
    ids = [f"sub-{row // 2}_ses-{row % 2}" for row in range(len(halves))]
    return halves, {"participant_id": ids, "patient": columns["patient"]}


def simulate_planted_effect(series, rng):
    """A true group effect in addition to the motion confound."""
    series, columns = simulate_motion(series, rng)
    return add_shared_signal(series, 0.03 * columns["patient"], rng), columns


SCENARIOS = {
    "nothing": simulate_no_confound,
    "site": simulate_site,
    "12 sites": partial(simulate_site, sites=12),
    "motion": simulate_motion,
    "curved": simulate_quadratic_age,
    "unequal variance": simulate_unequal_variance,
    "twins": simulate_twins,
    "unequal scans": simulate_unequal_scans,
    "half as long": simulate_shorter_scans,
    "overlapping lengths": partial(simulate_shorter_scans, patients=(0.5, 0.9), controls=(0.65, 1)),
    "very short scans": partial(simulate_shorter_scans, patients=(0.2, 0.6), controls=(0.35, 1)),
    "censored": simulate_censoring,
    "doubled TR": simulate_doubled_tr,
    "unknown motion": simulate_missing_motion,
    "site x motion": simulate_interaction,
    "age x sex": partial(simulate_interaction, measure="age", category="sex"),
    "second scan's site": simulate_second_scan_site,
    "blank site": simulate_blank_site,
    "site of patients only": partial(simulate_blank_site, patients_only=True),
    "session ids": simulate_session_ids,
    "planted": simulate_planted_effect,
}


def simulate_study_cohort(pool, scenario, seed, n_subjects=N_SUBJECTS, n_regions=N_REGIONS):
    rng = np.random.default_rng(seed)
    columns = rng.choice(pool[0].shape[1], n_regions, replace=False)
    scans = [pool[row][:, columns].astype(float) for row in rng.choice(len(pool), n_subjects, replace=False)]
    series, columns = SCENARIOS[scenario]([(scan - scan.mean(0)) / scan.std(0) for scan in scans], rng)
    table = pd.DataFrame({"participant_id": np.arange(len(series)), **columns}).astype({"participant_id": str})
    table["group"] = np.where(table.pop("patient"), "patient", "control")
    return Cohort(scenario, compute_connectomes(series), table, Atlas("", tuple(map(str, range(n_regions)))), series)


def compute_findings(cohort, seed, methods, permutations=N_PERMUTATIONS):
    """Return each method's raw result and its primary one, which is adjusted where there are covariates."""
    uncached = [METHODS[name]._replace(is_builtin=False) for name in methods]
    result = evaluate_tasks(build_tasks(cohort, repeats=1, random_state=seed), uncached, permutations)
    table = result.table.set_index("method")
    kind = "adjusted_" if result.tasks[0].adjustment.names else ""
    columns = {"raw AUC": table["auc"], "raw found": table["p"] <= ALPHA, "AUC": table[f"{kind}auc"]}
    return pd.DataFrame(columns | {"found": table[f"{kind}p"] <= ALPHA})


def run_evaluate_study(pool, scenario, seed):
    cohort = simulate_study_cohort(pool, scenario, seed)
    spectral, fused = compute_findings(cohort, seed, [SPECTRAL, FUSED]).to_dict("records")
    is_significant = fdrcorrection(compute_edge_p_values(*build_tasks(cohort, random_state=seed)), ALPHA)[0]
    return spectral | {
        "Fused raw found": fused["raw found"],
        "Fused found": fused["found"],
        "an edge": is_significant.any(),
    }


def run_compare_study(pool, seed):
    """Report whether `compare` finds informative features better than constant ones, where only the site differs."""
    methods = {"edges": lambda connectome, _: extract_edges(connectome), "constant": lambda connectome, _: np.ones(3)}
    result = compare(methods, simulate_study_cohort(pool, "site", seed), seeds=1, random_state=seed, n_jobs=1)
    row = result.differences.iloc[0]
    return {"raw found": row["auc_difference_low"] > 0, "found": row["adjusted_difference_low"] > 0}


def run_shared_id_study(pool, seed):
    """Test on new scans of the training subjects, or for an odd `seed` of their relatives."""
    cohort = simulate_study_cohort(pool, "twins", seed)
    if seed % 2 == 0:
        cohort.participants["participant_id"] = cohort.participants.pop("family_id").astype(str)
    training, test = (cohort.select(np.arange(first, N_SUBJECTS, 2)) for first in (0, 1))
    return {"found": evaluate(training, SPECTRAL, test=test, permutations=N_PERMUTATIONS).table["p"].item() <= ALPHA}


def run_study(pool, scenario, seed):
    try:
        return (
            OTHER_STUDIES[scenario](pool, seed)
            if scenario in OTHER_STUDIES
            else run_evaluate_study(pool, scenario, seed)
        )
    except CdonbdError:
        return {"refused": True}


OTHER_STUDIES = {"compare": run_compare_study, "shared ids": run_shared_id_study}


def load_abide(directory):
    return load_cohort(Path(directory) / "phenotypes.csv", files="series/*{id}_rois_aal.npy", exclude_bad=True)


if __name__ == "__main__":
    pool, n_studies = load_abide(sys.argv[1]).series, int(sys.argv[2]) if sys.argv[2:] else 200
    for scenario in sys.argv[3:] or [*SCENARIOS, *OTHER_STUDIES]:
        results = parallel_map(partial(run_study, pool, scenario), range(n_studies), 1, scenario)
        print(
            f"{scenario:19}",
            pd.DataFrame(results).astype(float).fillna({"refused": 0}).mean().round(3).to_dict(),
            flush=True,
        )
