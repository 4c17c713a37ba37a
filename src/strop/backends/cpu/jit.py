"""From a generator and its arguments to machine code in this process, by way of the disk cache."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from strop.backends.cpu.builder import Builder
from strop.backends.cpu.cache import KernelCache
from strop.backends.cpu.targets import Target

# LLVM is not re-entrant, and a child must not be forked in the middle of a call into it.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_numbers = itertools.count()


class Code:
    """Loaded functions. They stay in memory for as long as this object lives."""

    def __init__(self, library: Any, names: Sequence[str]) -> None:
        self._library = library
        self.addresses: dict[str, int] = {name: library[name] for name in names}


_loaded: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


def load(
    target: Target, generate: Callable[..., None], *arguments: Hashable, names: Sequence[str] = ("kernel",)
) -> Code:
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
            library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
            for name in names:
                library.export_symbol(name)
            code = _loaded[recipe] = Code(library.link(_linker(target), f"strop{next(_numbers)}"), names)
        return code


def compile_module(builder: Builder) -> bytes:
    with llvm.parse_assembly(str(builder)) as module:
        module.verify()
        return bytes(machine(builder.target).emit_object(module))


@cache
def machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join("+" + name for name in target.features.split())
    return llvm.Target.from_triple(target.triple).create_target_machine(
        "generic" if not target.is_x86 else "x86-64", features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker(target: Target) -> Any:
    linker = llvm.create_lljit_compiler(machine(target), use_jit_link=True)
    linker._owned = True  # never freed: workers may still be spinning in its code while Python shuts down
    return linker


@cache
def _disk(setting: str | None) -> KernelCache:
    return KernelCache()


@cache
def _generator_version() -> str:
    """Changes with LLVM, with Python's object layout, and with any source that shapes the code."""
    package = Path(__file__).parents[2]
    sources = [
        *sorted(Path(__file__).parent.glob("*.py")),
        package / "compiler/steps.py",
        package / "graph/reduction.py",
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {llvm.llvm_version_info} {object.__basicsize__} {tuple.__basicsize__}"
