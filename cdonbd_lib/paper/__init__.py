"""The paper's reported values, claims and verdicts, and the notebooks' configuration."""
