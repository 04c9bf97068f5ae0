"""A fast import of SciPy's BLAS, which `np.dot` calls in a kernel."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

BLAS_PACKAGE_NAME = "scipy.linalg"
BLAS_MODULE_NAME = f"{BLAS_PACKAGE_NAME}.cython_blas"


def preload_blas() -> None:
    """Import the BLAS without its package, which imports most of NumPy too and takes 0.2 s.

    Only Voxkin's own processes call this, because the module then never becomes an attribute of the package.
    """
    if BLAS_MODULE_NAME in sys.modules:
        return
    package_spec: Any = find_spec(BLAS_PACKAGE_NAME)
    spec: Any = PathFinder.find_spec(BLAS_MODULE_NAME, package_spec.submodule_search_locations)
    sys.modules[BLAS_MODULE_NAME] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[BLAS_MODULE_NAME])
