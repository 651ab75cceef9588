"""Compiles functions for C to call, and keeps their code on disk."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, register_jitable

from prefixattn import counts
from prefixattn.loading import loading

from ... import checksum_rule
from ...attention import records
from . import target
from .seals import Seal

Function = TypeVar("Function", bound=Callable)

_log = logging.getLogger("prefixattn")
llvmlite.binding.initialize_native_asmparser()


@functools.cache
def _fingerprint() -> str:
    """Of all that the code depends on. Numba's own check would miss a change in a file that a function imports."""
    folder = Path(__file__).parents[1]
    borrowed = [Path(module.__file__) for module in (counts, records, checksum_rule) if module.__file__]
    sources = [path.read_bytes() for path in (*sorted(folder.rglob("*.py")), *borrowed)]
    machine = repr((numba.__version__, target.TRIPLE, target.NAME, target.FEATURES)).encode()
    return hashlib.sha256(b"".join([*sources, machine])).hexdigest()[:16]


@functools.cache
def _say_once(message: str) -> None:
    _log.warning(message)


class _Notice(event.Listener):
    """Numba tells its listeners of a compilation, and not of a load from disk."""

    def on_start(self, _: Any) -> None:
        _say_once("prefixattn is compiling its CPU kernels. Later runs will load them from disk.")

    def on_end(self, _: Any) -> None:
        pass


_loaded: list[Any] = []  # their code lives as long as they do
_apart: list[Callable[[], object]] = []


def compile_for_c(name: str, function: Callable, signature: Any) -> Any:
    """Numba's `CFunc`, loaded from disk if it is there."""
    function.__qualname__ = f"{name}_{_fingerprint()}"  # which names the files
    compile_function = functools.partial(numba.cfunc, signature, error_model="numpy")
    with loading, event.install_listener("numba:run_pass", _Notice()):
        try:
            seal = Seal(FunctionCache(function).cache_path, function.__qualname__)
            if not (is_whole := seal.is_whole()):
                seal.discard_files()
            compiled = compile_function(cache=True)(function)
            if not is_whole:
                seal.renew()
        except (RuntimeError, OSError):  # no folder can be written, or its disk is full
            _say_once(
                "prefixattn cannot keep its CPU kernels on disk. Set NUMBA_CACHE_DIR to a folder that it may write."
            )
            compiled = compile_function()(function)
    _loaded.append(compiled)
    return compiled


def _numba_type(annotation: type) -> types.Type:
    if issubclass(annotation, tuple):
        return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)  # type: ignore[attr-defined]
    return {int: types.int64, bool: types.boolean, float: types.float64}[annotation]


def compiled_apart(function: Function) -> Function:
    """For a large function that returns nothing. Numba would compile it again inside each caller, at every depth.

    Its annotations give its signature. Callers find it by name, so `load_shared_functions` must come before them.
    """
    hints = get_type_hints(function)
    signature = types.void(*(_numba_type(kind) for name, kind in hints.items() if name != "return"))
    name, symbol = function.__name__, f"{function.__module__}.{function.__name__}"

    @_apart.append
    @functools.cache
    def load() -> None:
        llvmlite.binding.add_symbol(symbol, compile_for_c(name, function, signature).address)

    @intrinsic
    def call(_: Any, arguments: Any) -> tuple:
        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
            given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, signature.args, strict=True)
            cast = [context.cast(builder, *each) for each in given]
            kind = ir.FunctionType(cgutils.voidptr_t, [value.type for value in cast])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), cast)

        return types.void(arguments), lower

    def caller(*arguments: Any) -> None:
        call(arguments)

    caller.__qualname__ = f"call_{name}"
    return register_jitable(forceinline=True)(caller)


def load_shared_functions() -> None:
    """Those that are `compiled_apart`, in the order of their definitions."""
    with loading:
        for load in _apart:
            load()
