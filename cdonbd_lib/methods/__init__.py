"""Spectral and Fused CDON, the baselines, and adaptations of the paper's comparison methods."""
