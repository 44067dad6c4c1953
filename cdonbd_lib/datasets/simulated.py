"""A simulated cohort with ground truth: AAL-90 time series, with group differences planted in named regions.

Each region mixes a global signal, eight network signals, a signal shared with its contralateral homolog, and noise.
In patients, part of a planted region's loading moves from its own network to a target network.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.datasets.atlas import Names, load_aal90
from cdonbd_lib.datasets.cohort import MIN_VOLUMES, Cohort, compute_connectomes

SIZES = {"SZ": 48, "BD": 49, "HC": 50}  # the paper's group sizes
TR = 2.0  # seconds
MIN_FREQUENCY = 0.01  # Hz
MAX_FREQUENCY = 0.1  # Hz
NETWORKS = {
    "visual": "Calcarine Cuneus Lingual Occipital_Sup Occipital_Mid Occipital_Inf Fusiform",
    "motor": "Precentral Postcentral Supp_Motor_Area Paracentral_Lobule Parietal_Sup",
    "auditory": "Rolandic_Oper Heschl Temporal_Sup Temporal_Pole_Sup",
    "salience": "Insula Cingulum_Ant Cingulum_Mid SupraMarginal",
    "control": "Frontal_Mid Frontal_Mid_Orb Frontal_Inf_Oper Frontal_Inf_Tri Parietal_Inf Temporal_Inf",
    "default": "Frontal_Sup Frontal_Sup_Medial Frontal_Med_Orb Cingulum_Post Angular Precuneus Temporal_Mid",
    "limbic": "Frontal_Sup_Orb Frontal_Inf_Orb Olfactory Rectus Hippocampus ParaHippocampal Amygdala Temporal_Pole_Mid",
    "subcortical": "Caudate Putamen Pallidum Thalamus",
}
PLANTED = {  # group -> region (in both hemispheres) -> target network
    "SZ": {"Thalamus": "motor", "Insula": "default", "Temporal_Sup": "control", "Hippocampus": "visual"},
    "BD": {"Amygdala": "salience", "Caudate": "limbic", "Precuneus": "auditory", "Frontal_Mid": "default"},
}
LOADING_SHIFT = 0.175  # the loading that moves to the target network at effect=1


def simulate_cohort(effect: float = 2.0, sizes: Mapping[str, int] = SIZES, seed: int = 0, volumes: int = 142) -> Cohort:
    """Simulate AAL-90 time series with group differences in known regions.

    Parameters
    ----------
    effect : float, default=2.0
        Effect size, >= 0. At 0 the groups are exchangeable, 1 is a moderate effect, and 3 separates them clearly.
    sizes : mapping of str to int, default={"SZ": 48, "BD": 49, "HC": 50}
        Number of subjects in any of the groups "SZ", "BD" and "HC". The default is the paper's sample.
    seed : int, default=0
        Random seed, >= 0.
    volumes : int, default=142
        Number of volumes per time series, >= 20, at a TR of 2 s.

    Returns
    -------
    cohort : Cohort
        One scan per subject, in the order SZ, BD, HC. `planted` lists the affected regions of each patient group.
        The covariates are random and independent of the groups and the time series.

    Examples
    --------
    >>> from cdonbd_lib import simulate_cohort
    >>> cohort = simulate_cohort(effect=1, sizes={"SZ": 3, "HC": 2}, volumes=50)
    >>> cohort.connectomes.shape, cohort.series[0].shape
    ((5, 90, 90), (50, 90))
    >>> cohort.planted["SZ"][:2]
    ['Insula_L', 'Insula_R']
    """
    if set(sizes) - set(SIZES) or not any(sizes.values()) or min(sizes.values()) < 0:
        raise CdonbdError(f"`sizes` must map any of SZ, BD, HC to subject counts >= 0, not all 0; got {sizes}.")
    if not 0 <= effect < np.inf or volumes < MIN_VOLUMES or seed < 0:
        raise CdonbdError(
            f"Expected a finite `effect` >= 0, `seed` >= 0 and `volumes` >= {MIN_VOLUMES}; "
            f"got {effect}, {seed} and {volumes}."
        )
    atlas = load_aal90()
    groups = [group for group in SIZES for _ in range(sizes.get(group, 0))]
    loadings = {group: _compute_loadings(atlas.regions, PLANTED.get(group, {}), effect) for group in sizes}
    covariate_rng, *scan_rngs = np.random.default_rng(seed).spawn(len(groups) + 1)
    series = [_simulate_scan(loadings[group], volumes, rng) for group, rng in zip(groups, scan_rngs, strict=True)]
    planted = {
        group: [region for region in atlas.regions if region[:-2] in targets]
        for group, targets in PLANTED.items()
        if sizes.get(group)
    }
    participants = _simulate_participants(groups, covariate_rng)
    return Cohort("simulated", compute_connectomes(series), participants, atlas, series, planted=planted)


def _compute_loadings(regions: Names, targets: dict[str, str], effect: float) -> FloatArray:
    """Compute a group's mean loading of each region on each network, shape (n_regions, n_networks)."""
    is_member = np.array([[region[:-2] in members.split() for members in NETWORKS.values()] for region in regions])
    is_target = np.array([[targets.get(region[:-2]) == name for name in NETWORKS] for region in regions])
    # The weaker loadings on the other networks model anatomy, so they are independent of `seed`.
    secondary = np.random.default_rng(90).normal(0.04, 0.12, (len(regions) // 2, len(NETWORKS)))
    shift = LOADING_SHIFT * effect * is_target.any(axis=1, keepdims=True) * (1.0 * is_target - is_member)
    return 0.6 * is_member + secondary.repeat(2, axis=0) + shift


def _simulate_scan(loadings: FloatArray, n_volumes: int, rng: np.random.Generator) -> FloatArray:
    """Simulate one subject's time series, shape (n_volumes, n_regions), from the group's `loadings`."""
    n_regions, n_networks = loadings.shape
    network_loadings = loadings * rng.lognormal(0, 0.15, n_networks) + rng.normal(0, 0.08, loadings.shape)
    global_loadings = rng.lognormal(np.log(0.55), 0.3) * rng.normal(1, 0.15, (n_regions, 1))
    homolog_loadings = 0.4 * np.eye(n_regions // 2).repeat(2, axis=0)
    mixing = np.hstack([network_loadings, global_loadings, homolog_loadings, 0.4 * np.eye(n_regions)])
    signal = _simulate_sources(n_volumes, mixing.shape[1], rng) @ mixing.T
    return (signal + rng.normal(0, 0.1, signal.shape)).astype(np.float32)


def _simulate_sources(n_volumes: int, n_sources: int, rng: np.random.Generator) -> FloatArray:
    """Simulate independent band-limited signals of unit variance, whose power decreases with frequency."""
    frequencies = np.fft.rfftfreq(n_volumes, TR)
    gain = ((frequencies >= MIN_FREQUENCY) & (frequencies <= MAX_FREQUENCY)) / np.sqrt(frequencies + 0.02)
    spectrum = np.fft.rfft(rng.standard_normal((n_volumes, n_sources)), axis=0) * gain[:, None]
    return np.fft.irfft(spectrum, n_volumes, axis=0) / np.sqrt(2 * np.sum(gain**2) / n_volumes)


def _simulate_participants(groups: list[str], rng: np.random.Generator) -> pd.DataFrame:
    n_subjects = len(groups)
    return pd.DataFrame(
        {
            "participant_id": [f"sim-{number + 1:03}" for number in range(n_subjects)],
            "group": groups,
            "age": rng.integers(21, 51, n_subjects).astype(float),
            "sex": rng.choice(["F", "M"], n_subjects),
            "site": rng.choice(["A", "B"], n_subjects),
            "mean_fd": rng.lognormal(np.log(0.15), 0.4, n_subjects).round(3),
        }
    )
