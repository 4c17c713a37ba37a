"""What a run of the benchmarks finds."""

from dataclasses import dataclass, field

from benchmarks.jobs import STROP_SIDES

OURS = [side.name for side in STROP_SIDES]

# The largest relative difference from the reference side, in a loss or in an output's norm, that counts as agreement.
TOLERANCE = 1e-4

Figures = dict[str, float]


@dataclass
class Result:
    """One workload's figures, by the name of the side."""

    name: str
    suite: str
    batch: int
    tolerance: float = TOLERANCE
    sides: dict[str, Figures] = field(default_factory=dict)
    crash: str | None = None

    def problems(self) -> list[str]:
        if self.crash:
            return [self.crash]
        return [
            f"{side} differs from the reference by {figures['error']:.1e}, over the limit of {self.tolerance:.0e}"
            for side, figures in self.sides.items()
            if side in OURS and not figures["error"] <= self.tolerance  # Written this way round so that NaN fails.
        ]
