"""Numba's dispatcher and cache, without the work that our kernels do not need.

Numba treats every function that a kernel calls as a kernel too, even `max` and `np.zeros`. It optimises each,
makes machine code of it, and gives ours wrappers for Python and C. The caller then links in the callee's LLVM
code and does all that again. Here only a function that Python calls is optimised and made into machine code.

These classes override private methods. Should Numba rename one, its own way applies again, and
`tests/kernels/test_compiler.py` fails.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from glob import escape
from pathlib import Path
from time import monotonic, sleep
from typing import Any, TextIO

from llvmlite import binding as llvm
from numba import types
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.targetconfig import ConfigStack

_PATIENCE = 60  # seconds, after which the other process is taken to be suspended


class Kernel(CPUDispatcher):
    """A function that Python may call. Other kernels call a copy of it that has no wrapper."""

    @cached_property
    def _callee(self) -> "_Callee":
        options = self.targetoptions | {"no_cpython_wrapper": True}
        return _Callee(self.py_func, targetoptions=options)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._callee)

    def compile(self, signature: Any) -> Any:
        """If another process is compiling the function, its result is awaited and loaded."""
        turn = self._cache.turn(_PATIENCE) if isinstance(self._cache, SharedCache) else nullcontext()
        with global_compiler_lock, turn, _without_collection(), _own_libraries(self.targetctx):
            return super().compile(signature)


class _Callee(CPUDispatcher):
    def get_call_template(self, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Numba would compile the function again for each constant that it is given."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)


@contextmanager
def _without_collection() -> Iterator[None]:
    """A compilation makes millions of objects, and each full collection would walk all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _own_libraries(context: Any) -> Iterator[None]:
    """The compiler's lock must be held, so that no other package's function gets one."""
    codegen = context.codegen()
    previous = vars(codegen).get("_library_class", JITCodeLibrary)
    rtsys.initialize(context)  # it is a library too
    codegen._library_class = _Library
    try:
        yield
    finally:
        codegen._library_class = previous


class _Library(JITCodeLibrary):
    """The LLVM code of one function. That of a callee is only kept for its callers to link."""

    _is_callee = False
    _for_callers: Any = None

    def add_ir_module(self, module: Any) -> None:
        compilations = ConfigStack()
        self._is_callee = len(compilations) > 1 and compilations.top().no_cpython_wrapper
        if not (self._is_callee and module.name == "cfunc_wrapper"):
            super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        if not self._is_callee:
            super()._optimize_final_module()
            return
        self._for_callers = self._final_module.clone()
        for function in self._for_callers.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        # Numba still needs the address of one variable, so the functions alone are dropped.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "internal"
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._final_module, self.codegen._pass_builder())

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        return self._for_callers or super()._get_module_for_linking()


class SharedCache(FunctionCache):
    """A cache that processes fill in turns. One that is full or damaged only costs a compilation."""

    included: tuple[str, ...] = ()  # digests of other files

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return *super()._index_key(signature, codegen), *self.included

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own would first import all that it can compile, which takes longer than the loading."""
        try:
            return self._load_overload(signature, context)
        except Exception:  # a damaged entry can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            # Numba writes the index first. If the process then ends, that must not name outdated code.
            if not self._cache_file._load_index():
                for file in Path(self.cache_path).glob(f"{escape(self._impl.filename_base)}.*.nbc"):
                    file.unlink()
            super().save_overload(signature, compiled)

    def holds(self, signature: Any, context: Any) -> bool:
        return self._index_key(signature, context.codegen()) in self._cache_file._load_index()

    @contextmanager
    def turn(self, patience: float) -> Iterator[bool]:
        """Wait up to so many seconds until no other process has the function, and yield whether none has."""
        deadline = monotonic() + patience
        with ExitStack() as held:
            is_free = True
            with suppress(ImportError, OSError):  # some systems have no locks
                file = held.enter_context(
                    open(Path(self.cache_path, f"{self._impl.filename_base}.lock"), "a")
                )
                while not (is_free := _takes_lock(file)) and monotonic() < deadline:
                    sleep(0.02)
            yield is_free


def _takes_lock(file: TextIO) -> bool:
    """The lock ends as the file is closed. Unlike one of `flock`, a forked process does not inherit it."""
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
