"""Extraction of time series from a whole data set, for `cdonbd preprocess` and `cdonbd fetch`."""
