"""Put one of LLVM's object files into this process's memory.

LLVM has a linker of its own, but loading LLVM costs 60 MB, which is more than all else that a small model needs. With
this one, a process that finds its kernels in the cache never loads LLVM. Kernels need little: code, read-only
constants, and calls into the C library.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from strop.system.code import ExecutableMemory, library_function

_SYMBOLS, _RELOCATIONS, _IN_MEMORY = 2, 4, 2  # ELF's SHT_SYMTAB, SHT_RELA and SHF_ALLOC
_X86_64 = 62
_STUB_BYTES = 16


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _low_bits(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | (target & 0xFFF) >> scale << 10


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


# By ELF relocation number: the new 32-bit word, from the old one, the target's offset and the word's own.
_FIXES: dict[int, Callable[[int, int, int], int]] = {
    **dict.fromkeys((2, 4), lambda word, target, place: target - place),  # x86-64: PC32, PLT32
    275: _page,  # AArch64: ADR_PREL_PG_HI21
    **{number: _low_bits(scale) for number, scale in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()},
    **dict.fromkeys((282, 283), lambda word, target, place: word | (target - place) >> 2 & 0x3FFFFFF),  # JUMP26, CALL26
}


class Code:
    """Loaded functions. They stay in memory for as long as this object lives."""

    def __init__(self, image: bytes) -> None:
        (machine,) = struct.unpack_from("<H", image, 18)
        (table,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
        sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", image, table + 64 * at)) for at in range(count)]

        def contents(section: _Section) -> bytes:
            return image[section.offset : section.offset + section.size]

        linked, starts = bytearray(), {}
        for number, section in enumerate(sections):
            if section.flags & _IN_MEMORY:
                linked += bytes(-len(linked) % max(section.alignment, 1))
                starts[number] = len(linked)
                linked += contents(section)

        symbols = next(section for section in sections if section.kind == _SYMBOLS)
        names, places = contents(sections[symbols.link]), []
        for at, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents(symbols)):
            name = names[at : names.index(0, at)].decode()
            if name and not home:
                linked += bytes(-len(linked) % _STUB_BYTES)
                value = len(linked)
                linked += _jump_to(library_function(name), machine)
            places.append((name, starts.get(home, 0) + value))

        for section in sections:
            if section.kind == _RELOCATIONS and section.info in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                    place = starts[section.info] + offset
                    word = _FIXES[kind](struct.unpack_from("<I", linked, place)[0], places[symbol][1] + addend, place)
                    struct.pack_into("<I", linked, place, word & 0xFFFFFFFF)

        self._memory = ExecutableMemory(bytes(linked))
        self.addresses = {name: self._memory.address + place for name, place in places}


def _jump_to(address: int, machine: int) -> bytes:
    """A library may lie further away than a call can reach, so calls go through this."""
    if machine == _X86_64:
        return struct.pack("<BBIxxQ", 0xFF, 0x25, 2, address)  # jmp [rip + 2]
    return struct.pack("<IIQ", 0x58000050, 0xD61F0200, address)  # ldr x16, [pc + 8]; br x16
