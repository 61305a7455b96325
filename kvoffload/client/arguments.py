"""Checks of what programs pass to a `Store`, so that a wrong argument raises `InputError` and changes nothing."""

from numbers import Integral, Real

from kvoffload.errors import InputError
from kvoffload.keys import Chain, Namespace, Part

_LONGEST_WAIT_SECONDS = 365 * 86400.0  # stands for no limit, since locks take no infinite timeout


def checked_part(namespace: Namespace, part: int) -> Part:
    if not isinstance(namespace, Namespace):
        raise InputError(f"namespace must be a Namespace, not a {type(namespace).__name__}")
    if not isinstance(part, int) or not 0 <= part < len(namespace.parts):
        raise InputError(f"there is no part {part!r}: the namespace has {len(namespace.parts)}")
    return namespace.parts[part]


def checked_range(chain: Chain, part: int = 0, start: int = 0, stop: int | None = None) -> Part:
    """Return the part, if the chain has it and has blocks [start, stop). By default they reach to its end."""
    if not isinstance(chain, Chain):
        raise InputError(f"chain must come from Namespace.chain(), not be a {type(chain).__name__}")
    spec, stop = checked_part(chain.namespace, part), len(chain) if stop is None else stop
    if not (is_integer(start) and is_integer(stop) and 0 <= start <= stop <= len(chain)):
        raise InputError(f"blocks {start!r} to {stop!r} are not within the chain's {len(chain)}")
    return spec


def checked_timeout(timeout: object) -> float:
    """Return the seconds to wait. None and infinity mean no limit, and a negative number no wait."""
    if timeout is None:
        return _LONGEST_WAIT_SECONDS
    if not isinstance(timeout, Real) or timeout != timeout:
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
    return _LONGEST_WAIT_SECONDS if not timeout < _LONGEST_WAIT_SECONDS else max(0.0, float(timeout))


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise InputError(f"{name} must be a function, not a {type(value).__name__}")


def is_integer(value: object) -> bool:
    return isinstance(value, int | Integral)  # `int` comes first, as the far quicker test
