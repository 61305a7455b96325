"""The one meaning of "hottest", for preloads, hot lists, warmups, migrations and listings."""

import struct

_KEY = struct.Struct(">?QQQ")


def heat(*, hits: int = 0, used_at: int = 0, depth: int = 0, is_pinned: bool = False) -> bytes:
    """A key that is greatest for pinned blocks, then for the most hit, then for the most recently used.

    So a prefix is at least as hot as what follows it, and with `depth` hotter.
    """
    return _KEY.pack(is_pinned, max(0, hits), 2**63 + used_at, 2**63 - depth)
