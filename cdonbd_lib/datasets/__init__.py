"""The Cohort and Atlas types, and the public and simulated data sets."""
