"""Preprocessing of BOLD images into regional time series."""
