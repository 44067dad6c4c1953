"""Options of the preprocessing pipeline."""

from dataclasses import dataclass
from math import inf

from cdonbd_lib._utils.errors import CdonbdError

PER_SCAN_OVERRIDES = ("tr", "ignore_t1w", "accept_registration", "min_coverage")
MIN_TR_SECONDS = 0.05
MAX_TR_SECONDS = 15  # a larger value is in milliseconds


@dataclass(frozen=True)
class Options:
    """Preprocessing options. The defaults are those of the paper (section 3.1)."""

    # The field names are keys of the stored extracted-series record, under "method" and "remedies". Do not rename them.

    # Method parameters, which all scans of a cohort must share.
    atlas: str = "aal90"
    drop: int = 10
    voxel_mm: float = 4.0
    fwhm_mm: float = 4.0
    band_hz: tuple[float, float] = (0.01, 0.25)  # as in DPABI, an upper limit of 0 means none
    nuisance: tuple[str, ...] = ()

    # Per-scan overrides.
    tr: float | None = None
    ignore_t1w: bool = False
    accept_registration: bool = False
    min_coverage: float = 0.1

    def __post_init__(self) -> None:
        if self.drop < 0:
            raise CdonbdError(f"--drop must be >= 0, got {self.drop}.")
        if not 1 <= self.voxel_mm <= 8:
            raise CdonbdError(f"--voxel-mm must be from 1 to 8, got {self.voxel_mm}.")
        if not 0 <= self.fwhm_mm <= 20:
            raise CdonbdError(f"--fwhm-mm must be from 0 to 20, got {self.fwhm_mm}.")
        low_hz, high_hz = self.band_hz
        if not 0 <= low_hz < (high_hz or inf) or high_hz == inf:
            raise CdonbdError(f"--band-hz must be finite with 0 <= LOW < HIGH, or HIGH = 0, got {self.band_hz}.")
        if self.tr is not None and not MIN_TR_SECONDS <= self.tr <= MAX_TR_SECONDS:
            raise CdonbdError(f"--tr must be from {MIN_TR_SECONDS} to {MAX_TR_SECONDS} seconds, got {self.tr}.")
        if not 0 < self.min_coverage <= 1:
            raise CdonbdError(f"--min-coverage must be > 0 and <= 1, got {self.min_coverage}.")
