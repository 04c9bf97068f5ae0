"""The Numba compilation options and the disk cache that all kernels share."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from voxkin.kernels.helper_functions import build_helper
from voxkin.kernels.kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# `fastmath` lets the compiler reorder sums, so that they vectorize. It also assumes that no value is infinite
# or NaN, which callers must ensure.
OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Logs once why the first run is slow. Loading a kernel from the cache raises no compile event."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        if self.has_logged:
            return
        module_name = compile_event.data["dispatcher"].py_func.__module__
        if module_name.startswith("voxkin."):
            self.has_logged = True
            logging.getLogger(__name__).info("Compiling for this machine, once. It takes some seconds.")

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


def compile_kernel(function: Function) -> Function:
    """Compile `function` to serial machine code that releases the GIL, cached on disk if possible.

    Use plain loops: array expressions, fancy indexing and most NumPy functions take seconds to compile, so
    they belong in a Python caller. Numba's cache only detects edits to a kernel's own file: after editing a
    kernel that other files call, delete `__pycache__`.
    """
    dispatcher = numba.njit(**OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def compile_helper(function: Function) -> Function:
    """Compile `function` as a part of the kernels that call it. Python code can't call the result."""
    return cast(Function, build_helper(function, OPTIONS))
