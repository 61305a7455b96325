"""When the saves of one prompt share a time of use. A new time costs a walk over the whole chain, in any tier."""

from kvoffload.units import NS_PER_SECOND

OPEN_USES = 32
LONG_BLOCKS = 64  # a shorter chain takes a new time whenever another has come between
_NS_PER_BLOCK = 200_000  # some thirty times what the walk takes


def is_recent(age_ns: int, blocks: int) -> bool:
    """Whether a use of this many blocks may go on. So walks take a small share of the time, whatever the length."""
    return 0 <= age_ns < max(NS_PER_SECOND, blocks * _NS_PER_BLOCK)
