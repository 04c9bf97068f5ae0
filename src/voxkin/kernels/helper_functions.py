"""Functions that are compiled only as a part of the kernels that call them.

With `numba.njit`, LLVM optimizes a function and generates its machine code, and does both again at each level
of callers. Here it does so once, in the kernel.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that other libraries link, and that never becomes machine code by itself."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def build_helper(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return what a kernel calls in place of `function`. `options` are those of `numba.njit`."""

    @cache
    def compile_to_ir(argument_types: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(flags, options | {"nopython": True, "no_cpython_wrapper": True})
        flags.no_compile = True
        context = cpu_target.target_context
        library = _LinkOnlyLibrary(context.codegen(), function.__name__)
        return compiler.compile_extra(
            cpu_target.typing_context, context, function, argument_types, None, flags, {}, library
        )

    def resolve_call(_typing: Any, *argument_types: Any) -> Any:
        result = compile_to_ir(argument_types)

        def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([result.library])
            values = cgutils.unpack_tuple(builder, arguments[0])
            return context.call_internal(builder, result.fndesc, result.signature, values)

        return result.signature.return_type(types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(resolve_call)
