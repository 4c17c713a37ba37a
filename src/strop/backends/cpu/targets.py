"""The processors that the one generator serves. They are told apart by features, never by name."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

from strop.errors import StropError
from strop.system.cpus import processor_features


class Target(NamedTuple):
    name: str
    triple: str
    features: str  # what LLVM may use; the processor must have them all
    vector_bytes: int
    registers: int
    masks: bool  # whether part of a vector can be loaded or stored in one instruction
    spare: int  # registers that a tile must leave for broadcasts and products; LLVM spills from an exact fit
    dots: tuple[str, ...] = ()  # its dot-product instructions

    def extended(self, name: str, feature: str, dot: str) -> Target:
        return self._replace(name=name, features=f"{self.features} {feature}", dots=(*self.dots, dot))

    def has(self, feature: str) -> bool:
        return feature in self.features.split()

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

_PAIRS = ("dot_s16_s16",)
_AVX512 = Target("avx512", _X86, "avx512f avx512vl avx512bw avx512dq avx2 fma f16c", 64, 32, True, 1, _PAIRS)
_VNNI = _AVX512.extended("avx512-vnni", "avx512vnni", "dot_u8_s8")
_NEON = Target("neon", _ARM, "neon", 16, 32, masks=False, spare=4)

# Best first.
TARGETS = (
    _VNNI.extended("avx512-bf16", "avx512bf16", "dot_bf16"),
    _VNNI,
    _AVX512,
    Target("avx2", _X86, "avx2 fma f16c", 32, 16, masks=True, spare=2, dots=_PAIRS),
    Target("sse", _X86, "sse4.1 sse4.2", 16, 16, masks=False, spare=2, dots=_PAIRS),
    _NEON.extended("neon-dot", "dotprod", "dot_s8_s8"),
    _NEON,
)


@cache
def usable_targets() -> tuple[Target, ...]:
    return tuple(target for target in TARGETS if processor_features().issuperset(target.features.split()))


def choose_target() -> Target:
    """The best that this processor runs, or the one that STROP_TARGET names."""
    wanted = os.environ.get("STROP_TARGET", "").lower()
    for target in usable_targets():
        if wanted in ("", target.name):
            return target
    choices = ", ".join(target.name for target in usable_targets()) or "none of Strop's targets"
    raise StropError(
        f"This processor cannot run {wanted or 'generated'} code; it runs {choices}.",
        remedy="Unset STROP_TARGET." if wanted else "Pass backends=['reference'].",
    )
