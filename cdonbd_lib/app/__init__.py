"""The application for a user's own cohort: analyze, validate, predict and preprocess."""
