"""Metadata of the built-in cohorts, parsed from `data_manifest/`.

This module has no slow imports, so that `--help` stays fast.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.storage import get_resource_path

MAX_CONNECTIONS = 4


@dataclass(frozen=True)
class Manifest:
    """The contents of one file in `data_manifest/`. Fields other than `name` and `files` are its TOML keys."""

    name: str
    title: str
    licence: str
    citation: str
    caveats: str
    files: dict[str, str] = field(repr=False)  # URL -> checksum
    label: str = ""  # display name in pages and figures
    study: str = ""  # the study that recruited the subjects
    rank: int = 0  # by similarity to the paper's data, from 1; 0 for a manifest that is not a cohort
    differs: str = ""  # how the cohort differs from the paper's data
    default: bool = False  # included in a report if no cohort is specified
    simulated: bool = False
    coarse: bool = False  # too few regions to test a claim about 90 regions
    from_images: bool = False  # built by `cdonbd fetch NAME`
    centres: dict[str, list[float]] = field(default_factory=dict, repr=False)  # region -> MNI coordinates in mm
    loader: str = ""  # "module:function"; empty if `from_images`, and for ABIDE
    derivative: str = ""  # for ABIDE: nilearn's name of the atlas's time series
    n_regions: int = 0  # for ABIDE: the leading columns of a file that are regions
    megabytes: int = 0  # for ABIDE: the size of the download

    def get_url(self, suffix: str) -> str:
        """Return the only URL whose path ends with `suffix`."""
        (url,) = (url for url in self.files if url.endswith("/" + quote(suffix)))
        return url

    def fetch(self, suffix: str) -> Path:
        """Return a local copy of the file whose URL ends with `suffix`."""
        return self._fetch_url(self.get_url(suffix))

    def fetch_all(self, urls: Sequence[str]) -> list[Path]:
        """Return a local copy of each of `urls`, downloading them concurrently."""
        from cdonbd_lib._utils.parallel import parallel_map

        # Fetch the first URL alone, so that a missing network causes one failure instead of one per file.
        first = [self._fetch_url(url) for url in urls[:1]]
        return [*first, *parallel_map(self._fetch_url, urls[1:], MAX_CONNECTIONS, self.name, threads=True)]

    def _fetch_url(self, url: str) -> Path:
        from cdonbd_lib.datasets.download import fetch

        return fetch(url, self.files[url])


def read_manifest(name: str) -> Manifest:
    """Return the manifest of `data_manifest/<name>.toml`."""
    if name not in MANIFESTS:
        raise CdonbdError(f"Unknown manifest {name!r}.")
    return MANIFESTS[name]


def get_cohort_label(name: str) -> str:
    """Return the display name of a built-in cohort, or `name` itself for any other cohort."""
    return MANIFESTS[name].label if name in COHORTS else name


def expand_cohort_names(names: Sequence[str]) -> list[str]:
    """Return the built-in cohorts in `names`, in the order of `COHORTS`, with `COHORT_GROUPS` expanded."""
    expanded = {member for name in names for member in COHORT_GROUPS.get(name, [name])}
    if unknown := expanded - set(COHORTS):
        raise CdonbdError(f"Unknown cohort {min(unknown)!r}; expected one of {', '.join([*COHORTS, *COHORT_GROUPS])}.")
    return sorted(expanded, key=COHORTS.index)


def _parse_manifest(file: Path) -> Manifest:
    entries = tomllib.loads(file.read_text("utf-8"))
    files = {
        f"{source['url']}/{quote(path)}": f"sha256:{digest}"
        for source in entries.pop("sources", [])
        for path, digest in source["sha256"].items()
    }
    entries |= {key: " ".join(value.split()) for key, value in entries.items() if isinstance(value, str)}
    return Manifest(file.stem, files=files, **entries)


_UNSORTED = [
    _parse_manifest(file) for file in get_resource_path("data_manifest").glob("*.toml") if file.stem != "paper"
]
MANIFESTS = {manifest.name: manifest for manifest in sorted(_UNSORTED, key=lambda manifest: manifest.rank)}
DEFAULT_COHORTS = tuple(name for name, manifest in MANIFESTS.items() if manifest.default)
IMAGE_COHORTS = tuple(name for name, manifest in MANIFESTS.items() if manifest.from_images)
ABIDE_COHORTS = tuple(name for name, manifest in MANIFESTS.items() if manifest.derivative)
COHORTS = (*DEFAULT_COHORTS, *IMAGE_COHORTS, *ABIDE_COHORTS)
COHORT_GROUPS = {
    "all": tuple(name for name in DEFAULT_COHORTS if not MANIFESTS[name].simulated),
    "abide": ABIDE_COHORTS,
}
