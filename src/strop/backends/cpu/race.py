"""Whether a short program is quicker on one thread or on its team.

No model of the machine can tell. It depends on which cores the threads get, on what else runs, and on whether calls
come often enough to keep the workers awake. Both ways give the same bits, so they are simply timed now and then.
"""

_LAPS = 6  # timed calls each way; the first few only warm the caches and wake the workers
_FIRST_REST, _LONGEST_REST = 64, 2048  # calls between races
_LONG_SECONDS = 2e-3  # a program that takes this long always gains from its team


class Race:
    def __init__(self, team: int) -> None:
        self.threads = team  # for the next call
        self.quiet = 0  # how many more calls go untimed; the caller counts it down
        self._team, self._rest = team, _FIRST_REST
        self._laps: list[float] = []

    def record(self, seconds: float) -> None:
        self._laps.append(seconds)
        if len(self._laps) % _LAPS:
            return
        holder, challenger = min(self._laps[:_LAPS]), min(self._laps[-_LAPS:])
        if len(self._laps) == _LAPS and (self.threads == 1 or holder < _LONG_SECONDS):
            self._swap()
            return
        if challenger < holder:
            self._rest = _FIRST_REST
        else:
            self._rest = min(2 * self._rest, _LONGEST_REST)
            if len(self._laps) > _LAPS:
                self._swap()
        self._laps, self.quiet = [], self._rest

    def _swap(self) -> None:
        self.threads = self._team if self.threads == 1 else 1
