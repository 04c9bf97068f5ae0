"""Speaker verification: enroll a speaker, then decide whether a recording is of that speaker."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so `voxkin --help` does not load NumPy or Numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
