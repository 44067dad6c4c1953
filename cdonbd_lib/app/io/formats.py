"""Readers that convert a scan file of any supported format into a `LabeledArray`."""

import math
import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO
from itertools import accumulate
from os.path import lexists
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib import format as npy_format
from scipy.io import loadmat, whosmat
from scipy.io.matlab import matfile_version, varmats_from_mat
from scipy.sparse import csc_array, issparse

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError, report_missing_dependencies
from cdonbd_lib._utils.text import format_list
from cdonbd_lib.app.io.base import AmbiguousInputError, LabeledArray, UnsupportedFileError
from cdonbd_lib.app.io.limits import InputTooLargeError, Shape, check_bytes, check_shape, count_axes
from cdonbd_lib.app.io.options import REGIONS_FIRST, TIME_FIRST
from cdonbd_lib.app.io.sheets import WORKBOOK_SUFFIXES, read_lines, read_single_sheet, translate_read_errors
from cdonbd_lib.app.io.text import parse_rows, parse_text_matrix
from cdonbd_lib.datasets.atlas import Names

Source = Callable[[], LabeledArray]  # reads one scan, or raises a CdonbdError
type ContainerReader = _NpzReader | _MatlabReader | _HDF5Reader

DPABI_VARIABLES = ("ROISignals", "ROICorrelation", "ROICorrelation_FisherZ")
NETCC_BLOCK = re.compile(r"(?:\s*#.*)*+\s*(.+)\n(?:.*\n)*?[ \t]*# *CC\s*\n([^#]*)")  # the labels and the block CC
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
EDGE_VECTOR_ADVICE = "Tools order the edges differently, so save square matrices, as nilearn does with vectorize=False"
MATLAB_NUMERIC_CLASSES = ("double", "single", "int", "uint", "sparse")
MATLAB_COMPRESSED = 15  # element type miCOMPRESSED of a version 5 file


class VariableSelector(NamedTuple):
    """Criteria that select one array from a file with several."""

    name: str = ""  # from the option `variable`
    prefer_square: bool = False  # for a structural connectome

    def select_variable(self, shapes: dict[str, Shape]) -> str:
        """Return the key of `shapes` to load: the requested name or, without one, DPABI's or the only candidate."""
        matrices = [name for name, shape in shapes.items() if count_axes(shape) > 1]
        if not matrices:
            raise CdonbdError("the file contains no numeric matrix outside a struct or cell array")
        if self.name and self.name not in matrices:
            raise CdonbdError(f"`variable` is {self.name}, but the file's matrices are {format_list(matrices, 20)}")
        squares = [name for name in matrices if self.prefer_square and len(set(shapes[name][:2])) == 1]
        preferred = [name for name in (self.name, *DPABI_VARIABLES) if name in matrices]
        candidates = preferred[:1] or squares or matrices
        name, *others = candidates
        if others:
            raise AmbiguousInputError(
                f"the file contains several matrices ({format_list(candidates, 20)}): pass `variable` with the scan's "
                "name, followed by that of any structural connectome"
            )
        check_shape(shapes[name])
        return name


def has_variable(path: Path, name: str) -> bool:
    """Return whether `path` is a readable file with an array `name`."""
    with suppress(CdonbdError), translate_read_errors(path, ""):
        return name in _open_container(path).shapes
    return False


def create_sources(paths: Sequence[Path], selector: VariableSelector) -> list[Source]:
    """Create a lazy reader per path. A path that occurs n times yields successive slices if it stacks n scans."""
    path_counts = Counter[Path]()

    @lru_cache(maxsize=8)
    def read_file(path: Path) -> list[LabeledArray]:
        try:
            return _split_stack(read_array(path, selector), path_counts[path])
        except InputTooLargeError as error:
            raise InputTooLargeError(f"{path}: {error}.") from None

    def read_scan(path: Path, index: int) -> LabeledArray:
        return read_file(path)[index]

    sources: list[Source] = []
    for path in paths:
        sources.append(partial(read_scan, path, path_counts[path]))
        path_counts[path] += 1
    return sources


def _split_stack(array: LabeledArray, n_scans: int) -> list[LabeledArray]:
    """Return a 2D array for each of the `n_scans` table rows that reference the file."""
    if array.data.ndim == 2:
        height, width = array.data.shape
        if height != n_scans:
            return [array] * n_scans
        # FSLNets stores each subject's matrix as one row.
        side = math.isqrt(width)
        if side**2 != width or not is_symmetric(array.data[0].reshape(side, side), 1e-3):
            raise UnsupportedFileError(f"the file has one row per subject, like edge vectors. {EDGE_VECTOR_ADVICE}")
        array = LabeledArray(array.data.reshape(n_scans, side, side), source_name=array.source_name)
    stack = array.data
    axes = [axis for axis, size in enumerate(stack.shape) if size == n_scans]
    if len(axes) > 1:
        axes = [axis for axis in axes if is_symmetric(np.moveaxis(stack, axis, 0)[0], 1e-3)]
    if len(axes) != 1:
        raise CdonbdError(
            f"the array has shape {stack.shape}, expected a 2D scan, or a stack of scans "
            f"with exactly one axis of length {n_scans} (the number of table rows that reference the file)"
        )
    return [replace(array, data=scan) for scan in np.moveaxis(stack, axes[0], 0)]


def is_symmetric(data: FloatArray, tolerance: float = 1e-8) -> bool:
    """Return whether `data` equals its transpose within the absolute `tolerance`."""
    return data.shape == data.T.shape and np.allclose(data, data.T, atol=tolerance, equal_nan=True)


def read_array(path: Path, selector: VariableSelector) -> LabeledArray:
    """Read the file at `path` with the reader for its suffix. Unknown suffixes are read as text."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".gii"):
        raise UnsupportedFileError("the file is a surface, with vertices instead of regions: parcellate it first")
    if name.endswith((".nii", ".img", ".hdr")):
        array = _read_image(path)
    elif name.endswith((".mat", ".h5", ".hdf5", ".npz")):
        array = _read_container(path, selector)
    elif name.endswith(".npy"):
        with translate_read_errors(path, "a numeric .npy array"):
            array = wrap_array(np.load(path, mmap_mode="r", allow_pickle=False))
    elif name.endswith(WORKBOOK_SUFFIXES):
        array = parse_rows(read_single_sheet(path), [], [])
    else:
        array = _read_text(path, name)
    if min(array.data.shape) < 2:
        raise CdonbdError(f"the file has a single row or column, like an edge vector. {EDGE_VECTOR_ADVICE}")
    if name.endswith(("_timeseries.tsv", ".ptseries.nii")):
        array = _mask_xcpd_outliers(array, path)
    return replace(array, source_name=f"{array.source_name} {name}".lower())


def _mask_xcpd_outliers(array: LabeledArray, path: Path) -> LabeledArray:
    """Set high-motion volumes to NaN. XCP-D may interpolate them, and flags them in a sidecar with the same prefix."""
    prefixes = accumulate(f"{part}_" for part in path.name.split("_"))
    candidates = (path.with_name(f"{prefix}outliers.tsv") for prefix in prefixes)
    sidecar = next(filter(lexists, candidates), None)
    if not sidecar:
        return array
    with translate_read_errors(sidecar, f"a scan whose {sidecar.name} has a binary column framewise_displacement"):
        flags = pd.read_csv(sidecar, sep="\t")["framewise_displacement"]
        mask = flags.map({0: 1, 1: np.nan}.__getitem__).to_numpy()
    n_volumes = len(array.data)
    if n_volumes == len(mask):
        return replace(array, data=array.data * mask[:, None], layout=TIME_FIRST)
    if n_volumes != np.nansum(mask):  # equal if the outliers were already removed
        raise CdonbdError(f"the scan has {n_volumes} volumes, but {sidecar.name} has {len(mask)} rows")
    return array


def wrap_array(array: Any, **metadata: Any) -> LabeledArray:
    """Validate the dtype and shape of `array`, which may still be on disk, and load it with `metadata`."""
    if array.dtype.kind not in "fiu":
        raise CdonbdError(f"the array has dtype {array.dtype.name}, expected real numbers")
    n_axes = sum(size != 1 for size in array.shape)
    if n_axes == 1:
        raise UnsupportedFileError(f"the array is 1D, like an edge vector. {EDGE_VECTOR_ADVICE}")
    if n_axes not in (2, 3) or 0 in array.shape:
        raise CdonbdError(f"the array has shape {array.shape}, expected a 2D scan")
    check_shape(array.shape)
    return LabeledArray(np.asarray(array).astype(float).squeeze(), **metadata)


def _read_text(path: Path, name: str) -> LabeledArray:
    lines = read_lines(path)
    if "Number of network ROI" in lines[0]:
        return _parse_netcc(lines)
    if all(line.split()[:2] == ["data", "data"] for line in lines[:2]):  # DSI Studio: drop the region sizes
        lines = [line.split(None, 1)[1] for line in lines[1:] if line.strip()]
    array = parse_text_matrix(lines)
    return replace(array, layout=REGIONS_FIRST) if name.endswith(".netts") else array  # AFNI: one line per region


def _parse_netcc(lines: list[str]) -> LabeledArray:
    """Parse the output of AFNI's 3dNetCorr: counts, optional region names, region labels and a block per measure."""
    match = NETCC_BLOCK.match("\n".join(lines))
    if not match:
        raise CdonbdError("the AFNI file has no correlation block CC; tractography belongs in structural_file")
    labels, block = match.groups()
    names = tuple(map(str.strip, labels.strip().split("\t" if "\t" in labels else None)))
    data = parse_text_matrix(block.splitlines()).data
    if data.shape != (len(names), len(names)):
        raise CdonbdError(f"the AFNI file names {len(names)} regions, but its block CC has shape {data.shape}")
    return LabeledArray(data, names, values="r")


def _read_image(path: Path) -> LabeledArray:
    """Read regional data in an image format: GIFT's time courses, or Workbench's parcellated CIFTI."""
    from nibabel import Cifti2Image, load
    from nibabel.cifti2 import BrainModelAxis, ParcelsAxis, SeriesAxis

    with translate_read_errors(path, "a NIfTI or CIFTI file"):
        image: Any = load(path)
        if not isinstance(image, Cifti2Image):
            if count_axes(image.shape) > 2:
                raise UnsupportedFileError("the file is a voxel image: extract time series with `cdonbd preprocess`")
            return wrap_array(image.dataobj, layout=TIME_FIRST if "timecourses" in path.name else "")
        axes = list(map(image.header.get_axis, range(2)))
        rows, columns = (tuple(map(str, axis.name)) if isinstance(axis, ParcelsAxis) else () for axis in axes)
        if BrainModelAxis in map(type, axes):
            raise UnsupportedFileError("the CIFTI file has vertices, not regions: run wb_command -cifti-parcellate")
        array = wrap_array(image.dataobj, columns=columns, rows=rows)
        if rows and columns:
            return array
        if SeriesAxis not in map(type, axes):
            raise UnsupportedFileError("the CIFTI file has no time axis: pass a .ptseries.nii or .pconn.nii")
        return replace(array.transpose() if rows else array, layout=TIME_FIRST)


def _open_container(path: Path) -> ContainerReader:
    if path.suffix.lower() == ".npz":
        return _NpzReader(path)
    with path.open("rb") as file:
        return _HDF5Reader(path) if HDF5_SIGNATURE in file.read(520) else _MatlabReader(file)


def _read_container(path: Path, selector: VariableSelector) -> LabeledArray:
    """Read CONN's variables if the file has them and no other is requested, or else the matrix of `selector`."""
    with translate_read_errors(path, "a MATLAB or HDF5 file, or a .npz archive"):
        reader = _open_container(path)
        shapes = reader.shapes
        classes = reader.classes
        if {"names", "names2", "Z"} <= shapes.keys() and selector.name in ("", "Z"):
            check_shape(shapes["Z"])
            return _convert_conn_matrix(reader.load("Z"), _load_names(reader, "names"), _load_names(reader, "names2"))
        if "names" in shapes and classes.get("data") == "cell" and selector.name in ("", "data"):
            centers = reader.load("xyz") if classes.get("xyz") == "cell" else []
            return _convert_conn_series(reader.load("data"), _load_names(reader, "names"), centers)
        numeric = {name: shape for name, shape in shapes.items() if classes[name].startswith(MATLAB_NUMERIC_CLASSES)}
        name = selector.select_variable(numeric)
        array = reader.load(name)
        return wrap_array(array.toarray() if issparse(array) else array, source_name=name)


def _load_names(reader: ContainerReader, variable: str) -> Names:
    """Load a cell array of strings."""
    return tuple("".join(np.ravel(cell)).strip() for cell in reader.load(variable))


def _convert_conn_matrix(z: Any, sources: Names, targets: Names) -> LabeledArray:
    """Extract the square part of `z`, shape (n_sources, n_targets[, n_subjects]) with n_targets >= n_sources."""
    if not set(sources) <= set(targets):
        raise CdonbdError("CONN's Z has sources that are not among its targets, so it has no square submatrix")
    square = z[:, : len(sources)] if targets[: len(sources)] == sources else z[:, list(map(targets.index, sources))]
    return wrap_array(square, columns=sources, rows=sources, values="z")


def _convert_conn_series(cells: list[Any], names: Names, centers: list[Any]) -> LabeledArray:
    """Stack the first column of each region's cell, its mean signal. A covariate has no center, and may be empty."""
    located = [index for index, center in enumerate(centers) if np.isfinite(center).any()] or range(len(cells))
    regions = {index: cells[index] for index in located if cells[index].size}
    series = np.column_stack([cell.ravel() if 1 in cell.shape else cell[:, 0] for cell in regions.values()])
    nuisance = tuple(np.delete(names, list(regions)).tolist())
    return wrap_array(series, columns=tuple(names[index] for index in regions), layout=TIME_FIRST, nuisance=nuisance)


class _NpzReader:
    """Lazy reader of .npz archives, with the interface of `_MatlabReader`."""

    def __init__(self, path: Path) -> None:
        header_readers = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}
        archive = np.load(path, allow_pickle=False)  # closed when this object is collected
        self.load = archive.get
        self.shapes = {}
        for name in archive:
            with archive.zip.open(f"{name}.npy") as file:
                shape, _, dtype = header_readers[npy_format.read_magic(file)](file)
            if dtype.kind in "fiuc":
                self.shapes[name] = shape
        self.classes = dict.fromkeys(self.shapes, "double")


class _MatlabReader:
    """Lazy reader of MATLAB files before version 7.3. `shapes` and `classes` are available without decoding data."""

    def __init__(self, file: BinaryIO) -> None:
        self.shapes = {}
        self.classes = {}
        self.streams = {}
        is_version_5 = matfile_version(file)[0] == 1
        # SciPy cannot list a file that has an object, such as a string or a table, so list each variable separately.
        for _, stream in varmats_from_mat(file) if is_version_5 else [("", BytesIO(file.read()))]:
            with suppress(TypeError):
                for name, shape, matlab_class in whosmat(stream):
                    self.shapes[name] = shape
                    self.classes[name] = matlab_class
                    self.streams[name] = stream

    def load(self, name: str) -> Any:
        """Load the variable `name` as an array, or as a list of arrays if it is a cell array."""
        stream = self.streams[name]
        is_cell = self.classes[name] == "cell"
        if is_cell:  # its shape does not bound its size
            check_bytes(_read_decompressed_size(stream.getvalue()))
        value = loadmat(stream, variable_names=[name], spmatrix=False)[name]
        return list(value.ravel()) if is_cell else value


def _read_decompressed_size(content: bytes) -> int:
    """Read the byte count from the tag of the first variable, which follows the 128-byte header of version 5."""
    tag = struct.Struct("<II" if content.startswith(b"IM", 126) else ">II")
    element_type, size = tag.unpack_from(content, 128)
    if element_type == MATLAB_COMPRESSED:
        _, size = tag.unpack(zlib.decompressobj().decompress(content[136:], 8))
    return size


class _HDF5Reader:
    """Lazy reader of HDF5 files. MATLAB 7.3 stores axes reversed, text as integers, and cell arrays as references."""

    def __init__(self, path: Path) -> None:
        with report_missing_dependencies():
            import h5py

        self.file = h5py.File(path, "r", locking=False)  # closed when this object is collected
        self.is_matlab = path.suffix.lower() == ".mat"
        names = list(self.file) if self.is_matlab else []
        if not self.is_matlab:
            self.file.visit(names.append)
        self.shapes = {}
        for name in names:
            node = self.file[name]
            if n_rows := node.attrs.get("MATLAB_sparse"):  # a group of compressed sparse columns
                self.shapes[name] = (int(n_rows), len(node["jc"]) - 1)
            elif isinstance(node, h5py.Dataset):
                self.shapes[name] = node.shape[:: -1 if self.is_matlab else 1]
        self.classes = {name: _get_matlab_class(self.file[name]) for name in self.shapes}

    def load(self, name: str) -> Any:
        """Load the dataset `name` as an array, or as a list of arrays if it is a cell array."""
        dataset = self.file[name]
        if "MATLAB_sparse" in dataset.attrs:
            return csc_array((dataset["data"], dataset["ir"], dataset["jc"]), self.shapes[name])
        if self.classes[name] != "cell":
            return self._read_dataset(dataset)
        check_shape(dataset.shape)
        cells = [self.file[reference] for reference in dataset[()].ravel()]
        check_bytes(8 * sum(cell.size for cell in cells))
        return list(map(self._read_dataset, cells))

    def _read_dataset(self, dataset: Any) -> Any:
        if dataset.attrs.get("MATLAB_empty"):
            return np.empty((0, 0))
        data = dataset[()]
        if _get_matlab_class(dataset) == "char":
            return np.array(list(map(chr, data.ravel())))
        return data.T if self.is_matlab else data


def _get_matlab_class(dataset: Any) -> str:
    return str(np.asarray(dataset.attrs.get("MATLAB_class", "double")).astype(str))
