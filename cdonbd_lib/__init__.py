"""CDON-BD (Liang et al. 2024), evaluated leak-free, on the paper's studies or on your cohort."""

import lazy_loader

__version__ = "0.5.1"

# __init__.pyi lists the public names. Each is imported on first use, so that the command line starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
