import io
import re

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io.load import load_for_model
from cdonbd_lib.datasets.atlas import Atlas, load_aal90

AAL_REGIONS = list(load_aal90().regions)


def read_connectomes(files, atlas, **options):
    return load_for_model(files, atlas, **options).connectomes


def save_mat73(path, name, array):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_dpabi_text(path, array):
    path.write_text("".join("".join(f"{value:24.16e}\t" for value in row) + "\n" for row in array))


def compute_r(scan):
    return np.corrcoef(scan.T)


def compute_z(scan):
    return np.where(np.eye(scan.shape[1]), np.inf, np.arctanh(compute_r(scan) * (1 - np.eye(scan.shape[1]))))


def to_aal_frame(scan):
    return pd.DataFrame(scan, columns=AAL_REGIONS)


def shuffle_frame(frame, axis=1):
    return frame.sample(frac=1, axis=axis, random_state=int(abs(frame.iloc[0, 1]) * 1e6))


AAL_CODES = [2001 + 10 * (index // 2) + index % 2 for index in range(90)]
WRITERS = {
    "ROISignals_{}.mat": lambda path, scan: savemat(path, {"ROISignals": scan}),
    "ROISignals_v73_{}.mat": lambda path, scan: save_mat73(path, "ROISignals", scan),
    "ROISignals_{}.txt": save_dpabi_text,
    "ROICorrelation_{}.mat": lambda path, scan: savemat(path, {"ROICorrelation": compute_r(scan)}),
    "ROICorrelation_{}.txt": lambda path, scan: save_dpabi_text(path, compute_r(scan)),
    "ROICorrelation_FisherZ_{}.mat": lambda path, scan: save_mat73(path, "ROICorrelation_FisherZ", compute_z(scan)),
    "ROICorrelation_FisherZ_{}.txt": lambda path, scan: save_dpabi_text(path, compute_z(scan)),
    "other_variable_{}.MAT": lambda path, scan: savemat(path, {"tc": scan, "TR": 2, "note": "rest"}, appendmat=False),
    "abide_{}.1D": lambda path, scan: (
        pd.DataFrame(scan, columns=AAL_CODES).add_prefix("#").to_csv(path, sep="\t", index=False)
    ),
    "abide_transposed_{}.csv": lambda path, scan: pd.DataFrame(scan, columns=AAL_CODES).add_prefix("#").T.to_csv(path),
    "codes_{}.csv": lambda path, scan: pd.DataFrame(scan, columns=AAL_CODES).to_csv(path, index=False),
    "bare_{}.csv": lambda path, scan: np.savetxt(path, scan, delimiter=","),
    "spaces_{}.txt": lambda path, scan: np.savetxt(path, scan, header="made with numpy"),
    "commented_header_{}.txt": lambda path, scan: np.savetxt(path, scan[:, ::-1], header=" ".join(AAL_REGIONS[::-1])),
    "pandas_{}.csv": lambda path, scan: pd.DataFrame(scan).to_csv(path),
    "pandas_header_{}.csv": lambda path, scan: pd.DataFrame(scan).to_csv(path, index=False),
    "pandas_index_{}.csv": lambda path, scan: pd.DataFrame(scan).to_csv(path, header=False),
    "pandas_twice_{}.csv": lambda path, scan: to_aal_frame(scan).reset_index(names="Unnamed: 0").to_csv(path),
    "pandas_shuffled_{}.csv": lambda path, scan: shuffle_frame(pd.DataFrame(scan)).to_csv(path),
    "pandas_transposed_{}.csv": lambda path, scan: pd.DataFrame(scan.T).to_csv(path),
    "seconds_{}.csv": lambda path, scan: pd.DataFrame(scan, (np.arange(len(scan)) * 0.72).round(1)).to_csv(
        path, header=False
    ),
    "time_last_{}.csv": lambda path, scan: (
        to_aal_frame(scan).assign(time=np.arange(len(scan))).to_csv(path, index=False)
    ),
    "r_style_{}.txt": lambda path, scan: to_aal_frame(scan).to_csv(path, sep=" ", index_label=False, quoting=2),
    "named_{}.tsv": lambda path, scan: to_aal_frame(scan).to_csv(path, sep="\t", index=False),
    "named_transposed_{}.csv": lambda path, scan: to_aal_frame(scan).T.to_csv(path),
    "named_r_{}.csv": lambda path, scan: to_aal_frame(scan).corr().to_csv(path),
    "labels_last_{}.csv": lambda path, scan: (
        shuffle_frame(to_aal_frame(scan).corr(), 0).assign(area=lambda r: r.index).to_csv(path, index=False)
    ),
    "pandas_r_{}.csv": lambda path, scan: pd.DataFrame(compute_r(scan)).to_csv(path),
    "decimal_comma_{}.csv": lambda path, scan: to_aal_frame(scan).to_csv(path, sep=";", decimal=","),
    "series_{}.npy": np.save,
    "transposed_{}.npy": lambda path, scan: np.save(path, scan.T),
    "z_{}.npy": lambda path, scan: np.save(path, compute_z(scan)[None]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_connectomes(write_cohort, series, oracle, name):
    series = [scan[:96] for scan in series[:4]]
    table = write_cohort(series, WRITERS[name], name)
    for atlas in (None, "aal90"):
        np.testing.assert_allclose(load_cohort(table, atlas).connectomes, oracle(series), atol=1e-10)


def test_formats_and_lengths_can_be_mixed(tmp_path, series, oracle):
    scans = [series[0][start:] for start in range(len(WRITERS)) if start != 10]  # 90 volumes would be ambiguous
    scans.append(series[1])
    for scan, (name, save) in zip(scans, WRITERS.items(), strict=True):
        save(tmp_path / name.format(0), scan)
    files = [tmp_path / name.format(0) for name in WRITERS]
    np.testing.assert_allclose(read_connectomes(files, load_aal90()), oracle(scans), atol=1e-10)


def test_real_abide_file_is_parsed(samples, oracle, tmp_path):
    file = samples / "Caltech_0051456_rois_aal.1D"
    scan = np.loadtxt(file)
    assert scan.shape == (145, 116)
    np.testing.assert_allclose(read_connectomes([file], load_aal90()), oracle([scan[:, :90]]), atol=1e-10)
    np.save(tmp_path / "other.npy", scan[:90, :100])
    with pytest.raises(CdonbdError, match="the scan has 100 regions"):
        read_connectomes([tmp_path / "other.npy"], load_aal90())


SMALL_ATLAS = Atlas("small", ("Left insula", "Right insula", "Vermis"))
SCAN = np.random.default_rng(0).normal(size=(24, 3)).round(5)
VALID_CSV = pd.DataFrame(SCAN, columns=SMALL_ATLAS.regions).to_csv(index=False, lineterminator="\n")
HEADER, BODY = VALID_CSV.split("\n", 1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BODY,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.upper(),
        VALID_CSV.replace(" ", "."),
        VALID_CSV.replace(",", ", "),
        VALID_CSV.replace(",", "|"),
        "sep=;\n" + VALID_CSV.replace(",", ";").replace(".", ","),
        BODY.replace(",", "  ").replace(".", ","),
        pd.read_csv(io.StringIO(VALID_CSV)).to_csv(index=False, decimal=","),
        VALID_CSV.replace("-", "\N{MINUS SIGN}"),
        VALID_CSV.replace("\n", ",,\n"),
        "," + VALID_CSV.replace("\n", "\n,"),
        VALID_CSV.replace("\n", "\n,,\n\n"),
        "Subject 7,,\nExported 2024-05-01\n\n" + VALID_CSV,
        "Subject 7,,\n" + BODY,
        f"{HEADER}\na.u.,a.u.,a.u.\n{BODY}",
        "# rest, run 1\n" + VALID_CSV + "# end\n",
        f"{HEADER},Remarks\n" + BODY.replace("\n", ",checked\n"),
        f"{HEADER}\n1,2,3\n{BODY}",
    ],
    ids=range(20),
)
def test_text_format_variants_are_parsed(tmp_path, oracle, text):
    (tmp_path / "scan.csv").write_bytes(text.encode())
    np.testing.assert_allclose(read_connectomes([tmp_path / "scan.csv"], SMALL_ATLAS), oracle([SCAN]), atol=1e-12)


def test_workbook_is_parsed_as_a_scan(tmp_path, oracle):
    pd.DataFrame(SCAN, columns=SMALL_ATLAS.regions).to_excel(tmp_path / "scan.xlsx", startrow=2, startcol=1)
    np.testing.assert_allclose(read_connectomes([tmp_path / "scan.xlsx"], SMALL_ATLAS), oracle([SCAN]), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", HEADER, "no numeric table"),
        ("a.csv", VALID_CSV + "0.5,0.2", "line 26 has 2 values, expected 3 as in the other lines"),
        ("a.csv", "0.5,0.2\n" + BODY, "line 1 has 2 values, expected 3"),
        ("a.csv", "0.5,x,y\n" + BODY, "line 1 mixes names with numbers"),
        ("a.csv", VALID_CSV + "0.5,O.2,0.1", "line 26 has 'O.2'"),
        ("a.csv", VALID_CSV + "mean,0.2,0.1", "'mean'"),
        ("a.csv", VALID_CSV + '0.5,"1,234",0.1', "may be a decimal mark or a thousands separator"),
        ("a.csv", VALID_CSV + '0.5,"0.2,0.1', "line 26 has an unmatched quotation mark"),
        ("a.csv", VALID_CSV + "0.5,,0.1", "NaN.*volume 25 of Right insula"),
        ("a.csv", "n/a,n/a,0.5\n" + BODY, "NaN.*volume 1 "),
        ("a.csv", VALID_CSV.replace("Right", "Left"), r"do not match: unexpected Left insula \(1 of 2\)"),
        ("a.csv", VALID_CSV.replace("Vermis", "Pons"), "do not match: unexpected Pons, missing Vermis"),
        ("a.csv", b"\x81\x8d\x00", "not text"),
        ("a.csv", "1\n2\n4\n", "single row or column"),
        ("a.npy", VALID_CSV, "not a numeric .npy array"),
        ("a.mat", VALID_CSV, "not a MATLAB or HDF5 file"),
        ("a.xlsx", VALID_CSV, "not an .xlsx workbook"),
        ("a.nii.gz", "x", "not a NIfTI"),
        ("a.csv", re.sub(r"(?m)^([-.\d]+)", r"\1 mV", VALID_CSV), "line 2 has '0.12573 mV'"),
        ("a.csv", re.sub(r"(?m)[-.\d]+$", "", VALID_CSV), r"constant or NaN \(Vermis\)"),
        ("a.csv", VALID_CSV.replace("Left insula", ""), "region 1 has no name"),
    ],
    ids=range(22),
)
def test_invalid_file_error_names_the_file_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(CdonbdError, match=f"{name}: .*{message}"):
        read_connectomes([tmp_path / name], SMALL_ATLAS)


def test_pickle_is_never_loaded(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    np.save(tmp_path / "a.npy", np.array([PicklePayload()]))
    with pytest.raises(CdonbdError, match="not a numeric .npy array"):
        read_connectomes([tmp_path / "a.npy"], SMALL_ATLAS)
    assert not (tmp_path / "opened").exists()


def test_mat_file_with_two_matrices_is_ambiguous(tmp_path):
    savemat(tmp_path / "a.mat", {"raw": SCAN, "clean": SCAN})
    with pytest.raises(CdonbdError, match=r"several matrices \(raw and clean\)"):
        read_connectomes([tmp_path / "a.mat"], SMALL_ATLAS)


@pytest.mark.parametrize("diagonal", [0, np.nan])
def test_values_is_required_only_if_the_scale_is_ambiguous(tmp_path, oracle, series, diagonal):
    z = oracle([SCAN])[0]
    np.save(tmp_path / "a.npy", np.where(np.eye(3), diagonal, z))
    with pytest.raises(CdonbdError, match='values="r" or values="z"'):
        read_connectomes([tmp_path / "a.npy"], SMALL_ATLAS)
    np.testing.assert_allclose(read_connectomes([tmp_path / "a.npy"], SMALL_ATLAS, values="z")[0], z)
    np.testing.assert_allclose(read_connectomes([tmp_path / "a.npy"], SMALL_ATLAS, values="r")[0], np.arctanh(z))
    np.save(tmp_path / "b.npy", np.where(np.eye(90), diagonal, oracle(series)[0]))  # has values above 1
    np.testing.assert_allclose(read_connectomes([tmp_path / "b.npy"], load_aal90()), oracle(series)[:1])


@pytest.mark.parametrize(
    ("array", "values", "message"),
    [
        (np.cov(SCAN.T), "auto", "covariance"),
        (compute_r(SCAN) + np.diag([np.inf, 0, 0]), "auto", "non-constant diagonal"),
        (compute_r(SCAN) + np.eye(3, k=1) / 9, "auto", "not symmetric"),
        (compute_r(SCAN) * 500, "z", "cannot be correlations"),
        (compute_r(SCAN) * 10, "r", "expected correlations <= 1"),
        (compute_r(SCAN) * np.outer([1, 1, 0], [1, 1, 0]), "auto", r"constant or NaN \(Vermis\)"),
        (compute_r(SCAN), "series", "is a connectivity matrix"),
        (SCAN, "r", "not a symmetric matrix"),
        (SCAN, "pearson", "`values` must be one of"),
        (SCAN + 1j, "auto", "expected real numbers"),
        (np.ones((2, 24, 3)), "auto", "expected a 2D scan"),
    ],
)
def test_invalid_connectome_is_rejected(tmp_path, array, values, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(CdonbdError, match=message):
        read_connectomes([tmp_path / "a.npy"], SMALL_ATLAS, values=values)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("n_volumes", [60, 90])
def test_layout_is_inferred_for_short_scans(write_cohort, series, oracle, transpose, n_volumes):
    scans = [scan[:n_volumes] for scan in series]
    table = write_cohort([scan.T if transpose else scan for scan in scans])
    np.testing.assert_allclose(load_cohort(table).connectomes, oracle(scans), atol=1e-10)


def test_ambiguous_layout_raises_even_with_exclude_bad(write_cohort, oracle):
    scans = np.random.default_rng(0).normal(size=(6, 30, 40))
    table = write_cohort(scans)
    with pytest.raises(CdonbdError, match=r's0 \(0.npy\): .*layout="time-by-regions"'):
        load_cohort(table, exclude_bad=True)
    for layout, oriented in (("time-by-regions", scans), ("regions-by-time", scans.swapaxes(1, 2))):
        np.testing.assert_allclose(load_cohort(table, layout=layout).connectomes, oracle(oriented), atol=1e-10)


@pytest.mark.parametrize("atlas", [None, "aal90"])
@pytest.mark.parametrize("as_matrix", [False, True])
def test_named_columns_are_matched_in_any_order(write_cohort, series, oracle, atlas, as_matrix):
    def save(path, scan):
        frame = shuffle_frame(to_aal_frame(scan))
        (shuffle_frame(frame.corr(), axis=0) if as_matrix else frame).to_csv(path)

    cohort = load_cohort(write_cohort(series, save, "{}.csv"), atlas)
    assert cohort.atlas == load_aal90()
    np.testing.assert_allclose(cohort.connectomes, oracle(series), atol=1e-10)


@pytest.mark.parametrize("labels", [AAL_REGIONS[:12], AAL_CODES[:12], [f"ROI_{index}" for index in range(1, 13)]])
def test_files_are_aligned_to_each_other_without_an_atlas(write_cohort, series, oracle, labels):
    def save(path, scan):
        shuffle_frame(pd.DataFrame(scan[:, :12], columns=labels)).to_csv(path, index=False)

    cohort = load_cohort(write_cohort(series, save, "{}.csv"))
    order = [list(map(str, labels)).index(region) for region in cohort.regions]
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, order] for scan in series]), atol=1e-10)


def test_aal116_is_truncated_to_90_regions_despite_nan_columns(write_cohort, series, oracle):
    table = write_cohort([np.hstack([scan, np.full((100, 26), np.nan)]) for scan in series])
    cohort = load_cohort(table, "aal90")
    np.testing.assert_allclose(cohort.connectomes, oracle(series), atol=1e-10)
    np.testing.assert_allclose(cohort.series, series)


def test_scan_of_another_atlas_is_rejected_even_with_90_volumes(tmp_path, series):
    np.save(tmp_path / "a.npy", series[0][:90, :68])
    with pytest.raises(CdonbdError, match="a.npy: the scan has 68 regions .* expected 90 or 116"):
        read_connectomes([tmp_path / "a.npy"], load_aal90())


@pytest.mark.parametrize(
    "text",
    [
        "Left insula\nRight insula\nVermis\n",
        "\ufeffName\r\nLeft insula\r\n\r\nRight insula\r\nVermis",
        "Left insula,Right insula,Vermis",
        "1 Left insula\n2 Right insula\n3 Vermis",
        "Background\nLeft insula\nRight insula\nVermis",
        "1,Left insula\n2,Right insula\n3,Vermis",
        "index;area\n1;Left insula\n2;Right insula\n3;Vermis",
        "label\tname\tlobe\n1\tLeft insula\ta\n2\tRight insula\ta\n3\tVermis\tb",
    ],
)
def test_region_name_lists_are_parsed(write_cohort, tmp_path, text):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert load_cohort(write_cohort([SCAN]), tmp_path / "names.txt").atlas.regions == SMALL_ATLAS.regions


def test_unnamed_regions_are_numbered(write_cohort):
    assert load_cohort(write_cohort([SCAN])).atlas == Atlas("", ("region 1", "region 2", "region 3"))


@pytest.mark.parametrize("name", ["cobre", "ucla-bd"])
@pytest.mark.parametrize("n_volumes", [80, 128])
def test_layout_of_real_scans_is_inferred(mirror, write_cohort, oracle, name, n_volumes):
    scans = [scan[:n_volumes] for scan in load_cohort(name).series[::4]]
    for saved in (scans, [scan.T for scan in scans]):
        np.testing.assert_allclose(load_cohort(write_cohort(saved)).connectomes, oracle(scans), atol=1e-9)


def test_label_image_is_accepted_as_atlas(write_cohort, tmp_path, oracle):
    labels = np.array([0, 12, 5, 9], np.int16).reshape(2, 2, 1).repeat(2, axis=2)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), tmp_path / "atlas.nii.gz")
    frame = pd.DataFrame(SCAN, columns=["#9", "#12", "#5"])
    table = write_cohort([frame], lambda path, scan: scan.to_csv(path, sep="\t", index=False), "{}.1D")
    cohort = load_cohort(table, tmp_path / "atlas.nii.gz")
    assert cohort.regions == ["label 5", "label 9", "label 12"]
    np.testing.assert_allclose(cohort.connectomes, oracle([SCAN[:, [2, 0, 1]]]), atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_integer_signals_are_not_parsed_as_labels(write_cohort, simulate_scans, oracle, seed):
    scans = [(4 * scan + 600).round() for scan in simulate_scans(6, 24, 4, seed)]
    table = write_cohort(scans, lambda path, scan: np.savetxt(path, scan, "%d", ","), "{}.csv")
    np.testing.assert_allclose(load_cohort(table).connectomes, oracle(scans), atol=1e-10)
