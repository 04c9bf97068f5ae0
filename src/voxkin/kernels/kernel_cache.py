"""Numba's disk cache, without the work that only compilation needs. That is most of the time of a load."""

from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import _nrt_python


@cache
def _register_runtime_symbols() -> None:
    """Do what `rtsys.initialize` does, except compile the functions that cached kernels already contain."""
    for name, address in _nrt_python.c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _build_empty_bitcode() -> Any:
    return llvm.parse_assembly("").as_bitcode()


class _KernelSerializer(CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, compile_result: Any) -> Any:
        """Omit the empty environments of Numba's own functions, because loading one imports its module."""
        *fields, environments = super().reduce(compile_result)
        required_environments = tuple(
            environment
            for environment in environments
            if environment.consts or not environment.globals["__name__"].startswith("numba.")
        )
        return *fields, required_environments

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        """Load the object code, and parse the bitcode only if a kernel that calls this one is compiled."""
        (name, kind, (object_code, bitcode)), descriptor, *fields = payload
        # Numba would read these names from the bitcode.
        symbol_names = {descriptor.llvm_func_name, descriptor.llvm_cpython_wrapper_name}
        target_context.codegen()._engine._defined_symbols.update(symbol_names)
        library_state = (name, kind, (object_code, _build_empty_bitcode()))
        compile_result = super().rebuild(target_context, (library_state, descriptor, *fields))
        compile_result.library._get_module_for_linking = cache(partial(llvm.parse_bitcode, bitcode))
        return compile_result


class KernelCache(FunctionCache):  # type: ignore[misc]
    _impl_class = _KernelSerializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load machine code without `target_context.refresh`, which sets up the compiler in 0.2 s."""
        _register_runtime_symbols()
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)
