"""Parsing and validation of a user's participants table and scan files. `load` has the entry points.

Table: `sheets` splits a file into cells, `participants` detects the header row, and `columns` identifies and parses
the columns. `patterns` matches scan files to subjects if the table has no file column.

Scan: `formats` reads a file into a `LabeledArray`, using `text` for text files. `scans` orients the array and aligns
it to the atlas with `axes`, validates it as time series or a matrix with `checks`, and computes the connectome.

Cohort: `assemble` collects all problems, including those from `duplicates`, and builds the cohort. `features`
attaches tabular features.
"""
