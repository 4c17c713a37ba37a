"""From a generator and its arguments to machine code in this process, by way of the disk cache."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from strop.backends.cpu.builder import Builder
from strop.backends.cpu.cache import KernelCache
from strop.backends.cpu.linker import Code
from strop.backends.cpu.targets import Target
from strop.system.usage import drop_library_code, trim_heap

# LLVM is not re-entrant, and a child must not be forked in the middle of a call into it.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_SHAPING = ("compiler/steps", "graph/reduction", "graph/types", "system/paging", "system/threads")

_compiled = [0]
_loaded: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


def load(target: Target, generate: Callable[..., None], *arguments: Hashable) -> Code:
    """The functions that `generate(builder, *arguments)` defines."""
    recipe = (target, generate.__name__, arguments)
    with _lock:
        code = _loaded.get(recipe)
        if code is None:
            key = hashlib.sha256(repr((_generator_version(), recipe)).encode()).hexdigest()
            disk = _disk(os.environ.get("STROP_CACHE"))
            image = disk.get(key)
            if image is None:
                builder = Builder(target)
                generate(builder, *arguments)
                image = compile_module(builder)
                disk.put(key, image)
                _compiled[0] += 1
            code = _loaded[recipe] = Code(image)
        return code


@contextmanager
def session() -> Iterator[None]:
    """If anything is compiled inside, LLVM's pages are given back at the end, before a run needs its own."""
    before = _compiled[0]
    yield
    if _compiled[0] != before:
        drop_library_code("libllvmlite")
        trim_heap()


def compiler_memory() -> tuple[int, int]:
    """What loading LLVM leaves resident, and what its code and work take besides. Both are as measured, rounded up."""
    return 0 if _compiled[0] else 36 << 20, 60 << 20


def compile_module(builder: Builder) -> bytes:
    """An object file. Only this needs LLVM."""
    import llvmlite.binding as llvm

    with llvm.create_context() as context, llvm.parse_assembly(str(builder), context) as module:
        module.verify()
        return bytes(_machine(builder.target).emit_object(module))


@cache
def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor, features = "x86-64" if target.is_x86 else "generic", ",".join("+" + x for x in target.features.split())
    return llvm.Target.from_triple(target.triple).create_target_machine(processor, features, 2, "pic", "small")


@cache
def _disk(setting: str | None) -> KernelCache:
    return KernelCache(setting)


@cache
def _generator_version() -> str:
    """Changes with LLVM (each llvmlite brings its own), Python's object layout, and any source that shapes code."""
    package = Path(__file__).parents[2]
    sources = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *sorted(package.glob("backends/formulas/*.py")),
        *(package / f"{name}.py" for name in _SHAPING),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {llvmlite.__version__} {object.__basicsize__} {tuple.__basicsize__}"
