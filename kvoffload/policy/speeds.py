"""Estimates of how long an engine takes to prefill, and a tier to load, from what they were seen to do."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

LONG_STEP_TOKENS = 128  # shorter steps measure the cost of a step, not of a token
SAMPLES_TO_JUDGE = 3  # one slow load is noise
_STEPS_KEPT = 5  # of each size
_STEPS_BETWEEN_FITS = 64  # short ones of a familiar size
_FAR_SMALLER = 8


class Prefill(NamedTuple):
    """A step takes `step` seconds, `token` for each token, and `pair` for each earlier token that one attends to."""

    step: float
    token: float
    pair: float = 0.0
    longest_context: float = 0.0  # that was seen, beyond which `pair` is not trusted

    def seconds(self, start: int, stop: int) -> float:
        """What these tokens of a prompt add to steps that run anyway."""
        return max(0, stop - start) * (self.token + self.pair * min((start + stop) / 2, self.longest_context))


class Step(NamedTuple):
    """The prompt tokens that a step computed, the pairs in their attention, and its time."""

    tokens: int
    pairs: float
    seconds: float
    seen: int = 1  # how many like it this one stands for

    @property
    def size(self) -> tuple[int, int]:
        return self.tokens.bit_length(), int(self.pairs / max(1, self.tokens)).bit_length() // 2


class PrefillSpeed:
    """Keeps the last steps of each size, so that a few long ones count beside any number of short ones."""

    def __init__(self, remembered: Iterable[Step] = ()) -> None:
        """An earlier engine's `typical_steps` serve until this one's own suffice."""
        self._remembered = {step.size: step for step in remembered if min(step) >= 0 < step.seconds * step.seen}
        self._steps: dict[tuple[int, int], deque[Step]] = {}
        self._first: Step | None = None  # it compiles and allocates, so it serves only until there is another
        self._unfitted = _STEPS_BETWEEN_FITS
        self._fit: Prefill | None = None
        self._is_known = self._is_own = False

    def add(self, tokens: int, pairs: float, seconds: float) -> None:
        step = Step(tokens, pairs, max(seconds, 1e-6))
        is_familiar = len(self._steps.get(step.size, ())) > 2
        self._unfitted += (8 if _is_long(step) else 1) if is_familiar else _STEPS_BETWEEN_FITS
        if self._first is None:
            self._first = step
        else:
            self._steps.setdefault(step.size, deque(maxlen=_STEPS_KEPT)).append(step)

    @property
    def is_known(self) -> bool:
        """Whether long steps were seen more than once, and beside shorter ones that tell a step's own cost."""
        return self.estimate() is not None and self._is_known

    @property
    def is_own(self) -> bool:
        """Whether it is known from this engine alone."""
        return self.estimate() is not None and self._is_own

    def estimate(self) -> Prefill | None:
        if self._unfitted >= _STEPS_BETWEEN_FITS:
            self._unfitted, self._is_own = 0, _suffice(self._own_steps().values())
            steps = self.typical_steps()
            self._is_known, self._fit = _suffice(steps), _fitted(steps)
        return self._fit

    def typical_steps(self) -> list[Step]:
        """One of each size."""
        earlier = {} if self._is_own else self._remembered
        own = {
            size: step._replace(seen=max(step.seen, earlier.get(size, step).seen))
            for size, step in self._own_steps().items()
        }
        steps = list((earlier | own).values())
        return steps if any(map(_is_long, steps)) or not self._first else [*steps, self._first]

    def _own_steps(self) -> dict[tuple[int, int], Step]:
        """The median of each size, or the faster of the middle two: whatever disturbs a step makes it slower."""
        ranked = {
            size: sorted(steps, key=lambda it: it.seconds / max(1, it.tokens)) for size, steps in self._steps.items()
        }
        return {size: steps[(len(steps) - 1) // 2]._replace(seen=len(steps)) for size, steps in ranked.items()}


def _is_long(step: Step) -> bool:
    return step.tokens >= LONG_STEP_TOKENS


def _suffice(steps: Collection[Step]) -> bool:
    sizes = [step.tokens for step in steps]
    return sum(step.seen for step in steps if _is_long(step)) >= 2 and max(sizes) >= 3 * min(sizes)


def _fitted(steps: Sequence[Step]) -> Prefill | None:
    import numpy as np  # which commands that only read what was measured start without

    if not any(map(_is_long, steps)):
        return None
    table = np.array([(1, *step) for step in steps], float)
    weights = np.sqrt(table[:, 4]) / table[:, 3]  # errors count by their share of a step
    for terms in ([0, 1, 2], [0, 1], [1]):
        fit = np.zeros(3)
        fit[terms], _, rank, _ = np.linalg.lstsq(table[:, terms] * weights[:, None], table[:, 3] * weights, rcond=None)
        if rank == len(terms) and fit.min() >= 0 and fit[1] > 0:
            break
    longest = max(step.pairs / step.tokens for step in steps if _is_long(step))
    return Prefill(float(fit[0]), float(fit[1]), float(fit[2]), longest)


class TierSpeed:
    """A tier's latency and rate. It follows a change within two loads, or within one after `doubt`."""

    def __init__(self, saturating_bytes: int) -> None:
        """A load of `saturating_bytes` gets the tier's whole rate."""
        self.latency = 0.0
        self.samples = 0
        self._saturating_bytes = saturating_bytes
        self._recent: deque[tuple[int, float]] = deque(maxlen=SAMPLES_TO_JUDGE)  # bytes, and seconds a byte
        self.is_doubted = False

    @property
    def is_known(self) -> bool:
        return self.samples >= SAMPLES_TO_JUDGE

    @property
    def seconds_per_byte(self) -> float:
        return sorted(each for _, each in self._recent)[(len(self._recent) - 1) // 2] if self._recent else 0.0

    def doubt(self) -> None:
        """Let the next sample replace those before it."""
        self.is_doubted = True

    def add(self, nbytes: int, seconds: float) -> None:
        self.samples += 1
        beyond_rate = seconds - nbytes * self.seconds_per_byte
        if nbytes and nbytes * _FAR_SMALLER < self._largest() and beyond_rate >= 0:
            self.latency = beyond_rate if self.is_doubted else min(beyond_rate, (self.latency + beyond_rate) / 2)
        else:
            if self.is_doubted or nbytes > _FAR_SMALLER * self._largest():
                self._recent.clear()
            self.latency = min(self.latency, seconds / 2)
            self._recent.append((nbytes or self._saturating_bytes, (seconds - self.latency) / max(1, nbytes)))
        self.is_doubted = False

    def seconds(self, nbytes: int) -> float:
        """Small loads are mostly latency, so they do not condemn a far larger one."""
        if min(nbytes, self._saturating_bytes) > _FAR_SMALLER * self._largest():
            nbytes = _FAR_SMALLER * self._largest()
        return self.latency + nbytes * self.seconds_per_byte

    def _largest(self) -> int:
        return min(self._saturating_bytes, max((size for size, _ in self._recent), default=0))
