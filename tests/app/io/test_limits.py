import gzip
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io import formats
from cdonbd_lib.app.io.base import LabeledArray
from cdonbd_lib.app.io.scans import MAX_SAMPLE_SCANS
from cdonbd_lib.datasets.atlas import Atlas

SHAPE = (40_000, 200)


def write_table(directory, *files):
    (directory / "t.csv").write_text(
        "id,group,file\n" + "".join(f"{index},A,{file}\n" for index, file in enumerate(files))
    )
    return directory / "t.csv"


@pytest.mark.parametrize(
    ("n_scans", "n_regions", "has_atlas", "message"),
    [
        (5001, 10, False, "exceed the limit of 5,000"),
        (40, 1001, True, "outside the limits of 2 to 1,000"),
        (40, 1001, False, "outside the limits of 2 to 1,000"),
        (1563, 400, False, "the limit for this atlas is 1,562 scans"),
    ],
)
def test_oversized_cohort_is_rejected_before_it_is_read(tmp_path, monkeypatch, n_scans, n_regions, has_atlas, message):
    array = LabeledArray(np.random.default_rng(0).normal(size=(20, n_regions)))
    opened = []
    monkeypatch.setattr(formats, "read_array", lambda path, selector: opened.append(path) or array)
    atlas = Atlas("large", tuple(map(str, range(n_regions)))) if has_atlas else None
    with pytest.raises(CdonbdError, match=message):
        load_cohort(
            write_table(tmp_path, *(f"{index}.npy" for index in range(n_scans))), atlas, layout="time-by-regions"
        )
    assert len(opened) == (0 if has_atlas or n_scans > 5000 else MAX_SAMPLE_SCANS)


def save_mat73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("data", SHAPE[::-1], "f8", chunks=True)


def save_workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(51 * 10**6))


OVERSIZED_WRITERS = {
    "a.mat": lambda path: savemat(path, {"data": np.zeros(SHAPE, np.int8)}, do_compression=True),
    "b.mat": save_mat73,
    "a.npz": lambda path: np.savez_compressed(path, np.zeros(SHAPE, np.int8)),
    "a.npy": lambda path: np.lib.format.open_memmap(path, "w+", "f8", SHAPE),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress((b"1," * 199 + b"1\n") * SHAPE[0], 1)),
    "a.xlsx": save_workbook,
}


@pytest.mark.parametrize("name", OVERSIZED_WRITERS)
def test_oversized_file_is_rejected_before_it_is_loaded(tmp_path, name):
    OVERSIZED_WRITERS[name](tmp_path / name)
    tracemalloc.start()
    with pytest.raises(CdonbdError, match=f"{name}: .*the limit"):
        load_cohort(write_table(tmp_path, name), exclude_bad=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(SHAPE)  # bytes of the float64 array


def test_only_the_selected_variable_is_loaded_and_cell_size_is_checked_first(tmp_path, monkeypatch, simulate_scans):
    loaded = []
    loadmat = formats.loadmat

    def record_loadmat(*args, **kwargs):
        loaded.extend(kwargs["variable_names"])
        return loadmat(*args, **kwargs)

    monkeypatch.setattr(formats, "loadmat", record_loadmat)
    savemat(tmp_path / "a.mat", {"voxels": np.zeros(SHAPE, np.int8), "ROISignals": simulate_scans(1)[0]})
    assert len(load_cohort(write_table(tmp_path, "a.mat")).regions) == 15 and set(loaded) == {"ROISignals"}
    cells = np.array([[None, None]])
    cells[0] = [np.zeros((9000, 1)), np.zeros((9000, 2))]
    savemat(tmp_path / "a.mat", {"names": np.array(["a", "b"], object), "data": cells}, do_compression=True)
    check_bytes = formats.check_bytes
    monkeypatch.setattr(formats, "check_bytes", lambda size: check_bytes(size, 8 * 27_000))
    with pytest.raises(CdonbdError, match="after decompression"):
        load_cohort(tmp_path / "t.csv")
    assert "data" not in loaded
