"""Numba's compiler, less the two preliminary rounds of optimisation that it gives LLVM.

The full round that follows them does the same work, so they only lengthen a first run.

Like `kernel_cache`, this uses parts of Numba that are not its public interface.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class KernelCompiler(Compiler):  # type: ignore[misc]
    """A `pipeline_class` for `numba.njit`."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)
