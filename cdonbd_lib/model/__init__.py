"""Eqs. 1-12 of the paper, with one module per step."""
