"""Valid values of the options `layout` and `values`. This module has no imports, so that `--help` is fast."""

TIME_FIRST = "time-by-regions"
REGIONS_FIRST = "regions-by-time"
LAYOUTS = ("auto", TIME_FIRST, REGIONS_FIRST)
VALUES = ("auto", "series", "r", "z")
