"""Scan files in the formats of common neuroimaging tools."""

import gzip

import h5py
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from scipy.io import savemat

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.datasets.atlas import load_aal90


def make_region_names(n_regions):
    return [f"{'LR'[index % 2]}H_Area_{index // 2 + 1}" for index in range(n_regions)]


def to_frame(scan):
    return pd.DataFrame(scan, columns=make_region_names(scan.shape[1]))


def compute_r(scan):
    return to_frame(scan).corr().to_numpy()


def compute_z(scan, diagonal=np.nan):
    return np.where(np.eye(scan.shape[1]), diagonal, np.arctanh(compute_r(scan) * (1 - np.eye(scan.shape[1]))))


def format_rows(matrix):
    return "".join("\t".join(f"{value:20.15f}" for value in row) + "\n" for row in matrix)


def to_cell_array(values):
    cells = np.empty((1, len(values)), object)
    for index, value in enumerate(values):
        cells[0, index] = value
    return cells


def save_netcc(path, scan):
    n_regions = scan.shape[1]
    labels = (
        " \t".join(f"{name:>10}" for name in make_region_names(n_regions))
        + "\n"
        + "\t".join(map(str, range(3, 3 + n_regions)))
    )
    header = f"# {n_regions}  # Number of network ROIs\n# 2  # Number of netcc matrices\n# WITH_ROI_LABELS\n{labels}\n"
    path.write_text(f"{header}# CC\n{format_rows(compute_r(scan))}# FZ\n{format_rows(compute_z(scan, 4))}")


def save_netts(path, scan):
    path.write_text("".join(f"{11 + index**2}\t{format_rows([signal])}" for index, signal in enumerate(scan.T)))


def save_conn_matrix(path, scan):
    names = make_region_names(scan.shape[1])
    z = np.hstack([np.full((len(names), 2), 0.1), compute_z(scan)])
    savemat(
        path,
        {"Z": z, "names": to_cell_array(names), "names2": to_cell_array(["a", "b", *names]), "SE": z[:1], "DOF": 70},
    )


def make_conn_cells(scan):
    noise = np.random.default_rng(0).normal(size=(len(scan), 16))
    data = [noise, *scan.T[:, :, None], np.ones((len(scan), 1))]
    return data, ["White Matter", *make_region_names(scan.shape[1]), "Effect of rest"]


def save_conn_series(path, scan):
    data, names = make_conn_cells(scan)
    savemat(path, {"xyz": np.eye(3), "data": to_cell_array(data), "names": to_cell_array(names)}, do_compression=True)


def save_conn_series_v73(path, scan):
    data, names = make_conn_cells(scan)
    char_arrays = [np.array([list(map(ord, name))], np.uint16) for name in names]
    with h5py.File(path, "w", userblock_size=512) as file:
        for variable, arrays, matlab_class in (("data", data, "double"), ("names", char_arrays, "char")):
            cells = [
                file.create_dataset(f"#refs#/{variable}{index}", data=array.T) for index, array in enumerate(arrays)
            ]
            for dataset in cells:
                dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
            references = file.create_dataset(variable, data=[[dataset.ref] for dataset in cells], dtype=h5py.ref_dtype)
            references.attrs["MATLAB_class"] = np.bytes_("cell")


def make_parcels_axis(n_regions):
    vertices = (cifti2.BrainModelAxis.from_surface([index], n_regions, "CortexLeft") for index in range(n_regions))
    return cifti2.ParcelsAxis.from_brain_models(list(zip(make_region_names(n_regions), vertices, strict=True)))


def save_ptseries(path, scan):
    nib.save(nib.Cifti2Image(scan, (cifti2.SeriesAxis(0, 2, len(scan)), make_parcels_axis(scan.shape[1]))), path)


def save_pconn(path, scan):
    nib.save(nib.Cifti2Image(compute_r(scan), (make_parcels_axis(scan.shape[1]),) * 2), path)


def save_gzipped_tsv(path, scan):
    path.write_bytes(gzip.compress(to_frame(scan).to_csv(sep="\t", index=False).encode()))


SERIES_WRITERS = {
    "{}_000.netts": save_netts,
    "ROI_Subject{}_Condition000.mat": save_conn_series,
    "ROI_Subject{}_Condition001.mat": save_conn_series_v73,
    "{}.ptseries.nii": save_ptseries,
    "gift_sub{}_timecourses_ica_s1_.nii": lambda path, scan: nib.save(
        nib.Nifti1Image(scan[..., None], np.eye(4)), path
    ),
    "dr_stage1_subject{}.txt": np.savetxt,
    "ROISignals_{}.mat": lambda path, scan: savemat(path, {"ROISignals": scan}),
    "sub-{}_timeseries.tsv": lambda path, scan: np.savetxt(path, scan, delimiter="\t"),
    "{}.tsv.gz": save_gzipped_tsv,
    "{}.npz": lambda path, scan: np.savez_compressed(path, series=scan, tr=2.0),
    "{}.npy": np.save,
    "pandas_{}.csv": lambda path, scan: to_frame(scan).to_csv(path),
    "transposed_{}.csv": lambda path, scan: to_frame(scan).T.to_csv(path),
    "nuisance_{}.csv": lambda path, scan: (
        to_frame(scan).assign(global_signal=scan[:, -1] ** 2, trans_x=0.0).to_csv(path)
    ),
}
MATRIX_WRITERS = {
    "{}_000.netcc": save_netcc,
    "resultsROI_Subject{}_Condition001.mat": save_conn_matrix,
    "{}.pconn.nii": save_pconn,
    "sub-{}_relmat.tsv": lambda path, scan: (
        to_frame(scan).corr().to_csv(path, sep="\t", na_rep="n/a", index_label="Node")
    ),
    "sub-{}_desc-correlation_matrix.tsv": lambda path, scan: np.savetxt(path, compute_r(scan), delimiter="\t"),
    "upper_{}.npy": lambda path, scan: np.save(path, np.triu(compute_r(scan))),
    "lower_{}.txt": lambda path, scan: np.savetxt(path, np.tril(compute_z(scan, np.inf))),
    "blank_{}.csv": lambda path, scan: to_frame(scan).corr().to_csv(path, index=False),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SERIES_WRITERS | MATRIX_WRITERS)
def test_random_cohorts_round_trip_through_every_format(write_cohort, simulate_scans, oracle, name, seed):
    rng = np.random.default_rng([seed, len(name)])
    n_scans = rng.integers(2, 7)
    n_regions = rng.integers(5, 20)
    scans = [scan[: rng.integers(40, 70)] for scan in simulate_scans(n_scans, 70, n_regions, seed)]
    saved = [scan.copy() for scan in scans]
    selected = np.arange(n_regions)
    n_censored = 0
    if seed and name in SERIES_WRITERS:  # raw signals, with censored volumes
        for index, scan in enumerate(scans):
            volumes = 1 + rng.choice(len(scan) - 2, 3, replace=False)
            saved[index] += 500
            saved[index][volumes] = [0, np.nan][seed - 1]
            scans[index] = np.delete(scan, volumes, axis=0)
            n_censored += 3
    if seed:
        missing_region = rng.integers(1, n_regions - 1)
        saved[-1][:, missing_region] = [np.nan, 0][seed - 1]
        selected = np.delete(selected, missing_region)
    cohort = load_cohort(write_cohort(saved, (SERIES_WRITERS | MATRIX_WRITERS)[name], name))
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, selected] for scan in scans]), atol=1e-9)
    assert len(cohort.atlas.all_regions) == n_regions and (cohort.series is None) == (name in MATRIX_WRITERS)
    assert any(f"volumes dropped: {n_censored} " in note for note in cohort.notes) == bool(n_censored)
    if "Area" in cohort.regions[0]:
        assert cohort.regions == [make_region_names(n_regions)[index] for index in selected]


def test_separator_only_rows_are_counted_as_censored(write_cohort, simulate_scans):
    scans = simulate_scans()
    scans[0][5:8] = np.nan
    cohort = load_cohort(write_cohort(scans, lambda path, scan: to_frame(scan).to_csv(path, index=False), "{}.csv"))
    assert cohort.notes == (
        "Read 6 subjects and 15 regions: 6 time series of 57 to 60 volumes.",
        "Censored volumes dropped: 3 in 1 of the scans, at most 3 per scan.",
    )


def test_nuisance_columns_are_dropped_unless_the_atlas_lists_them(write_cohort, simulate_scans, tmp_path):
    table = write_cohort(simulate_scans(), SERIES_WRITERS["nuisance_{}.csv"], "{}.csv")
    assert "Nuisance columns dropped: global_signal and trans_x." in load_cohort(table).notes
    (tmp_path / "names.txt").write_text("\n".join(expected_regions := ["global_signal", "RH_Area_2", "LH_Area_1"]))
    assert load_cohort(table, tmp_path / "names.txt").regions == expected_regions


@pytest.mark.parametrize("form", ["first", "last", "rows", "series"])
def test_one_array_may_stack_all_scans(tmp_path, simulate_scans, oracle, form):
    scans = simulate_scans(15)  # as many subjects as regions
    stack = np.array([compute_r(scan) for scan in scans])
    forms = {"first": stack, "last": stack.T, "rows": stack.reshape(15, -1), "series": np.array(scans)[..., :14]}
    savemat(tmp_path / "all.mat", {"everyone": forms[form]})
    (tmp_path / "t.csv").write_text(rows := "id,group,file\n" + "".join(f"{index},A,all.mat\n" for index in range(15)))
    n_regions = 14 if form == "series" else 15
    np.testing.assert_allclose(load_cohort(tmp_path / "t.csv").connectomes, oracle(scans)[:, :n_regions, :n_regions])
    (tmp_path / "t.csv").write_text(rows + "15,A,all.mat")
    with pytest.raises(CdonbdError, match="16 problems"):
        load_cohort(tmp_path / "t.csv", exclude_bad=True)


def simulate_streamline_counts(scan):
    return np.rint(np.exp(12 * np.abs(compute_r(scan)))) * (1 - np.eye(scan.shape[1]))


def to_edge_list(scan, labels=np.arange(15)):  # noqa: B008
    i, j = np.triu_indices(15, 1)
    return pd.DataFrame(
        {"i": np.array(labels)[i], "j": np.array(labels)[j], "r": compute_r(scan)[i, j], "z": compute_z(scan)[i, j]}
    )


@pytest.mark.parametrize(
    "options", [{}, {"layout": "time-by-regions"}, {"layout": "regions-by-time"}, {"values": "z"}], ids=str
)
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (to_edge_list, "edge list"),
        (lambda scan: to_edge_list(scan, make_region_names(15)), "edge list"),
        (lambda scan: to_frame(scan).reset_index().melt("index"), "long-format table"),
        (lambda scan: compute_z(scan, 0) * 7, "cannot be correlations.*z statistics"),
        (lambda scan: np.log1p(simulate_streamline_counts(scan)), "structural_file"),
        (
            lambda scan: np.triu(simulate_streamline_counts(scan)) + np.diag(np.arange(15) % 4),
            "streamline counts.*structural_file",
        ),
        (lambda scan: np.vstack([compute_r(scan), compute_z(scan, 4)]), "symmetric matrix and other values"),
        (lambda scan: np.hstack([compute_z(scan), scan[:15, :9]]), "symmetric matrix and other values"),
    ],
    ids=range(8),
)
def test_non_scan_data_is_rejected_under_every_option(write_cohort, simulate_scans, transform, message, options):
    def save(path, scan):
        pd.DataFrame(transform(scan)).to_csv(path, index=False)

    with pytest.raises(CdonbdError, match=message) as error:
        load_cohort(write_cohort(simulate_scans(4), save, "{}.csv"), exclude_bad=True, **options)
    assert "exclude_bad" not in str(error.value)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda scan: to_edge_list(scan).to_numpy(), "not a signal .region 1.*edge list"),
        (lambda scan: np.column_stack([scan, np.arange(60) * 0.8]), "not a signal .region 16"),
        (lambda scan: np.column_stack([scan, scan[:, 0] > 1]), "not a signal .region 16"),
        (lambda scan: np.vstack([np.arange(15) ** 2, scan]), "first volume consists of integers"),
        (lambda scan: np.vstack([scan + 500, np.full((2, 15), -1)]), "fill value"),
    ],
    ids=range(5),
)
def test_labels_and_fill_values_in_an_array_are_rejected(write_cohort, simulate_scans, transform, message):
    with pytest.raises(CdonbdError, match=message):
        load_cohort(write_cohort(list(map(transform, simulate_scans(3)))), layout="time-by-regions")


@pytest.mark.parametrize(
    "transform", [np.abs, lambda r: r * (r > 0.3), lambda r: 2 * np.eye(90) - compute_scaled_precision(r)]
)
def test_absolute_thresholded_and_partial_correlations_are_accepted(write_cohort, series, transform):
    matrices = [transform(compute_r(scan)) for scan in series]
    cohort = load_cohort(write_cohort(matrices))
    np.testing.assert_allclose(np.tanh(cohort.connectomes) + np.eye(90), matrices, atol=1e-9)


def compute_scaled_precision(r):
    precision = np.linalg.inv(r + 0.01 * np.eye(len(r)))
    return precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))


def test_layout_that_contradicts_the_region_names_is_rejected(write_cohort, simulate_scans):
    with pytest.raises(CdonbdError, match="region names are on the axis"):
        load_cohort(write_cohort(simulate_scans(n_regions=30), save_gzipped_tsv, "{}.tsv.gz"), layout="regions-by-time")


def test_image_files_are_rejected_with_advice(write_cohort, simulate_scans):
    def save_dense_cifti(path, scan):
        vertices = cifti2.BrainModelAxis.from_surface(np.arange(15), 15, "CortexLeft")
        nib.save(nib.Cifti2Image(scan, (cifti2.SeriesAxis(0, 2, 60), vertices)), path)

    def save_volumes(path, scan):
        nib.save(nib.Nifti1Image(scan.reshape(2, 3, 5, 30), np.eye(4)), path)

    cases = [(save_dense_cifti, "{}.dtseries.nii", "cifti-parcellate"), (save_volumes, "{}.nii.gz", "preprocess")]
    for save, name, advice in cases:
        with pytest.raises(CdonbdError, match=advice):
            load_cohort(write_cohort(simulate_scans(1), save, name))


def test_multi_atlas_file_requires_a_column_range(write_cohort, simulate_scans, oracle):
    scans = simulate_scans(4, 40, 1833)
    table = write_cohort(scans, SERIES_WRITERS["ROISignals_{}.mat"], "{}.mat")
    np.testing.assert_allclose(
        load_cohort(table, "power264:1570-1833").connectomes, oracle([scan[:, 1569:] for scan in scans])
    )
    with pytest.raises(CdonbdError, match="1,833 regions.*NAME:FIRST-LAST"):
        load_cohort(table)
    with pytest.raises(CdonbdError, match="1833 regions.*as aal90:FIRST-LAST"):
        load_cohort(table, "aal90")
    cohort = load_cohort(table, "aal90:1-90")
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, :90] for scan in scans]))
    assert cohort.atlas.labels == load_aal90().labels
