"""Folds, metrics, confidence intervals, covariate adjustment and permutation tests, for any method and cohort."""
