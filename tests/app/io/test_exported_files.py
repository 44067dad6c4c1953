"""Tables and arrays as R, MATLAB, SPSS, Excel, the NIMH Data Archive and DataLad write them."""

import json
import struct

import h5py
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from scipy.io import savemat
from scipy.sparse import csc_array

from cdonbd_lib import CdonbdError, load_cohort

N_SUBJECTS = 10
IDS = [f"s{index}" for index in range(N_SUBJECTS)]
COUNTS = np.add.outer(np.arange(15.0), np.arange(15)) * (1 - np.eye(15))


@pytest.fixture
def scans(simulate_scans):
    return simulate_scans(N_SUBJECTS)


@pytest.fixture
def table(write_cohort, scans):
    return write_cohort(scans)


def assign_columns(table, **columns):
    pd.read_csv(table).assign(**columns).to_csv(table, index=False)
    return table


@pytest.mark.parametrize("marker", ["NA", "<NA>", "NaN", "<undefined>", "<missing>", "#NULL!", "#VALUE!", ".", "999"])
def test_missing_value_is_no_category_in_any_column(table, marker):
    cells = ["1", "2"] * 4 + [marker] * 2
    cohort = load_cohort(assign_columns(table, site=cells, family_id=cells, sex=cells, coil=cells))
    is_missing = cohort.participants[["site", "family_id", "sex", "coil"]].isna()
    assert is_missing.to_numpy().tolist() == [[False] * 4] * 8 + [[True] * 4] * 2
    cohort = load_cohort(assign_columns(table, group=cells), exclude_bad=True)
    assert cohort.excluded["problem"].tolist() == ["line 10 has no group", "line 11 has no group"]


def test_visit_rows_from_r_fill_missing_values(table):
    table.write_text("id,group,file,age\ns0,A,0.npy,NA\ns0,NA,NA,31\ns1,B,1.npy,40\n")
    assert load_cohort(table).participants["age"].tolist() == [31, 40]


def test_excel_error_at_the_start_of_a_line_is_no_comment(write_cohort, scans):
    def save_scan(path, scan):
        pd.DataFrame(scan).mask(lambda frame: frame == scans[0][5, 0]).to_csv(path, na_rep="#NUM!", index=False)

    with pytest.raises(CdonbdError, match="s0 .*NaN or infinite values .* volume 6"):
        load_cohort(write_cohort(scans, save_scan, "{}.csv"))


@pytest.mark.parametrize(
    ("descriptions", "age"),
    [
        ("Subject ID (4 digits),1=A; 2=B,Path of the scan,Age in weeks", 104 / 52.18),
        ("Subject,Diagnosis,Scan,Age in years and months", 104),
        (",,,[months]", 104 / 12),
    ],
)
def test_description_row_is_skipped_and_declares_the_unit(table, descriptions, age):
    table.write_text(f"id,group,file,age\n{descriptions}\ns0,A,0.npy,104\ns1,B,1.npy,90\n")
    cohort = load_cohort(table)
    assert cohort.participants["participant_id"].tolist() == ["s0", "s1"]
    assert cohort.participants["age"][0] == pytest.approx(age)
    assert "Skipped line 2, which describes the columns." in cohort.notes


def test_first_subject_with_an_unusual_id_is_no_description(table):
    table.write_text("id,group,file,age\npilot scan,C,0.npy,refused\ns1,B,1.npy,40\n")
    assert load_cohort(table).participants["participant_id"].tolist() == ["pilot scan", "s1"]


@pytest.mark.parametrize("units", ["month", "mo"])
def test_bids_sidecar_declares_the_unit_of_age(table, units):
    table.with_suffix(".json").write_text(json.dumps({"Age": {"Units": units}}))
    assert load_cohort(assign_columns(table, Age=[96, 138] * 5)).participants["age"].tolist() == [8, 11.5] * 5


def test_unknown_unit_of_age_is_rejected(table):
    table.with_suffix(".json").write_text(json.dumps({"Age": {"Units": "decades"}}))
    with pytest.raises(CdonbdError, match="set Units to year, month, week or day"):
        load_cohort(assign_columns(table, Age=[3, 4] * 5))


@pytest.mark.parametrize("row_names", [["207", "31"], ["s0", "s1"]])
def test_r_row_names_need_no_header_cell(table, row_names):
    table.write_text('"id" "group" "file"\n"{}" "s0" "A" "0.npy"\n"{}" "s1" "B" "1.npy"\n'.format(*row_names))
    participants = load_cohort(table).participants
    assert participants[["participant_id", "file"]].to_numpy().tolist() == [["s0", "0.npy"], ["s1", "1.npy"]]


@pytest.mark.parametrize("header", ["x17NetworksArea{}_1", "X17Networks.area.{}.1"])
def test_names_that_matlab_and_r_rewrite_match_the_atlas(write_cohort, scans, oracle, tmp_path, header):
    (tmp_path / "regions.txt").write_text("\n".join(f"17Networks area {index}-1" for index in range(15)))

    def save_scan(path, scan):
        pd.DataFrame(scan).rename(columns=header.format).iloc[:, ::-1].to_csv(path, index=False)

    cohort = load_cohort(write_cohort(scans, save_scan, "{}.csv"), tmp_path / "regions.txt")
    np.testing.assert_allclose(cohort.connectomes, oracle(scans))


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    ("name", "save"), [("{}.mat", savemat), ("{}.h5", save_hdf5), ("{}.npz", lambda path, data: np.savez(path, **data))]
)
def test_requested_variable_is_never_replaced(write_cohort, scans, name, save):
    def save_scan(path, scan):
        save(path, {"ROISignals" if scan is scans[0] else "clean": scan})

    with pytest.raises(CdonbdError, match="1 problem:\n  s0 .*`variable` is clean, but .* are ROISignals"):
        load_cohort(write_cohort(scans, save_scan, name), variable="clean")


def save_sparse_v73(path, arrays):
    sparse = arrays["tracts"]
    with h5py.File(path, "w", userblock_size=512) as file:
        file["lengths"] = arrays["lengths"]
        group = file.create_group("tracts")
        group.update(data=sparse.data, ir=sparse.indices.astype(np.uint64), jc=sparse.indptr.astype(np.uint64))
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(sparse.shape[0]))


@pytest.mark.parametrize("save", [savemat, save_sparse_v73])
def test_sparse_matrix_is_a_candidate(write_cohort, scans, tmp_path, save):
    table = write_cohort(scans[:1], lambda path, scan: savemat(path, {"signals": scan}), "{}.mat")
    save(tmp_path / "dti.mat", {"tracts": csc_array(COUNTS), "lengths": COUNTS**2})
    assign_columns(table, structural_file="dti.mat")
    with pytest.raises(CdonbdError, match="several matrices"):
        load_cohort(table)
    for variable in ("tracts", ["signals", "tracts"]):
        np.testing.assert_array_equal(load_cohort(table, variable=variable).structural, [COUNTS])
    with pytest.raises(CdonbdError, match="`variable` is fibers"):
        load_cohort(table, variable=["signals", "fibers"])


def test_matlab_object_before_the_matrix_is_ignored(write_cohort, scans, oracle):
    def pack_element(element_type, content):
        return struct.pack("<II", element_type, len(content)) + content + bytes(-len(content) % 8)

    def save_scan(path, scan):
        savemat(path, {"signals": scan}, do_compression=True)
        opaque_flags = pack_element(6, struct.pack("<II", 17, 0))
        names = b"".join(pack_element(1, name) for name in (b"acquired", b"MCOS", b"datetime"))
        content = path.read_bytes()
        path.write_bytes(content[:128] + pack_element(14, opaque_flags + names) + content[128:])

    np.testing.assert_allclose(load_cohort(write_cohort(scans, save_scan, "{}.mat")).connectomes, oracle(scans))


def test_transposed_cifti_series_is_read_by_its_axes(write_cohort, scans, oracle):
    models = [(f"area {index}", cifti2.BrainModelAxis.from_surface([index], 15, "CortexLeft")) for index in range(15)]
    axes = cifti2.ParcelsAxis.from_brain_models(models), cifti2.SeriesAxis(0, 2, 60)
    table = write_cohort(scans, lambda path, scan: nib.save(nib.Cifti2Image(scan.T, axes), path), "{}.ptseries.nii")
    np.testing.assert_allclose(load_cohort(table).connectomes, oracle(scans))


@pytest.mark.parametrize(
    ("create_placeholder", "message"),
    [
        (lambda path: path.symlink_to(".git/annex/objects/absent"), "dangling link.*datalad get"),
        (lambda path: path.write_text("/annex/objects/MD5E-s7328--0a1b.npy\n"), "pointer file.*datalad get"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "pointer file.*git lfs pull"),
        (lambda path: path.with_name(f".{path.name}.icloud").touch(), "iCloud placeholder"),
    ],
)
def test_placeholder_is_named(table, tmp_path, create_placeholder, message):
    (tmp_path / "0.npy").unlink()
    for name in ("0.npy", "atlas.txt", "other.xlsx"):
        create_placeholder(tmp_path / name)
    for source, options in [(table, {}), (table, {"atlas": tmp_path / "atlas.txt"}), (tmp_path / "other.xlsx", {})]:
        with pytest.raises(CdonbdError, match=message):
            load_cohort(source, **options)


def test_pattern_reports_a_dangling_link(table, tmp_path):
    (tmp_path / "0.npy").unlink()
    (tmp_path / "0.npy").symlink_to("absent")
    with pytest.raises(CdonbdError, match="0.npy is a dangling link"):
        load_cohort(assign_columns(table, participant_id=range(N_SUBJECTS)), files="{id}.npy")


def test_versions_of_one_scan_are_not_repeated_scans(table, tmp_path, scans):
    for name, scan in zip(["s0_ses-1_gsr", "s0_ses-2_gsr", "s0_ses-2_nogsr"], scans, strict=False):
        np.save(tmp_path / f"A_{name}.npy", scan)
    for source, files in [(table, "A_{id}_*.npy"), (tmp_path / "{group}_{id}_ses-*.npy", "")]:
        with pytest.raises(CdonbdError, match="ses-2_gsr.npy and .*ses-2_nogsr.npy .* no session or run"):
            load_cohort(source, files=files)
    assert len(load_cohort(table, files="A_{id}_*_gsr.npy").participants) == 2


def test_pattern_needs_no_id_field(table, tmp_path):
    assign_columns(table, FILE_ID=["no_filename", *range(1, N_SUBJECTS)])
    (tmp_path / "0.npy").unlink()
    assert load_cohort(table, files="{FILE_ID}.npy").participants["participant_id"].tolist() == IDS[1:]
    with pytest.raises(CdonbdError, match="several rows"):
        load_cohort(assign_columns(table, site=[1, 2] * 5), files="{site}.npy")


def test_id_is_no_feature_under_any_header(table):
    numbers = np.random.default_rng(0).permutation(9000)[:N_SUBJECTS]
    ids = [f"sub-{number:05}" for number in numbers]
    assign_columns(table, participant_id=ids, scan_id=numbers[::-1] + 10_000)
    features = pd.DataFrame({"id": ids, "case": numbers, "image": numbers[::-1] + 10_000, "voxels": 7 * numbers + 1})
    assert list(load_cohort(table, features=features).features) == ["voxels"]
    with pytest.raises(CdonbdError, match="ids in different orders"):
        load_cohort(table, features=features.assign(rh=ids[::-1]))


def test_features_are_read_from_every_sheet_with_numbers(table, tmp_path):
    measures = pd.DataFrame(np.random.default_rng(0).normal(size=(N_SUBJECTS, 2)).round(3), IDS, ["area", "volume"])
    with pd.ExcelWriter(tmp_path / "measures.xlsx") as writer:
        pd.DataFrame({"About": ["FreeSurfer 7"]}).to_excel(writer, sheet_name="notes", index=False)
        measures[["area"]][:4].to_excel(writer, sheet_name="patients", index_label="id")
        measures[["area"]][4:].to_excel(writer, sheet_name="controls", index_label="id")
        measures[["volume"]].to_excel(writer, sheet_name="aseg", index_label="Measure:volume")
    cohort = load_cohort(table, features=tmp_path / "measures.xlsx")
    pd.testing.assert_frame_equal(cohort.features, measures.reset_index(drop=True))


def test_incomplete_scans_can_be_excluded_instead_of_regions(write_cohort, scans, oracle):
    for scan in scans:
        scan[:, 14] = 0
    scans[0][:, 3] = 0
    table = write_cohort(scans)
    assert len(load_cohort(table).regions) == 13
    cohort = load_cohort(table, exclude_incomplete=True)
    assert cohort.excluded["participant_id"].tolist() == ["s0"]
    np.testing.assert_allclose(cohort.connectomes, oracle([scan[:, :14] for scan in scans[1:]]))
    scans[1][0, 0] = np.nan
    with pytest.raises(CdonbdError, match="s1 .*NaN"):
        load_cohort(write_cohort(scans), exclude_incomplete=True)


def test_scan_whose_scale_is_overridden_is_named(write_cohort, scans):
    matrices = [np.corrcoef(scan.T) * (1 - np.eye(15)) for scan in scans]
    matrices[2] += np.eye(15)
    table = write_cohort(matrices)
    assert load_cohort(table, values="z").notes[1].endswith("matrices indicate: s2.")
    assert len(load_cohort(table, values="r").notes) == 1
