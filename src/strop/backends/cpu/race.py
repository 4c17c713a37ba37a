"""Whether a short program is quicker on one thread or on its team.

No model of the machine can tell. It depends on which cores the threads get, on what else runs, and on whether calls
come often enough to keep the workers awake. Both ways give the same bits, so they are simply timed now and then.
"""

import math
from statistics import median

# A program of more cycles than this always gains from its team.
RACING_CYCLES = 8_000_000

_LAPS = 6  # timed calls each way; the first two only warm the caches and wake the workers
_FIRST_REST, _LONGEST_REST = 64, 2048  # calls between races
_ALARM = 20  # a call this many times slower than usual may mean that a worker has lost its processor


class Race:
    def __init__(self, team: int) -> None:
        self.threads = team  # for the next call
        self.quiet = 0  # how many more calls need not be recorded; the caller counts it down,
        self.alarm = math.inf  # but records one that takes longer than this
        self._team, self._rest = team, _FIRST_REST
        self._laps: list[float] = []

    def record(self, seconds: float) -> None:
        self.quiet = 0
        self._laps.append(seconds)
        if len(self._laps) == _LAPS:
            self._swap()
        elif len(self._laps) == 2 * _LAPS:
            holder, challenger = median(self._laps[2:_LAPS]), median(self._laps[_LAPS + 2 :])
            self._rest = _FIRST_REST if challenger < holder else min(2 * self._rest, _LONGEST_REST)
            if challenger >= holder:
                self._swap()
            self._laps, self.quiet = [], self._rest
            self.alarm = _ALARM * min(holder, challenger) if self.threads > 1 else math.inf

    def _swap(self) -> None:
        self.threads = self._team if self.threads == 1 else 1
