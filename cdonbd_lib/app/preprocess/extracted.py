"""Output files of a scan: time series, JSON record and quality page. Files that are up to date are reused."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError, MissingDependencyError
from cdonbd_lib._utils.parallel import MEMORY_ADVICE
from cdonbd_lib._utils.storage import hash_file, write_atomically, write_text
from cdonbd_lib.app.io.atlas import load_atlas
from cdonbd_lib.app.preprocess.quality import render_quality_page
from cdonbd_lib.imaging.bids import Scan, load_run
from cdonbd_lib.imaging.options import PER_SCAN_OVERRIDES, Options
from cdonbd_lib.imaging.pipeline import PreprocessingResult, RegisterT1w, preprocess_run
from cdonbd_lib.imaging.registration import register_t1w

FORMAT = 1  # version of the record and series files. A later format may add keys, but these files must stay readable.
# Version of the computation, stored in each record. Incrementing it invalidates every extracted scan, so it stays 1
# unless the numerical results change.
REVISION = 1
_SIGNATURES = (b'"generator": "cdonbd"', b'name="generator" content="cdonbd"')


@dataclass(frozen=True)
class ExtractionStatus:
    """Status of the extraction of one scan."""

    participant_id: str
    name: str
    error: str = ""  # empty on success
    is_rejected: bool = False  # the scan itself causes the error, so a retry would fail too
    is_cached: bool = False


class ScanFiles:
    """Output paths of one scan."""

    def __init__(self, output_directory: Path, participant_id: str, name: str) -> None:
        directory = output_directory / participant_id
        self.series = directory / f"{name}_timeseries.tsv"
        self.record = directory / f"{name}_timeseries.json"
        self.page = directory / f"{name}_quality.html"
        self.failure_page = directory / f"{name}_quality_failed.html"  # a failure must not overwrite earlier output

    def is_up_to_date(self, input_md5s: list[str], settings: dict[str, Any]) -> bool:
        """Return whether the files are intact, and were computed from inputs with `input_md5s` under `settings`."""
        record = read_record(self.record)
        return (
            [entry["md5"] for entry in record.get("inputs", [])] == input_md5s
            and all(record.get(key) == value for key, value in settings.items())
            and self.page.is_file()
            and self.series.is_file()
            and record.get("series_md5") == hash_file(self.series)
        )

    def check_overwrite(self) -> None:
        """Raise `CdonbdError` if another program wrote any of the files.

        A TSV file cannot contain a signature, so that of the record or the page, which is written first, is used.
        """
        for path in (self.page, self.failure_page, self.record):
            check_overwrite(path, has_signature(path))
        check_overwrite(self.series, has_signature(self.page) or has_signature(self.record))


def extract_scans(scans: list[Scan], output_directory: Path, options: Options) -> list[ExtractionStatus]:
    """Extract the time series of one subject's `scans`. A failed scan does not stop the remaining scans."""
    register_t1w_once = cache(register_t1w)
    statuses = []
    for scan in scans:
        create_status = partial(ExtractionStatus, scan.participant_id, scan.name)
        try:
            is_cached = _extract_scan(scan, output_directory, options, register_t1w_once)
            status = create_status(is_cached=is_cached)
        except MissingDependencyError:
            raise  # every other scan would fail with the same error
        except CdonbdError as error:
            status = create_status(str(error), is_rejected=True)
        except MemoryError:
            status = create_status(f"Out of memory. {MEMORY_ADVICE}")
        except Exception as error:  # such as a full disk, or a bug in a dependency
            status = create_status(f"{type(error).__name__}: {error}")
        statuses.append(status)
    return statuses


def _extract_scan(scan: Scan, output_directory: Path, options: Options, register: RegisterT1w) -> bool:
    """Write the output files of `scan` unless they are up to date. Return whether they already were."""
    scan.check_files()
    files = ScanFiles(output_directory, scan.participant_id, scan.name)
    input_md5s = [hash_file(path) for path in scan.files]
    settings = serialize_options(options)
    if files.is_up_to_date(input_md5s, settings):
        return True

    files.check_overwrite()
    result = preprocess_run(load_run(scan, options), options, load_atlas(options.atlas), register)
    if result.errors:
        write_text(render_quality_page(result), files.failure_page)
        raise CdonbdError(f"{' '.join(result.errors)} See {files.failure_page.relative_to(output_directory)}.")

    write_text(render_quality_page(result), files.page)
    write_tsv(result.series, files.series)
    # The record is written last: a scan is complete once its record exists and matches the series file.
    record = {
        "generator": "cdonbd",
        "format": FORMAT,
        "version": version("cdonbd"),
        "inputs": [{"file": path.name, "md5": md5} for path, md5 in zip(scan.files, input_md5s, strict=True)],
        **settings,
        **_serialize_result(result),
        "series_md5": hash_file(files.series),
    }
    write_text(json.dumps(record, indent=1), files.record)
    files.failure_page.unlink(missing_ok=True)
    return False


def _serialize_result(result: PreprocessingResult) -> dict[str, Any]:
    return {
        "tr": result.tr,
        "volumes": len(result.series),
        "steps": [step._asdict() for step in result.steps],
        "mean_fd": result.mean_fd,
        "registration": asdict(result.normalized.fit),
        "cautions": result.warnings,  # a key of the stored record: do not rename it
        "coverage": result.coverage.round(4).to_dict(),
    }


def serialize_options(options: Options) -> dict[str, Any]:
    """Convert `options` to record entries: the "method" that a cohort shares, and the non-default overrides."""
    atlas = load_atlas(options.atlas)
    atlas_content = json.dumps([atlas.regions, atlas.spheres, atlas.image and hash_file(atlas.image)])
    values = json.loads(json.dumps(asdict(options)))  # tuples become lists, as in a parsed record
    method = {key: value for key, value in values.items() if key not in PER_SCAN_OVERRIDES}
    method["atlas"] = hashlib.sha256(atlas_content.encode()).hexdigest()
    method["revision"] = REVISION
    overrides = {key: values[key] for key in PER_SCAN_OVERRIDES if values[key] != getattr(Options, key)}
    return {"method": method, "remedies": overrides}  # keys of the stored record: do not rename them


def read_record(path: Path) -> dict[str, Any]:
    """Read the JSON record at `path`. Return an empty dict if it is missing, unsigned or corrupt."""
    try:
        return json.loads(path.read_bytes()) if has_signature(path) else {}
    except ValueError:
        return {}


def has_signature(path: Path) -> bool:
    """Return whether the JSON or HTML file at `path` names cdonbd as its generator."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(300)
    return any(signature in header for signature in _SIGNATURES)


def check_overwrite(path: Path, is_cdonbd_output: bool) -> None:
    """Raise `CdonbdError` if `path` exists and `is_cdonbd_output` is false."""
    if not is_cdonbd_output and (path.exists() or path.is_symlink()):
        raise CdonbdError(
            f"{path} was not written by cdonbd and is not overwritten: move it, or use another directory."
        )


def write_tsv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically, with 8 significant digits, to a file that only its owner can read."""
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, sep="\t", index=False, float_format="%.8g", lineterminator="\n")
